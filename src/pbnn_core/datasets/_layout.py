"""From a file to the names of its columns and its rows of data."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import mode
from typing import Any
from xml.etree.ElementTree import ParseError

import chardet
import numpy as np

from pbnn_core.datasets._values import BLANKS, as_number, decimal_marks, kind_of, tidy

GAP, END = "\x1f", "\x1e"  # ASCII's separators of cells and of rows
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
#: Signs and punctuation where Western text has them. They are no evidence of another language.
_SIGNS = re.compile(r"(?<!\w)(?:[£€¥§©±½](?![^\W\d])|[°µ“‘–—])|[²³®™°º”—\xa0](?![^\W\d])|’")
#: What other code pages tend to become: any other sign, a capital inside a word, or a rare letter.
_ODD = re.compile(r"[^\0-\x7fÀ-ÖØ-öø-ÿœŒ]|[a-zß-ÿ][À-Þ]|[ðþýÐÞÝ]")


@dataclass
class Rows:
    """The rows that are not empty. They stay one piece of text, which is faster than many."""

    #: Each row is its unquoted cells, joined by ``GAP`` and followed by ``END``.
    content: bytes
    #: The line on which each starts.
    lines: np.ndarray
    #: A workbook's own cells, by line.
    cells: dict[int, list[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Iterable[tuple[int, str]]) -> "Rows":
        filled = {line: row for line, row in rows if row.strip()}  # GAP counts as white space
        return cls(END.join([*filled.values(), ""]).encode(), np.fromiter(filled, int))

    def head(self, count: int = -1) -> list[str]:
        return [row.decode() for row in self.content.split(END.encode(), count)[:-1]]

    def last(self) -> str:
        return self.content[self.content.rfind(END.encode(), 0, -1) + 1 : -1].decode()


def read_rows(given: Any) -> tuple[Rows, str]:
    """A file's rows and its separator. ``given`` has the arguments of ``read_table``."""
    if (size := given.path.stat().st_size) > given.max_bytes:
        raise ValueError(f"it has {size:,} bytes, over max_bytes={given.max_bytes:,}")
    content = given.path.read_bytes().removesuffix(b"\x1a")  # DOS ends a file with it
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("this is an old .xls or a password-protected file; save it as .xlsx")
    if content.startswith(b"PK\x03\x04"):
        return _read_workbook(io.BytesIO(content), given), "\t"
    encoding = given.encoding or _encoding(content, given)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().replace("\ufeff", "")
    except (UnicodeError, LookupError):
        raise ValueError(f"this is not text in {encoding}; pass its encoding=") from None
    for control in filter(text.__contains__, "\0" + GAP + END):
        line = text.count("\n", 0, text.index(control)) + 1
        raise ValueError(f"line {line} has {control!r}, not text; remove it, or pass encoding=")
    hint = re.match(r'"?sep=(.)"?(?=\n)', text)  # Excel's first line
    sep = given.sep or (hint[1] if hint else _separator(text))
    return _split(text[hint.end() :] if hint else text, sep), sep


def _encoding(content: bytes, given: Any) -> str:
    """Unicode proves itself. Windows-1252 does not, so no other code page may fit far better."""
    if content.isascii() and b"\0" not in content:
        return "ascii"
    limits: dict[str, Any] = {"include_encodings": [*_UNICODE, "cp1252"]}
    found = chardet.detect(content, max_bytes=len(content) + 1, **limits)["encoding"] or "UTF-8"
    if found != "Windows-1252" or given.earlier_encoding:
        return given.earlier_encoding if found == "Windows-1252" else found
    western = _SIGNS.sub(" ", content.decode("cp1252", "surrogateescape"))
    words = [
        word for word in dict.fromkeys(re.findall(r"[^\0-@|]+", western)) if not word.isascii()
    ]
    if not words:
        return found
    sample = " ".join(words[:1000]).encode("cp1252", "surrogateescape")
    guesses = chardet.detect_all(sample, ignore_threshold=True)
    scores = {g["encoding"]: g["confidence"] for g in guesses if g["encoding"]}
    readings = {name: sample.decode(name, "replace").split(" ") for name in scores}
    ours = max((scores[name] for name in scores if readings[name] == words[:1000]), default=0)
    odds = 1 if _ODD.search(" ".join(words)) else 4  # it is by far the commonest code page
    if scores and odds * ours < scores[rival := max(scores, key=scores.__getitem__)]:
        raise ValueError(
            f"it is not Unicode, and has {words[0]!r} if you pass encoding='cp1252', but "
            f"{readings[rival][0]!r} if you pass encoding={rival!r}; or save it as UTF-8"
        )
    given.notes.append(f"it is read as {found}, with {words[0]!r}; for another, pass encoding=")
    return found


def _split(text: str, sep: str) -> Rows:
    if sep == " ":
        text = "\n".join(line.strip() for line in text.replace("\t", " ").split("\n"))
    elif rows := _split_quickly(text, sep):
        return rows
    elif '" ' in text:  # only a strict reader notices an unclosed quote, but it allows no padding
        text = re.sub(rf'(?m)"(?<=[^{re.escape(sep)}\s"]") +(?={re.escape(sep)}|$)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=sep, skipinitialspace=True, strict=True)
    found, line = {}, 1
    try:
        for cells in reader:
            found[line], line = GAP.join(cells), reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a quote that is out of place ({error})") from None
    return Rows.of(found.items())


def _split_quickly(text: str, sep: str) -> Rows | None:
    """With no loop over the rows, if each is one line, and quotes only enclose whole cells."""
    text = text.rstrip("\n") + "\n"
    parts = text.split('"')
    outside = '"'.join(parts[::2]).replace(sep, GAP).replace("\n", END)  # a " for each quotation
    if len(parts) % 2 == 0 or re.search(f'"(?:(?<=[^"{GAP}{END}]")|[^"{GAP}{END}])', outside):
        return None
    first, *others = outside.split('"')
    parts[::2] = [first, *(part or '"' for part in others)]  # a quote in a quotation is doubled
    if "\n" in (text := "".join(parts)):
        return None
    content = text.encode()
    if re.search(f"{END}[^!-~{END}]*{END}".encode(), END.encode() + content):  # an empty row
        return Rows.of(enumerate(text.split(END), 1))
    return Rows(content, 1 + np.arange(content.count(END.encode())))


def _separator(text: str) -> str:
    """The one that cuts the most lines into equally many cells; the rarer character on a tie."""
    lines = [line.strip(" ") for line in text[:100_000].split("\n")[:200]]
    agreeing, numeric = {}, {}
    for sep in "\t;|, ":
        rows = list(filter(any, csv.reader(lines, delimiter=sep, skipinitialspace=True)))[::-1]
        if rows and (width := mode(map(len, rows))) > 1:
            agreeing[sep] = sum(len(cells) == width for cells in rows)
            numeric[sep] = np.mean([kind_of([c]) == "number" for row in rows[:9] for c in row[:20]])
    if agreeing.keys() - {" ", ","} or numeric.get(" ", 0) <= numeric.get(",", 0):
        agreeing.pop(" ", None)  # these are spaces inside text
    return max(agreeing, key=lambda sep: agreeing[sep] + (sep == " ") / 2, default="\t")


def _read_workbook(file: io.BytesIO, given: Any) -> Rows:
    from openpyxl import load_workbook

    def read(name: str) -> Rows:
        values[name].reset_dimensions()  # some programs write a wrong size
        formulas[name].reset_dimensions()
        cells = dict(enumerate(map(list, values[name].rows), 1))
        pairs = zip(cells.values(), formulas[name].values, strict=True)
        texts = [list(map(_as_text, *pair)) for pair in pairs]
        width = max(map(len, texts), default=0)
        rows = Rows.of(enumerate((GAP.join(row + [""] * (width - len(row))) for row in texts), 1))
        return Rows(rows.content, rows.lines, cells)

    sheet, limit = given.sheet, given.max_bytes
    try:
        if (size := sum(item.file_size for item in zipfile.ZipFile(file).infolist())) > limit:
            raise ValueError(f"it unpacks to {size:,} bytes, over max_bytes={limit:,}")
        values, formulas = (load_workbook(file, True, data_only=only) for only in (True, False))
        names = [page.title for page in values.worksheets]
        sheets = {name: read(name) for i, name in enumerate(names) if sheet in (None, name, i)}
    except (zipfile.BadZipFile, KeyError, ParseError, OSError) as error:
        raise ValueError(f"this is not a whole .xlsx workbook ({error})") from None
    if not sheets:
        raise ValueError(f"sheet must be one of {names}, got {sheet!r}")
    # A cover or a page of notes is a single column of text.
    wide = [n for n, rows in sheets.items() if sum(GAP in r.strip() for r in rows.head()) > 1]
    tables = wide or [name for name in sheets if sheets[name].content]
    tables = [name for name in tables if name == given.earlier_sheet] or tables
    if len(tables) > 1:
        raise ValueError(
            f"it has tables on the sheets {tables}; choose one with sheet=, or save it alone"
        )
    return sheets[tables[0]] if tables else Rows.of([])


class Cell(str):
    """A workbook's cell as it would be typed, with the value and the format that it holds."""

    value: Any
    number_format: str

    @classmethod
    def of(cls, cell: Any) -> "Cell | None":
        if (value := cell.value) is None:
            return None
        text, form = str(value), cell.number_format
        if isinstance(value, datetime.datetime):
            text = text.removesuffix(" 00:00:00")
        elif cell.data_type == "n" and form.endswith("%"):
            text = f"{100 * value:.15g}%"
        elif cell.data_type == "n" and not form.strip("0"):
            text = text.zfill(len(form))
        self = cls(text)
        self.value, self.number_format = value, form
        return self


def _as_text(cell: Any, formula: Any) -> str:
    if cell.value is None and formula is not None and cell.data_type != "str":
        raise ValueError(
            f"line {cell.row} has the formula {formula} but not its result; open the workbook in "
            "a spreadsheet program and save it again"
        )
    if isinstance(cell.value, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell.value)):
        return f"{cell.value}0"  # so that its point cannot be taken to mark thousands
    return "" if cell.value is None else str(cell.value)


def split_header(rows: Rows, header: bool | None) -> tuple[list[str], Rows]:
    """The header's cells, which are blank if there is none, and the rows of data, equally wide."""
    if not rows.content:
        raise ValueError("it is empty")
    size = min(4 + 2000 // len(rows.last().split(GAP)), 200)  # fewer if they are wide
    head = [list(map(tidy, row.split(GAP))) for row in rows.head(40 + size)]
    width = mode(map(len, reversed(head)))
    sample = [cells for cells in head if len(cells) == width]
    columns = list(zip(*sample[len(sample) // 2 :][:size], strict=True))
    kinds = {i: kind_of(column) for i, column in enumerate(columns) if any(column)}
    start = _skip_titles(head, kinds, width)
    top, first = rows.lines[start], head[start]
    if header is None:
        below = [cells for cells in head[start + 1 :] if len(cells) == len(first)]
        header = _is_header(top, first, below, kinds)
        if not header and start and len(head[start - 1]) < len(first) == 2:
            raise ValueError(
                f"line {top} has two cells below one. For one column with decimal commas pass "
                "sep=';'; for two columns under a title pass header=False"
            )
    if header and width > 1 and head[start + 1 :] and not "".join(head[start + 1]).strip("-–—="):
        start += 1  # an underline, or dashes for units
    content = rows.content.split(END.encode(), start + header)[-1]
    rows = Rows(content, rows.lines[start + header :], rows.cells)
    if not content:
        raise ValueError("it has a header but no rows")

    names = first if header else [""] * width
    heading, width = GAP.join(names), len(names)
    outline = content.translate(None, bytes(set(range(256)) - {ord(GAP), ord(END)})).decode()
    is_even = outline == (GAP * (width - 1) + END) * len(rows.lines)
    if is_even and not (header and f"{heading}{END}".encode() in content):
        return names, rows
    evened = []
    for line, row in zip(rows.lines, rows.head(), strict=True):
        cells = row.split(GAP)
        if row == heading:
            raise ValueError(f"line {line} repeats the header; remove it")
        if any(first[len(cells) :]) or "".join(cells[width:]).strip():
            raise ValueError(
                f"line {line} has {len(cells)} cell{'s' * (len(cells) > 1)} where line {top} has "
                f"{width}; quote cells that hold the separator, and remove notes below the table"
            )
        evened.append(GAP.join((cells + [""] * width)[:width]) + END)
    return names, Rows("".join(evened).encode(), rows.lines, rows.cells)


def _skip_titles(head: list[list[str]], kinds: dict[int, str], width: int) -> int:
    """Where the table starts: at a name for each column, or else at the first sign of data."""
    typed, starts = [i for i in kinds if kinds[i] != "text"], []
    is_data = [any(kind_of(cells[i : i + 1]) == kinds[i] for i in typed) for cells in head]
    for n, cells in enumerate(head[:-1]):
        is_above_data = is_data[n + 1] if typed else len(cells) >= width and bool(cells[-1])
        if cells[0].startswith("#"):  # a comment, unless it is a header as NumPy writes it
            if cells[0] == "#" and len(cells) > width and cells[-1]:
                del cells[0]
            cells[0] = re.sub(r"^# (?=\S+$)", "", cells[0])
            if len(cells) < width or any(cells[width:]) or not is_above_data:
                continue
        filled = {i for i, cell in enumerate(cells[:width]) if cell}
        # One name may be missing, as above an index; but then data follow directly.
        lacks_one = is_above_data and len(kinds.keys() - filled) == 1 and filled - {0}
        if not is_data[n] and (filled >= kinds.keys() or lacks_one):
            return n
        if is_data[n] or len(filled) > 1:
            starts.append(n)
        if filled >= kinds.keys():
            break
    return starts[0] if starts else len(head) - 1


def _is_header(line: int, first: list[str], below: list[list[str]], kinds: dict[int, str]) -> bool:
    """Names are not values of their columns' kinds, though numbers unlike those below may be."""
    filled = [i for i, cell in enumerate(first) if cell.lower() not in BLANKS]
    typed = [i for i in filled if kinds.get(i, "text") != "text"]
    values = [i for i in typed if kind_of([first[i]]) == kinds[i]]
    recurs = [any(row[i] == cell for row in below) for i, cell in enumerate(first)]

    def stands_out(i: int) -> bool:
        cells = [row[i] for row in below if decimal_marks(row[i])]
        found = list(map(as_number, cells))
        return len(found) > 1 and (
            all(("." in cell) != ("." in first[i]) for cell in cells)
            or abs(as_number(first[i]) - np.mean(found)) > 5 * np.ptp(found)
        )

    if not values:
        unclear = not typed and all(recurs)
    elif values != typed:
        unclear = 2 * sum(first[i][0].isalpha() for i in typed) < len(typed)
    else:  # such as years, positions or wavelengths
        listed = [first[i] for i in values]
        unclear = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in listed)
        unclear |= len(listed) > 2 and listed == list(map(str, range(len(listed))))
        numbers = [i for i in values if kinds[i] == "number"]
        unclear |= len(numbers) > 1 and not any(recurs) and all(map(stands_out, numbers))
    if unclear:
        raise ValueError(f"line {line} may be data or names; pass header=True or header=False")
    return not values or values != typed
