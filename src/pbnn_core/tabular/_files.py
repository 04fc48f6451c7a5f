"""A user's files: the table that poses a problem, and the table of predictions that answers it."""

import io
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
from pbnn_core.datasets._tables import Conventions, read_like, tidy
from pbnn_core.tabular._columns import UnfamiliarRowsWarning, as_text
from pbnn_core.tabular._estimators import PBNNClassifier, PBNNRegressor

_FEWEST_ROWS = 20
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)(\s*[=+@-]|[\t\r])")  # a negative number is harmless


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
    _conventions: Conventions = field(default_factory=dict, repr=False)

    def fit(self, rows: Any = slice(None), **settings: Any) -> Any:
        """An estimator with these ``settings``, fitted on the known rows at the positions ``rows``.

        Its saved file tells ``pbnn predict`` how the table was read.
        """
        known = self.known.iloc[rows]
        model = (PBNNClassifier if self.is_classification else PBNNRegressor)(**settings)
        model.fit(known[self.features], known[self.target].to_numpy())
        model.table_conventions_ = self._conventions
        return model


def read_problem(
    data: str | os.PathLike[str],
    target: str,
    *,
    predict: str | os.PathLike[str] | None = None,
    ignore: Collection[str] = (),
    task: str = "auto",
    **options: Any,
) -> Problem:
    """Read a table, and perhaps a second one to predict, and check that a model can be fitted.

    Args:
        data: The table. Its rows with a blank target are to be predicted.
        target: The column to predict.
        predict: Another table with the same feature columns.
        ignore: Columns to keep, as the text that they are, but to hide from the model.
        task: ``"regression"``, ``"classification"``, or ``"auto"``: classes if the target is text.
        options: For :func:`~pbnn_core.datasets.read_table`; ``sheet`` applies to ``data`` only.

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
    target, ignore = tidy(target), list(map(tidy, ignore))
    if target in ignore:
        raise ValueError(f"the target {target!r} cannot be ignored")
    text = [*map(tidy, options.pop("text", ())), *ignore]
    table, conventions = read_like({}, data, text=text, **options)
    conventions["kinds"][target] = None  # a later table may hold anything there, or nothing
    for name in (target, *text):
        if name not in table:
            raise ValueError(f"there is no column {name!r}; the columns are {list(table)}")
    features = [name for name in table.columns if name != target and name not in ignore]
    if not features:
        raise ValueError(f"no column is left to predict {target!r} from")
    known = table[table[target].notna()]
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
                f"{target!r} has {len(counts)} distinct values in {len(known)} rows, such as "
                f"{counts.index[0]!r}; classification needs two or more classes that recur"
            )

    unknown = {"blank target": table[table[target].isna()]}
    if predict:
        options.pop("sheet", None)
        unknown["predict file"] = read_rows(predict, features, conventions, **options)
    filled = {source: rows for source, rows in unknown.items() if len(rows)} or unknown
    return Problem(known, pd.concat(filled), features, is_classification, target, conventions)


def read_rows(
    path: str | os.PathLike[str], features: list[str], conventions: Conventions, **options: Any
) -> pd.DataFrame:
    """A table to predict, read as the training table was."""
    table = read_like(conventions, path, **options)[0]
    if absent := [name for name in features if name not in table]:
        raise ValueError(f"the table to predict lacks the columns {absent}; it has {list(table)}")
    return table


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

    Example:
        >>> import tempfile
        >>> mine = pd.DataFrame({"prediction": ["a guess"]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_predictions(mine, pd.DataFrame({"prediction": [2]}), f"{folder}/out.csv")
        ...     list(pd.read_csv(f"{folder}/out.csv"))
        ['prediction', 'model prediction']
    """
    while answers.columns.isin(rows.columns).any():
        answers = answers.add_prefix("model ")
    write = _write_workbook if Path(path).suffix.lower() == ".xlsx" else write_csv
    write(rows.reset_index(drop=True).join(answers.reset_index(drop=True)), path)


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table atomically, in UTF-8 that Excel recognises, and without the index.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_csv(pd.DataFrame({"note": ["=1+1"]}), f"{folder}/notes.csv")
        ...     pd.read_csv(f"{folder}/notes.csv")["note"][0]
        "'=1+1"
    """

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    safe = frame.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    text = safe.rename(columns=inert).to_csv(index=False, lineterminator="\r\n")
    write_atomically(path, text.encode("utf-8-sig"))


def _write_workbook(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Unlike CSV, xlsx says which cells are text, so 007 keeps its zeros and =1+1 is no formula."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(frame) >= 2**20:
        raise ValueError(f"a workbook cannot hold {len(frame):,} rows; write a .csv file")
    book, content = Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet()

    def as_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"
        return cell

    for row in [tuple(frame.columns), *frame.itertuples(index=False)]:
        sheet.append(list(map(as_cell, row)))
    book.save(content)
    write_atomically(path, content.getvalue())
