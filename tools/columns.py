"""A sweep's results as a CSV file and an ``.npz`` of its arrays, from which they return exactly."""

import csv
import io
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

Rows = list[dict[str, Any]]
_READERS: dict[str, Callable[[str], Any]] = {
    "text": str,
    "boolean": "True".__eq__,
    "integer": int,
    "float32": lambda cell: float(np.float32(cell)),
    "float64": float,
}


def by_column(results: list[Rows]) -> dict[str, dict[int, Any]]:
    """Each column's values by row number, without the missing ones."""
    columns: dict[str, dict[int, Any]] = {}
    for number, row in enumerate(row for rows in results for row in rows):
        for name, value in row.items():
            if not isinstance(name, str):
                raise TypeError(f"a named sweep's results must be named by text, got {name!r}")
            columns.setdefault(name, {}).update({} if value is None else {number: value})
    return columns


def kind(name: str, values: list[Any]) -> str:
    def all_are(*types: type) -> bool:
        return all(isinstance(value, types) for value in values)

    if all_are(str):
        return "text"
    if all_are(bool, np.bool_):
        return "boolean"
    if all_are(Integral):
        return "integer"
    if all_are(Real):
        with np.errstate(over="ignore"):
            narrow = np.array_equal(np.array(values, "f4"), np.array(values, "f8"), equal_nan=True)
        return "float32" if narrow else "float64"
    if all_are(np.ndarray) and len({v.shape for v in values}) == 1 and values[0].dtype != object:
        return "array"
    raise TypeError(
        f"a named sweep's result {name!r} must be always a number, always text, or always an array "
        f"of one shape; got {values!r:.100}"
    )


def write(settings: Rows, results: list[Rows]) -> tuple[dict[str, str], dict[str, bytes]]:
    """Each column's kind, and the files' contents by suffix. An array's cell is its position."""
    table = pd.DataFrame(
        [each for each, rows in zip(settings, results, strict=True) for _ in rows], dtype=object
    )
    kinds, arrays = {}, {}
    for name, column in by_column(results).items():
        values = list(column.values())
        kinds[name] = kind(name, values)
        if kinds[name] == "array":
            arrays[name], values = np.stack(values), list(range(len(values)))
        cells = [str(np.float32(v) if kinds[name] == "float32" else v) for v in values]
        table[name] = pd.Series(cells, list(column), dtype=object)
    files = {".csv": table.to_csv(index=False, lineterminator="\n").encode()}
    if arrays:
        np.savez_compressed(packed := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        files[".npz"] = packed.getvalue()
    return kinds, files


def read(kinds: Mapping[str, str], files: Mapping[str, bytes], counts: list[int]) -> list[Rows]:
    """``counts`` are the rows of each run. The settings are in the file for people only."""
    arrays = dict(np.load(io.BytesIO(files[".npz"]))) if ".npz" in files else {}

    def value(name: str, cell: str) -> Any:
        if not cell:
            return None
        return arrays[name][int(cell)] if name in arrays else _READERS[kinds[name]](cell)

    lines = csv.DictReader(io.StringIO(files[".csv"].decode(), newline=""))
    rows = ({name: value(name, line[name]) for name in kinds} for line in lines)
    return [[next(rows) for _ in range(count)] for count in counts]
