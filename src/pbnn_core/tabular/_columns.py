"""A table's cells as numbers (values, seconds, or the numbers of categories), and which of them
are unlike any in the training rows."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

#: What was learned about a column. It is plain data, so that it saves as JSON.
Column = dict[str, Any]

_UNSEEN = -1  # the number of a category that no training row had
_KINDS = {
    "number": ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"),
    "date": ("datetime64", "datetime", "date"),
    "duration": ("timedelta64", "timedelta"),
    "text": ("string", "categorical", "time", "period"),
}


class UnfamiliarRowsWarning(UserWarning):
    """Some rows to predict are unlike the training rows."""


def kind_of(column: pd.Series) -> str:
    found = pd.api.types.infer_dtype(column, skipna=True)
    for kind, dtypes in _KINDS.items():
        if found in dtypes:
            return kind
    raise ValueError(
        f"column {column.name!r} holds {found} values; make it all numbers, all text or all dates"
    )


def as_text(column: pd.Series) -> pd.Series:
    def label(value: Any) -> str:  # a blank turns a column of codes from 3 into 3.0
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    return column.astype(object).map(label, na_action="ignore").astype(object)


def as_numbers(column: pd.Series, kind: str) -> np.ndarray:
    if column.isna().all():
        return np.full(len(column), np.nan)
    found = kind_of(column)
    try:
        if found not in (kind, "text"):
            raise ValueError(f"it holds {found}s")
        if kind == "date":
            column = pd.to_datetime(column, utc=True, format="ISO8601") - pd.Timestamp(0, tz="UTC")
        if kind != "number":
            column = pd.to_timedelta(column).dt.total_seconds()
        values = pd.to_numeric(column).to_numpy(dtype=float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"column {column.name!r} must hold {kind}s, as in fit: {error}") from None
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(f"column {column.name!r} holds infinity in row {is_infinite.argmax()}")
    return values


def read(table: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    """The cells ``[N, columns]`` in float64, with NaN for a blank."""
    cells = np.empty((len(table), len(columns)), order="F")
    for (_, column), spec, out in zip(table.items(), columns, cells.T, strict=True):
        if spec["kind"] == "text":
            out[:] = _category_numbers(column, spec["categories"] + spec["rare"])
            continue
        try:
            out[:] = as_numbers(column, spec["kind"])
        except ValueError:
            if spec["scale"]:
                raise
            out[:] = np.inf  # a constant column is not used, so it may hold anything later
    return cells


def _category_numbers(column: pd.Series, known: list[str]) -> np.ndarray:
    """A value that differs from just one known category by its spelling is that category."""
    exact, similar = {name: i for i, name in enumerate(known)}, dict[str, int]()
    for i, spelling in enumerate(map(_plain_spelling, known)):
        similar[spelling] = _UNSEEN if spelling in similar else i
    codes, values = pd.factorize(column)
    names = as_text(pd.Series(values))
    found = [exact.get(name, similar.get(_plain_spelling(name), _UNSEEN)) for name in names]
    return np.array([*found, np.nan])[codes]  # a blank has the code -1


def _plain_spelling(name: str) -> str:
    """Without case, extra spaces, or the zeros that a code loses when it is read as a number."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return name.lstrip("0") if name.isdecimal() else name


def novelty(cells: np.ndarray, columns: list[Column]) -> np.ndarray:
    """``[N, columns]``: 0 for an ordinary cell, and 1 or more for an unfamiliar one. For a number
    it rises from 0 at one std outside the training range to 1 at two."""
    result = np.zeros(cells.shape, np.float32, order="F")
    for values, spec, out in zip(cells.T, columns, result.T, strict=True):
        if spec["kind"] == "text":
            out[:] = (values == _UNSEEN) & (not spec["identifier"])
        elif spec["scale"]:
            low, high = spec["range"]
            with np.errstate(over="ignore"):
                out[:] = np.clip(np.fmax(low - values, values - high) / spec["scale"] - 1, 0, 100)
        elif "range" in spec:
            out[:] = ~np.isclose(values, spec["range"][0], atol=0)
        else:  # it was all blank
            continue
        out[np.isnan(values)] = not spec["missing"]
    return result


def distance(values: np.ndarray, spec: Column) -> np.ndarray:
    """How many stds, up to one, each value lies within a gap or beyond the training range."""
    if "gaps" not in spec:
        return np.zeros(values.shape)
    (lowest, highest), (low, high) = spec["range"], np.transpose(spec["gaps"])[..., None]
    inside = np.minimum(values - low, high - values).max(0)
    found = np.maximum(inside, np.maximum(lowest - values, values - highest))
    return np.fmax(found, 0).clip(max=spec["scale"]) / spec["scale"]


def reasons(column: pd.Series, spec: Column) -> Iterator[str]:
    """Why each of these cells is unfamiliar."""
    why = "a category not seen in training"
    if "range" in spec:
        ends = spec["range"]
        if spec["kind"] != "number":
            unit = "datetime64[s]" if spec["kind"] == "date" else "timedelta64[s]"
            ends = pd.Series(np.round(ends).astype(np.int64).astype(unit))
        low, high = map(_shown, ends)
        why = f"far outside the usual {low} to {high}"
        why = why if spec["scale"] else f"but was always {low} in training"
    for value, is_blank in zip(column.astype(object), column.isna(), strict=True):
        what = "blank, which it never was in training" if is_blank else f"{_shown(value)}, {why}"
        yield f"column {column.name!r} is {what}"


def _shown(value: object) -> str:
    if isinstance(value, str):
        return repr(value)
    return f"{value:.7g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")
