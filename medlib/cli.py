"""The `medlib` command, for what is not a study."""

import argparse
import sys

import medlib
from medlib.errors import MedlibError


def main() -> None:
    parser = argparse.ArgumentParser("medlib", description="Studies run through papermill.")
    parser.add_argument("--version", action="version", version=medlib.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "print CSV with each image's label and class probabilities"
    command = commands.add_parser("predict", help=about, description=about)
    command.add_argument("model", metavar="MODEL", help="a saved model, such as out/model")
    command.add_argument("images", metavar="IMAGES", nargs="+", help="image files or folders")
    arguments = parser.parse_args()

    # Imported late, so that --help does not wait for torch.
    from medlib.predict import predict
    from medlib.report.tables import write_csv

    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    try:
        write_csv(predict(arguments.model, arguments.images).round(6), sys.stdout)
    except MedlibError as error:
        sys.exit(f"medlib: {error}")
