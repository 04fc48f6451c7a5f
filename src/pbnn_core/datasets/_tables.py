"""Reading a table as people really save it."""

import csv
import inspect
import io
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from statistics import mode
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pbnn_core import _checks
from pbnn_core.datasets._layout import END, GAP, Cell, Rows, read_rows, split_header
from pbnn_core.datasets._values import BLANKS, TOTALS, Column, decimal_marks, kind_of, tidy

#: How a table was read, as plain data. A later table is read like it, unless it shows otherwise.
Conventions = Mapping[str, Any]
# Before pandas 3.1 the default conversion could be wrong in the last digit.
_EXACT: Any = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}
_LAYOUT: Any = {"sep": GAP, "lineterminator": END, "quoting": csv.QUOTE_NONE}
_TOTAL = re.compile(r"\b(?:sub-?)?totals?\b")


class Reading(NamedTuple):
    table: pd.DataFrame
    conventions: Conventions
    #: It gives the same rows and columns, with each cell as it was typed.
    as_typed: Callable[[], pd.DataFrame]


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: bool | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    year_first: bool | None = None,
    first_year: int | None = None,
    totals: bool | None = None,
    encoding: str | None = None,
    missing: Collection[str] = (),
    text: Collection[str] = (),
    max_bytes: int = 200_000_000,
) -> pd.DataFrame:
    """Read CSV, TSV, whitespace-separated text or xlsx into columns of numbers, dates and text.

    The layout is detected. Titles above the header, dashes right below it, empty rows and empty
    unnamed columns are skipped. Thousands separators and currency signs are dropped, and ``5%`` is
    0.05. Whole numbers with leading zeros stay text. Times with a zone become UTC. Where a file can
    be read in two ways, or a cell does not fit its column, a ``ValueError`` names the line and the
    option that settles it.

    Args:
        path: The file. Its content decides the format, not its name.
        sheet: A sheet's name or position, if several hold tables.
        header: Whether the table's first row holds names. Without one they are ``column_1``, ....
        sep: The separator; ``" "`` stands for any run of spaces and tabs.
        decimal: ``"."`` or ``","``. A lone ``1.234`` is taken as a decimal unless the file's
            separator is a semicolon or another column has decimal commas.
        day_first: Whether ``01/02/2024`` is in February.
        year_first: Whether ``23-01-05`` is in 2023.
        first_year: The earliest year that two digits may stand for. By default they run from 1969
            to 2029, and 30 to 68 are refused unless the column's other years show their century.
        totals: Whether to leave out rows that look like totals. By default they are left out,
            with a warning, if each says so and adds up, and are refused otherwise.
        encoding: UTF-8, UTF-16 and UTF-32 are detected, and Windows-1252 if its words look
            Western European; name any other.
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
    return read_like({}, **locals()).table


def read_like(
    earlier: Conventions,
    path: str | os.PathLike[str],
    advice: Mapping[str, str] | None = None,
    **options: Any,
) -> Reading:
    """:func:`read_table`, with an earlier table's conventions.

    ``advice`` is what to suggest in place of ``text=``, for columns that are of no use as text.
    """
    inherited = dict(earlier.get("options", {}))
    hints = {"earlier_encoding": inherited.pop("encoding", None), "notes": []}
    hints |= {"earlier_sheet": earlier.get("sheet"), "advice": advice or {}}
    inherited["first_year"] = earlier.get("first_year")
    bound = inspect.signature(read_table).bind(Path(path), **inherited | options)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments, **hints)
    if given.first_year is not None:
        _checks.count("first_year", given.first_year, minimum=1000)
    _checks.one_of("decimal", given.decimal, (None, ".", ","))
    if given.sep is not None and len(given.sep) != 1:
        raise ValueError(f"sep must be one character, got {given.sep!r}")
    given.text, given.missing = _tidied(given.text), _tidied(given.missing)
    given.missing.update(earlier.get("missing", ()))
    try:
        table, conventions, as_typed = _read(given, earlier)
    except ValueError as error:
        raise ValueError(f"{given.path.name}: {error}") from None
    for note in given.notes:
        warnings.warn(f"{given.path.name}: {note}", stacklevel=3)
    kept = {name: getattr(given, name) for name in ("header", "sep", "totals", "encoding")}
    told = {"options": kept, "missing": sorted(given.missing), "first_year": given.first_year}
    return Reading(table, {**conventions, **told}, as_typed)


def _tidied(values: Collection[str]) -> set[str]:
    return {tidy(str(value)) for value in ([values] if isinstance(values, str) else values)}


def _read(given: Any, earlier: Conventions) -> Reading:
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
    table, orders, years = raw.reset_index(drop=True), {}, {}
    for column in columns:
        if column.kind == "date":
            usual = [earlier.get(key, {}).get(column.name) for key in ("orders", "years")]
            values, orders[column.name] = column.dates(*usual)
            years[column.name] = [values.min().year, values.max().year] if len(values) else []
        elif column.kind == "number":
            values = column.numbers(decimal or (None if sep == ";" or has_commas else "."))
        else:
            values = column.filled.infer_objects()
        table[column.name] = column.by_line(values)
    kept = slice(None) if given.totals is False else ~_totals(table, rows, columns, given)
    table = table[kept].reset_index(drop=True)
    blank = table.columns[table.isna().all()]
    table = table.drop(columns=blank.difference(header))
    found = {column.name: column.kind for column in columns} | dict.fromkeys(blank)
    held = {name: found.get(name, "number") for name in table.columns}
    conventions = {"kinds": held, "orders": orders, "years": years, "decimal": decimal, "sep": sep}
    return Reading(table, conventions, partial(_as_typed, rows, names, kept, list(held)))


def _as_typed(rows: Rows, names: list[str], kept: Any, columns: list[str]) -> pd.DataFrame:
    cells: list[list[Any]]
    if rows.cells:
        cells = [list(map(Cell.of, rows.cells[line])) for line in rows.lines]
    else:
        cells = [row.split(GAP) for row in rows.head()]
    table = pd.DataFrame(cells, dtype=object).reindex(columns=range(len(names)))
    return table.set_axis(names, axis=1).loc[kept, columns].reset_index(drop=True)


def _parse(rows: Rows, names: list[str], kinds: Any, given: Any) -> tuple[pd.DataFrame, set[str]]:
    """Text indexed by line, and the decimal marks that the first rows prove.

    For speed, pandas converts the columns that start with numbers, where it cannot go wrong.
    """
    content = rows.content
    head = [row.split(GAP) for row in rows.head(min(4 + 2000 // len(names), 200))]
    numbers, marks = {}, set()
    for name, *cells in zip(names, *head, strict=True):
        if (kinds.get(name) or kind_of(cells)) == "number":
            numbers[name] = "".join(cells)
            marks |= {given.decimal or decimal_marks(cell.strip()) for cell in cells} & {".", ","}
    point = min(marks) if len(marks) == 1 else END  # which leaves decimals as text
    plain = [name for name in numbers if point in numbers[name]]
    if len(plain) < len(numbers) and not re.search(rb"0(?<![!-~]0)\d+(?![!-~])", content):
        plain = list(numbers)  # no cell is a code, whose zeros pandas would drop
    for converted in (plain, []):
        table = pd.read_csv(
            io.BytesIO(content),
            dtype=dict.fromkeys(set(names) - set(converted), object),
            names=names,
            decimal=point,
            na_values=dict.fromkeys(converted, ["NA", "NaN", *BLANKS, *given.missing]),
            keep_default_na=False,
            skipinitialspace=b" " in content,
            low_memory=False,
            **_LAYOUT | _EXACT,
        ).copy()  # which joins like columns
        values = table[converted].to_numpy()
        if values.dtype.kind in "if" and not (abs(values) >= 1e18).any():  # inf, or a long code
            break
    return table.set_axis(rows.lines), marks


def _totals(table: pd.DataFrame, rows: Rows, columns: list[Column], given: Any) -> np.ndarray:
    """The rows to leave out: those that ``totals=True`` allows, or that are labelled and add up."""
    lines, values = rows.lines, table.select_dtypes("number").to_numpy(float, na_value=0)
    found, named = np.zeros((2, len(lines)), bool)
    for column in columns:
        if column.kind != "text" and len(column.filled) == len(column.cells):
            continue
        words = "".join(column.cells.tolist()).lower()
        if "total" in words or "sum" in words or "gesamt" in words:
            labels = column.cells.str.lower().str.rstrip(":")
            found |= labels.isin(TOTALS).to_numpy()[column.codes]
            named |= labels.str.contains(_TOTAL).to_numpy()[column.codes]
    named |= found
    if named.any() and (parts := _parts(values, named)).max() > 1:
        if parts.all() or parts[~found[named]].any():  # and not a name such as Total Recall
            found = named
        if parts.all() and not given.totals:
            listed = ", ".join(map(str, lines[named][:20])) + ", ..." * (len(parts) > 20)
            given.notes.append(f"totals are left out (line {listed}); pass totals=False to keep")
            return found
    label, *rest = rows.last().strip().lower().split(GAP)
    if len(lines) > (3 if table.iloc[-1:, 0].hasnans else 5):  # fewer may add up by chance
        sums = values[:-1].sum(0) * (np.count_nonzero(values[:-1], 0) > 1)
        found[-1] |= _agreement(values[-1], sums, 1e-3) > 0.5
    if label in ("average", "mean"):
        found[-1] |= sum(label in row.lower() for row in rows.head()) == 1
    if not rest and label[0].isalpha() and table.shape[1] > 2 and len(lines) > 1:
        found[-1] |= lines[-2] < lines[-1] - 1  # a remark below an empty line
    if found.any() and not given.totals:
        raise ValueError(
            f"line {lines[found][0]} looks like a total or a note; pass totals=True to leave out "
            "such rows, or totals=False to keep them"
        )
    return found


def _parts(values: np.ndarray, named: np.ndarray) -> np.ndarray:
    """How many other rows each ``named`` one sums: all, or the run above or below it, or none."""
    data = values[~named]
    running = np.vstack([np.zeros(values.shape[1]), data.cumsum(0)])
    at = np.cumsum(~named)[named]  # the number of data rows above each
    edges = np.concatenate([[0], at, [len(data)]])
    # An exact grand total leaves no room for data among them, however the subtotals are nested.
    counts = np.full(len(at), int((_agreement(values[named], running[-1], 1e-9) >= 0.5).any()))
    for start, end in ((edges[:-2], at), (at, edges[2:]), (0, len(data))):
        adds_up = _agreement(values[named], running[end] - running[start], 1e-3) >= 0.5
        counts = np.maximum(counts, adds_up * (end - start))
    return counts


def _agreement(stated: np.ndarray, sums: np.ndarray, tolerance: float) -> Any:
    """The share of each row's ``stated`` numbers that are those ``sums``."""
    agrees = np.isclose(stated, sums, tolerance, 0) & (stated != 0)
    return agrees.sum(-1) / np.maximum(np.count_nonzero(stated, -1), 1)
