"""Build the book: `python -m book.build [--offline] [FOLDER]`.

It runs each notebook of `_toc.yml`, writes the pages that are computed, and calls Jupyter Book.
With `--offline`, npm fetches the scripts for maths and widgets, so that the pages need no network.
"""

import argparse
import base64
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import nbformat
import yaml

from book.cards import cards
from medlib.book import claims
from medlib.errors import MedlibError
from medlib.report.style import image_tag
from medlib.studies import STUDIES

BOOK = Path(__file__).parent
# These have no recording. They train on the built-in example as the book is built.
TRAINED = {
    "your_grid": {},
    "your_task": {
        "preset": "quick",
        "max_train_images": 400,
        "max_validation_images": 200,
        "max_test_images": 500,
        "epochs": 3,
        "image_size": 64,
    },
}
SCRIPTS = {
    "@jupyter-widgets/html-manager@1.0.15": ["dist/embed.js", "dist/*.woff2"],
    "mathjax@3.2.2": ["es5/tex-svg-full.js"],
}


def execute(name: str, parameters: dict, source: Path) -> None:
    page = source / "runs" / f"{name}.ipynb"
    command = [sys.executable, "-m", "papermill", f"notebooks/{name}.py", page]
    parameters = parameters | {"out": str(source / "runs" / name)}
    done = subprocess.run(
        [*command, "-y", yaml.safe_dump(parameters)],
        cwd=BOOK.parent,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    notebook = nbformat.read(page, 4)
    require_executed(notebook, name)
    notebook.cells = [cell for cell in notebook.cells if for_readers(cell)]
    nbformat.write(notebook, page)
    print(f"Ran {name}", flush=True)


def require_executed(notebook: nbformat.NotebookNode, name: str) -> None:
    """Jupyter Book would publish a crashed or unexecuted notebook without a warning."""
    for cell in notebook.cells:
        crashed = any(output.output_type == "error" for output in cell.get("outputs", []))
        if cell.cell_type == "code" and (crashed or cell.execution_count is None):
            sys.exit(f"{name} has a cell that crashed or never ran:\n{cell.source}")


def for_readers(cell: nbformat.NotebookNode) -> bool:
    """A page shows its results without their code, and drops the cells that have none."""
    if cell.cell_type == "code":
        cell.metadata.tags = [
            *(tag for tag in cell.metadata.tags if tag != "hide-input"),
            "remove-input",
        ]
        # MyST-NB would put the file's name in place of a figure's alt text.
        for output in cell.outputs:
            if png := output.get("data", {}).get("image/png"):
                alt = output.metadata["image/png"]["alt"]
                output.data = {"text/html": image_tag(base64.b64decode(png), alt)}
    return cell.cell_type != "code" or bool(cell.outputs)


def claims_page(scratch: Path) -> str:
    def results(name: str) -> object:
        return STUDIES[name](recorded=name, out=scratch / name).run()

    lines = []
    for paper, of_paper in claims.CLAIMS.items():
        lines += [
            f"### {paper}",
            "",
            "| Claim, and the paper's evidence | Measured here | Verdict |",
            "|---|---|---|",
        ]
        for claim in of_paper:
            evidence, verdict = claim.judge(results(claim.recording))
            said = (
                f"[{claim.statement}](runs/{claim.recording}.ipynb) <small>{claim.evidence}</small>"
            )
            badge = {claims.SUPPORTED: "success", claims.REFUTED: "danger"}.get(verdict, "muted")
            lines.append(f"| {said} | {evidence} | {{bdg-{badge}}}`{verdict}` |")
        lines.append("")
    return "\n".join(lines)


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


def build(folder: Path, offline: bool = False, trained: dict[str, dict] = TRAINED) -> Path:
    """Works on a copy of the sources under `folder`. Returns the front page."""
    source = folder / "source"
    shutil.rmtree(source, ignore_errors=True)
    skipped = shutil.ignore_patterns("_build", "*.csv", "*.json", "__pycache__")
    shutil.copytree(BOOK, source, ignore=skipped)
    (source / "runs").mkdir()
    (source / "runs/claims.md").write_text(claims_page(source / "runs"), encoding="utf-8")
    (source / "runs/datasets.md").write_text(cards(), encoding="utf-8")
    recorded = [name for name in STUDIES if name not in trained]
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        list(threads.map(lambda name: execute(name, {"recorded": True}, source), recorded))
    for name, parameters in trained.items():
        print(f"Training {name}", flush=True)
        execute(name, parameters, source)

    config = yaml.safe_load((BOOK.parent / "_config.yml").read_text(encoding="utf-8"))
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
    return Path(shutil.move(source / "_build/html", folder / "html")) / "index.html"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=BOOK / "_build")
    parser.add_argument("--offline", action="store_true")
    arguments = parser.parse_args()
    try:
        print(f"Open {build(arguments.folder.absolute(), arguments.offline)}")
    except MedlibError as error:
        sys.exit(f"medlib: {error}")
