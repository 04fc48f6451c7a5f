"""The base class of likelihoods, and how targets meet its distribution."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, constraints

from pbnn_core import _checks
from pbnn_core.models.likelihoods import information

_PROBED_ROWS = 8


class Likelihood(nn.Module):
    """The base class. For a likelihood of your own, write :meth:`distribution`.

    :class:`PartialBayes` works on a copy in which each parameter has a first axis of members, so
    that they share nothing. Always use a parameter through :meth:`by_member`.

    If a target is not simply a draw from the distribution, as when it is censored, write
    :meth:`log_prob` too. It gets the targets in the shape and dtype in which you gave them.

    Example:
        >>> class LaplaceNoise(Likelihood):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.log_scale = torch.nn.Parameter(torch.zeros(1))
        ...
        ...     def distribution(self, output):
        ...         scale = self.by_member(self.log_scale, output).exp()
        ...         return torch.distributions.Laplace(output, scale, validate_args=False)
        >>> LaplaceNoise().log_prob(torch.zeros(1, 1, 2, 1), torch.tensor([0.0, 1.0])).detach()
        tensor([[[-0.6931, -1.6931]]])
    """

    # A "location", a "location and std", a "log mean" or a "logit". It lets `fit` find the units.
    output_role: str | None = None
    is_gaussian = False  # with constant noise around the output
    knows_fisher = True  # whether `fisher` is that of `log_prob`
    has_temperature = False  # whether calibration may scale the outputs
    class_axis: int | None = None
    ignore_index: int | None = None  # a target with this value is left out
    least_precision = torch.float32  # in which targets meet the distribution
    checked_parameters: frozenset[str] = frozenset()  # those known to keep the members apart
    shared_buffers: frozenset[str] | None = None  # those with no axis of members, in a model's copy

    def __init_subclass__(cls) -> None:
        """Shortcuts that are right for a parent need not be for its subclass."""
        super().__init_subclass__()
        cls.output_role = vars(cls).get("output_role")
        cls.is_gaussian = vars(cls).get("is_gaussian", False)
        nearest = next(vars(c) for c in cls.__mro__ if {"log_prob", "fisher"} & vars(c).keys())
        cls.knows_fisher = "fisher" in nearest

    def distribution(self, output: Tensor) -> Distribution:
        """Map outputs ``[samples, members, N, ...]`` to a distribution with those leading axes."""
        raise NotImplementedError(f"{type(self).__name__} needs a method distribution(output)")

    def by_member(self, parameter: Tensor, like: Tensor) -> Tensor:
        """Reshape a parameter ``[members, ...]`` so that each member's entry meets that member in
        ``like``, ``[samples, members, N, ...]``. Its other axes meet the last ones of ``like``."""
        members, *shape = parameter.shape or (1,)
        if any(size > 1 for size in shape[: max(len(shape) + 3 - like.ndim, 0)]):
            raise ValueError(
                f"a parameter of shape {tuple(shape)} a member has more axes than a row of the "
                f"tensor that it is to meet, {tuple(like.shape[3:])}"
            )
        return parameter.reshape(members, *([1] * like.ndim + shape)[2 - like.ndim :])

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """The log-likelihood of each row, ``[samples, members, N]``."""
        return default_log_prob(self, output, y[None])

    def fisher(self, output: Tensor) -> Tensor:
        """The Fisher information in each row's C outputs, ``[samples, members, N, C, C]``.

        The Laplace posterior needs it. It is exact for an exponential family whose KL torch knows.
        For any other distribution it is estimated from 512 draws a row; override it if you know
        the formula. If you write :meth:`log_prob` and not this, the posterior takes the
        curvature of ``log_prob`` at the training targets, less any part that is negative.
        """
        return information.fisher(self.distribution, output)

    def check_targets(self, y: Tensor, output: Tensor) -> None:
        """Raise a ``ValueError`` if ``y`` cannot be targets for outputs shaped like ``output``,
        which may have fewer rows. It runs before training, and so may wait for the device."""
        if y.is_meta or (has_own_log_prob(self) and not _try_own_log_prob(self, y, output)):
            return
        _checks.finite("y", y)
        distribution = self.distribution(widened(output))
        y, support = align(y, distribution, rows=len(y)), support_of(distribution)
        if not support.is_discrete:
            return
        # Bounds may be tensors, which differ between rows, and the output may be of other rows.
        if isinstance(getattr(support, "upper_bound", None), Tensor):
            support = constraints.nonnegative_integer
        y = y.double().masked_fill(ignored(self, y), 0)
        if len(wrong := y[~support.check(y)]):
            advice = "To leave a row out, give it a valid target and a weight of 0"
            if has_own_log_prob(self):
                advice = "If its log_prob takes such targets, give it a check_targets that does too"
            elif self.ignore_index is not None:
                advice = f"Only targets equal to ignore_index={self.ignore_index} are left out"
            raise ValueError(
                f"y must lie in {support} for {type(self).__name__} with outputs of shape "
                f"{tuple(output.shape[2:])}; got {wrong[0].tolist()}. {advice}"
            )

    def target_mean(self, output: Tensor) -> Tensor:
        """The mean of the distribution. That of a label is the probability of each class."""
        found = self.distribution(output)
        try:
            return found.probs if isinstance(found, Categorical) else found.mean
        except NotImplementedError:
            name = type(found).__name__
            raise TypeError(f"{name} has no mean; use quantile(0.5), or give it one") from None

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The mean; its own variance, if outputs carry one; and the noise's, if it is known."""
        mean, found = self.target_mean(output), self.distribution(output)
        try:
            noise = mean * (1 - mean) if isinstance(found, Categorical) else found.variance
        except NotImplementedError:
            noise = None
        return mean, mean.new_zeros(1, 1), noise

    @property
    def noise_parameter(self) -> Tensor | None:
        """The learned log scale of the noise, ``[members, outputs]``, in the targets' units."""
        return None

    def describe(self) -> str:
        """For a model's summary."""
        return type(self).__name__.removesuffix("Likelihood")


def has_own_log_prob(likelihood: Likelihood) -> bool:
    return type(likelihood).log_prob is not Likelihood.log_prob


def default_log_prob(likelihood: Likelihood, output: Tensor, y: Tensor) -> Tensor:
    """For targets ``[members or 1, N, ...]``."""
    precise = widened(output, likelihood.least_precision)
    distribution = likelihood.distribution(precise)
    y = y.reshape(len(y), *align(y[0], distribution).shape)
    y = y.long() if isinstance(distribution, Categorical) else y.to(precise.dtype)
    if likelihood.ignore_index is None:
        log_prob = distribution.log_prob(y)
    else:
        is_ignored = ignored(likelihood, y)
        log_prob = distribution.log_prob(y.masked_fill(is_ignored, 0)).masked_fill(is_ignored, 0)
    by_row = log_prob.flatten(3).sum(3) if log_prob.ndim > 3 else log_prob
    return by_row.to(torch.promote_types(output.dtype, torch.float32))


def _try_own_log_prob(likelihood: Likelihood, y: Tensor, output: Tensor) -> bool:
    """Only such a log_prob knows what it takes, so this tries it on a few rows. The result says
    whether the targets are to be checked as draws from the distribution, too."""

    def attempt(rows: Tensor) -> Tensor:
        first = widened(output[:1, :, :1])
        return likelihood.log_prob(first.expand(-1, -1, len(rows), *first.shape[3:]), rows)

    infinite = y[~y.isfinite().reshape(len(y), -1).all(1)][:_PROBED_ROWS]
    if len(infinite) and not attempt(infinite).isfinite().all():
        _checks.finite("y", y)
    try:
        shape = align(y, likelihood.distribution(widened(output)), rows=len(y)).shape
    except (NotImplementedError, ValueError):
        return False
    if y.shape != shape:
        rows = y[:: max(len(y) // _PROBED_ROWS, 1)]
        together, apart = attempt(rows), torch.cat([attempt(row[None]) for row in rows], -1)
        if together.shape != apart.shape or not together.allclose(apart, 1e-3, 1e-3):
            raise ValueError(
                f"the log_prob of {type(likelihood).__name__} mixes up the rows of y, as when its "
                f"shape {tuple(y.shape)} is broadcast against {tuple(shape)}; reshape y"
            )
    return not len(infinite)


def ignored(likelihood: Likelihood, y: Tensor) -> Tensor:
    """Which targets are left out. They are widened, since a byte would wrap -100 around."""
    if likelihood.ignore_index is None:
        return torch.zeros_like(y, dtype=torch.bool)
    return (y if y.is_floating_point() else y.long()) == likelihood.ignore_index


def widened(output: Tensor, least: torch.dtype = torch.float32) -> Tensor:
    """Half precision would round the targets that meet it: bfloat16 has no 301."""
    return output.to(torch.promote_types(output.dtype, least))


def support_of(distribution: Distribution) -> constraints.Constraint:
    """Of one entry of a draw. It is all real numbers if the distribution does not say."""
    try:
        support = distribution.support or constraints.real
    except NotImplementedError:
        return constraints.real
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def align(y: Tensor, distribution: Distribution, rows: int | None = None) -> Tensor:
    """Reshape targets by axes of length 1 only. Broadcasting could silently make them N x N."""
    own_rows, *of_a_row = (distribution.batch_shape + distribution.event_shape)[2:]
    shape = (rows or own_rows, *of_a_row)
    given, wanted = ([size for size in sizes if size != 1] for sizes in (y.shape, shape))
    if y.shape[:1] != shape[:1] or given != wanted:
        raise ValueError(
            f"y must have shape {shape} to match the network's output, got {tuple(y.shape)}"
        )
    return y.reshape(shape)
