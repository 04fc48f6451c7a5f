"""Likelihoods of class labels and of counts."""

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, NegativeBinomial, Poisson

from pbnn_core import _checks
from pbnn_core.models.likelihoods import information
from pbnn_core.models.likelihoods.base import Likelihood, has_own_log_prob
from pbnn_core.models.likelihoods.noise import ConstantNoise

_ANY_SIGN = -(2**31)


class BernoulliLikelihood(Likelihood):
    """Targets of 0 or 1; each output is a logit.

    Args:
        ignore_index: As for :class:`CategoricalLikelihood`.

    Example:
        >>> BernoulliLikelihood().log_prob(torch.zeros(1, 1, 2, 1), torch.tensor([0, 1])).exp()
        tensor([[[0.5000, 0.5000]]])
    """

    output_role, has_temperature = "logit", True

    def __init__(self, *, ignore_index: int = -100) -> None:
        super().__init__()
        self.ignore_index = _checks.count("ignore_index", ignore_index, minimum=_ANY_SIGN)

    def distribution(self, output: Tensor) -> Distribution:
        return Bernoulli(logits=output, validate_args=False)


class CategoricalLikelihood(Likelihood):
    """Targets are class numbers from 0 to C - 1, shaped like the output without its C logits.

    Args:
        class_axis: The axis of the network's output that holds the logits, and so the axis of a
            prediction's ``mean`` that holds the probabilities. For ``[N, C, H, W]`` it is 1.
        ignore_index: A label that stands for no observation, such as a void pixel or a padding
            token. Training, the posterior and the metrics leave it out.

    Example:
        >>> CategoricalLikelihood().log_prob(torch.zeros(1, 1, 2, 4), torch.tensor([0, 3])).exp()
        tensor([[[0.2500, 0.2500]]])
        >>> pixels = CategoricalLikelihood(class_axis=1, ignore_index=255)
        >>> pixels.log_prob(torch.zeros(1, 1, 1, 4, 3), torch.tensor([[0, 255, 3]])).exp()
        tensor([[[0.0625]]])
    """

    output_role, has_temperature = "logit", True
    class_axis: int

    def __init__(self, *, class_axis: int = -1, ignore_index: int = -100) -> None:
        super().__init__()
        self.class_axis = _checks.count("class_axis", class_axis, minimum=_ANY_SIGN)
        self.ignore_index = _checks.count("ignore_index", ignore_index, minimum=_ANY_SIGN)

    def distribution(self, output: Tensor) -> Distribution:
        shape = tuple(output.shape[2:])
        if not 0 < abs(self.class_axis) < len(shape) or shape[self.class_axis] < 2:
            raise ValueError(
                "CategoricalLikelihood needs a logit for each of at least two classes on "
                f"{self._axis_name()}, after the rows; the network's output has shape {shape}"
            )
        logits = output.movedim(self.class_axis % len(shape) + 2, -1)
        return Categorical(logits=logits, validate_args=False)

    def target_mean(self, output: Tensor) -> Tensor:
        axes = output.ndim - 2
        return super().target_mean(output).movedim(-1, self.class_axis % axes - axes)

    def check_targets(self, y: Tensor, output: Tensor) -> None:
        shape = (len(y), *output.shape[3:])
        wide = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
        axes = [axis for axis in wide if shape[:axis] + shape[axis + 1 :] == y.shape]
        if axes and self.class_axis % len(shape) not in axes and not has_own_log_prob(self):
            raise ValueError(
                f"the logits are expected on {self._axis_name()}, but outputs of shape {shape} and "
                f"y of shape {tuple(y.shape)} have them on axis {axes[0]}; "
                f"pass class_axis={axes[0]} to CategoricalLikelihood"
            )
        super().check_targets(y, output)

    def _axis_name(self) -> str:
        return "the last axis" if self.class_axis == -1 else f"axis {self.class_axis}"


class PoissonLikelihood(Likelihood):
    """Counts whose variance equals their mean; each output is the logarithm of a mean.

    Most real counts vary more than that, and need :class:`NegativeBinomialLikelihood`.

    Example:
        >>> PoissonLikelihood().log_prob(torch.zeros(1, 1, 2, 1), torch.tensor([0, 2])).exp()
        tensor([[[0.3679, 0.1839]]])
    """

    output_role = "log mean"
    least_precision = torch.float64  # log_prob is a small difference of terms as large as y log y

    def distribution(self, output: Tensor) -> Distribution:
        return Poisson(output.exp(), validate_args=False)

    def fisher(self, output: Tensor) -> Tensor:
        return information.diagonal(output.exp(), output)


class NegativeBinomialLikelihood(ConstantNoise):
    """Counts with variance ``mean + dispersion * mean**2``; each output is the log of a mean.

    Args:
        dispersion: With ``None`` each member learns its own, starting from 1. Near 0 the counts
            are Poisson.
        outputs: As for :class:`GaussianLikelihood`.

    Example:
        >>> counts = NegativeBinomialLikelihood(dispersion=1.0)
        >>> counts.log_prob(torch.zeros(1, 1, 2, 1), torch.tensor([0, 2])).exp()
        tensor([[[0.5000, 0.1250]]])
    """

    output_role = "log mean"
    least_precision = torch.float64

    def __init__(self, dispersion: float | None = None, *, outputs: int = 1) -> None:
        super().__init__("dispersion", dispersion, outputs)

    @property
    def dispersion(self) -> Tensor | float:
        """The fixed dispersion, or the learned ones as ``[members, outputs]``."""
        return self._fixed if self.log_scale is None else self.log_scale.detach().exp()

    def distribution(self, output: Tensor) -> Distribution:
        dispersion = self._scale(output).to(output.dtype)
        logits = output + dispersion.log()
        return NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def fisher(self, output: Tensor) -> Tensor:
        return information.diagonal(1 / ((-output).exp() + self._scale(output)), output)
