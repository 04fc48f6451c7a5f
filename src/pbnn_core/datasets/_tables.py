"""Reading a table as people really save it."""

import csv
import inspect
import io
import os
import re
import warnings
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from statistics import mode
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from pbnn_core import _checks
from pbnn_core.datasets._layout import END, GAP, Rows, read_rows, split_header
from pbnn_core.datasets._values import BLANKS, TOTALS, Column, decimal_marks, kind_of, tidy

#: How a table was read, as plain data. A later table is read like it, unless it shows otherwise.
Conventions = Mapping[str, Any]
# Before pandas 3.1 the default conversion could be wrong in the last digit.
_EXACT: Any = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: bool | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    year_first: bool | None = None,
    totals: bool | None = None,
    encoding: str | None = None,
    missing: Collection[str] = (),
    text: Collection[str] = (),
    max_bytes: int = 200_000_000,
) -> pd.DataFrame:
    """Read CSV, TSV, whitespace-separated text or xlsx into columns of numbers, dates and text.

    The layout is detected. Titles above the header, dashes right below it, empty rows and empty
    unnamed columns are skipped. Thousands separators and currency signs are dropped, and ``5%`` is
    0.05. Whole numbers with leading zeros stay text. Times with a zone become UTC, and two-digit
    years run from 1940 to 2039. Where a file can be read in two ways, or a cell does not fit its
    column, a ``ValueError`` names the line and the option that settles it.

    Args:
        path: The file. Its content decides the format, not its name.
        sheet: A sheet's name or position, if several hold tables.
        header: Whether the table's first row holds names. Without one they are ``column_1``, ....
        sep: The separator; ``" "`` stands for any run of spaces and tabs.
        decimal: ``"."`` or ``","``. A lone ``1.234`` is taken as a decimal unless the file's
            separator is a semicolon or another column has decimal commas.
        day_first: Whether ``01/02/2024`` is in February.
        year_first: Whether ``23-01-05`` is in 2023.
        totals: Whether to leave out rows that look like totals. By default, those that say so and
            add up are left out with a warning, and others are refused.
        encoding: UTF-8, UTF-16, UTF-32 and Windows-1252 are detected; name any other.
        missing: More cell values to read as blank. Among numbers ``NA``, ``?``, ``-`` and the
            like already are.
        text: Columns to keep as text, if the table has them.
        max_bytes: A larger file, or a workbook that unpacks to more, is refused. Reading
            takes many times a file's size in memory.

    Example:
        >>> import tempfile
        >>> text = "Prices\\n\\ntown;price\\nGraz;1.234,5\\nLinz;99"
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "t.csv").write_text(text)
        ...     read_table(Path(folder, "t.csv"))
           town   price
        0  Graz  1234.5
        1  Linz    99.0
    """
    return read_like({}, **locals())[0]


def read_like(
    earlier: Conventions, path: str | os.PathLike[str], **options: Any
) -> tuple[pd.DataFrame, Conventions]:
    """:func:`read_table`, with an earlier table's conventions; it also returns this one's."""
    bound = inspect.signature(read_table).bind(Path(path), **earlier.get("options", {}) | options)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments, notes=[])
    _checks.one_of("decimal", given.decimal, (None, ".", ","))
    if given.sep is not None and len(given.sep) != 1:
        raise ValueError(f"sep must be one character, got {given.sep!r}")
    given.text, given.missing = _tidied(given.text), _tidied(given.missing)
    given.missing.update(earlier.get("missing", ()))
    try:
        table, conventions = _read(given, earlier)
    except ValueError as error:
        raise ValueError(f"{given.path.name}: {error}") from None
    for note in given.notes:
        warnings.warn(f"{given.path.name}: {note}", stacklevel=3)
    kept = {name: getattr(given, name) for name in ("header", "sep", "totals", "encoding")}
    return table, conventions | {"options": kept, "missing": sorted(given.missing)}


def _tidied(values: Collection[str]) -> set[str]:
    return {tidy(str(value)) for value in ([values] if isinstance(values, str) else values)}


def _read(given: Any, earlier: Conventions) -> tuple[pd.DataFrame, dict[str, Any]]:
    rows, sep = read_rows(given)
    header, rows = split_header(rows, given.header)
    given.header = any(header)
    names = [name or f"column_{i}" for i, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise ValueError(f"the header names more than one column {mode(names)!r}")
    # What the earlier table lacked is of no use to its model, so it stays as it is written.
    kinds = dict.fromkeys(names if earlier else (), "text")
    kinds |= earlier.get("kinds", {}) | dict.fromkeys(given.text, "text")
    raw, marks = _parse(rows, names, kinds, given)
    columns = [Column(raw[n], kinds.get(n), given) for n in raw.columns[raw.dtypes == "object"]]

    marks |= {mark for column in columns for mark in column.marks if len(mark) == 1}
    if not marks and earlier.get("sep") == sep:
        marks = {earlier["decimal"]} - {None}
    decimal = given.decimal or (min(marks) if len(marks) == 1 else None)
    has_commas = any("," in "".join(c.filled) for c in columns if c.kind == "number")
    table, orders = raw.reset_index(drop=True), {}
    for column in columns:
        if column.kind == "date":
            values, orders[column.name] = column.dates(earlier.get("orders", {}).get(column.name))
        elif column.kind == "number":
            values = column.numbers(decimal or (None if sep == ";" or has_commas else "."))
        else:
            values = column.filled.infer_objects()
        table[column.name] = column.by_line(values)
    if given.totals is not False:
        table = table[~_totals(table, rows, columns, given)].reset_index(drop=True)
    blank = table.columns[table.isna().all()]
    table = table.drop(columns=blank.difference(header))
    found = {column.name: column.kind for column in columns} | dict.fromkeys(blank)
    held = {name: found.get(name, "number") for name in table.columns}
    return table, {"kinds": held, "orders": orders, "decimal": decimal, "sep": sep}


def _parse(rows: Rows, names: list[str], kinds: Any, given: Any) -> tuple[pd.DataFrame, set[str]]:
    """Text indexed by line, and the decimal marks that the first rows prove.

    For speed, pandas converts the columns that start with numbers, where it cannot go wrong.
    """
    content = END.join(rows.values()).encode()
    head = [row.split(GAP) for row in islice(rows.values(), min(4 + 2000 // len(names), 200))]
    numbers, marks = {}, set()
    for name, *cells in zip(names, *head, strict=True):
        if (kinds.get(name) or kind_of(cells)) == "number":
            numbers[name] = "".join(cells)
            marks |= {given.decimal or decimal_marks(cell.strip()) for cell in cells} & {".", ","}
    point = min(marks) if len(marks) == 1 else END  # which leaves decimals as text
    plain = [name for name in numbers if point in numbers[name]]
    if len(plain) < len(numbers) and not re.search(rb"0(?<![!-~]0)\d+(?![!-~])", content):
        plain = list(numbers)  # no cell is a code, whose zeros pandas would drop
    layout: Any = {"sep": GAP, "lineterminator": END, "quoting": csv.QUOTE_NONE, "names": names}
    for converted in (plain, []):
        table = pd.read_csv(
            io.BytesIO(content),
            dtype=dict.fromkeys(set(names) - set(converted), object),
            decimal=point,
            na_values=dict.fromkeys(converted, ["NA", "NaN", *BLANKS, *given.missing]),
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
            **layout | _EXACT,
        ).copy()  # which joins like columns
        values = table[converted].to_numpy()
        if values.dtype.kind in "if" and not (abs(values) >= 1e18).any():  # inf, or a long code
            break
    return table.set_axis(np.fromiter(rows, int)), marks


def _totals(table: pd.DataFrame, rows: Rows, columns: list[Column], given: Any) -> np.ndarray:
    """The rows to leave out: those that ``totals=True`` allows, or that are labelled and add up."""
    lines, values = np.fromiter(rows, int), table.select_dtypes("number").fillna(0).to_numpy(float)
    found, subtotals = np.zeros((2, len(rows)), bool)
    for column in columns:
        words = "".join(column.cells.tolist()).lower()
        if "total" in words or "sum" in words or "gesamt" in words:
            labels = column.cells.str.lower().str.rstrip(":")
            found |= labels.isin(TOTALS).to_numpy()[column.codes]
            subtotals |= labels.str.contains("total").to_numpy()[column.codes]
    stated, parts = values[found | subtotals], values[~(found | subtotals)]
    if len(stated) and max(_sums(stated[-1], parts), _sums(stated.sum(0), parts)) >= 0.5:
        listed = ", ".join(map(str, lines[found | subtotals]))
        if not given.totals:
            given.notes.append(f"totals are left out (line {listed}); pass totals=False to keep")
        return found | subtotals
    label, *rest = rows[lines[-1]].strip().lower().split(GAP)
    if len(rows) > (3 if table.iloc[-1:, 0].hasnans else 5):  # fewer may add up by chance
        found[-1] |= _sums(values[-1], values[:-1]) > 0.5
    if label in ("average", "mean"):
        found[-1] |= sum(label in row.lower() for row in rows.values()) == 1
    if not rest and label[0].isalpha() and table.shape[1] > 2 and len(rows) > 1:
        found[-1] |= lines[-2] < lines[-1] - 1  # a remark below an empty line
    if found.any() and not given.totals:
        raise ValueError(
            f"line {lines[found][0]} looks like a total or a note; pass totals=True to leave out "
            "such rows, or totals=False to keep them"
        )
    return found


def _sums(stated: np.ndarray, parts: np.ndarray) -> float:
    """The share of the ``stated`` numbers that are sums of several ``parts``."""
    is_sum = np.isclose(stated, parts.sum(0), 1e-3, 0) & (np.count_nonzero(parts, 0) > 1)
    return is_sum[stated != 0].mean() if stated.any() else 0
