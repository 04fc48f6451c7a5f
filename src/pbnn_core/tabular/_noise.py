"""The estimators' likelihoods, each with a few numbers to be calibrated on held-out rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints

from pbnn_core.models.likelihoods import CategoricalLikelihood, Likelihood, StudentTWithCDF

COMPONENTS = 3
OUTPUTS = 3 * COMPONENTS  # a location, a scale and a logit for each
_OFFSET = 0.5


class Mixture(Distribution):
    """Student-t components, on a leading axis, with their log weights."""

    support = constraints.real

    def __init__(self, log_weights: Tensor, parts: StudentTWithCDF) -> None:
        self.log_weights, self.parts = log_weights, parts
        super().__init__(parts.batch_shape[1:], validate_args=False)

    def average(self, values: Tensor) -> Tensor:
        return (self.log_weights.exp() * values).sum(0)

    @property
    def mean(self) -> Tensor:
        return self.average(self.parts.mean)

    @property
    def variance(self) -> Tensor:
        return self.average(self.parts.variance + (self.parts.mean - self.mean).square())

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_weights + self.parts.log_prob(value)).logsumexp(0)

    def cdf(self, value: Tensor) -> Tensor:
        return self.average(self.parts.cdf(value))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        chosen = Categorical(logits=self.log_weights.movedim(0, -1)).sample()
        return self.parts.sample().gather(0, chosen[None])[0]


class MixtureNoise(Likelihood):
    """Each standardised target is a mixture of Student-t distributions that depends on the input.

    The tails absorb outliers, and the mixture allows skew and several modes. ``least`` bounds the
    scales from below, and ``stretch`` and ``floor`` are the calibration. Each is a list with one
    entry a target. A network gives ``OUTPUTS`` numbers a target. One more a target may follow
    them: the *doubt*, a variance of the location, which widens every component.
    """

    def __init__(
        self,
        least: list[float],
        df: float = 8,
        flat: bool = False,
        stretch: Any = None,
        floor: Any = None,
    ) -> None:
        super().__init__()
        self.least, self.df, self.flat, self.stretch, self.floor = least, df, flat, stretch, floor

    def distribution(self, output: Tensor) -> Mixture:
        own, doubt = output.tensor_split([OUTPUTS * len(self.least)], -1)
        shift, raw, logit = own.unflatten(-1, (3, COMPONENTS, -1)).movedim((-3, -2), (0, 1))
        # The components share one location and differ by small offsets, so that all of them
        # learn the trend and the mixture splits only where the data call for it.
        loc = torch.cat([shift[:1], shift[:1] + _OFFSET * shift[1:]])
        squares = (torch.nn.functional.softplus(raw) + 1e-4).square()
        if self.stretch is not None:
            squares = squares * output.new_tensor(self.stretch) ** 2
            squares = squares + output.new_tensor(self.floor) ** 2
        # Filled on the device, since a copy to it would make every training step wait.
        squares = squares + torch.cat([output.new_full((1,), low**2) for low in self.least])
        if doubt.numel():
            squares = squares + doubt * ((self.df - 2) / self.df)
        if self.flat:
            loc, squares, logit = loc[..., 0], squares[..., 0], logit[..., 0]
        return Mixture(logit.log_softmax(0), StudentTWithCDF(self.df, loc, squares.sqrt()))

    def training_log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """Each row's log-likelihood, weighted by the root of its predicted std.

        A plain log-likelihood lets the network write a hard region off as noise, after which that
        region's gradient is too small to correct it. The weight depends on x only, so the best
        distribution at each x is unchanged.
        """
        mixture = self.distribution(output)
        with torch.no_grad():
            root = mixture.variance.pow(0.25)
            emphasis = (root / root.mean(2, keepdim=True)).clamp_max(10)
        return (emphasis * mixture.log_prob(y)).sum(3)

    def slopes_of_means(self, output: Tensor) -> Iterator[Tensor]:
        """For each target, its mean's gradient in the outputs that are locations."""
        slopes = _OFFSET * self.distribution(output).log_weights.exp().movedim(0, -2)
        slopes[..., 0, :] = 1
        for target in torch.eye(len(self.least)).to(output):
            locations = (slopes * target).flatten(-2)
            yield torch.nn.functional.pad(locations, (0, output.shape[-1] - locations.shape[-1]))


def moved(output: Tensor, by: Tensor) -> Tensor:
    """The first outputs are the shared locations, one a target."""
    return output + torch.nn.functional.pad(by, (0, output.shape[-1] - by.shape[-1]))


def scale_disagreement(output: Tensor, spread: list[float]) -> Tensor:
    """Scale, by one factor a target, how far each draw's mean lies from the mean of all."""
    if all(factor == 1 for factor in spread):
        return output
    means = MixtureNoise([0.0] * len(spread)).distribution(output).mean
    return moved(output, (output.new_tensor(spread) - 1) * (means - means.mean((0, 1))))


class TemperedClasses(CategoricalLikelihood):
    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def distribution(self, output: Tensor) -> Distribution:
        return super().distribution(output / self.temperature)
