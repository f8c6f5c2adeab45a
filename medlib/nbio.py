"""Lets papermill read Jupytext `.py` notebooks. Every other file goes to its own handler."""

import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

warnings.filterwarnings("ignore", r"The specified file \(.*\.py\) does not end in one of")


class Handler:
    @staticmethod
    def read(path: str) -> str:
        # An installed package has the notebooks too.
        shipped = files("medlib.notebooks") / Path(path).name
        if Path(path).parent == Path("notebooks") and not Path(path).exists() and shipped.is_file():
            path = str(shipped)
        text = _local().read(path)
        if not path.endswith(".py"):
            return text
        import jupytext

        return jupytext.writes(jupytext.reads(text, fmt="py"), fmt="ipynb")

    @staticmethod
    def write(text: str, path: str) -> None:
        _local().write(text, path)

    @staticmethod
    def listdir(path: str) -> list[str]:
        return _local().listdir(path)

    @staticmethod
    def pretty_path(path: str) -> str:
        return _local().pretty_path(path)


def _local() -> Any:
    # papermill imports this module while it is itself being imported.
    from papermill.iorw import papermill_io

    return papermill_io.get_handler("local")
