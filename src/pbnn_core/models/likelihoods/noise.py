"""Likelihoods of real targets: noise around the network's output."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, StudentT, constraints
from torch.nn.functional import softplus

from pbnn_core import _checks
from pbnn_core.models.likelihoods import information
from pbnn_core.models.likelihoods.base import Likelihood, widened


class ConstantNoise(Likelihood):
    """Noise whose scale is fixed, or learned by each member for each of ``outputs`` targets."""

    checked_parameters = frozenset({"log_scale"})

    def __init__(self, name: str, scale: float | None, outputs: int) -> None:
        super().__init__()
        outputs = _checks.count("outputs", outputs)
        self._fixed = 1.0 if scale is None else _checks.positive(name, scale)
        self.log_scale = nn.Parameter(torch.zeros(1, outputs)) if scale is None else None

    @property
    def noise_parameter(self) -> Tensor | None:
        return self.log_scale if self.output_role == "location" else None

    def _scale(self, output: Tensor) -> Tensor:
        if self.log_scale is None:
            return output.new_full((), self._fixed)
        outputs = self.log_scale.shape[1]
        if outputs > 1 and output.shape[3:][-1:] != (outputs,):
            raise ValueError(
                f"outputs={outputs} must be the last axis of the network's output, "
                f"which has shape {tuple(output.shape[2:])}"
            )
        return self.by_member(widened(self.log_scale).exp(), output)


class GaussianLikelihood(ConstantNoise):
    """Gaussian noise around the network's output.

    Args:
        std: The noise's std. With ``None`` each member learns its own, starting from 1.
        outputs: Learn this many stds a member, one for each entry of the output's last axis.

    Example:
        >>> GaussianLikelihood(std=0.5).log_prob(torch.zeros(1, 1, 2, 1), torch.tensor([0.0, 1.0]))
        tensor([[[-0.2258, -2.2258]]])
    """

    output_role, is_gaussian = "location", True

    def __init__(self, std: float | None = None, *, outputs: int = 1) -> None:
        super().__init__("std", std, outputs)

    @property
    def std(self) -> Tensor | float:
        """The fixed std, or the learned ones as ``[members, outputs]``."""
        return self._fixed if self.log_scale is None else self.log_scale.detach().exp()

    def distribution(self, output: Tensor) -> Distribution:
        return Normal(output, self._scale(output), validate_args=False)

    def describe(self) -> str:
        stds = torch.atleast_2d(torch.as_tensor(self.std)).mean(0).tolist()
        return f"{super().describe()}, noise std {', '.join(f'{std:.3g}' for std in stds[:6])}"


class StudentTWithCDF(Distribution):
    """torch's own has no cdf, and its constructor waits for the device to validate ``df``."""

    support = constraints.real

    def __init__(self, df: float, loc: Tensor, scale: Tensor) -> None:
        self.df, self.loc, self.scale = df, loc, scale
        super().__init__(loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (self.scale.square() * (self.df / (self.df - 2))).expand_as(self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        df, z = self.df, (value - self.loc) / self.scale
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return constant - self.scale.log() - (df + 1) / 2 * (z.square() / df).log1p()

    def cdf(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        if self.df % 2 == 0 and self.df <= 30:  # a finite series, far faster than SciPy
            sine = torch.atan(z / math.sqrt(self.df)).sin()
            cosine_squared, series = 1 - sine.square(), torch.ones_like(z)
            for k in range(int(self.df) // 2 - 1, 0, -1):
                series = 1 + series * cosine_squared * ((2 * k - 1) / (2 * k))
            return (1 + sine * series) / 2
        from scipy.special import stdtr

        return torch.from_numpy(stdtr(self.df, z.detach().cpu().numpy())).to(z)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return StudentT(self.df, self.loc, self.scale).sample(sample_shape)


class StudentTLikelihood(ConstantNoise):
    """Student-t noise, for targets with occasional large errors.

    Args:
        scale: The noise's scale, or ``None`` to learn it. Its std is ``scale * sqrt(df/(df-2))``.
        df: Degrees of freedom; above 2, so that the variance is finite.
        outputs: As for :class:`GaussianLikelihood`.

    Example:
        >>> StudentTLikelihood(1.0, df=4).log_prob(torch.zeros(1, 1, 1, 1), torch.tensor([10.0]))
        tensor([[[-9.1261]]])
    """

    output_role = "location"

    def __init__(self, scale: float | None = None, *, df: float = 4.0, outputs: int = 1) -> None:
        super().__init__("scale", scale, outputs)
        self.df = _checks.positive("df", df)
        if self.df <= 2:
            raise ValueError(f"df must be above 2, or the variance is infinite; got {df}")

    def distribution(self, output: Tensor) -> Distribution:
        return StudentTWithCDF(self.df, output, self._scale(output))

    def fisher(self, output: Tensor) -> Tensor:
        each = (self.df + 1) / (self.df + 3) / self._scale(output).square()
        return information.diagonal(each, output)


class HeteroscedasticLikelihood(Likelihood):
    """Gaussian noise that depends on the input.

    For k targets the network gives 2k outputs: k means, then k numbers whose softplus, plus
    ``min_std``, are the stds.

    Example:
        >>> HeteroscedasticLikelihood().distribution(torch.zeros(1, 1, 5, 2)).mean.shape
        torch.Size([1, 1, 5, 1])
    """

    output_role = "location and std"

    def __init__(self, min_std: float = 1e-3) -> None:
        super().__init__()
        self.min_std = _checks.positive("min_std", min_std)

    def distribution(self, output: Tensor) -> Distribution:
        if output.ndim < 4 or output.shape[-1] % 2:
            raise ValueError(
                "HeteroscedasticLikelihood needs two outputs a target on the last axis, a mean "
                f"and a std; the network's output has shape {tuple(output.shape[2:])}"
            )
        mean, raw = output.chunk(2, -1)
        return Normal(mean, softplus(raw) + self.min_std, validate_args=False)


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
    """Noise that is Gaussian on a logarithmic scale, as that of prices and incomes often is.

    The output is the median, and the noise is in proportion to sqrt(bend^2 + y^2). Each member
    learns the bend: a large one gives plain Gaussian noise, and a small one log-normal noise.
    ``std`` is the noise at a ``typical`` target.
    """

    output_role = "location"
    checked_parameters = frozenset({"log_scale", "log_bend"})
    typical: Tensor
    least_bend: Tensor  # without it, targets of exactly 0 would draw the density into a spike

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
        return information.diagonal(each, output)

    def describe(self) -> str:
        words = "Gaussian on a logarithmic scale; for a typical target"
        return super().describe().replace("Skewed", words)
