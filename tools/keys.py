"""The key of an experiment's own code and settings. It follows functions into all the code and
values that they refer to. Any change to what it describes puts every stored result out of date."""

import ast
import contextlib
import dis
import functools
import hashlib
import io
import linecache
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

_PACKAGE = "pbnn_core"
_WITHOUT_VALUE = (io.IOBase, type(threading.Lock()), type(threading.RLock()), threading.local)


def portable(value: Any, function: Any) -> str:
    """The same on every machine, device and Python, and blind to what is inside libraries and
    this package: the key of an experiment's own code and settings."""
    return _hash(_Describer(function)(value))


def rounded(values: Any, digits: int) -> str:
    """Two weighted sums that stand for an array of floats. Processors differ in the last bits, and
    among many rounded numbers one would sooner or later round the other way."""
    values = np.asarray(values, dtype=float)
    finite = np.isfinite(values).ravel()
    weights = 1 + np.arange(values.size) * np.sqrt(2) % 1
    terms = (weights * values.ravel())[finite]
    size = np.abs(terms).sum()
    balance = round(terms.sum() / size, digits) + 0.0 if size else 0.0
    return f"{values.shape} {size:.{digits}e} {balance} {_hash(finite.tobytes())}"


def _hash(description: Any) -> str:
    content = description if isinstance(description, bytes) else ascii(description).encode()
    return hashlib.sha256(content).hexdigest()[:20]


class _Describer:
    """Calling it describes a value in plain data, free of addresses, files and line numbers."""

    def __init__(self, function: Any) -> None:
        home = getattr(getattr(function, "func", function), "__module__", None)
        self._home = str(home).partition(".")[0]
        self._seen: dict[int, tuple[int, Any]] = {}  # the value is held, lest its id be reused

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | complex | range):
            return repr(value)
        if isinstance(value, float | np.generic | np.ndarray | torch.Tensor | torch.device):
            return self._numbers(value)
        if type(value) in (tuple, types.MappingProxyType):
            return [self(item) for item in (value if type(value) is tuple else value.items())]
        if isinstance(value, set | frozenset):
            return sorted(ascii(self(item)) for item in sorted(value, key=repr))
        if id(value) in self._seen:
            return "as number", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._compound(value)

    def _compound(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return type(value).__name__, self(
                tuple(value.items() if type(value) is dict else value)
            )
        if isinstance(value, pd.DataFrame | pd.Series):
            table = pd.DataFrame(value)
            columns = (column.to_numpy() for _, column in table.items())
            return self((type(value), table.index.to_numpy(), table.columns.to_numpy(), *columns))
        if isinstance(value, types.ModuleType):
            if self._is_library(value.__name__):
                return value.__name__
            return self(_own_attributes(value))
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return value.__qualname__
            return self((value.__bases__, _own_attributes(value)))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return self((value.__func__, value.__self__))
        if isinstance(value, property):
            return self((value.fget, value.fset))
        if isinstance(value, functools.cached_property):
            return self(value.func)
        if isinstance(value, (*_WITHOUT_VALUE, types.GetSetDescriptorType)):
            return type(value).__name__
        is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
        if isinstance(value, staticmethod | classmethod) or (
            is_wrapper and self._is_library(type(value).__module__)  # a cache, say
        ):
            return self(value.__wrapped__)
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        """By what pickle would save of it."""
        if type(value).__module__.partition(".")[0] == _PACKAGE:  # private names may change
            return self((type(value), *vars(value).values()))
        try:
            parts = value.__reduce_ex__(4)
        except Exception as error:
            if not getattr(value, "__dict__", None):
                raise TypeError(f"a {type(value).__name__}: {error}") from None
            parts = type(value), vars(value)
        if isinstance(parts, str):
            return parts
        return self(tuple(tuple(p) if isinstance(p, Iterator) else p for p in parts))

    def _function(self, function: types.FunctionType) -> Any:
        enclosed = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                enclosed.append(cell.cell_contents)
        module = function.__globals__.get("__name__", "")
        if self._is_library(module):
            if function.__code__.co_name == "<lambda>":  # its name does not say which it is
                enclosed.append(_syntax(function.__code__, []))
            return function.__qualname__, self(tuple(enclosed))
        instructions = list(_instructions(function.__code__))
        loads = [step for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        loads.sort(key=_place)  # the order of the source, which no version of Python changes
        names = [n for n in dict.fromkeys(s.argval for s in loads) if n in function.__globals__]
        used = tuple(function.__globals__[name] for name in names)
        imported = tuple(self._imported(function, instructions))
        defaults = function.__defaults__, function.__kwdefaults__
        return _syntax(function.__code__, names), self((defaults, used, imported, *enclosed))

    def _imported(
        self, function: types.FunctionType, instructions: list[dis.Instruction]
    ) -> Iterator[Any]:
        """The user's own modules that a function imports in its body."""
        for position, instruction in enumerate(instructions):
            if instruction.opname != "IMPORT_NAME":
                continue
            level, names = (earlier.argval for earlier in instructions[position - 2 : position])
            try:
                module = __import__(instruction.argval, function.__globals__, {}, names, level)
            except ImportError:  # the function may never get there
                continue
            yield module

    def _is_library(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top == _PACKAGE or top in sys.stdlib_module_names:
            return True
        folders = Path(getattr(sys.modules.get(top), "__file__", None) or "").parts
        return top != self._home and bool({"site-packages", "dist-packages"} & set(folders))

    def _numbers(self, value: Any) -> Any:
        if isinstance(value, torch.device) or getattr(value, "is_meta", False):
            return "device"
        if isinstance(value, float):
            return f"{value:.12g}"
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
        if array.dtype.kind == "f":
            return rounded(array, 5)
        if array.dtype.hasobject:
            return array.shape, self(tuple(array.flat))
        return str(array.dtype), array.shape, _hash(array.tobytes())


def _syntax(code: types.CodeType, global_names: Sequence[str]) -> object:
    """A function's definition without its own name, and with numbers for its global names."""
    if code.co_filename == "<string>":  # generated, as a dataclass's methods are
        return code.co_name
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    found = [
        _plain([node.args, node.body], global_names)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and (getattr(node, "decorator_list", None) or [node])[0].lineno == code.co_firstlineno
    ]
    if not found:
        raise ValueError(f"the source of {code.co_name} cannot be found")
    return found  # several, if lambdas share a line


def _plain(node: object, global_names: Sequence[str]) -> object:
    if isinstance(node, ast.Name) and node.id in global_names:
        return global_names.index(node.id)
    if isinstance(node, ast.AST):
        fields = {name: part for name, part in ast.iter_fields(node) if part not in ([], None)}
        return type(node).__name__, {n: _plain(part, global_names) for n, part in fields.items()}
    if isinstance(node, list):
        return [_plain(item, global_names) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Of a function and of those nested in it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)


def _place(instruction: dis.Instruction) -> tuple[int, int]:
    at = instruction.positions
    return (at.lineno or 0, at.col_offset or 0) if at else (0, 0)


def _own_attributes(namespace: Any) -> Mapping[str, Any]:
    return {
        name: value
        for name, value in vars(namespace).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc"))
    }
