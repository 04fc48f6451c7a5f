"""Langevin dynamics through a falling sequence of noise levels."""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pbnn_core import _checks, _random
from pbnn_core.samplers._support import check_start, nan_outside_support


@torch.no_grad()
def annealed_langevin(
    score: Callable[[Tensor, float], Tensor],
    start: Tensor,
    noise_levels: Iterable[float],
    *,
    steps: int = 100,
    step_size: float = 0.1,
    seed: int | None = None,
) -> Tensor:
    """The last position of each chain after :eq:`langevin` at each level in turn.

    Nothing corrects the steps' errors, so the samples are approximate. They keep the last level's
    noise. A chain stays put if its move would leave the support: that is, if the score there is
    NaN, or raises a ``ValueError``.

    Args:
        score: Maps positions and a noise std to the score of the data with that much noise.
        start: ``[chains, d]``.
        noise_levels: The stds, from the largest down.
        steps: At each level.
        step_size: The variance that a step adds, as a multiple of the level's.
        seed: Fixes the noise.

    Example:
        >>> def score(x, noise):  # of a single point at 5
        ...     return (5 - x) / noise**2
        >>> annealed_langevin(score, torch.zeros(2, 1), [4, 1, 0.2, 0.05], seed=0).round()
        tensor([[5.],
                [5.]])
    """
    levels = [_checks.positive("each noise level", level) for level in noise_levels]
    if not levels or levels != sorted(levels, reverse=True):
        raise ValueError(f"noise_levels must run from the largest down, got {levels}")
    steps, step_size = _checks.count("steps", steps), _checks.positive("step_size", step_size)
    check_start(start)
    generator = _random.generator(_random.derive(_random.resolve(seed), "langevin"), start.device)

    def checked_score(level: float, x: Tensor) -> tuple[Tensor]:
        return (_checks.returned("score", score(x, level), x.shape),)

    x, coordinates = start, tuple(range(1, start.ndim))
    for level in levels:
        alpha, at_level = step_size * level**2, functools.partial(checked_score, level)
        (s,) = at_level(x)
        for _ in range(steps):
            noise = torch.empty_like(x).normal_(generator=generator)
            moved = x.add(s, alpha=alpha / 2).add_(noise, alpha=alpha**0.5)
            (new_s,) = nan_outside_support(at_level, moved, x)
            if not x.is_cpu or math.isnan(new_s.sum()):  # to ask a GPU would mean waiting for it
                # A chain that diverges may make the score NaN too, and must not be hidden.
                is_stable = ((moved - x).abs() < 1e6 * level).all(coordinates, keepdim=True)
                stays = is_stable & new_s.isnan().any(coordinates, keepdim=True)
                moved, new_s = torch.where(stays, x, moved), torch.where(stays, s, new_s)
            x, s = moved, new_s
        if not x.is_meta and not x.isfinite().all():
            raise FloatingPointError(f"the chains diverged at noise {level:g}; lower step_size")
    return x
