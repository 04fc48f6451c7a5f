"""From a column of text cells to numbers, dates or text."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

#: These mean "missing" in a column of numbers or dates. Among text they are text: NA is Namibia.
BLANKS = {"", "na", "n/a", "n.a.", "#n/a", "nan", "<na>", "null", "none", "--", *"?-–—."}
#: The label of a row of totals, which may stand in a column of years or dates too.
TOTALS = {"total", "total:", "totals", "grand total", "subtotal", "sum", "summe", "gesamt"}
_CODE, _VERSION = re.compile(r"0+[1-9]\d*|\d{19,}"), re.compile(r"(\d\.\d\d?|\d\d\.\d)\.\d\d")
_NO_VALUES = BLANKS | TOTALS
_SPELLINGS = str.maketrans("−–－．，０１２３４５６７８９", "---.,0123456789")
_UNIT = re.compile(r"\s*([$€£¥₹%]|\b(?:USD|EUR|GBP|CHF)\b)\s*")
_NUMBER = {
    point: re.compile(
        rf"(?a)[+-]?(?:(?:\d+|[1-9]\d?\d?(?:(?:[{group} '’]\d\d\d)+|(?:,\d\d)+[{group}]\d\d\d))"
        rf"(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH, _NTH, _YEAR = f"(?:{'|'.join(_MONTHS)})", r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d\d){1,2}"
_NUMERALS = re.compile(rf"\d\d?([-/.])\d\d?\1{_YEAR}")  # the only form whose order is open
_DAY = (
    rf"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?:{_NUMERALS.pattern}"
    rf"|\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_NTH}[-/ ]?{_MONTH}[a-z]*\.?,?[-/ ]?{_YEAR}"
    rf"|{_MONTH}[a-z]*\.?[- ]{_NTH},?[- ]{_YEAR})[ ,T]*"
)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]\.?m\.?)? ?(?:Z|UTC|GMT)?(?:[+-][\d:]+)?"


def tidy(cell: str) -> str:
    """One spelling for text that looks the same: composed accents, and ordinary spaces."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u2009\u202f]", " ", cell))
    return cell.strip()


def _bare(cell: str) -> str:
    """Without a currency or percent sign, and with a plain minus in front."""
    if cell.isascii() and cell[:1].isdigit() and cell[-1].isdigit():
        return cell
    return re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", _UNIT.sub("", cell.translate(_SPELLINGS)))


def decimal_marks(cell: str) -> str:
    """The decimal marks under which the cell is a number."""
    bare = _bare(cell)
    return "".join(point for point in ".," if _NUMBER[point].fullmatch(bare))


def as_number(cell: str, point: str = "") -> float:
    point = point or decimal_marks(cell)[0]
    bare = re.sub("[. '’]" if point == "," else "[, '’]", "", _bare(cell)).replace(",", ".")
    number = int(bare) if bare.lstrip("+-").isdigit() else float(bare)
    return number / 100 if "%" in cell else number


def kind_of(cells: Sequence[str]) -> str:
    """What half of the cells hold, or else ``"text"``. A bound such as <5 counts as a number."""
    filled = [cell for cell in map(str.strip, cells) if cell.lower() not in BLANKS]
    numbers = [cell for cell in filled if decimal_marks(cell.lstrip("<>≤≥= "))]
    if 2 * len(numbers) >= len(filled) and any(map(decimal_marks, numbers)):
        return "number"
    dates = [cell for cell in filled if re.fullmatch(f"{_DAY}(?:{_CLOCK})?", cell)]
    return "date" if dates and 2 * len(dates) >= len(filled) else "text"


def _as_day(written: str, order: str) -> datetime.datetime | None:
    parts = re.findall(r"\d+", written)
    if month := re.search(_MONTH, written.lower()):
        parts, order = [_MONTHS.index(month[0]) + 1, *parts], "mdy"
    elif re.search(r"\d{4}[-/.]", written):
        order = "ymd"
    if re.fullmatch(_DAY, written):
        year, number, day = (int(parts[order.index(part)]) for part in "ymd")
        with contextlib.suppress(ValueError):
            return datetime.datetime(year if year > 99 else 1940 + (year + 60) % 100, number, day)
    return None


class Column:
    """Text cells by line. Each distinct one is read once, at the line that first has it."""

    def __init__(self, raw: pd.Series, kind: str | None, given: Any) -> None:
        self.name, self.given = str(raw.name), given
        self.codes, distinct = pd.factorize(raw.to_numpy())
        cells = list(map(str.strip if "".join(distinct).isascii() else tidy, distinct))
        first_lines = raw.index[np.diff(np.maximum.accumulate(self.codes), prepend=-1) > 0]
        self.cells = pd.Series(cells, first_lines, object)
        self.filled = self.cells[~self.cells.isin(["", *given.missing])]
        self.kind = kind or self._kind()
        if self.kind != "text":
            self.filled = self.filled[[c.lower() not in _NO_VALUES for c in self.filled.tolist()]]
        self.marks = [*map(decimal_marks, self.filled)] if self.kind == "number" else []

    def by_line(self, values: pd.Series) -> pd.Series:
        """A value for each line, from those of ``filled``."""
        return values.reindex(self.cells.index).take(self.codes).reset_index(drop=True)

    def _refuse(self, wrong: Any, reason: str = "") -> None:
        for line, cell in self.filled[wrong].items():
            reason = reason or (
                f"where a {self.kind} is expected. Correct it, remove a row of units, or pass "
                f"missing=[{cell!r}] to read it as blank"
            )
            raise ValueError(
                f"line {line} has {cell!r} in column {self.name!r}, {reason}. To keep the column "
                f"as text, pass text=[{self.name!r}]"
            )

    def _kind(self) -> str:
        no_values = [*BLANKS, *map(str.upper, BLANKS), "NaN", "None", *self.given.missing]
        codes = self.codes[~self.cells.isin(no_values).to_numpy()[self.codes]]
        sample = self.cells.iloc[codes[:: len(codes) // 200 + 1]].tolist()
        kind = kind_of(sample) if sample else "number"
        if len({re.sub(r"^-?[\d.,]+ (?=\D+$)", "", c) for c in sample}) == 1 < len(set(sample)) - 1:
            self._refuse(slice(None), "a number with a unit; move the unit to the header")
        if kind != "number" or re.search("[.,]", "".join(sample)):
            return kind
        # A number would not give an identifier or a postcode back, but one stray 07 is neither.
        is_code = [bool(_CODE.fullmatch(cell)) for cell in self.filled]
        are_rare = 10 * sum(bool(_CODE.fullmatch(cell)) for cell in sample) < len(sample)
        if are_rare and min(map(len, sample)) < max(map(len, sample)) < 18:
            self._refuse(is_code, "a code among numbers; correct it")
        return "text" if any(is_code) else kind

    def numbers(self, decimal: str | None) -> pd.Series:
        """``decimal`` is the mark that the rest of the table suggests, if any."""
        self._refuse([not marks for marks in self.marks])
        point = self.given.decimal or next((m for m in self.marks if len(m) == 1), decimal)
        if not point:
            reason = "whose mark may be for decimals or thousands; pass decimal='.' or decimal=','"
            self._refuse(self.filled.str.contains("[.,]"), reason)
        point = point or "."
        self._refuse([point not in m for m in self.marks], f"but the decimal mark is {point!r}")
        units = self.filled.str.extract(_UNIT, expand=False)
        units = units.fillna("") if "%" in set(units) else units  # $ is often on some rows only
        self._refuse(pd.factorize(units)[0] > 0, "in another unit than the cells above it")
        return pd.to_numeric(self.filled.apply(as_number, point=point))

    def dates(self, usual: str | None) -> tuple[pd.Series, str | None]:
        """The values, and their order if it is open. ``usual`` is that of an earlier table."""
        # Days and times of day recur, even where no two cells are the same.
        cells = self.filled.tolist()
        written = [cell[: cell.find(":") - 2] if ":" in cell else cell for cell in cells]
        day_of, days = pd.factorize(np.array(written, object))
        clock_of, clocks = pd.factorize(np.fromiter(map(str.removeprefix, cells, written), object))

        def in_order(order: str) -> pd.DatetimeIndex:
            return pd.DatetimeIndex([_as_day(day, order) for day in days], dtype="M8[us]")

        is_open, order = np.array([bool(_NUMERALS.match(day)) for day in days], bool)[day_of], None
        if is_open.any():
            order = self._order({o: in_order(o) for o in ("dmy", "mdy", "ymd")}, usual, is_open)
        # pandas would take GMT+2 to be two hours behind, and does not know P.M.
        text = re.sub(r"(GMT|UTC)(?=[+-])|\.(?!\d)", "", "\0".join(clocks))
        times = ["1970-01-01 " + clock.lstrip("T ") for clock in text.split("\0")]
        in_utc = pd.to_datetime(times, format="mixed", errors="coerce", utc=True).tz_localize(None)
        dated = in_order(order or "dmy")
        values = dated[day_of] + (in_utc - np.datetime64(0, "s"))[clock_of]
        self._refuse(values.isna())
        for day, year in zip(days, dated.year, strict=True):
            if not 1969 <= year < 2030 and str(year) not in day:  # where programs disagree
                self.given.notes.append(f"{day!r} is read as in {year}; write four digits")
                break
        return pd.Series(values, self.filled.index), order

    def _order(self, days: dict[str, Any], usual: str | None, is_open: np.ndarray) -> str:
        """The order that fits the ``days``. If none does, the nearest, to show the odd cell."""
        day_first, year_first = self.given.day_first, self.given.year_first
        orders = {True: ["dmy"], False: ["mdy"], None: ["dmy", "mdy"]}[day_first]
        fitting = [order for order in orders if not days[order].hasnans]
        may_be_ymd = not days["ymd"].hasnans and year_first is not False
        if may_be_ymd and (year_first or (usual == "ymd" and day_first is None)):
            return "ymd"
        if usual in fitting:
            return usual
        line, cell = next(iter(self.filled[is_open].items()))
        # Read the wrong way round, days of the month become years, and the dates scatter.
        spans = {order: days[order].max() - days[order].min() for order in days}
        is_unclear = may_be_ymd and not year_first and all(spans["ymd"] < spans[o] for o in fitting)
        is_unclear |= len(fitting) == 2 and not days["dmy"].equals(days["mdy"])
        if day_first is None and (is_unclear or _VERSION.fullmatch(cell)):
            advice = "pass day_first=True or False" + ", or year_first=True" * may_be_ymd
            self._refuse(is_open, f"where the order of day, month and year is unclear; {advice}")
        if usual and fitting:
            self.given.notes.append(f"line {line} has {cell!r}, in another order than in training")
        return min(orders, key=lambda order: days[order].isna().sum())
