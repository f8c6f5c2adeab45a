"""Build the book: `python -m book.build [--offline] [FOLDER]`.

It runs each notebook of `_toc.yml`, writes the pages that are computed, and calls Jupyter Book.
With `--offline`, npm fetches the scripts for maths and widgets, so that the pages need no network.
"""

import argparse
import base64
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import joblib
import nbformat
import yaml

import medlib
from book import front
from book.cards import cards
from book.references import references
from medlib import downloads
from medlib.book.replay import made
from medlib.errors import MedlibError
from medlib.report.style import image_tag
from medlib.studies import STUDIES

BOOK = Path(__file__).parent
# These have no recording. They train on the built-in example as the book is built.
TRAINED = {
    "your_grid": {
        "only_domains": ["m0", "m1", "m2"],
        "cells": [["0", "m0"], ["1", "m1"]],
        "sampling_percents": [2, 5],
        "ood_levels": [0, 100],
    },
    "your_task": {
        "preset": "quick",
        "max_train_images": 400,
        "max_validation_images": 200,
        "max_test_images": 500,
        "epochs": 3,
        "image_size": 64,
    },
}
# A download's bar would stay in the page. Pages run side by side, so each keeps to one thread.
ENVIRONMENT = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
INJECTED = "injected-parameters"
SCRIPTS = {
    "@jupyter-widgets/html-manager@1.0.15": ["dist/embed.js", "dist/*.woff2"],
    "mathjax@3.2.2": ["es5/tex-svg-full.js"],
}


def execute(name: str, parameters: dict, source: Path) -> None:
    """The page is the very notebook that its readers download, once it has run."""
    page, download = (source / folder / f"{name}.ipynb" for folder in ("runs", "downloads"))
    nbformat.write(downloads.notebook(name), download)
    command = [sys.executable, "-m", "papermill", "--no-request-save-on-cell-execute"]
    command += [str(download), str(page)]
    if name in STUDIES:
        command += ["-y", yaml.safe_dump(parameters | {"out": str(source / "runs" / name)})]
    done = subprocess.run(
        command, cwd=BOOK.parent, env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    notebook = nbformat.read(page, 4)
    require_executed(notebook, name)
    notebook.cells = [for_readers(c) for c in notebook.cells if INJECTED not in c.metadata.tags]
    notebook.metadata.pop("papermill")
    title, _, rest = notebook.cells[0].source.partition("\n")
    notebook.cells[0].source = f"{title}\n\n{offer(name, source)}\n{rest}"
    nbformat.write(notebook, page)
    print(f"Ran {name}", flush=True)


def offer(name: str, source: Path) -> str:
    """The line of a page with its downloads."""
    links = [f"{{download}}`this notebook <../downloads/{name}.ipynb>`"]
    if tables := sorted((out := source / "runs" / name).glob("**/*.csv")):
        with ZipFile(source / f"downloads/{name}-tables.zip", "w", ZIP_DEFLATED) as archive:
            for path in tables:
                archive.write(path, path.relative_to(out))
        links.append(f"{{download}}`its tables <../downloads/{name}-tables.zip>`")
    how = "[How to run it](../start.md#open-the-books-notebooks)"
    return f"```{{div}} downloads\nDownload {' or '.join(links)}. {how}.\n```"


def require_executed(notebook: nbformat.NotebookNode, name: str) -> None:
    """Jupyter Book would publish a crashed or unexecuted notebook without a warning."""
    for cell in notebook.cells:
        crashed = any(output.output_type == "error" for output in cell.get("outputs", []))
        if cell.cell_type == "code" and (crashed or cell.execution_count is None):
            sys.exit(f"{name} has a cell that crashed or never ran:\n{cell.source}")


def for_readers(cell: nbformat.NotebookNode) -> nbformat.NotebookNode:
    if "parameters" in cell.metadata.tags:
        cell.metadata["mystnb"] = {"code_prompt_show": "Show the parameters"}
    # MyST-NB would put the file's name in place of a figure's alt text.
    for output in cell.get("outputs", []):
        if png := output.get("data", {}).get("image/png"):
            alt = output.metadata["image/png"]["alt"]
            output.data = {"text/html": image_tag(base64.b64decode(png), alt)}
    return cell


def fetch_scripts(assets: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for package, patterns in SCRIPTS.items():
            packed = subprocess.check_output(
                ["npm", "pack", "--silent", package], cwd=scratch, text=True
            )
            with tarfile.open(Path(scratch, packed.strip())) as archive:
                archive.extractall(scratch, filter="data")
            for pattern in patterns:
                for path in Path(scratch, "package").glob(pattern):
                    shutil.copy(path, assets)
            shutil.rmtree(Path(scratch, "package"))


def prepare(folder: Path, trained: dict[str, dict] = TRAINED) -> None:
    """Make every page, in a copy of the sources under `folder`."""
    source = folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    skipped = shutil.ignore_patterns("_build", "*.csv", "*.json", "*.jsonl", "__pycache__")
    shutil.copytree(BOOK, source, ignore=skipped)
    for name in "runs", "downloads":
        (source / name).mkdir()
    require_current()
    for name, make in (
        ("claims", front.claims_page),
        ("datasets", cards),
        ("references", references),
    ):
        (source / f"runs/{name}.md").write_text(make(), encoding="utf-8")
    front.draw_pictures(source / "runs")
    drawn = [name for name in downloads.NAMES if name not in trained]
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        list(threads.map(lambda name: execute(name, {}, source), drawn))
    # Each uses every core, and its page reports how long it took.
    for name, parameters in trained.items():
        print(f"Training {name}", flush=True)
        execute(name, parameters, source)


def require_current() -> None:
    """Those of earlier versions are shown under a notice, until they have been made again."""
    for recording in map(front.played, made()):
        if recording.is_outdated and recording.about["medlib"] == medlib.__version__:
            name = recording.recording
            sys.exit(f"The recording {name} is outdated. Run `make record NAMES={name}`.")


def publish(folder: Path, offline: bool = False) -> Path:
    """The prepared pages as HTML. Returns the front page."""
    source = folder / "source"
    config = yaml.safe_load((BOOK.parent / "_config.yml").read_text(encoding="utf-8"))
    config["parse"] = {"myst_substitutions": front.quoted()}
    if offline:
        fetch_scripts(source / "assets")
        scripts = {"hub-shim.js": {}, "embed.js": {}}
        config["sphinx"]["config"] |= {
            "mathjax_path": "tex-svg-full.js",
            "nb_ipywidgets_js": scripts,
        }
    (source / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    shutil.rmtree(folder / "html", ignore_errors=True)
    command = [Path(sys.executable).with_name("jupyter-book"), "build", source]
    command += ["-W", "-n", "--keep-going", "--all", "--quiet"]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit("Jupyter Book found problems.")
    # The theme has a download button too, which would offer the page less its parameters.
    for path in source.glob("downloads/*.ipynb"):
        shutil.copy(path, source / "_build/html/_sources/runs")
    return Path(shutil.move(source / "_build/html", folder / "html")) / "index.html"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=BOOK / "_build")
    parser.add_argument("--offline", action="store_true")
    arguments = parser.parse_args()
    try:
        prepare(folder := arguments.folder.absolute())
        print(f"Open {publish(folder, arguments.offline)}")
    except MedlibError as error:
        sys.exit(f"medlib: {error}")
