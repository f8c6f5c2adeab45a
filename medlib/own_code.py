"""A user's own function: what identifies it in a key, and how it reaches a worker."""

import dis
import hashlib
import importlib.util
import inspect
import io
import pickle
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

INSTALLED = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)


@dataclass(frozen=True)
class OwnCode:
    digest: str
    function: Callable = field(compare=False)

    @classmethod
    def of(cls, function: Callable) -> "OwnCode":
        """The digest covers its source, and the user's helpers and values that it reaches."""
        description = io.BytesIO()
        try:
            _Describer(description).dump(function)
        except Exception:
            # What cannot be read cannot be known to be unchanged, so nothing stored is reused.
            return cls(secrets.token_hex(16), function)
        return cls(hashlib.sha256(description.getvalue()).hexdigest()[:32], function)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __reduce__(self) -> tuple:
        """By value, since a worker cannot import a notebook or an unguarded script."""
        import cloudpickle

        folders = [str(Path(folder).absolute()) for folder in sys.path]
        return _arrive, (self.digest, folders, cloudpickle.dumps(self.function))


def _arrive(digest: str, folders: list[str], pickled: bytes) -> OwnCode:
    sys.path += [folder for folder in folders if folder not in sys.path]
    return OwnCode(digest, pickle.loads(pickled))


class _Describer(pickle.Pickler):
    """Pickles a user's code as its text, and a library's by name. The result is only hashed."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.seen: dict[int, object] = {}

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, FunctionType | type | ModuleType):
            if not _is_the_users(sys.modules.get(_module_of(item))):
                if isinstance(item, ModuleType) or "<locals>" in item.__qualname__:
                    return tuple, ([_module_of(item), item.__name__, _closure(item)],)
                return NotImplemented
            is_new, self.seen[id(item)] = id(item) not in self.seen, item
            return tuple, ([item.__name__, *(_parts(item) if is_new else ())],)
        if isinstance(item, property | staticmethod | classmethod):
            return tuple, ([getattr(item, "fget", None), getattr(item, "__func__", None)],)
        if type(item).__module__.startswith("torch") and hasattr(item, "requires_grad"):
            return tuple, ([item.detach().cpu().double().numpy(), item.requires_grad],)
        return NotImplemented


def _parts(item: Any) -> list:
    if isinstance(item, FunctionType):
        steps = list(_instructions(item.__code__))
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        reached = [(name, item.__globals__.get(name)) for name in sorted(names)]
        imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        files = [spec.origin for name in imported if (spec := importlib.util.find_spec(name))]
        texts = [Path(file).read_bytes() for file in files if file and not _is_installed(file)]
        # Two lambdas may share a line, and a file may have changed since it ran.
        compiled = [f"{s.opname} {s.argrepr}" for s in steps if not inspect.iscode(s.argval)]
        bound = item.__defaults__, item.__kwdefaults__, _closure(item)
        return [inspect.getsource(item), " ".join(compiled), reached, texts, *bound]
    members = [
        (name, value)
        for name, value in vars(item).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc"))
    ]
    return [getattr(item, "__bases__", ()), members]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _closure(item: Any) -> list:
    return [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]


def _module_of(item: Any) -> str:
    if isinstance(item, FunctionType):
        return item.__globals__.get("__name__", "")
    return item.__name__ if isinstance(item, ModuleType) else item.__module__


def _is_the_users(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    return bool(file := getattr(module, "__file__", "")) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    in_packages = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return (
        bool(in_packages)
        or not Path(file).is_file()
        or any(map(Path(file).is_relative_to, INSTALLED))
    )
