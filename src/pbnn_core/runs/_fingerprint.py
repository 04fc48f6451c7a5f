"""A hash of a value that follows its functions into all the code and values that they refer to."""

import dis
import functools
import gc
import hashlib
import inspect
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

_WITHOUT_VALUE = (io.IOBase, type(threading.Lock()), type(threading.RLock()), threading.local)


def fingerprint(value: Any, home: str = "") -> str:
    """It covers the user's modules, which include the package ``home`` even if that is installed,
    and the versions of libraries. It ignores comments, docstrings, file names and line numbers."""
    digest = hashlib.sha256()
    _Describer(SimpleNamespace(write=digest.update), home).dump(value)
    return digest.hexdigest()[:20]


@functools.cache
def package_hash() -> str:
    """Of the text of all of this package, and of torch's version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return fingerprint([str(torch.__version__), *(path.read_text("utf-8") for path in files)])


class _Describer(pickle.Pickler):
    """Pickle, but with the content of what it would only name, and with no addresses."""

    def __init__(self, file: Any, home: str) -> None:
        super().__init__(file)
        self._home = home.partition(".")[0]

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # or it would matter whether two equal strings are one object
            return ascii(value).encode()
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        parts = None if value is list else self._parts(value)
        return NotImplemented if parts is None else (list, (), parts)  # a state may hold a cycle

    def _parts(self, value: Any) -> Any:
        match value:
            case torch.Tensor():
                flat = torch.zeros(0) if value.is_meta else value.detach().cpu().to_dense().ravel()
                content = hashlib.sha256(flat.clone().view(torch.uint8).numpy().data).digest()
                return value.dtype, value.device, value.shape, value.requires_grad, content
            case CodeType():
                return _outline(value)
            case FunctionType():
                source = self._library(value.__globals__) or (vars(value), [*_referred_to(value)])
                defaults = value.__defaults__, value.__kwdefaults__
                return source, value.__code__, defaults, value.__closure__
            case ModuleType():
                return self._library(vars(value)) or _attributes(value)
            case type():
                if library := self._library(getattr(inspect.getmodule(value), "__dict__", {})):
                    return library, value.__qualname__
                return value.__bases__, _attributes(value)
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget, value.fset
            case CellType():
                return gc.get_referents(value)  # none, if its variable has no value yet
            case staticmethod() | classmethod():
                return [value.__func__]
        if "__wrapped__" in getattr(value, "__dict__", ()):  # a cache, say, which pickles by name
            return type(value), vars(value)
        return [type(value)] if isinstance(value, _WITHOUT_VALUE) else None

    def _library(self, module: dict[str, Any]) -> tuple[str, str] | None:
        """The name and version of the module with these globals, unless it is the user's."""
        package = (name := module.get("__name__", "")).partition(".")[0]
        folders = Path(module.get("__file__") or "").parts
        is_installed = package != self._home and {"site-packages", "dist-packages"} & {*folders}
        if is_installed or package == "pbnn_core" or package in sys.stdlib_module_names:
            return name, str(getattr(__import__(package), "__version__", ""))
        return None


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]


def _outline(code: CodeType) -> Any:
    """From the bytecode, since a file may have been edited after it was imported."""
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
        for step in _steps(code)
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return steps, code.co_varnames, counts, stars, code.co_exceptiontable


def _referred_to(function: FunctionType, code: CodeType | None = None) -> Iterator[Any]:
    """The globals that a function reads, and the modules that it imports in its body."""
    steps, space = _steps(code or function.__code__), function.__globals__
    for i, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield space.get(step.argval)
        elif isinstance(step.argval, CodeType):
            yield from _referred_to(function, step.argval)
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # the function may never get there
                yield __import__(step.argval, space, {}, steps[i - 1].argval, steps[i - 2].argval)


def _attributes(owner: ModuleType | type) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc"))
    ]
