"""Hamiltonian Monte Carlo, on many chains at once."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pbnn_core import _checks, _cuda_graph, _progress, _random
from pbnn_core.samplers._support import check_start, nan_outside_support

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Chains:
    """What :func:`hmc` returns. The warm-up is in none of it.

    Example:
        >>> chains = hmc(lambda x: -(x**2).sum(1), torch.zeros(4, 2), draws=5, warmup=0)
        >>> chains.draws.shape, chains.acceptance.shape
        (torch.Size([5, 4, 2]), torch.Size([4]))
    """

    #: The positions, ``[draws, chains, d]``.
    draws: Tensor = field(repr=False)
    #: Each chain's mean probability of accepting a proposal, ``[chains]``.
    acceptance: Tensor
    #: How many of each chain's proposals gained over 1,000 nats of energy or were not finite.
    divergences: Tensor
    #: The leapfrog step, in units of ``scale``, ``[chains]``.
    step_size: Tensor
    #: The mass of each coordinate is ``scale ** -2``, ``[chains, d]``.
    scale: Tensor = field(repr=False)


def hmc(
    log_prob: Function,
    start: Tensor,
    *,
    draws: int = 1000,
    warmup: int = 500,
    steps: int = 16,
    step_size: float = 0.1,
    target_acceptance: float = 0.8,
    adapt_mass: bool = True,
    thin: int = 1,
    force: Function | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Chains:
    """Sample from a density by :eq:`leapfrog` and :eq:`metropolis`. Chains are independent.

    Check the result with :func:`r_hat` and :func:`effective_sample_size`. It refuses a
    ``log_prob`` so large that its dtype rounds away the differences that decide a move.

    Args:
        log_prob: Maps ``[chains, d]`` to ``[chains]``, up to a constant. A proposal at which it
            is NaN or infinite is rejected. So is one at which it raises a ``ValueError``, as
            torch's distributions do outside their support; but it then takes several calls to
            find which chains are there. If you set its attribute ``capturable`` to True and give
            no ``force``, a GPU replays it and its gradient as :func:`~pbnn_core.runs.graphed` does.
        start: ``[chains, d]``. Spread the rows out, or the diagnostics cannot see a missed mode.
        draws: How many positions of each chain to keep.
        warmup: Transitions that tune each chain's step size and diagonal mass, and are dropped.
            With 0, ``step_size`` and unit mass are used as they are.
        steps: A proposal takes a random number of leapfrog steps, from 1 to this.
        step_size: Where the tuning starts.
        target_acceptance: What the tuning aims for. Raise it if there are divergences.
        adapt_mass: ``False`` keeps the unit mass, and tunes the step size alone.
        thin: Transitions for each kept draw.
        force: Maps ``[chains, d]`` to ``[chains, d]``, in place of the gradient of ``log_prob``,
            which is then called once a proposal and need not be differentiable. Any fixed function
            leaves the sampler exact; a poor one lowers the acceptance, at every step size.
        seed: Fixes the momenta, the path lengths and the decisions.
        progress: Show a bar on stderr if sampling takes more than two seconds.

    Example:
        >>> chains = hmc(lambda x: -((x - 3) ** 2).sum(1) / 8, torch.zeros(8, 2), draws=300, seed=0)
        >>> chains.draws.shape, chains.draws.mean().round(), chains.draws.std().round()
        (torch.Size([300, 8, 2]), tensor(3.), tensor(2.))
    """
    draws, thin = _checks.count("draws", draws), _checks.count("thin", thin)
    warmup, steps = _checks.count("warmup", warmup, minimum=0), _checks.count("steps", steps)
    step_size = _checks.positive("step_size", step_size)
    target = _checks.share("target_acceptance", target_acceptance, ends=False)
    check_start(start)
    if start.ndim != 2 or not start.numel():
        raise ValueError(f"start must have shape [chains, d], got {tuple(start.shape)}")
    seed, transitions = _random.derive(_random.resolve(seed), "hmc"), warmup + draws * thin
    evaluate = functools.partial(_log_prob_and_force, log_prob, force)
    if force is None and _cuda_graph.is_capturable(log_prob):
        evaluate = _cuda_graph.graphed(evaluate, start.device, transitions * (steps + 1) // 2)

    step, scale = start.new_full((len(start),), step_size), torch.ones_like(start)
    kept = start.new_empty(draws, *start.shape)
    accepted, divergences = torch.zeros_like(step), torch.zeros_like(step, dtype=torch.long)
    with torch.no_grad(), _progress.bar(transitions, "hmc", show=progress) as bar:
        sampler = _Sampler(evaluate, force, start, steps, seed, bar.update)
        if warmup:
            step, scale = _adapt(sampler, step, scale, target, warmup, adapt_mass)
            _check_rounding(sampler.log_prob)  # not before, since a start may lie far out
        for number in range(draws * thin):
            acceptance, error = sampler.advance(step[:, None] * scale)
            accepted += acceptance
            divergences += error > 1000
            kept[number // thin] = sampler.position
    if not warmup:
        _check_rounding(sampler.log_prob)
    return Chains(kept, accepted / (draws * thin), divergences, step, scale)


class _Sampler:
    """The chains' state, and one transition from it, which never waits for the device."""

    def __init__(
        self,
        evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
        force: Function | None,
        start: Tensor,
        steps: int,
        seed: int,
        on_transition: Callable[[], object],
    ) -> None:
        self.evaluate, self.steps, self.on_transition = evaluate, steps, on_transition
        self.evaluate_force = evaluate if force is None else lambda w: (force(w),)
        self.generator, self.lengths = _random.generator(seed, start.device), random.Random(seed)
        self.position = start.detach().clone()
        self.log_prob, self.force = evaluate(self.position)
        _checks.finite("log_prob(start)", self.log_prob)
        _checks.finite("the force at start", self.force)

    def leapfrog(self, r: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """:eq:`leapfrog`. Gives the last position and momentum, and the log-density and force."""
        w, r = self.position, r.addcmul(step, self.force, value=0.5)
        for remaining in reversed(range(self.lengths.randint(1, self.steps))):
            # The momentum of a path that overflows gets it rejected; log_prob need not see it.
            w = w.addcmul(step, r).nan_to_num_(0, 0, 0)
            if remaining:
                r.addcmul_(step, nan_outside_support(self.evaluate_force, w, self.position)[-1])
        log_prob, force = nan_outside_support(self.evaluate, w, self.position)
        return w, r.addcmul_(step, force, value=0.5), log_prob, force

    def advance(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """:eq:`metropolis`. Gives each chain's acceptance probability and its gain in energy.

        ``step`` is the step size times the scale, in whose units the momentum has unit mass.
        """
        initial = torch.empty_like(step).normal_(generator=self.generator)
        w, r, log_prob, force = self.leapfrog(initial, step)
        error = self.log_prob - log_prob + (r.square() - initial.square()).sum(1) / 2
        error = error.nan_to_num(torch.inf, torch.inf, torch.inf).to(step.dtype)
        acceptance = (-error).exp().clamp_max(1)
        accept = torch.empty_like(error).uniform_(generator=self.generator) < acceptance
        self.position = torch.where(accept[:, None], w, self.position)
        self.log_prob = torch.where(accept, log_prob, self.log_prob)
        self.force = torch.where(accept[:, None], force, self.force)
        self.on_transition()
        return acceptance, error


def _adapt(
    sampler: _Sampler, step: Tensor, scale: Tensor, target: float, warmup: int, adapt_mass: bool
) -> tuple[Tensor, Tensor]:
    """The warm-up. Dual averaging tunes the step, and starts again after each new scale.

    The scale is a chain's own std in a window: pooling would add the distance between modes.
    """
    begin, windows = 0, _mass_windows(warmup) if adapt_mass else []
    for window in [*windows, range(warmup, warmup)]:
        centre = log_average = step.log()
        shortfall = torch.zeros_like(step)
        mean = squares = torch.zeros_like(scale)
        for n, number in enumerate(range(begin, window.stop), 1):
            acceptance, _ = sampler.advance(step[:, None] * scale)
            shortfall = shortfall.lerp(target - acceptance, 1 / (n + 10))
            # Half the usual gain: one acceptance is noisier than NUTS's mean over a whole tree.
            log_step = centre - 10 * math.sqrt(n) * shortfall
            step, log_average = log_step.exp(), log_average.lerp(log_step, n**-0.75)
            if number in window:  # Welford's running variance
                offset = sampler.position - mean
                mean = mean + offset / (number - window.start + 1)
                squares = squares + offset * (sampler.position - mean)
        begin, step = window.stop, log_average.exp()
        if window:  # go on with the largest step that moves no coordinate further than before
            std = torch.where(squares > 0, (squares / len(window)).sqrt(), scale)
            step, scale = step * (scale / std).amin(1), std
    return step, scale


def _mass_windows(warmup: int) -> list[range]:
    """Each doubles the last. 15% come first, to find the density's bulk; 20% last, for the step."""
    begin, ends = int(0.15 * warmup), [int(0.8 * warmup)]
    while ends[0] - begin >= 40:
        ends.insert(0, (begin + ends[0]) // 2)
    return [range(a, b) for a, b in itertools.pairwise([begin, *ends]) if b - a >= 20]


def _log_prob_and_force(
    log_prob: Function, force: Function | None, w: Tensor
) -> tuple[Tensor, Tensor]:
    if force is not None:
        value = _checks.returned("log_prob", log_prob(w), w.shape[:1])
        return value, _checks.returned("force", force(w), w.shape)
    with torch.enable_grad():
        w = w.detach().requires_grad_()
        value = _checks.returned("log_prob", log_prob(w), w.shape[:1])
        if not value.requires_grad:
            raise ValueError("log_prob has no gradient; write it in torch, or pass force=")
        return value.detach(), torch.autograd.grad(value.sum(), w)[0]


def _check_rounding(log_prob: Tensor) -> None:
    if log_prob.is_meta or not log_prob.is_floating_point():
        return
    size = float(log_prob.abs().max())
    if (rounding := size * torch.finfo(log_prob.dtype).eps) > 0.25:
        raise ValueError(
            f"log_prob is as large as {size:.1e}, where {log_prob.dtype} rounds it by up to "
            f"{rounding:.2g} nats, too much to decide a move. Leave its constant out, or compute "
            "in float64: start.double(), or model.double(). If a chain is still far from the "
            "density's bulk, start it nearer or raise warmup"
        )
