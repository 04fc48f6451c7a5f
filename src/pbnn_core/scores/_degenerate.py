"""Samples that have no density: their rows repeat, or they do not vary in some direction.

A score-matching loss has no minimum on either. So a held-out row takes its repeats with it, as
those of a bootstrap sample or of a Markov chain, and the score is sought within the samples' span.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core._pairwise import squared_distances

_FEWEST_GROUPS = 10
_MOST_COMPARED = 2500  # rows between which all distances are taken


class Span:
    """The directions in which ``[..., M, d]`` vary, of which ``distinct`` rows are no repeats."""

    def __init__(self, x: Tensor, distinct: float) -> None:
        self.varies = used = (x != x[..., :1, :]).any(-2, keepdim=True)
        self.axes: Tensor | None = None  # as columns; None if only constant columns are flat
        if distinct > x.shape[-1] + 1:  # fewer rows are flat by their number alone
            # Long differences are shortened, or one outlier would make all other directions flat.
            x, steps = x.double(), x.double().diff(dim=-2)
            radii = (x - x.median(-2, keepdim=True).values).norm(dim=-1, keepdim=True)
            longest = radii.median(-2, keepdim=True).values.clamp_min(1e-150)
            steps /= steps.norm(dim=-1, keepdim=True).clamp_min(longest)
            variances = torch.linalg.eigvalsh(scatter := steps.mT @ steps)[..., None, :]
            is_used = variances > 1e-10 * variances.sum(-1, keepdim=True)
            if (is_used.sum(-1) < used.sum(-1)).any():
                self.axes, used = torch.linalg.eigh(scatter)[1] * is_used, is_used
        self.dimension = used.sum(-1, keepdim=True).double()  # [..., 1, 1]

    def project(self, vectors: Tensor) -> Tensor:
        if self.axes is not None:
            vectors = vectors @ (self.axes @ self.axes.mT).to(vectors.dtype)
        return vectors * self.varies


def for_cross_validation(x: Tensor, advice: str = "", known: Any = None) -> tuple[Tensor, Tensor]:
    """The rows of ``[M, d]`` in the coordinates of their span, and their :func:`groups`."""
    labels = groups(x) if known is None else _known_groups(x, known)
    if (count := int(labels.max()) + 1) < _FEWEST_GROUPS:
        raise ValueError(f"samples must have at least 10 distinct rows, got {count}{advice}")
    span = Span(x, count)
    return x[:, span.varies[0]] if span.axes is None else x @ span.axes[:, span.axes.any(0)], labels


def shuffled(labels: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """With the groups in random order: each row's group's place in it, rising, and the rows."""
    device = labels.device if generator is None else generator.device
    order = torch.randperm(int(labels.max()) + 1, generator=generator, device=device)
    return order.to(labels.device).argsort()[labels].sort(stable=True)


def copies(t: Tensor) -> tuple[float, float]:
    """A radius within which rows have far more neighbours than a density would give them, and their
    mean number, the row itself included; or 0 and 1. ``t`` is ``[..., M, M]``, the squared
    distances in units of a kernel's width."""
    rows = t.shape[:-1].numel()
    for radius in (2e-3, 1e-4, 1e-6):
        is_near = t <= radius**2
        if (pairs := (int(is_near.count_nonzero()) - rows) / 2) < rows / 10:
            break
        # Under a density, at least as many pairs lie up to twice as far apart. On a grid, as
        # rounded values are, they lie at the next distance.
        others = t.masked_fill(is_near, math.inf)
        reach = (1.002 * others.amin((-2, -1), keepdim=True)).clamp_min(4 * radius**2)
        beyond = int((others <= reach).count_nonzero()) / 2
        if pairs > 2 * beyond + 10:
            return radius, 1 + 2 * pairs / rows
    return 0, 1


def groups(samples: Tensor) -> Tensor:
    """For each row of ``[M, d]`` the number of its group, counted in the order of the rows. Equal
    rows share one, as do those of a small cluster and those of a short stretch of a chain."""
    x = samples.detach().cpu().double()
    labels = _in_order(x.unique(dim=0, return_inverse=True)[1])
    if len(distinct := x[first_rows(labels)]) <= _MOST_COMPARED:
        t = squared_distances(distinct, distinct)
        if radius := copies(t.div_(t.median()))[0]:  # too tight to be modes, whatever their size
            labels = _merged(labels, _components(t <= radius**2))
    if (stretches := _stretches(x, labels)) is not None:
        return _merged(labels, stretches[first_rows(labels)]).to(samples.device)
    while 3 * _FEWEST_GROUPS <= len(sizes := labels.bincount()) <= _MOST_COMPARED:
        centres = x.new_zeros(len(sizes), x.shape[1]).index_add(0, labels, x) / sizes[:, None]
        labels = _merged(labels, _small_clusters(centres))
        if labels.max() + 1 == len(sizes):
            break
    return labels.to(samples.device)


def _known_groups(x: Tensor, known: Any) -> Tensor:
    """The caller's labels, joined where rows are equal."""
    names = np.asarray(known.cpu() if isinstance(known, Tensor) else known)
    if names.shape != (len(x),):
        raise ValueError(f"groups must hold a label for each of {len(x)} rows, got {names.shape}")
    labels = torch.from_numpy(np.unique(names, return_inverse=True)[1])
    values = x.cpu().unique(dim=0, return_inverse=True)[1]
    return _components((labels[:, None] == labels) | (values[:, None] == values)).to(x.device)


def first_rows(labels: Tensor) -> Tensor:
    return torch.from_numpy(np.unique(labels.numpy(), return_index=True)[1])


def _in_order(labels: Tensor) -> Tensor:
    return first_rows(labels).argsort().argsort()[labels.unique(return_inverse=True)[1]]


def _merged(labels: Tensor, of_groups: Tensor) -> Tensor:
    return labels if len(of_groups.unique()) < _FEWEST_GROUPS else _in_order(of_groups[labels])


def _components(is_linked: Tensor) -> Tensor:
    from scipy.sparse.csgraph import connected_components

    return torch.from_numpy(connected_components(is_linked.numpy())[1]).long()


def _small_clusters(x: Tensor) -> Tensor:
    """Joins each row to its nearest, if rows come in clusters: of up to six, or so tight and so
    many that there are about twice as many clusters as rows in each. Larger ones are modes.

    Let r_k be the distance to a row's k-th neighbour. Under a density, k log(r_(k+1) / r_k) is
    exponential with one mean for all small k; clusters of k + 1 rows make it larger at k. And even
    along a curve, r_2k is only about twice r_k.
    """
    t, largest = squared_distances(x, x).fill_diagonal_(math.inf), int(0.75 * math.sqrt(len(x)))
    nearest, neighbours = t.topk(max(13, largest), largest=False)
    log_r = nearest.clamp_min(1e-300).log() / 2
    jumps = log_r[:, :13].diff().mean(0) * torch.arange(1, 13, device="cpu")
    are_small = jumps[:5].max() > jumps[5:].mean() * (1 + 6 / math.sqrt(len(x)))
    doublings = [log_r[:, 2 * k - 1] - log_r[:, k - 1] for k in range(4, largest // 2 + 1)]
    if not (are_small or any(each.median() > math.log(3) for each in doublings)):
        return torch.arange(len(x), device="cpu")
    return _components(torch.zeros_like(t, dtype=torch.bool).scatter_(1, neighbours[:, :1], True))


def _stretches(x: Tensor, labels: Tensor) -> Tensor | None:
    """Chains may follow one another, or take turns, so that a step is ``stride`` rows long. Noisy
    copies of a sample, one below the other, are such chains."""
    head, labels = x[:_MOST_COMPARED], labels[:_MOST_COMPARED]
    count, steps = len(head), head.diff(dim=0)
    is_sorted = (((steps >= 0).all(0) | (steps <= 0).all(0)) & steps.any(0)).any()
    if is_sorted or count < 4 * _FEWEST_GROUPS:
        return None
    # The correlation of rows that lie 1, 2, ... apart, and are not known as repeats already.
    t = squared_distances(head, head).masked_fill_(labels[:, None] == labels, math.nan)
    gaps = torch.stack([t.diagonal(lag).nanmean() for lag in range(1, count // 2 + 1)])
    correlations = (1 - gaps / t.nanmean()).nan_to_num()
    # The first lag that is near the best, since its multiples can be as good.
    stride = int((correlations >= 0.8 * correlations.max()).int().argmax()) + 1
    pairs = int(t.diagonal(stride).isfinite().sum())
    is_alike = correlations[stride - 1] > max(5 / math.sqrt(pairs + 1), 0.2)
    # Rows that are listed mode by mode are alike too, but no more so for being next to each other.
    later = max(t.diagonal(lag).nanmedian() for lag in (min(4 * stride, count // 2), stride + 1))
    if not (is_alike and later > 1.5 * t.diagonal(stride).nanmedian()):
        return None
    memory = int((correlations[stride - 1 :: stride] > 0.3).cumprod(0).sum()) + 1
    length = min(4 * memory, len(x) // (_FEWEST_GROUPS + 2))
    rows = torch.arange(len(x), device="cpu")
    return rows // (stride * length) * stride + rows % stride
