"""The `medlib` command, for what is not a study. It imports late, so that --help is quick."""

import argparse
import json
import os
import sys
from pathlib import Path

import platformdirs

import medlib
from medlib.errors import MedlibError, plural


def main() -> None:
    parser = argparse.ArgumentParser("medlib", description="Studies run through papermill.")
    parser.add_argument("--version", action="version", version=medlib.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "check a dataset for leaks, twins, clashing labels and bad files"
    command = commands.add_parser("audit", help=about, description=about)
    command.add_argument("data", metavar="DATA", type=Path, help="a dataset's folder, or a table")
    command.add_argument("other", metavar="OTHER", type=Path, nargs="?", help="one to compare with")
    command.add_argument("--json", action="store_true", help="list every file concerned")
    command.add_argument("--picture", metavar="PNG", type=Path, help="draw some of the twins")
    for name in "label", "domain", "patient":
        command.add_argument(f"--{name}-column", metavar="HEADER")
    command.add_argument("--store", type=Path, default=platformdirs.user_cache_path("medlib"))
    command.set_defaults(run=_audit)

    about = "print CSV with each image's label and class probabilities"
    command = commands.add_parser("predict", help=about, description=about)
    command.add_argument("model", metavar="MODEL", help="a saved model, such as out/model")
    command.add_argument("images", metavar="IMAGES", nargs="+", help="image files or folders")
    command.set_defaults(run=_predict)

    arguments = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    try:
        arguments.run(arguments)
    except MedlibError as error:
        sys.exit(f"medlib: {error}")
    except BrokenPipeError:  # as after `| head`
        os._exit(1)


def _audit(arguments: argparse.Namespace) -> None:
    from medlib.data.audit import Audit, shared_images
    from medlib.data.readers.sources import open_for_audit
    from medlib.data.readers.table import Columns

    usual = "organ", "view"
    headers = arguments.label_column, arguments.domain_column, arguments.patient_column
    audit = Audit(
        open_for_audit(arguments.data, Columns(*headers, usual, for_grid=False), arguments.store)
    )
    report, findings = audit.as_json(), audit.findings()
    manifests, twins = (audit.manifest,) * 2, audit.pairs()
    if arguments.other:
        other = open_for_audit(
            arguments.other, Columns(usual=usual, for_grid=False), arguments.store
        )
        manifests, twins = (audit.manifest, other), shared_images(audit.manifest, other)
        report["shared_images"] = sorted({*zip(*(side.path for side in twins), strict=True)})
        findings.append(f"{other.name} has {plural(len(twins[1]), 'image')} with a twin here.")
    if arguments.picture:
        from medlib.report.pairs import pairs

        if plot := pairs(manifests, twins, ""):
            arguments.picture.parent.mkdir(parents=True, exist_ok=True)
            arguments.picture.write_bytes(plot.png())
        else:
            print("medlib: there are no twins to draw.", file=sys.stderr)
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    print(f"{report['name']}: {plural(report['images'], 'image')}")
    for name in "labels", "splits":
        print(f"{name}: {', '.join(f'{k} {n:,}' for k, n in report[name].items()) or 'none given'}")
    print(f"patients: {report['patients'] or 'none given'}")
    print(*audit.manifest.notes, *findings, sep="\n")
    for path, why in audit.manifest.unreadable.items():
        print(f"  {path} ({why})")


def _predict(arguments: argparse.Namespace) -> None:
    from medlib.predict import UnreadInputs, predict
    from medlib.report.tables import write_csv

    try:
        write_csv(predict(arguments.model, arguments.images).round(6), sys.stdout)
    except UnreadInputs as error:
        write_csv(error.table.round(6), sys.stdout)
        raise
