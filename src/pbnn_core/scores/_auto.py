"""Choosing an estimator by its score-matching loss on held-out samples."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks, _progress, _random
from pbnn_core.scores._base import ScoreEstimator, checked_samples
from pbnn_core.scores._degenerate import for_cross_validation, shuffled
from pbnn_core.scores._iterative import NuMethod
from pbnn_core.scores._spectral import SSGE, Stein

#: A method, the bandwidth's power of 2, and a capacity: 0 is the usual regulariser, more is weaker.
_Setting = tuple[str, int, int]
_FOLDS = 5


def score_matching_loss(
    score: Callable[[Tensor], Tensor], x: Tensor, *, probes: int = 4, seed: int | None = None
) -> Tensor:
    """Each row's term of :eq:`score-matching`. Up to a constant, its mean over fresh samples is
    half the squared error of ``score``, so it compares estimators with no knowledge of the truth.

    Args:
        score: Maps ``[..., N, d]`` to the same, row by row, and is differentiable.
        x: Samples that ``score`` was not fitted to. The result is ``[..., N]``.
        probes: Random directions for the divergence. It is exact if ``d`` is no larger.
        seed: Fixes them. Use one seed for all the estimators that you compare.

    Example:
        >>> score_matching_loss(lambda x: -x, torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
        tensor([-2.,  0.])
    """
    size, x = x.shape[-1], x.detach().requires_grad_()
    if size <= _checks.count("probes", probes):
        directions = torch.eye(size).to(x).view(size, *[1] * (x.ndim - 1), size)
    else:
        generator = _random.generator(_random.derive(_random.resolve(seed), "probes"), x.device)
        directions = x.new_empty(probes, *x.shape).normal_(generator=generator).sign() / probes**0.5
    with torch.enable_grad():
        s = score(x)
    loss = s.detach().square().sum(-1) / 2
    for v in directions:
        loss += (torch.autograd.grad(s, x, v.expand_as(s), retain_graph=True)[0] * v).sum(-1)
    return loss


def auto(
    samples: Any, *, groups: Any = None, seed: int = 0, progress: bool = True
) -> ScoreEstimator:
    """A fitted estimator whose method, bandwidth and regulariser are chosen by cross-validation.

    It searches :class:`NuMethod`, :class:`Stein` and :class:`SSGE`, starting from a smooth setting.
    The loss is noisy, so it moves only for a gain that exceeds its own standard error. That takes
    a few hundred fits. Print the result to see the choice.

    Rows that repeat one another, exactly or nearly, are held out together, and keep their weight.
    So are neighbours in a Markov chain: pass its draws in their order, chain after chain or step
    after step. At the samples, the score across a constant column is 0.

    Repeats that are jittered by about the distance between rows, and shuffled, look like a density
    with many small bumps. So if the best fit has narrow features that each rest on a few rows, it
    asks for ``groups``.

    Args:
        samples: ``[..., M, d]``, with at least 10 distinct rows. One setting serves all leading
            indices.
        groups: A label for each of the M rows, the same for rows that share an origin.
            ``range(M)`` says that all are independent. By default they are found from the samples.
        seed: Fixes the folds.
        progress: Show a count on stderr if it takes more than two seconds.

    Example:
        >>> x = torch.randn(100, 16, generator=torch.Generator().manual_seed(0))
        >>> type(auto(x)).__name__
        'NuMethod'
    """
    samples = checked_samples("samples", samples, minimum=2 * _FOLDS).detach()
    seed = _random.derive(_random.resolve(seed), "folds")
    stacked = samples.double().reshape(-1, *samples.shape[-2:])
    sets = [for_cross_validation(x, known=groups) for x in stacked]
    independent = sum(_effective_count(labels) for _, labels in sets)
    if all(x.shape == (int(labels.max()) + 1, samples.shape[-1]) for x, labels in sets):
        sets = [(samples.double(), sets[0][1])]  # no repeats, no flat direction: fit them at once
    count = min(_FOLDS, math.ceil(_FOLDS * 500 / independent))
    folds = [_Fold(x, labels, index, seed) for x, labels in sets for index in range(count)]
    sizes = torch.cat([fold.by_group(torch.ones_like(fold.held[..., 0])) for fold in folds])

    @functools.cache
    def losses(setting: _Setting) -> Tensor:
        bar.update()
        return torch.cat([fold.losses(setting) for fold in folds])

    def gain_lower_bound(old: _Setting, new: _Setting) -> float:
        gain = losses(old) - losses(new)
        mean = gain.sum() / sizes.sum()
        return float(mean - (gain - mean * sizes).std() * len(gain) ** 0.5 / sizes.sum())

    best, visited = ("nu", 4, 1), set()
    starts = [("nu", 3, 0), ("nu", 1, 0), ("nu", -1, 0), ("stein", 0, 0), ("ssge", 0, 0)]
    with _progress.bar(0, "auto", show=progress) as bar:
        while best not in visited:
            visited.add(best)
            candidates = [best, *starts, *_neighbours(*best)]
            best = max(candidates, key=functools.partial(gain_lower_bound, best))
    if groups is None and best[1] < 0:
        _check_support(best, folds, independent / len(stacked))
    return _estimator(*best, independent / len(stacked)).fit(samples)


class _Fold:
    def __init__(self, x: Tensor, groups: Tensor, index: int, seed: int) -> None:
        places, rows = shuffled(groups, _random.generator(seed))
        held = places.unique().tensor_split(_FOLDS)[index]
        is_held, self.seed = torch.isin(places, held), seed
        self.rest, self.count = x[..., rows[~is_held], :], _effective_count(places[~is_held])
        self.held, self.groups = x[..., rows[is_held], :], places[is_held] - held[0]

    def losses(self, setting: _Setting) -> Tensor:
        score = _estimator(*setting, self.count).fit(self.rest)
        return self.by_group(score_matching_loss(score, self.held, probes=2, seed=self.seed))

    def divergences(self, setting: _Setting) -> Tensor:
        """The mean divergence of the score at the rows that it was fitted to, and at the others."""
        score = _estimator(*setting, self.count).fit(self.rest)
        values = [
            score_matching_loss(score, x, seed=self.seed) - score(x).square().sum(-1) / 2
            for x in (self.rest, self.held)
        ]
        return torch.stack([each.mean() for each in values])

    def by_group(self, values: Tensor) -> Tensor:
        """The total of each held-out group, since groups are independent and their rows are not."""
        totals = values.new_zeros(*values.shape[:-1], int(self.groups[-1]) + 1)
        return totals.index_add_(-1, self.groups, values).flatten()


def _check_support(setting: _Setting, folds: list[_Fold], count: float) -> None:
    """If a feature of the fit rests on n rows, 1 / n of its curvature at one of them is that row's
    own doing, and a held-out row lacks that share. The fit then has ``count / n`` features."""
    fitted, held_out = torch.stack([fold.divergences(setting) for fold in folds]).mean(0)
    own_share = max(0, float(1 - held_out / fitted))
    # The features, over the rows of each. A good fit in more dimensions has more.
    if count * own_share**2 > 25 + folds[0].rest.shape[-1]:
        raise ValueError(
            "the best fit to these samples has many narrow bumps of a few rows each. They may be "
            "real, or the rows may be jittered repeats. Pass groups=, with one label for the rows "
            "that share an origin; or groups=range(M) if all M rows are independent"
        )


def _effective_count(groups: Tensor) -> float:
    """How many rows of equal weight would give a mean as precise as these groups do."""
    return len(groups) ** 2 / int(groups.bincount().square().sum())


def _neighbours(method: str, power: int, capacity: int) -> list[_Setting]:
    grid = itertools.product(range(power - 1, power + 2), range(capacity - 1, capacity + 2))
    return [(method, p, c) for p, c in grid if -6 <= p <= 4 and -3 <= c <= 6]


def _estimator(method: str, power: int, capacity: int, count: float) -> ScoreEstimator:
    if method == "nu":
        return NuMethod(steps=math.ceil(count**0.5 / 2 * 1.5**capacity), bandwidth=2.0**power)
    if method == "stein":
        return Stein(ridge=0.1 * 3.0**-capacity, bandwidth=2.0**power)
    return SSGE(share=1 - 0.01 * 3.0**-capacity, bandwidth=2.0**power)
