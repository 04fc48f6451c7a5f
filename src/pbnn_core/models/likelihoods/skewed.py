"""Noise that is Gaussian on a logarithmic scale, as that of prices and incomes often is."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, constraints

from pbnn_core.models.likelihoods.noise import GaussianLikelihood


class JohnsonSU(Distribution):
    """``asinh(y / bend)`` is Gaussian. Unlike a log-normal, it allows zero and negative values."""

    support = constraints.real

    def __init__(self, median: Tensor, scale: Tensor, bend: Tensor) -> None:
        self.bend = bend
        self.normal = Normal(torch.asinh(median / bend), scale, validate_args=False)
        super().__init__(self.normal.batch_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.bend * self.normal.mean.sinh() * (self.normal.variance / 2).exp()

    @property
    def variance(self) -> Tensor:
        mean, variance = self.normal.mean, self.normal.variance
        return self.bend**2 / 2 * variance.expm1() * (variance.exp() * (2 * mean).cosh() + 1)

    def log_prob(self, value: Tensor) -> Tensor:
        log_slope = -torch.hypot(value, self.bend).log()
        return self.normal.log_prob(torch.asinh(value / self.bend)) + log_slope

    def cdf(self, value: Tensor) -> Tensor:
        return self.normal.cdf(torch.asinh(value / self.bend))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.bend * self.normal.sample(sample_shape).sinh()


class SkewedLikelihood(GaussianLikelihood):
    """The output is the median, and the noise is in proportion to sqrt(bend^2 + y^2).

    Each member learns the bend: a large one gives plain Gaussian noise, and a small one log-normal
    noise. ``std`` is the noise at a ``typical`` target.
    """

    checked_parameters = frozenset({"log_scale", "log_bend"})
    typical: Tensor
    #: Without this floor, targets of exactly 0 would draw the density into a spike.
    least_bend: Tensor

    def __init__(self, *, outputs: int = 1) -> None:
        super().__init__(outputs=outputs)
        self.log_bend = nn.Parameter(torch.zeros(1, outputs))
        self.register_buffer("typical", torch.ones(1, outputs))
        self.register_buffer("least_bend", torch.zeros(1, outputs))

    def distribution(self, output: Tensor) -> JohnsonSU:
        bend = self.least_bend + self.typical * self.log_bend.exp()
        width = self.by_member(torch.hypot(bend, self.typical), output)
        return JohnsonSU(output, self._scale(output) / width, self.by_member(bend, output))

    def fisher(self, output: Tensor) -> Tensor:
        noise = self.distribution(output)
        each = (noise.normal.stddev * torch.hypot(output, noise.bend.to(output))) ** -2
        return each.reshape(*output.shape[:3], -1).diag_embed()
