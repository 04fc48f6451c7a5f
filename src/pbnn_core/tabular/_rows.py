"""The training rows: which are the same, and how much each counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from pbnn_core.models.training.held_out import FOLDS
from pbnn_core.tabular._columns import as_text, kind_of, numbers


@dataclass(frozen=True)
class Rows:
    """Distinct rows in an order of their own. So the order of the table does not matter, and a
    row of weight 2 is the same as that row twice."""

    #: Their positions in the user's table.
    index: np.ndarray
    #: They average 1, unless they count rows that are equal by chance.
    weights: np.ndarray
    #: How many observations each is.
    repeats: np.ndarray
    #: Rows with the same number here are held out together. None if the user gave no groups.
    groups: np.ndarray | None


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1.0 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape {(rows,)}, got {weights.shape}")
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative, but is in row {weights.argmin()}")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row; some weights must be above zero")
    return weights


def distinct(table: pd.DataFrame, y: np.ndarray, weights: np.ndarray, groups: Any) -> Rows:
    """Merge equal rows, and leave out those of weight 0."""
    if len(y) != len(table):
        raise ValueError(f"X and y have inconsistent numbers of samples: {len(table)}, {len(y)}")
    if (given := np.count_nonzero(weights)) < 3:
        raise ValueError(f"fit needs at least 3 rows, got n_samples={given}")
    values = {i: _by_value(column) for i, (_, column) in enumerate(table.items())}
    hashes = pd.util.hash_pandas_object(pd.DataFrame(values), index=False)
    inputs = hashes.to_numpy().view(np.int64)
    targets = [np.unique(each, return_inverse=True)[1] for each in y.reshape(len(y), -1).T]
    numbered = np.zeros(len(y), int) if groups is None else _numbered(groups, len(y))
    kept = np.flatnonzero(weights)
    keys = np.column_stack([inputs, *targets, numbered])[kept]
    _, first, merged = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    index, weights = kept[first], np.bincount(merged.ravel(), weights[kept])

    # Copies of a row must be held out together, or a member would be tested on what it has seen.
    # But among a few categories or grades, equal rows are separate observations.
    possible = np.log(table.iloc[index].nunique(dropna=False)).sum()
    possible += np.log([len(np.unique(each[index])) for each in targets]).sum()
    inputs_recur = len(np.unique(inputs[index])) < 0.8 * len(index)
    by_chance = inputs_recur or possible < np.log(10 * weights.sum())
    repeats = np.maximum(weights, 1).round() if by_chance else np.ones(len(index))
    weights = weights * (repeats.sum() / weights.sum())
    parts = repeats.clip(max=FOLDS).astype(int)
    index = index.repeat(parts)
    weights, repeats = (np.repeat(each / parts, parts) for each in (weights, repeats))
    return Rows(index, weights, repeats, None if groups is None else numbered[index])


def _by_value(column: pd.Series) -> np.ndarray:
    """So that a column's dtype does not change its hash."""
    kind = kind_of(column)
    return as_text(column).to_numpy() if kind == "text" else numbers(column, kind)


def _numbered(groups: Any, rows: int) -> np.ndarray:
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups must have shape {(rows,)}, got {np.shape(groups)}")
    numbered = pd.factorize(np.asarray(groups), sort=True)[0]
    if numbered.min() < 0:
        raise ValueError(f"groups must not be blank, but is in row {numbered.argmin()}")
    return numbered
