"""How far apart two predictive distributions for the same inputs are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models.predictive import Predictive

_LEVELS = 200  # quantiles that stand for a mixture with noise


def mean_distance(first: Predictive, second: Predictive, *, rows: Any = None) -> float:
    """The root-mean-square gap between the means, over all rows or the given ``rows``.

    ``rows`` is a boolean mask or a list of indices, such as those inside the range of the data.

    Example:
        >>> import pbnn_core as pb
        >>> noise = pb.GaussianLikelihood(std=1.0)
        >>> split = pb.Predictive(torch.tensor([-4.0, 4.0]).view(1, 2, 1), noise)
        >>> sure = pb.Predictive(torch.full((1, 1, 1), 3.0), noise)
        >>> mean_distance(split, sure)
        3.0
    """
    return _root_mean(_gap(first.mean, second.mean).square(), rows)


def spread_distance(
    first: Predictive, second: Predictive, *, rows: Any = None, noise: bool = False
) -> float:
    """The same for the epistemic stds or, with ``noise=True``, for the whole stds.

    Example:
        >>> import pbnn_core as pb
        >>> noise = pb.GaussianLikelihood(std=1.0)
        >>> split = pb.Predictive(torch.tensor([-4.0, 4.0]).view(1, 2, 1), noise)
        >>> sure = pb.Predictive(torch.full((1, 1, 1), 3.0), noise)
        >>> spread_distance(split, sure)
        4.0
    """
    stds = (pred.std if noise else pred.epistemic_std for pred in (first, second))
    return _root_mean(_gap(*stds).square(), rows)


def wasserstein_distance(
    first: Predictive, second: Predictive, *, rows: Any = None, noise: bool = False
) -> float:
    """The same for :eq:`wasserstein`, the 2-Wasserstein distance at each row and output.

    It compares the distributions of the function's value, exactly for the draws at hand. With
    ``noise=True`` it compares those of a new target, at 200 quantiles, which is much slower.

    Example:
        >>> import pbnn_core as pb
        >>> noise = pb.GaussianLikelihood(std=1.0)
        >>> split = pb.Predictive(torch.tensor([-4.0, 4.0]).view(1, 2, 1), noise)
        >>> sure = pb.Predictive(torch.full((1, 1, 1), 3.0), noise)
        >>> [f(split, sure) for f in (mean_distance, spread_distance, wasserstein_distance)]
        [3.0, 4.0, 5.0]
    """
    _gap(first.mean, second.mean)  # refuses shapes that differ
    if noise:
        levels = [(i + 0.5) / _LEVELS for i in range(_LEVELS)]
        squares = _gap(first.quantile(levels), second.quantile(levels)).square().mean(0)
    else:
        squares = torch.cat([_squared_wasserstein(*pair) for pair in _in_step(first, second)])
    return _root_mean(squares, rows)


def _gap(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape:
        shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
        raise ValueError(f"both predictives must be for the same rows and outputs, got {shapes}")
    return first.double() - second.double()


def _root_mean(squares: Tensor, rows: Any) -> float:
    if rows is not None:
        index = torch.as_tensor(rows, device=squares.device).flatten()
        if index.dtype == torch.bool and len(index) != len(squares):
            raise ValueError(f"rows must be a mask of {len(squares)} entries, got {len(index)}")
        if not len(index) or not (squares := squares[index]).numel():
            raise ValueError("rows selects no row")
    return float(squares.mean().sqrt())


def _in_step(first: Predictive, second: Predictive) -> Iterator[tuple[Tensor, Tensor]]:
    """Both functions' draws ``[draws, rows, ...]``, in blocks that end at the same rows."""

    def functions(pred: Predictive) -> Iterator[Tensor]:
        for output in pred.blocks():
            yield pred.likelihood.target_mean(output).detach().flatten(0, 1).sort(0).values

    others = functions(second)
    other = next(others)
    for block in functions(first):
        while block.shape[1]:
            other = other if other.shape[1] else next(others)
            count = min(block.shape[1], other.shape[1])
            yield block[:, :count], other[:, :count]
            block, other = block[:, count:], other[:, count:]


def _squared_wasserstein(first: Tensor, second: Tensor) -> Tensor:
    """For sorted draws. Both quantile functions are steps, at multiples of 1 / (m n)."""
    m, n = len(first), len(second)
    steps = (torch.arange(0, m * n + 1, size, device=first.device) for size in (m, n))
    edges = torch.cat(list(steps)).unique()
    gaps = first[edges[:-1] // n].double() - second[edges[:-1] // m].double()
    return torch.tensordot(edges.diff().double() / (m * n), gaps.square(), 1)
