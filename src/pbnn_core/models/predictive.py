"""The predictive distribution: an equal mixture over members and weight draws."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical, constraints

from pbnn_core import _checks, _random
from pbnn_core.models import _quantiles
from pbnn_core.models._batched import inputs
from pbnn_core.models._quantiles import DRAWS
from pbnn_core.models.likelihoods import Likelihood, align, members, widened
from pbnn_core.models.likelihoods.base import support_of

_KEPT = 2**24  # the most outputs that are kept, and so not computed again


class Predictive:
    """The equal mixture, :eq:`ensemble-prediction`, of a likelihood under fixed weight draws.

    :meth:`PartialBayes.predict` makes one. Results have a row for each input and then the
    target's own axes; for classes, ``mean`` holds the probabilities. If the input of
    ``predict`` requires a gradient, the means, stds, densities and entropies carry one, and nothing
    else does. From outputs in half precision, all but the means and stds are in float32.

    Args:
        outputs: The network's outputs ``[samples, members, N, ...]``, or a function that yields
            them in consecutive blocks of rows, the same at each call. It runs when they are
            needed, under the autocast that is in force now.
        likelihood: Turns outputs into distributions.

    Example:
        >>> from pbnn_core import GaussianLikelihood
        >>> outputs = torch.tensor([-4.0, 4.0]).view(1, 2, 1)  # two members disagree on one row
        >>> pred = Predictive(outputs, GaussianLikelihood(std=3.0))
        >>> pred.mean, pred.epistemic_std, pred.std
        (tensor([0.]), tensor([4.]), tensor([5.]))
        >>> pred.interval(0.9)
        (tensor([-7.8453]), tensor([7.8453]))
    """

    #: Turns outputs into the mixture's components.
    likelihood: Likelihood
    has_gradient = False

    def __init__(
        self, outputs: Tensor | Callable[[], Iterable[Tensor]], likelihood: Likelihood
    ) -> None:
        if isinstance(outputs, Tensor) and outputs.ndim < 3:
            raise ValueError(
                f"outputs must have shape [samples, members, N, ...], got {tuple(outputs.shape)}"
            )
        self._outputs = [outputs.detach()] if isinstance(outputs, Tensor) else outputs
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda", "mps")
        ]
        self.likelihood = likelihood

    @property
    def mean(self) -> Tensor:
        """The mixture's mean."""
        return self._moments[0]

    @property
    def epistemic_std(self) -> Tensor:
        """The std of the components' means, which is what is unknown about the function."""
        return self._moments[1]

    @property
    def aleatoric_std(self) -> Tensor:
        """The root of the components' average variance, which is the noise."""
        if len(self._moments) < 3:
            raise TypeError(f"the distribution of {type(self.likelihood).__name__} has no variance")
        return self._moments[2]

    @property
    def std(self) -> Tensor:
        """The mixture's std, noise included."""
        return torch.hypot(self.epistemic_std, self.aleatoric_std)

    @property
    def entropy(self) -> Tensor:
        """For classes, the entropy of the mixture, in nats."""
        return self._entropies[0]

    @property
    def epistemic_entropy(self) -> Tensor:
        """For classes, the part of :attr:`entropy` that comes from disagreement between draws."""
        return self._entropies[1]

    def log_prob(self, y: Any) -> Tensor:
        """The log-density (or log-probability) of each row of ``y``, ``[N]``."""

        def block(likelihood: Likelihood, output: Tensor, y: Tensor) -> list[Tensor]:
            members.check_members_are_apart(likelihood, output, y)
            likelihood.check_targets(y, output)
            log_prob = members.log_prob_of_rows(likelihood, output, y)
            return [log_prob.logsumexp(DRAWS) - math.log(output.shape[:2].numel())]

        return self.by_row(block, y)[0]

    def cdf(self, y: Any) -> Tensor:
        """The probability that each target is at most its entry of ``y``."""

        def block(likelihood: Likelihood, output: Tensor, y: Tensor) -> list[Tensor]:
            return [
                _quantiles.cdf(*with_targets(likelihood, output.detach(), y)).to(widened(output))
            ]

        return self.by_row(block, y)[0]

    def quantile(self, levels: float | Iterable[float]) -> Tensor:
        """The mixture's own quantiles. Several levels give a leading axis.

        Those of counts are whole numbers. They are exact for a distribution with a ``cdf``, for
        counts, for torch's StudentT and Beta, and for mixtures and transforms of these. For any
        other they come from 20,000 draws.
        """
        many = isinstance(levels, Iterable) and getattr(levels, "ndim", 1) > 0
        listed: Any = levels if many else [levels]
        checked = [_checks.share("each level", level, ends=False) for level in listed]

        def block(likelihood: Likelihood, output: Tensor) -> list[Tensor]:
            precise = output.detach().double()
            found = _quantiles.quantiles(of_numbers(likelihood, precise), checked, precise)
            return [quantile.to(widened(output)) for quantile in found]

        quantiles = self.by_row(block)
        return torch.stack(quantiles) if many else quantiles[0]

    def interval(self, coverage: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval ``(lower, upper)`` for a new target, noise included.

        For counts both ends belong to it, and it holds at least ``coverage`` of the probability.
        """
        tail = (1 - _checks.share("coverage", coverage, ends=False)) / 2
        lower, upper = self.quantile([tail, 1 - tail])
        return lower, upper

    @torch.no_grad()
    def sample(self, count: int, *, noise: bool = True, seed: int | None = None) -> Tensor:
        """``[count, N, ...]`` joint draws: each takes one set of weights for all the rows.

        With ``noise=False`` they are functions (the likelihood's mean), otherwise targets. No
        set of weights is used again before all have been used.
        """
        count, seed = _checks.count("count", count), _random.resolve(seed)
        parts = []
        for output in self.blocks():
            order = torch.randperm(output.shape[:2].numel(), generator=_random.generator(seed))
            picked = order[torch.arange(count) % len(order)]
            parts.append(output.flatten(0, 1)[picked.to(output.device)])
        chosen, likelihood = widened(torch.cat(parts, 1)[None]), self.likelihood
        if output.shape[1] > 1:  # each draw takes the place of a member
            likelihood = members.for_members(likelihood, picked % output.shape[1])
        if not noise:
            return likelihood.target_mean(chosen)[0]
        with _random.TURN, _random.seeded(_random.derive(seed, "noise"), chosen.device):
            return likelihood.distribution(chosen).sample()[0]

    def blocks(self) -> Iterator[Tensor]:
        """The outputs ``[samples, members, rows, ...]``, in consecutive blocks of rows."""
        if not callable(self._outputs):
            yield from self._outputs
            return
        kept: list[Tensor] = []
        source, size, shape = None, 0, None
        while True:
            with contextlib.ExitStack() as autocasts:  # not around the reader
                autocasts.enter_context(torch.set_grad_enabled(self.has_gradient))
                for settings in self._autocasts:
                    autocasts.enter_context(torch.autocast(*settings, cache_enabled=False))
                source = source or iter(self._outputs())
                if (block := next(source, None)) is None:
                    break
            if shape not in (None, own := tuple(block.shape[3:])):
                raise ValueError(
                    f"a row's output has shape {shape} in one batch and {own} in another; pad "
                    "all batches to one length, or predict them one at a time"
                )
            size, shape = size + block.numel(), own
            kept = [*kept, block] if size <= _KEPT else []
            yield block
        self._outputs = kept or self._outputs

    def map_blocks(self, function: Callable[..., Iterable[Tensor]], *targets: Any) -> list[Tensor]:
        """Compute something for every row, such as a metric of your own, in bounded memory.

        ``function(outputs, *targets)`` gets each of :meth:`blocks`, with the same rows of
        ``targets``. It returns a tuple of tensors ``[rows, ...]``, and each is joined over blocks.
        """
        results: list[Tensor] = []
        stop = 0
        for output in self.blocks():
            if stop == 0:
                given = [torch.atleast_1d(inputs.as_targets(y, output)) for y in targets]
            start, stop = stop, stop + output.shape[2]
            if any(len(y) < stop for y in given):
                raise ValueError(f"y must have a row for each input, got only {len(given[0])}")
            with torch.set_grad_enabled(self.has_gradient):
                parts = list(function(output, *(y[start:stop] for y in given)))
                earlier = results or [part[:0] for part in parts]
                results = [_append(*pair, start) for pair in zip(earlier, parts, strict=True)]
        if any(len(y) != stop for y in given):
            raise ValueError(f"y must have {stop} rows, one for each input; got {len(given[0])}")
        return [result[:stop] for result in results]

    def by_row(self, function: Callable[..., Iterable[Tensor]], *targets: Any) -> list[Tensor]:
        # For all that concerns one row at a time: map_blocks, with the likelihood passed first.
        return self.map_blocks(partial(function, self.likelihood), *targets)

    @cached_property
    def _moments(self) -> list[Tensor]:
        def block(likelihood: Likelihood, output: Tensor) -> list[Tensor]:
            # In float64, so that the variance of very large targets does not overflow.
            mean, of_mean, noise = likelihood.moments(output.double())
            epistemic = mean.var(DRAWS, correction=0) + of_mean.mean(DRAWS)
            variances = [epistemic] if noise is None else [epistemic, noise.mean(DRAWS)]
            return [mean.mean(DRAWS).to(output), *(root(each).to(output) for each in variances)]

        return self.by_row(block)

    @cached_property
    def _entropies(self) -> list[Tensor]:
        def block(likelihood: Likelihood, output: Tensor) -> list[Tensor]:
            components = of_classes(likelihood, output)
            total = Categorical(components.probs.mean(DRAWS), validate_args=False).entropy()
            return [total, (total - components.entropy().mean(DRAWS)).clamp_min(0)]

        return self.by_row(block)


class Marginalised(Predictive):
    """A prediction whose weights can be integrated out, for one row at a time.

    A few draws with little noise would give a row of spikes. So ``outputs`` serve for joint draws
    only, and all else is asked of ``marginal``, and given in ``dtype``.
    """

    def __init__(
        self,
        outputs: Callable[[], Iterable[Tensor]],
        likelihood: Likelihood,
        marginal: Predictive,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(outputs, likelihood)
        self.marginal, self._dtype = marginal, dtype

    def by_row(self, function: Callable[..., Iterable[Tensor]], *targets: Any) -> list[Tensor]:
        self.marginal.has_gradient = self.has_gradient
        return [each.to(dtype=self._dtype) for each in self.marginal.by_row(function, *targets)]


def of_classes(likelihood: Likelihood, output: Tensor) -> Categorical:
    """The components, if their targets are labels. Those of 0 or 1 have two classes."""
    components = likelihood.distribution(widened(output))
    if isinstance(components, Bernoulli):
        probs = torch.stack([1 - components.probs, components.probs], -1)
        return Categorical(probs, validate_args=False)
    if not isinstance(components, Categorical):
        raise TypeError(f"this measure is for classes, got {type(likelihood).__name__}")
    return components


def of_numbers(likelihood: Likelihood, output: Tensor) -> Distribution:
    """The components, if their targets are real numbers or counts, and not classes."""
    components = likelihood.distribution(output)
    is_binary = support_of(components) is constraints.boolean
    if is_binary or isinstance(components, Categorical | OneHotCategorical):
        raise TypeError(
            "intervals, quantiles and the cdf need a continuous likelihood or counts, got "
            f"{likelihood.describe()}; class probabilities are in .mean"
        )
    return components


def with_targets(likelihood: Likelihood, output: Tensor, y: Tensor) -> tuple[Distribution, Tensor]:
    """The same, and the targets in the components' shape and dtype."""
    output = widened(output, likelihood.least_precision)
    components = of_numbers(likelihood, output)
    return components, align(y, components).to(output.dtype)


def root(variance: Tensor) -> Tensor:
    """With a gradient of 0, and not of NaN, where it is 0."""
    return variance.where(variance != 0, 1).sqrt() * (variance != 0)


def _append(rows: Tensor, part: Tensor, used: int) -> Tensor:
    """Grow by doubling: thousands of small results kept between large temporaries would
    fragment the heap until the process held gigabytes."""
    if used + len(part) > len(rows):
        rows = torch.cat([rows[:used], part.new_empty(used + len(part), *part.shape[1:])])
    rows[used : used + len(part)] = part
    return rows
