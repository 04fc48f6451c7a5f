"""The regressor's noise, :eq:`mixture-noise`: step 2 of the :ref:`recipe <recipe>`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints
from torch.nn.functional import pad, softplus

from pbnn_core.models.likelihoods import Likelihood, StudentTWithCDF

OUTPUTS = 9  # of a network for each target: the m, s and logit of pi of three components
_OFFSET = 0.5
_RAREST = 1e-4  # so that one huge error cannot rule a correlation


class Mixture(Distribution):
    """The sum over c of pi_c t_c. The components' axis leads, which is faster than torch's last."""

    support = constraints.real

    def __init__(self, log_pi: Tensor, t: StudentTWithCDF) -> None:
        self.log_pi, self.t = log_pi, t
        super().__init__(t.batch_shape[1:], validate_args=False)

    def average(self, values: Tensor) -> Tensor:
        return (self.log_pi.exp() * values).sum(0)

    @property
    def mean(self) -> Tensor:
        return self.average(self.t.mean)

    @property
    def variance(self) -> Tensor:
        return self.average(self.t.variance + (self.t.mean - self.mean).square())

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_pi + self.t.log_prob(value)).logsumexp(0)

    def cdf(self, value: Tensor) -> Tensor:
        return self.average(self.t.cdf(value))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        chosen = Categorical(logits=self.log_pi.movedim(0, -1)).sample()
        return self.t.sample().gather(0, chosen[None])[0]

    def scores(self, value: Tensor) -> Tensor:
        """The standard Gaussian values with the same cdf. Several targets are joined by a *Gaussian
        copula*: each keeps its own distribution, and their scores are correlated."""
        return torch.special.ndtri(self.cdf(value).clamp(_RAREST, 1 - _RAREST))

    def log_copula(self, value: Tensor, correlation: Tensor) -> Tensor | float:
        """Each target's share of what that correlation adds to the log-density."""
        if len(correlation) == 1:
            return 0.0
        scores, root = self.scores(value), torch.linalg.cholesky(correlation)
        return (scores**2 - (scores @ root.inverse().T) ** 2) / 2 - root.diagonal().log()

    def sample_together(self, correlation: Tensor) -> Tensor:
        if len(correlation) == 1:
            return self.sample()
        mean = self.mean
        levels = torch.special.ndtr(torch.randn_like(mean) @ torch.linalg.cholesky(correlation).T)
        # Bisection for the quantiles, which Cantelli's inequality puts within a step of the mean.
        value, step = mean, self.stddev * (torch.logit(levels, 1e-12).abs() / 2).exp()
        for _ in range(24):
            step = step / 2
            value = value + step.where(self.cdf(value) < levels, -step)
        return value


class MixtureNoise(Likelihood):
    """Each standardised target is a mixture of Student-t distributions that depends on the input.

    ``least`` bounds the scales from below; ``stretch`` and ``floor`` are the calibration. Each has
    an entry a target. ``flat`` leaves out the axis of a single target. The networks' outputs may be
    followed by the variance v of each target's location, :eq:`table-doubt`.
    """

    def __init__(
        self, least: Any, df: float = 8, stretch: Any = None, floor: Any = None, flat: bool = False
    ) -> None:
        super().__init__()
        self.least, self.df, self.stretch, self.floor, self.flat = least, df, stretch, floor, flat

    def distribution(self, output: Tensor) -> Mixture:
        own, v = output.tensor_split([OUTPUTS * len(self.least)], -1)
        shift, raw, logit = own.unflatten(-1, (3, 3, -1)).movedim((-3, -2), (0, 1))
        # The components share one location and differ by small offsets, so that all of them
        # learn the trend and the mixture splits only where the data call for it.
        m = torch.cat([shift[:1], shift[:1] + _OFFSET * shift[1:]])
        s2 = (softplus(raw) + 1e-4).square()
        if self.stretch is not None:
            s2 = s2 * output.new_tensor(self.stretch) ** 2 + output.new_tensor(self.floor) ** 2
        # Filled on the device, since a copy to it would make every training step wait.
        s2 = s2 + torch.cat([output.new_full((1,), low**2) for low in self.least])
        if v.numel():
            s2 = s2 + v * ((self.df - 2) / self.df)
        if self.flat:
            m, s2, logit = m[..., 0], s2[..., 0], logit[..., 0]
        return Mixture(logit.log_softmax(0), StudentTWithCDF(self.df, m, s2.sqrt()))

    def slopes_of_means(self, output: Tensor) -> Iterator[Tensor]:
        """For each target, its mean's gradient in the outputs that are locations."""
        slopes = _OFFSET * self.distribution(output).log_pi.exp().movedim(0, -2)
        slopes[..., 0, :] = 1
        for target in torch.eye(len(self.least)).to(output):
            yield moved(torch.zeros_like(output), (slopes * target).flatten(-2))


@torch.no_grad()
def start_far(bias: Tensor, far: list[float]) -> None:
    """Start the last component at each target's ``far`` value, or 0 for none. Training would stop
    long before a component had found its way there."""
    shift, _, logit = bias.view(3, 3, -1)[:, -1]
    shift += bias.new_tensor(far) / _OFFSET
    logit -= 3 * bias.new_tensor(far).ne(0)


def calibrated(found: dict[str, Any], flat: bool = False) -> MixtureNoise:
    return MixtureNoise(found["least"], found["df"], found["stretch"], found["floor"], flat)


def moved(output: Tensor, by: Tensor) -> Tensor:
    """Adds to the first outputs. They begin with the shared locations, one a target."""
    return output + pad(by, (0, output.shape[-1] - by.shape[-1]))


def scale_disagreement(output: Tensor, spread: list[float]) -> Tensor:
    """Scale, by one factor a target, how far each draw's mean lies from the mean of all."""
    if all(factor == 1 for factor in spread):
        return output
    means = MixtureNoise([0.0] * len(spread)).distribution(output).mean
    return moved(output, (output.new_tensor(spread) - 1) * (means - means.mean((0, 1))))
