"""A user's files: the table that poses a problem, and the table of predictions that answers it."""

import io
import math
import os
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.utils import gen_batches

from pbnn_core import _checks
from pbnn_core._files import write_atomically
from pbnn_core._progress import bar
from pbnn_core.datasets._tables import Conventions, Reading, read_like
from pbnn_core.datasets._values import decimal_marks, tidy
from pbnn_core.tabular._columns import UnfamiliarRowsWarning, as_text, kind_of
from pbnn_core.tabular._estimators import PBNNClassifier, PBNNRegressor

_FEWEST_ROWS = 20
_FORMULA = re.compile(r"(?!-+\Z)(\s*[=+@\-＝＋＠－]|[\t\r])")  # a lone dash means "blank"
_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]*)(?:[.,]([0-9]+))?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # its mark may be for thousands


@dataclass(frozen=True)
class Problem:
    """A prediction problem, as :func:`read_problem` finds it.

    Example:
        >>> rows = pd.DataFrame({"size": [1, 2, 3], "price": [5, 9, None]})
        >>> Problem(rows[:2], rows[2:], ["size"], is_classification=False).known.shape
        (2, 2)
    """

    #: The rows that have a target, with all their columns.
    known: pd.DataFrame
    #: The rows to predict, indexed by where they came from and their position there.
    unknown: pd.DataFrame
    #: The columns that the model may see.
    features: list[str]
    #: Whether the target is a class label.
    is_classification: bool
    #: The column to predict.
    target: str = ""
    #: The column that names each row's group, if there is one.
    groups: str | None = None
    #: The column that says how much each row counts, if there is one.
    weights: str | None = None
    #: ``known`` and ``unknown`` with each cell as it was typed, for :func:`write_predictions`.
    as_typed: tuple[pd.DataFrame, ...] = field(default=(), repr=False)
    _conventions: Conventions = field(default_factory=dict, repr=False)

    def fit(self, rows: Any = slice(None), **settings: Any) -> Any:
        """An estimator with these ``settings``, fitted on the known rows at the positions ``rows``.

        Its saved file tells ``pbnn predict`` how the table was read.
        """
        known = self.known.iloc[rows]
        model = (PBNNClassifier if self.is_classification else PBNNRegressor)(**settings)
        weights, groups = known.get(self.weights), known.get(self.groups)
        text = {name: "category" for name in self.features if kind_of(known[name]) == "text"}
        model.fit(known[self.features].astype(text), known[self.target].to_numpy(), weights, groups)
        model.table_conventions_ = self._conventions
        return model


def read_problem(
    data: str | os.PathLike[str],
    target: str,
    *,
    predict: str | os.PathLike[str] | None = None,
    ignore: Collection[str] = (),
    task: str = "auto",
    groups: str | None = None,
    weights: str | None = None,
    **options: Any,
) -> Problem:
    """Read a table, and perhaps a second one to predict, and check that a model can be fitted.

    Args:
        data: The table. Its rows with a blank target are to be predicted.
        target: The column to predict.
        predict: Another table with the same feature columns.
        ignore: Columns to keep, as the text that they are, but to hide from the model.
        task: ``"regression"``, ``"classification"``, or ``"auto"``: classes if the target is text.
        groups: A column of labels, such as patients. The rows of one are held out together.
        weights: A column that says how much each row counts. Neither of these two is an input.
        options: For :func:`~pbnn_core.datasets.read_table`.

    Example:
        >>> import tempfile
        >>> rows = pd.DataFrame({"size": range(30), "price": [*range(28), None, None]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rows.to_csv(f"{folder}/mine.csv", index=False)
        ...     problem = read_problem(f"{folder}/mine.csv", "price")
        >>> problem.features, len(problem.known), len(problem.unknown)
        (['size'], 28, 2)
    """
    _checks.one_of("task", task, ("auto", "regression", "classification"))
    target, groups, weights = tidy(target), groups and tidy(groups), weights and tidy(weights)
    labels = [*map(tidy, ignore), *filter(None, [groups])]
    hidden = [*labels, *filter(None, [weights])]
    if target in hidden:
        raise ValueError(f"the target {target!r} cannot be ignored, or be the groups or weights")
    text = [*map(tidy, options.pop("text", ())), *(name for name in labels if name != weights)]
    as_classes = f". If it holds classes, pass text=[{target!r}]"
    advice = {target: as_classes * (task != "regression"), weights or "": ""}
    table, conventions, as_typed = read_like({}, data, advice, text=text, **options)
    for name in (target, *text, *hidden):
        if name not in table:
            raise ValueError(f"there is no column {name!r}; the columns are {list(table)}")
    features = [name for name in table.columns if name != target and name not in hidden]
    if not features:
        raise ValueError(f"no column is left to predict {target!r} from")
    typed, is_known = as_typed(), table[target].notna()
    known = table[is_known]
    for name in filter(None, [groups, weights]):
        is_wrong = (
            ~(pd.to_numeric(known[name].astype(str), "coerce") >= 0) if name == weights else False
        )
        for row in known.index[known[name].isna() | is_wrong]:
            need = "a weight of 0 or more" if name == weights else "a group"
            found = typed.loc[row, name] or ""
            raise ValueError(f"data row {row + 1} has {found!r} in {name!r}, but needs {need}")
    if len(known) < _FEWEST_ROWS:
        raise ValueError(
            f"{target!r} needs a value in at least {_FEWEST_ROWS} rows; it has {len(known)}"
        )
    is_number = pd.api.types.is_numeric_dtype(known[target])
    is_classification = task == "classification" or (task == "auto" and not is_number)
    if not is_classification and not is_number:
        raise ValueError(f"{target!r} is not a column of numbers, so it cannot be regressed on")
    if is_classification:
        known = known.assign(**{target: as_text(known[target])})
        counts = known[target].value_counts()
        if (counts > 1).sum() < 2 or len(counts) > len(known) / 2:
            raise ValueError(
                f"classification needs two or more classes that recur; the {len(known)} rows of "
                f"{target!r} have {len(counts)} in all, such as {counts.index[0]!r}"
            )

    unknown = {"blank target": (table[~is_known], typed[~is_known])}
    if predict:
        earlier = {**conventions, "sheet": options.pop("sheet", None)}
        later = read_rows(predict, features, earlier, **options)
        unknown["predict file"] = later.table, later.as_typed()
    unknown = {source: pair for source, pair in unknown.items() if len(pair[0])} or unknown
    rows, cells = (
        pd.concat(frames, keys=list(unknown)) for frames in zip(*unknown.values(), strict=True)
    )
    both = typed[is_known], cells
    return Problem(
        known, rows, features, is_classification, target, groups, weights, both, conventions
    )


def read_rows(
    path: str | os.PathLike[str], features: list[str], conventions: Conventions, **options: Any
) -> Reading:
    """A table to predict. Its ``features`` are read as in training, and the rest stays text."""
    kinds = {name: conventions.get("kinds", {}).get(name) for name in features}
    advice = {name: "" for name, kind in kinds.items() if kind}  # the model would refuse text
    reading = read_like({**conventions, "kinds": kinds} if kinds else {}, path, advice, **options)
    if absent := [name for name in features if name not in reading.table]:
        present = list(reading.table)
        raise ValueError(f"the table to predict lacks the columns {absent}; it has {present}")
    return reading


def predictions(model: Any, rows: pd.DataFrame, *, coverage: float = 0.9) -> pd.DataFrame:
    """The columns that ``pbnn predict`` adds to ``rows``, with their index.

    A number gets its std and a central interval; a class gets its ``confidence`` and each class's
    probability. Then come ``unfamiliar`` and its ``reason``, in place of the model's warning.

    Example:
        >>> import pbnn_core as pb
        >>> X, y = pb.datasets.load("yacht", as_frame=True)
        >>> list(predictions(pb.PBNNRegressor(steps=5).fit(X, y), X.head()))
        ['prediction', 'std', 'lower 90%', 'upper 90%', 'unfamiliar', 'reason']
    """
    parts, quiet = [], warnings.catch_warnings(action="ignore", category=UnfamiliarRowsWarning)
    with quiet, bar(len(rows), "predict", show=model.progress) as progress:
        for some in (rows.iloc[batch] for batch in gen_batches(len(rows), 5000)):
            answers = pd.DataFrame(_answers(model, some, coverage), some.index)
            parts.append(pd.concat([answers, model.unfamiliar(some)], axis=1))
            progress.update(len(some))
    return pd.concat(parts)


def _answers(model: Any, rows: pd.DataFrame, coverage: float) -> dict[str, Any]:
    pred = model.predict_distribution(rows)
    mean = pred.mean.cpu().numpy()
    if isinstance(model, PBNNClassifier):
        each = {f"probability of {name}": mean[:, i] for i, name in enumerate(model.classes_)}
        return {"prediction": model.classes_[mean.argmax(1)], "confidence": mean.max(1), **each}
    if mean.size > len(rows):
        raise ValueError("this model has several targets; use its predict method, from Python")
    names = "prediction", "std", f"lower {100 * coverage:g}%", f"upper {100 * coverage:g}%"
    columns = zip(names, (pred.mean, pred.std, *pred.interval(coverage)), strict=True)
    return {name: values.cpu().numpy().ravel() for name, values in columns}


def write_predictions(
    rows: pd.DataFrame, answers: pd.DataFrame, path: str | os.PathLike[str]
) -> None:
    """Write ``rows`` with ``answers`` beside them, as a workbook if ``path`` ends in ``.xlsx``.

    Otherwise it is :func:`write_csv`. If a name is taken, the answers' names start with ``model``.
    Their numbers get six digits, or as many as it takes to show three of their row's ``std``.

    Example:
        >>> import tempfile
        >>> mine = pd.DataFrame({"prediction": ["a guess"]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_predictions(mine, pd.DataFrame({"prediction": [2]}), f"{folder}/out.csv")
        ...     list(pd.read_csv(f"{folder}/out.csv"))
        ['prediction', 'model prediction']
    """
    stds = answers["std"].tolist() if "std" in answers else [math.inf] * len(answers)
    answers = answers.copy()
    for name, column in answers.select_dtypes(float).items():
        answers[name] = list(map(_rounded, column.tolist(), stds))
    while answers.columns.isin(rows.columns).any():
        answers = answers.add_prefix("model ")
    write = _write_workbook if Path(path).suffix.lower() == ".xlsx" else write_csv
    write(rows.reset_index(drop=True).join(answers.reset_index(drop=True)), path)


def _rounded(value: float, std: float) -> float:
    sizes = [(abs(value), 6), (std, 3)]
    decimals = [n - 1 - math.floor(math.log10(size)) for size, n in sizes if 0 < size < math.inf]
    return round(value, max([0, *decimals]))


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table atomically, in UTF-8 that Excel recognises, and without the index.

    Text that a spreadsheet would run as a formula gets an apostrophe in front; ``-5%`` is none.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_csv(pd.DataFrame({"note": ["=1+1"]}), f"{folder}/notes.csv")
        ...     pd.read_csv(f"{folder}/notes.csv")["note"][0]
        "'=1+1"
    """

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and _FORMULA.match(value)
        return f"'{value}" if is_formula and not decimal_marks(tidy(value)) else value

    safe = frame.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    text = safe.rename(columns=inert).to_csv(index=False, lineterminator="\r\n")
    write_atomically(path, text.encode("utf-8-sig"))


def _has_plain_numbers(column: pd.Series) -> bool:
    """Whether its text can be stored as numbers that show the same. A workbook keeps 15 digits."""
    cells = [cell for cell in column.dropna() if cell != ""]
    if not all(isinstance(c, str) and len(c) <= 15 and _PLAIN.fullmatch(c) for c in cells):
        return False
    marks = {
        mark for cell in cells if not _GROUPED.fullmatch(cell) for mark in ".," if mark in cell
    }
    return len(marks) <= 1 and all(mark in marks for mark in ".," if mark in "".join(cells))


def _write_workbook(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Unlike CSV, xlsx says which cells are text, so 007 keeps its zeros and =1+1 is no formula."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(frame) >= 2**20:
        raise ValueError(f"a workbook cannot hold {len(frame):,} rows; write a .csv file")
    book, content = Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet()

    def as_cell(value: Any, is_number: bool = False) -> Any:
        form = getattr(value, "number_format", None)  # which a cell of a workbook keeps
        if form:
            value = value.value
        elif is_number and (plain := _PLAIN.fullmatch(str(value))):
            value, form = (
                float(value.replace(",", ".")),
                f"0.{'0' * len(plain[1] or '')}".rstrip("."),
            )
        if pd.isna(value) or value == "":
            return None
        is_text = isinstance(value, str)
        if is_text and len(value) >= 2**15:
            raise ValueError(
                f"a workbook cannot hold the text {value[:20]!r}...; write a .csv file"
            )
        cell = WriteOnlyCell(
            sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value) if is_text else value
        )
        cell.data_type = "s" if is_text else cell.data_type
        cell.number_format = form or cell.number_format
        return cell

    are_numbers = [_has_plain_numbers(column) for _, column in frame.items()]
    sheet.append(list(map(as_cell, frame.columns)))
    for row in frame.itertuples(index=False):
        sheet.append(list(map(as_cell, row, are_numbers)))
    book.save(content)
    write_atomically(path, content.getvalue())
