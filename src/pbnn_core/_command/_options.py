"""What ``pbnn`` and ``make report`` share: options typed as text, and messages that name them."""

import ast
import contextlib
import csv
import os
import re
import shlex
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pbnn_core._files import check_writable

#: The options of ``read_table``, with their help.
READING = {
    "sheet": "the name of a workbook's sheet",
    "header": "true or false: whether the first row holds the columns' names",
    "sep": "the separator: a character, tab or space",
    "decimal": "the decimal mark: . or ,",
    "day_first": "true or false: whether 01/02/2024 is in February",
    "year_first": "true or false: whether 23-01-05 is in 2023",
    "first_year": "the earliest year that two digits may stand for, such as 1930",
    "totals": "true or false: whether to leave out rows that look like totals",
    "encoding": "such as cp1251 or shift_jis",
    "missing": "values to read as blank, separated by commas",
    "text": "columns to keep as text, separated by commas",
}
LISTS = ("ignore", "missing", "text")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NAMED = re.compile(rf"\b({'|'.join(READING)}|out)=(?:\[({_QUOTED})\])?")
#: How each kind of result begins. No other file is written over.
MODEL = rb'(?s).{8}\{.*?"format": ?"pbnn_core estimator"'
PREDICTIONS = (
    rb".*,(model )*prediction,.*,(model )*unfamiliar,(model )*reason(,(model )*source)?\r?\n"
)


def parse(given: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = dict(given)
    for name, value in given.items():
        if name in LISTS:  # a name with a comma in it goes in double quotes
            options[name] = next(csv.reader([value.replace("\n", " ")], skipinitialspace=True))
        elif READING.get(name, "").startswith("true or false"):
            if value.lower() not in ("true", "false"):
                raise ValueError(f"{name}= takes true or false; got {value!r}")
            options[name] = value.lower() == "true"
        elif name == "first_year":
            options[name] = int(value) if value.isdecimal() else value
        elif name == "sep":
            options[name] = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
    return options


def respell(message: object, spelling: Callable[[str], str]) -> str:
    """Write a message's Python options as this command takes them, ready to paste into a shell."""

    def option(found: re.Match[str]) -> str:
        value = ast.literal_eval(found[2] or "''")
        if "," in value or '"' in value:
            value = '"' + value.replace('"', '""') + '"'
        return f"{spelling(found[1])}={value and shlex.quote(value)}"

    if isinstance(message, OSError) and message.strerror:
        message = ": ".join(map(str, filter(None, [message.filename, message.strerror])))
    return _NAMED.sub(option, str(message))


@contextlib.contextmanager
def plain_warnings(spelling: Callable[[str], str]) -> Iterator[None]:
    """Show each warning as one line, without the source code that raised it."""

    def show(message: object, *details: Any, **more: Any) -> None:
        print(f"warning: {respell(message, spelling)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def check_output(out: Path, own: bytes, *inputs: str | os.PathLike[str]) -> None:
    """Fail before the work, and not after it. An earlier result starts with the pattern ``own``."""
    if out.is_dir():
        raise ValueError(f"{out} is a folder, where a file is to be written; choose another out=")
    if out.is_fifo() or out.is_char_device():
        return
    if out.exists() and any(map(out.samefile, inputs)):
        raise ValueError(f"the results would overwrite an input, {out}; choose another out=")
    is_other = out.exists() and not (out.is_file() and re.match(own + rb"|\Z", _beginning(out)))
    if is_other or (target := Path(os.path.realpath(out))).is_symlink():  # the latter is a loop
        raise ValueError(f"{out} is not an earlier result; remove it, or choose another out=")
    check_writable(target.parent)


def _beginning(path: Path) -> bytes:
    """Of a workbook, the first row as CSV, if that is its only sheet."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".xlsx" and zipfile.is_zipfile(path):
            from openpyxl import load_workbook

            with contextlib.suppress(Exception):  # whatever else it is, it is not ours
                (sheet,) = load_workbook(file, read_only=True).worksheets
                return f"{','.join(map(str, next(sheet.values)))}\n".encode()
            file.seek(0)
        return file.read(100_000_000)
