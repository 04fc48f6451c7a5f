"""The levels of a text column that are too many, or too rare, for an indicator each.

Each gets an *effect* on each target, from a linear model of the whole table with the prior
effect ~ N(0, tau^2). With n rows of mean residual r and noise sigma, its posterior mean is
r n tau^2 / (n tau^2 + sigma^2): a level with few rows is drawn towards the others.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse

from pbnn_core.tabular._columns import Column
from pbnn_core.tabular._encoding import encode

_FOLDS, _SWEEPS = 5, 10


def learn(
    cells: np.ndarray, columns: list[Column], y: np.ndarray, weights: np.ndarray, groups: Any
) -> tuple[np.ndarray, list[Column]]:
    """The training rows' inputs, and the columns with their effects on ``y`` ``[N, targets]``.

    The inputs are *cross-fitted*: a row's effects come from other rows, and other groups. They
    would otherwise give its target away, and the networks would trust them too much.
    """
    columns = [_with_stand_ins(*each, y[:, 0]) for each in zip(cells.T, columns, strict=True)]
    plain = encode(cells, columns)
    if not any(spec.get("has_effects") for spec in columns):
        return plain, columns
    units = np.arange(len(y)) if groups is None else groups
    folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLDS
    design = np.column_stack([plain - plain.mean(0), np.ones(len(y))])
    parts = [
        encode(cells[folds == k], _fitted(cells, columns, design, y, weights * (folds != k)))
        for k in np.unique(folds)
    ]
    x = np.concatenate(parts)[folds.argsort(kind="stable").argsort()]
    return x, _fitted(cells, columns, design, y, weights)


def _with_stand_ins(numbers: np.ndarray, spec: Column, y: np.ndarray) -> Column:
    """A text column's ordinary values are levels at evenly spaced ranks of their mean target."""
    if spec["kind"] != "text":
        return spec
    is_known = ~np.isnan(numbers) | np.isnan(numbers).all()
    numbers = np.nan_to_num(numbers[is_known], nan=-1)
    means = pd.Series(y[is_known], dtype=float).groupby(numbers).transform("mean")
    ordered = numbers[np.lexsort([numbers, means])]
    return spec | {"stand_ins": ordered[(spec["ranks"] * len(ordered)).astype(int)]}


def _fitted(
    cells: np.ndarray, columns: list[Column], design: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> list[Column]:
    """By backfitting: each part of the model in turn is fitted to what the others leave."""
    weighted, columns = design.T * weights, list(columns)
    ridge = scipy.linalg.cho_factor(weighted @ design + np.eye(len(weighted)))
    levels = {i: _levels(cells[:, i], c) for i, c in enumerate(columns) if c.get("has_effects")}
    residuals = y - weights @ y / (weights.sum() or 1)
    explained, linear = dict.fromkeys(levels, 0), 0
    for _ in range(_SWEEPS):
        for i, level in levels.items():
            residuals = residuals + explained[i]
            effects, inputs = _shrunken(level, residuals, weights)
            explained[i], columns[i] = level @ effects, columns[i] | {"effects": inputs}
            residuals = residuals - explained[i]
        residuals = residuals + linear
        linear = design @ scipy.linalg.cho_solve(ridge, weighted @ residuals)
        residuals = residuals - linear
    return columns


def _levels(numbers: np.ndarray, spec: Column) -> Any:
    """Sparse indicators ``[N, rare levels + 1]``. The last, for all other values, stays empty."""
    rows = np.flatnonzero(numbers >= len(spec["categories"]))
    places = rows, numbers[rows].astype(int) - len(spec["categories"])
    shape = len(numbers), len(spec["rare"]) + 1
    return scipy.sparse.csr_array((np.ones(len(rows)), places), shape)


def _shrunken(level: Any, residuals: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each level's effects; and its inputs, which are those and their posterior std, over tau.

    sigma^2 is the variance within the levels, and tau^2 what that leaves of the variance between.
    """
    n, weighted = (level.T @ weights)[:, None], weights[:, None] * residuals
    means = level.T @ weighted / np.where(n > 0, n, 1)
    total, between = (level.T @ (weighted * residuals)).sum(0), (n * means**2).sum(0)
    rows, seen = (level.T @ (weights > 0)).sum(), np.count_nonzero(n)
    sigma2 = (total - between if rows > seen else total) / max(rows - seen, 1)
    tau2 = (between - seen * sigma2).clip(0) / (n.sum() or 1) + 1e-12
    trust = n * tau2 / (n * tau2 + sigma2.clip(1e-9))
    std = np.sqrt(1 - trust.mean(1))
    return trust * means, np.column_stack([trust * means / np.sqrt(tau2), std])
