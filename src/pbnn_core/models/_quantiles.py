"""The cdf and the quantiles of an equal mixture of any distribution of numbers, entry by entry."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D

from pbnn_core import _random
from pbnn_core.models.likelihoods.base import support_of

DRAWS = (0, 1)  # the axes of samples and members, along which the components lie
_SAMPLED = 20_000  # draws of each entry, where there is no cdf
_SUMMED = 2**12  # the most probabilities that are added up to a cdf
# Each cdf that torch lacks: a function of SciPy's, and its arguments.
_FORMULAS: dict[type[D.Distribution], Callable[[Any, Tensor], tuple[Any, ...]]] = {
    D.StudentT: lambda d, y: ("stdtr", d.df, (y - d.loc) / d.scale),
    D.Beta: lambda d, y: ("betainc", d.concentration1, d.concentration0, y),
    D.Poisson: lambda d, y: ("gammaincc", y + 1, d.rate),
    D.NegativeBinomial: lambda d, y: ("betainc", d.total_count, y + 1, (-d.logits).sigmoid()),
}


def cdf(components: D.Distribution, value: Tensor) -> Tensor:
    try:
        return _component_cdf(components, value).mean(DRAWS)
    except NotImplementedError:
        return (_draws(components, value.device) <= value).to(value.dtype).mean(0)


def quantiles(components: D.Distribution, levels: Sequence[float], like: Tensor) -> list[Tensor]:
    """For each level, the least value whose cdf reaches it. ``like`` is in float64."""
    mean = std = like.new_full((components.batch_shape + components.event_shape)[2:], math.nan)
    with contextlib.suppress(NotImplementedError):
        mean = components.mean.mean(DRAWS)
        std = (components.variance + (components.mean - mean).square()).mean(DRAWS).sqrt()
    try:
        return [_solve(components, level, mean, std) for level in levels]
    except NotImplementedError:
        draws = _draws(components, like.device).sort(0).values
        return [draws[math.ceil(level * len(draws)) - 1] for level in levels]


def _solve(components: D.Distribution, level: float, mean: Tensor, std: Tensor) -> Tensor:
    """Shrink a bracket with cdf(low) < level <= cdf(high), by secant steps or else by halving.

    The secant is that of the cdf's probit z, which for a Gaussian is a straight line.
    """
    # Cantelli's inequality brackets the quantile of any distribution with a variance.
    odds, is_count = math.sqrt(level / (1 - level)), support_of(components).is_discrete
    low = (mean - std / odds).nan_to_num(-1e300, -1e300, -1e300)
    high = (mean + std * odds).nan_to_num(1e300, 1e300, 1e300)
    if is_count:
        low, high = low.ceil() - 1, high.ceil()
    wanted = NormalDist().inv_cdf(level)
    y, z, slope = mean, torch.zeros_like(mean), std
    for step in itertools.count():
        is_early = step < 50  # what is left then is a point mass, which only the floats can find
        middle = ((low + high) / 2).where(std.isfinite() & is_early, _middle_float(low, high))
        if is_count:  # small counts are tried first, since their cdf may be a sum
            middle = torch.where(low.abs() < _SUMMED, middle.minimum(2 * low.abs() + 16), middle)
            middle = middle.floor().clamp(low + 1, high - 1)
        # Finished entries stay put, so that no row depends on the others in its block.
        is_open = (low < middle) & (middle < high)
        if not is_open.any():
            break
        secant = y + slope * (wanted - z)
        is_trusted = (low < secant) & (secant < high) & (is_early and not is_count)
        new_y = torch.where(is_trusted, secant, middle)
        reached = _component_cdf(components, new_y).mean(DRAWS)
        is_near = ((reached - level).abs() < 1e-8 * min(level, 1 - level)) & (not is_count)
        low = torch.where(is_open & (is_near | (reached < level)), new_y, low)
        high = torch.where(is_open & (is_near | (reached >= level)), new_y, high)
        high = high.masked_fill(is_open & reached.isnan(), math.nan)
        new_z = torch.special.ndtri(reached)
        y, z, slope = new_y, new_z, (new_y - y) / (new_z - z) if step else std
    return high


def _middle_float(low: Tensor, high: Tensor) -> Tensor:
    """The bits of a positive float, read as an integer, count the floats below it."""
    first, last = (end.abs().view(torch.int64) * end.sign().long() for end in (low, high))
    middle = first // 2 + last // 2
    return middle.abs().view(torch.float64) * middle.sign()


def _draws(components: D.Distribution, device: torch.device) -> Tensor:
    rounds = math.ceil(_SAMPLED / components.batch_shape[:2].numel())
    with contextlib.suppress(NotImplementedError), _random.TURN, _random.seeded(0, device):
        return torch.cat([components.sample().flatten(0, 1) for _ in range(rounds)])
    name = type(components).__name__
    raise TypeError(f"quantiles and the cdf need a method cdf or sample, and {name} has neither")


def _component_cdf(d: D.Distribution, value: Tensor) -> Tensor:
    """At any value, also one outside the support, where torch's own would fail or give NaN."""
    if isinstance(d, D.Independent):
        return _component_cdf(d.base_dist, value)
    if isinstance(d, D.MultivariateNormal | D.LowRankMultivariateNormal):
        return torch.special.ndtr((value - d.mean) / d.stddev)
    if isinstance(d, D.MixtureSameFamily):
        axis = -1 - len(d.event_shape)
        weights = d.mixture_distribution.probs[(..., *[None] * len(d.event_shape))]
        return (weights * _component_cdf(d.component_distribution, value.unsqueeze(axis))).sum(axis)
    support = support_of(d)
    if support.event_dim or (d.event_shape and not isinstance(d, D.TransformedDistribution)):
        raise NotImplementedError
    if support is D.constraints.real:
        return _cdf_inside(d, value)
    if support.is_discrete:
        value, inner = value.floor(), value.new_zeros(()) + getattr(support, "lower_bound", 0)
    else:
        inner = D.biject_to(support)(value.new_zeros(()))
    is_inside = support.check(value)
    inside = _cdf_inside(d, torch.where(is_inside, value, inner))
    return torch.where(is_inside, inside, (value > inner).to(inside.dtype))


def _cdf_inside(d: Any, value: Tensor) -> Tensor:
    if type(d).cdf is D.TransformedDistribution.cdf:
        transform = D.ComposeTransform(d.transforms)
        if not transform.domain.event_dim:
            return transform.sign * (_component_cdf(d.base_dist, transform.inv(value)) - 0.5) + 0.5
    if type(d).cdf is not D.Distribution.cdf and not d.event_shape:
        return d.cdf(value)
    for family, formula in _FORMULAS.items():
        if type(d).log_prob is family.log_prob:  # and so not a zero-inflated subclass, say
            from scipy import special  # importing the package loads torch and numpy only

            name, *arguments = formula(d, value)
            arrays = (argument.detach().cpu().double().numpy() for argument in arguments)
            return torch.from_numpy(getattr(special, name)(*arrays)).to(value)
    support = support_of(d)
    first = getattr(support, "lower_bound", None) if support.is_discrete else None
    if not isinstance(first, int) or (last := value.max()) > first + _SUMMED:
        raise NotImplementedError
    counts = range(first, int(last) + 1)
    masses = (d.log_prob(value.clamp_max(count)).exp() * (count <= value) for count in counts)
    return sum(masses, torch.zeros_like(value))
