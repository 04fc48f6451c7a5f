"""The training rows: which are the same, and how much each counts."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array, check_consistent_length

from pbnn_core.models.inferring.held_out import FOLDS
from pbnn_core.tabular._columns import as_numbers, as_text, kind_of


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


def numbered_groups(groups: Any, rows: int) -> np.ndarray:
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups must have shape {(rows,)}, got {np.shape(groups)}")
    numbers = pd.factorize(np.asarray(groups), sort=True)[0]
    if numbers.min() < 0:
        raise ValueError(f"groups must not be blank, but is in row {numbers.argmin()}")
    return numbers


def distinct(
    table: pd.DataFrame, y: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows of positive weight, in an order of their own: their positions, their
    weights, and how many observations each is.

    So the order of the table does not matter, and a row of weight 2 is the same as that row twice.
    """
    check_consistent_length(table, y)
    if len(kept := np.flatnonzero(weights)) < 3:
        raise ValueError(f"fit needs at least 3 rows, got n_samples={len(kept)}")
    values = pd.DataFrame({i: _by_value(column) for i, (_, column) in enumerate(table.items())})
    inputs = pd.util.hash_pandas_object(values, index=False).to_numpy().view(np.int64)
    targets = [np.unique(each, return_inverse=True)[1] for each in y.reshape(len(y), -1).T]
    keys = np.column_stack([inputs, *targets] + ([] if groups is None else [groups]))
    _, first, merged = np.unique(keys[kept], axis=0, return_index=True, return_inverse=True)
    index, weights = kept[first], np.bincount(merged.ravel(), weights[kept])

    # Copies of a row must be held out together, or a member would be tested on what it has seen.
    # But among a few categories or grades, equal rows are separate observations.
    levels = [*table.iloc[index].nunique(dropna=False), *(len(set(t[index])) for t in targets)]
    inputs_recur = len(np.unique(inputs[index])) < 0.8 * len(index)
    by_chance = inputs_recur or np.log(levels).sum() < np.log(10 * weights.sum())
    repeats = np.maximum(weights, 1).round() if by_chance else np.ones(len(index))
    weights = weights * (repeats.sum() / weights.sum())
    parts = repeats.clip(max=FOLDS).astype(int)
    return index.repeat(parts), (weights / parts).repeat(parts), (repeats / parts).repeat(parts)


def _by_value(column: pd.Series) -> np.ndarray:
    """So that a column's dtype does not change its hash."""
    kind = kind_of(column)
    return as_text(column).to_numpy() if kind == "text" else as_numbers(column, kind)
