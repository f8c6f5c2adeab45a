"""Lets papermill read Jupytext `.py` notebooks. Every other file goes to its own handler."""

import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

warnings.filterwarnings("ignore", r"The specified file \(.*\.py\) does not end in one of")


class _Handler:
    def read(self, path: str) -> str:
        # An installed package has the notebooks too.
        shipped = files("medlib.notebooks") / Path(path).name
        if Path(path).parent == Path("notebooks") and not Path(path).exists() and shipped.is_file():
            path = str(shipped)
        text = _local().read(path)
        if not path.endswith(".py"):
            return text
        import jupytext

        return jupytext.writes(jupytext.reads(text, fmt="py"), fmt="ipynb")

    def __getattr__(self, name: str) -> Any:
        return getattr(_local(), name)


Handler = _Handler()


def _take_other_paths() -> None:
    """An entry point names the start of a path, and `nb/mine.py` may start with anything."""
    from papermill.iorw import papermill_io

    # `register` would put it first, ahead of the handlers for s3:// and the like.
    getattr(papermill_io, "_handlers", []).append(("", Handler))


def _local() -> Any:
    # papermill imports this module while it is itself being imported.
    from papermill.iorw import papermill_io

    return papermill_io.get_handler("local")


_take_other_paths()
