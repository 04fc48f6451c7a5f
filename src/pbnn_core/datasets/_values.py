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
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[:.\d]*(?:Z|[+-][\d:]+)?)?")


def tidy(cell: str) -> str:
    """One spelling for text that looks the same: composed accents, and ordinary spaces."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u2009\u202f]", " ", cell))
    return cell.strip()


def _is_value(cell: str) -> bool:
    return cell.lower() not in BLANKS and cell.lower() not in TOTALS


def _bare(cell: str) -> str:
    """Without a currency or percent sign, and with a plain minus in front."""
    if cell.isascii() and cell.removeprefix("-")[:1].isdigit() and cell[-1].isdigit():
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


def _as_day(written: str, order: str, first_year: int) -> datetime.datetime | None:
    parts = re.findall(r"\d+", written)
    if month := re.search(_MONTH, written.lower()):
        parts, order = [_MONTHS.index(month[0]) + 1, *parts], "mdy"
    elif re.search(r"\d{4}[-/.]", written):
        order = "ymd"
    if re.fullmatch(_DAY, written):
        year, number, day = (int(parts[order.index(part)]) for part in "ymd")
        year = year if year > 99 else first_year + (year - first_year) % 100
        with contextlib.suppress(ValueError):
            return datetime.datetime(year, number, day)
    return None


class Column:
    """Text cells by line. Each distinct one is read once, at the line that first has it."""

    def __init__(self, raw: pd.Series, kind: str | None, given: Any) -> None:
        self.name, self.given = str(raw.name), given
        self.advice = f". To keep the column as text, pass text=[{self.name!r}]"
        self.advice = given.advice.get(self.name, self.advice)
        self.codes, distinct = pd.factorize(raw.to_numpy())
        cells = list(map(str.strip if "".join(distinct).isascii() else tidy, distinct))
        first_lines = raw.index[np.diff(np.maximum.accumulate(self.codes), prepend=-1) > 0]
        self.cells = pd.Series(cells, first_lines, object)
        self.filled = self.cells[~self.cells.isin(["", *given.missing])]
        self.kind = kind or self._kind()
        if self.kind != "text":
            cells = self.filled.tolist()  # testing the length first is much faster
            self.filled = self.filled[np.array([len(c) > 11 or _is_value(c) for c in cells], bool)]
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
            where = f"line {line} has {cell!r} in column {self.name!r}"
            raise ValueError(f"{where}, {reason}{self.advice}")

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

    def dates(self, usual: str | None, years: list[int] | None) -> tuple[pd.Series, str | None]:
        """The values, and their order if it is open.

        ``usual`` is the order of an earlier table, and ``years`` are its first and last.
        """
        cells = self.filled.tolist()
        if cells and _ISO.fullmatch(cells[0]) and len(set(map(len, cells))) == 1:
            iso = pd.to_datetime(self.filled, format="ISO8601", errors="coerce", utc=True)
            if not iso.hasnans:
                return iso.dt.tz_localize(None), None
        # Days and times of day recur, even where no two cells are the same.
        written = [cell[: cell.find(":") - 2] if ":" in cell else cell for cell in cells]
        day_of, days = pd.factorize(np.array(written, object))
        clock_of, clocks = pd.factorize(np.fromiter(map(str.removeprefix, cells, written), object))

        def in_order(order: str, first_year: int = 1940) -> pd.DatetimeIndex:
            first_year = self.given.first_year or first_year
            return pd.DatetimeIndex([_as_day(d, order, first_year) for d in days], dtype="M8[us]")

        is_open, order = np.array([bool(_NUMERALS.match(day)) for day in days], bool)[day_of], None
        if is_open.any():
            order = self._order({o: in_order(o) for o in ("dmy", "mdy", "ymd")}, usual, is_open)
        # pandas would take GMT+2 to be two hours behind, and does not know P.M.
        text = re.sub(r"(GMT|UTC)(?=[+-])|\.(?!\d)", "", "\0".join(clocks))
        times = ["1970-01-01 " + clock.lstrip("T ") for clock in text.split("\0")]
        in_utc = pd.to_datetime(times, format="mixed", errors="coerce", utc=True).tz_localize(None)
        early, late = in_order(order or "dmy", 1930), in_order(order or "dmy", 1969)
        self._refuse(np.isnat(early)[day_of] | np.isnat(in_utc)[clock_of])
        if (is_disputed := early != late).any():  # programs disagree on the years 30 to 68
            known, disputed = [*early.year[~is_disputed], *(years or [])], early.year[is_disputed]
            before = min(known, default=np.inf) - disputed.max()
            after = 100 + disputed.min() - max(known, default=-np.inf)
            if after + 10 < before and disputed.max() < 1940:
                early = late
            elif not before + 10 < after:
                reason = "whose century is unclear; pass first_year=1930 or first_year=1969"
                self._refuse(is_disputed[day_of], f"{reason}, the earliest that it may stand for")
        values = early[day_of] + (in_utc - np.datetime64(0, "s"))[clock_of]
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
        is_scattered = all(spans["ymd"] < spans[order] for order in fitting)
        is_monthly = (days["ymd"].is_month_start | days["ymd"].is_month_end).all()
        is_unclear = may_be_ymd and not year_first and (is_scattered or is_monthly)
        is_unclear |= len(fitting) == 2 and not days["dmy"].equals(days["mdy"])
        if usual and fitting:  # a single odd date may be a slip, and must not turn the others round
            unfit = days[usual].isna()
            is_unclear |= unfit.sum() < 2 and (days[usual] != days[fitting[0]])[~unfit].any()
        is_unclear |= bool(_VERSION.fullmatch(cell)) and fitting != ["dmy"]
        if day_first is None and is_unclear:
            choices = [f"day_first={order == 'dmy'}" for order in fitting]
            choices += ["year_first=True"] * may_be_ymd
            advice = f"pass {' or '.join(choices)}" if choices else "correct it"
            self._refuse(is_open, f"where the order of day, month and year is unclear; {advice}")
        if usual and fitting and day_first is None:
            note = (
                f"line {line} has {cell!r}; the file shows another order of dates than training's"
            )
            self.given.notes.append(note)
        return min(orders, key=lambda order: days[order].isna().sum())
