"""Priors on the Bayesian weights, and one on functions that is known by its samples."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints

from pbnn_core import _checks
from pbnn_core.models.likelihoods.base import support_of


def _log_normal(w: Tensor, std: float) -> Tensor:
    return (w * w).mul_(-0.5 / std**2).sub_(math.log(std * math.sqrt(2 * math.pi)))


class Prior(nn.Module):
    #: How many weights the density covers at once; None if it treats each on its own.
    dimension: int | None = None

    def log_prob(self, w: Tensor) -> Tensor:
        raise NotImplementedError


class GaussianPrior(Prior):
    """Independent :math:`\\mathcal N(0, \\text{std}^2)` weights. Its KL has a closed form.

    Example:
        >>> GaussianPrior(std=1.0).kl(torch.tensor([0.0, 2.0]), torch.zeros(2))
        tensor([0., 2.])
    """

    def __init__(self, std: float = 1.0) -> None:
        super().__init__()
        self.std = _checks.positive("std", std)

    def log_prob(self, w: Tensor) -> Tensor:
        """The log-density of each entry of ``w``."""
        return _log_normal(w, self.std)

    def kl(self, mean: Tensor, log_std: Tensor) -> Tensor:
        """KL from each Gaussian ``(mean, exp(log_std))`` to this prior, :eq:`gaussian-kl`."""
        second_moment = torch.addcmul((2 * log_std).exp(), mean, mean)
        return torch.add(math.log(self.std) - 0.5 - log_std, second_moment, alpha=0.5 / self.std**2)

    def extra_repr(self) -> str:
        return f"std={self.std:g}"


class SparseInputs(GaussianPrior):
    """What an inferred prior starts from: a Gaussian, and a way to switch idle inputs off.

    In training that is a group lasso on the weights that leave each input. Held-out rows choose
    between a weak one, for a sharp function, and a strong one, for a smooth function.
    """

    def lassos(self, inputs: int) -> list[list[float]]:
        """The weak and the strong one, each with a strength an input."""
        return [[0.5] * inputs, [4.0] * inputs]

    def widths(self, layout: Any) -> Tensor | None:
        """Factors ``[K]`` of the prior variances in a Laplace posterior. With None, the marginal
        likelihood chooses one."""
        return None


class ScaleMixturePrior(Prior):
    """Each weight comes from a wide centred Gaussian with probability ``wide_share``, or a narrow.

    Its KL is sampled.

    Example:
        >>> prior = ScaleMixturePrior(wide_std=1.0, narrow_std=0.01)
        >>> prior.log_prob(torch.tensor([0.0, 100.0])).round()
        tensor([ 3.0000e+00, -5.0020e+03])
    """

    def __init__(
        self, wide_std: float = 1.0, narrow_std: float = 0.1, wide_share: float = 0.5
    ) -> None:
        super().__init__()
        self.wide_std = _checks.positive("wide_std", wide_std)
        self.narrow_std = _checks.positive("narrow_std", narrow_std)
        self.wide_share = _checks.share("wide_share", wide_share, ends=False)

    def log_prob(self, w: Tensor) -> Tensor:
        """The log-density of each entry of ``w``."""
        return torch.logaddexp(
            math.log(self.wide_share) + _log_normal(w, self.wide_std),
            math.log1p(-self.wide_share) + _log_normal(w, self.narrow_std),
        )


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of a torch distribution with its tensors replaced; they have no ``.to``."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    if isinstance(value, Distribution | Transform):
        value = copy.copy(value)
        vars(value).update({key: _map_tensors(function, item) for key, item in vars(value).items()})
    if isinstance(value, Distribution):  # validation would make every step wait for the device
        Distribution.__init__(value, value.batch_shape, value.event_shape, validate_args=False)
    return value


class _DistributionPrior(Prior):
    """A torch distribution over one weight, or over all the Bayesian weights of a member."""

    def __init__(self, distribution: Distribution) -> None:
        super().__init__()
        if not isinstance(support := support_of(distribution), type(constraints.real)):
            raise ValueError(
                f"prior must allow every real value, as the Gaussian posterior does; "
                f"{type(distribution).__name__} has support {support}"
            )
        shape = distribution.batch_shape + distribution.event_shape
        if len(shape) > 1:
            raise ValueError(f"prior must be over a number or a vector, got shape {tuple(shape)}")
        self.dimension = shape[0] if shape else None
        self._template = _map_tensors(self._as_buffer, distribution)

    def _as_buffer(self, tensor: Tensor) -> Tensor:
        """Buffers follow the model to its device and dtype."""
        own = tensor.detach().clone()
        self.register_buffer(f"tensor_{len([*self.buffers()])}", own, persistent=False)
        return own

    def log_prob(self, w: Tensor) -> Tensor:
        buffers = self.buffers()
        distribution = _map_tensors(lambda _: next(buffers), self._template)
        log_prob = distribution.log_prob(w)
        return log_prob.sum(-1) if distribution.batch_shape else log_prob


def as_prior(prior: Any) -> Prior:
    if prior is None:
        return GaussianPrior()
    if isinstance(prior, Distribution):
        return _DistributionPrior(prior)
    if not isinstance(prior, Prior):
        raise TypeError(
            "prior must be a GaussianPrior, a ScaleMixturePrior or a torch distribution, "
            f"got {prior!r}"
        )
    return copy.deepcopy(prior)


class PiecewisePrior:
    """Random functions on [0, 1], known only by their samples: a prior for :class:`FunctionalELBO`.

    A Poisson number of change points fall uniformly. Each piece has a uniform level in [0, 1];
    or, if ``linear``, the function joins such levels at both ends and at the change points.

    Args:
        linear: Piecewise linear, in place of constant.
        changes: The mean number of change points.

    Example:
        >>> PiecewisePrior(linear=True)(torch.rand(7, 1), 100).shape
        torch.Size([100, 7])
    """

    def __init__(self, *, linear: bool = False, changes: float = 3.0) -> None:
        self.linear, self.changes = linear, _checks.positive("changes", changes)

    def __call__(self, x: Tensor, count: int) -> Tensor:
        """The values ``[count, N]`` of that many functions at ``x``, ``[N, 1]``. It uses torch's
        global generator, and holds each function level beyond the ends."""
        if x.ndim != 2 or x.shape[1] != 1:
            raise ValueError(f"x must have shape [N, 1], got {tuple(x.shape)}")
        most = int(self.changes + 8 * self.changes**0.5 + 8)  # more has a chance below 1e-12
        gaps = x.new_empty(_checks.count("count", count), most).exponential_(self.changes)
        knots = torch.nn.functional.pad(gaps.cumsum(1).clamp_max(1), (1, 0))
        levels, at = torch.rand_like(knots), x.T.clamp(0, 1).expand(count, -1).contiguous()
        right = torch.searchsorted(knots, at).clamp(1, most)
        start, end = knots.gather(1, right - 1), knots.gather(1, right)
        along = (at - start) / (end - start) if self.linear else torch.zeros_like(at)
        return torch.lerp(levels.gather(1, right - 1), levels.gather(1, right), along)
