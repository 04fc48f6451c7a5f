"""Kernel algebra by matrix products, in float64 and in units of the bandwidth."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core._pairwise import rbf, squared_distances
from pbnn_core.scores._base import ScoreEstimator
from pbnn_core.scores._degenerate import copies

_CHUNK = 2**19  # pairs of a point and a sample that are held at once


def weighted_differences(weights: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Row ``i`` is the sum over ``j`` of ``weights[i, j] (a[i] - b[j])``, :eq:`differences`."""
    return weights.sum(-1, keepdim=True) * a - weights @ b


def radial_derivatives(kernel: str, t: Tensor, order: int) -> list[Tensor]:
    """The kernel at squared distances ``t``, and its derivatives up to ``order``.

    Derivative ``n`` is multiplied by ``(-2) ** n``, which makes them all equal for a Gaussian.
    """
    if kernel == "gaussian":
        return [rbf(t)] * (order + 1)
    inverse = (1 + t).reciprocal_()
    terms = [inverse.sqrt()]
    for n in range(order):
        terms.append((terms[-1] * inverse).mul_(2 * n + 1))
    return terms


class KernelEstimator(ScoreEstimator):
    def __init__(self, kernel: str, bandwidth: float, width: Any) -> None:
        _checks.one_of("kernel", kernel, ("gaussian", "imq"))
        self.kernel, self.bandwidth = kernel, _checks.positive("bandwidth", bandwidth)
        if isinstance(width, str):
            _checks.one_of("width (unless it is a number)", width, ["per_column"])
        self.width = width if isinstance(width, str | None) else _checks.positive("width", width)

    def _fit(self, samples: Tensor) -> None:
        _check_memory(samples)
        self._centre = samples.double().mean(-2, keepdim=True)
        x = samples - self._centre
        if isinstance(self.width, str):
            self._sigma = self.bandwidth * _column_widths(samples)
            x = self._x = x.div_(self._sigma)
            t = squared_distances(x, x, centred=True)
        else:
            t = squared_distances(x, x, centred=True)
            if self.width is None:
                self._sigma = self.bandwidth * _median_over_pairs(t, x).sqrt()[..., None, None]
            else:
                self._sigma = t.new_full((1, 1), self.width)
            self._x = x / self._sigma
            t.div_(self._sigma.square())
        self._copies = copies(t)[1] if self._discounts_repeats else 1
        self._solve(t)

    def _score(self, z: Tensor) -> Tensor:
        return self._in_chunks(self._standardised_score, z) / self._sigma

    def _standardised(self, z: Tensor) -> Tensor:
        return (z - self._centre) / self._sigma

    def _in_chunks(self, function: Callable[[Tensor, Tensor], Tensor], z: Tensor) -> Tensor:
        parts = self._chunks(self._standardised(z))
        values = [function(part, squared_distances(part, self._x, centred=True)) for part in parts]
        return torch.cat(values, -2)

    def _chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(max(1, _CHUNK // (rows.shape[:-2].numel() * self._x.shape[-2])), -2)

    @abstractmethod
    def _solve(self, t: Tensor) -> None:
        """Fit, given the squared distances between the samples ``self._x``."""

    @abstractmethod
    def _standardised_score(self, z: Tensor, t: Tensor) -> Tensor:
        """The score at ``z`` in units of the bandwidth, given its squared distances to ``_x``."""


def _median_over_pairs(t: Tensor, x: Tensor) -> Tensor:
    count = t.shape[-1]
    rows, columns = torch.triu_indices(count, count, 1, device=t.device)
    pairs = t.flatten(-2).index_select(-1, columns.add_(rows, alpha=count))
    # Without a dimension torch need not track where the median lies, which is much faster.
    median = pairs.median() if pairs.ndim == 1 else pairs.median(-1).values
    if (median <= 1e-13 * x.square().sum(-1).median(-1).values).any():
        raise ValueError(
            "most pairs of samples are identical, so the median distance is 0; remove the "
            "duplicates, or pass width="
        )
    return median


def _column_widths(x: Tensor) -> Tensor:
    """``[..., 1, d]``: each column's median distance between samples, times the root of d.

    All pairs would cost ``M^2 d``, so each row is paired with three others.
    """
    count, columns = x.shape[-2], x.mT.contiguous()
    shifts = {max(1, count * sevenths // 7) for sevenths in (1, 2, 3)}
    gaps = torch.cat([columns - columns.roll(shift, -1) for shift in shifts], -1).abs_()
    medians = gaps.median(-1).values
    medians = medians.where(medians > 0, gaps.mean(-1))  # a column of mostly equal values
    return medians.where(medians > 0, 1)[..., None, :].double() * x.shape[-1] ** 0.5


def _check_memory(samples: Tensor) -> None:
    count = samples.shape[-2]
    if (needed := 7 * 8 * samples.shape[:-1].numel() * count) < 2**28:  # 7 matrices at the peak
        return
    import psutil  # not at the top, since importing the package loads torch and numpy only

    available = psutil.virtual_memory().total
    with contextlib.suppress(ValueError, OSError):  # a container's share
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if samples.is_cuda:
        available = torch.cuda.get_device_properties(samples.device).total_memory
    if needed > available:
        raise MemoryError(
            f"samples of shape {tuple(samples.shape)} need about {needed / 1e9:,.0f} GB for their "
            f"kernel matrices, and {samples.device} has {available / 1e9:,.0f} GB; take at most "
            f"{int(count * (available / needed) ** 0.5):,} rows, or use Sliced or Denoising"
        )
