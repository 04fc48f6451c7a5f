"""Covariance functions for Gaussian-process priors. Combine them with ``+`` and ``*``."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pbnn_core import _checks
from pbnn_core._pairwise import rbf, squared_distances

__all__ = ["RBF", "Kernel", "Linear", "Matern", "Periodic"]


class Kernel(nn.Module):
    """The base class. Its ``forward`` maps ``[N, d]`` and ``[M, d]`` to ``[N, M]``.

    Parameters are stored as logs, in float64. To keep one fixed in a fit, switch off its
    ``requires_grad``.

    Example:
        >>> kernel = RBF(2.0) * Periodic(period=1.0) + Linear(variance=0.5)
        >>> x = torch.ones(1, 1, dtype=torch.float64)
        >>> kernel(x, x).item()
        1.5
    """

    def __add__(self, other: "Kernel") -> "Kernel":
        return _Combined(operator.add, self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return _Combined(operator.mul, self, other)


class _Combined(Kernel):
    def __init__(self, operation: Callable[..., Tensor], left: Kernel, right: Kernel) -> None:
        super().__init__()
        if not isinstance(right, Kernel):
            raise TypeError(f"a kernel combines only with a kernel, got {right!r}; see variance=")
        self.operation, self.left, self.right = operation, left, right

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.operation(self.left(a, b), self.right(a, b))


def _log_parameter(name: str, value: float | Sequence[float]) -> nn.Parameter:
    values = torch.as_tensor(value, dtype=torch.float64).flatten().tolist()
    logs = [math.log(_checks.positive(name, each)) for each in values]
    return nn.Parameter(torch.tensor(logs, dtype=torch.float64))


class _Scaled(Kernel):
    def __init__(
        self,
        lengthscale: float | Sequence[float] = 1.0,
        *,
        variance: float = 1.0,
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.log_lengthscale = _log_parameter("lengthscale", lengthscale)
        self.log_variance = _log_parameter("variance", _checks.positive("variance", variance))
        self.columns = None if columns is None else list(columns)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if self.columns is not None:
            a, b = a[:, self.columns], b[:, self.columns]
        if len(self.log_lengthscale) not in (1, a.shape[1]):
            raise ValueError(
                f"the kernel has {len(self.log_lengthscale)} length-scales, and its inputs have "
                f"{a.shape[1]} columns"
            )
        return self.log_variance.exp() * self._covariance(a, b, self.log_lengthscale.exp())

    def _covariance(self, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        """At a variance of 1."""
        raise NotImplementedError


class RBF(_Scaled):
    """Smooth functions: ``variance * exp(-r^2 / 2)``, at a distance ``r`` in length-scales.

    Args:
        lengthscale: One, or one for each column.
        variance: Of the function's values.
        columns: The columns of the input that it looks at; by default all.

    Example:
        >>> x = torch.tensor([[0.0], [2.0]], dtype=torch.float64)
        >>> round(RBF(2.0)(x, x)[0, 1].item(), 4)
        0.6065
    """

    def _covariance(self, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        return rbf(squared_distances(a / scale, b / scale))


class Matern(_Scaled):
    """Rougher functions, with ``nu - 1/2`` derivatives. ``nu`` is 0.5, 1.5 or 2.5.

    The other arguments are those of :class:`RBF`.

    Example:
        >>> x = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
        >>> round(Matern(nu=0.5)(x, x)[0, 1].item(), 4)
        0.3679
    """

    def __init__(
        self,
        lengthscale: float | Sequence[float] = 1.0,
        *,
        nu: float = 1.5,
        variance: float = 1.0,
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__(lengthscale, variance=variance, columns=columns)
        _checks.one_of("nu", nu, (0.5, 1.5, 2.5))
        self.nu = nu

    def _covariance(self, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        scale = scale / math.sqrt(2 * self.nu)
        r = squared_distances(a / scale, b / scale).clamp_(1e-30, 4e4).sqrt_()
        decay = (-r).exp_()  # in place, since fresh matrices cost more than the arithmetic
        if self.nu == 0.5:
            return decay
        return decay.addcmul(decay, r if self.nu == 1.5 else r + r.square() / 3)


class Periodic(_Scaled):
    """Repeating functions: ``variance * exp(-2 sin(pi r / period)^2 / lengthscale^2)``, with
    ``r`` the difference in a column, multiplied over the columns.

    The other arguments are those of :class:`RBF`. A fit finds only a period near its start.

    Example:
        >>> x = torch.tensor([[0.0], [6.0]], dtype=torch.float64)
        >>> round(Periodic(period=3.0)(x, x)[0, 1].item(), 4)
        1.0
    """

    def __init__(
        self,
        lengthscale: float | Sequence[float] = 1.0,
        *,
        period: float = 1.0,
        variance: float = 1.0,
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__(lengthscale, variance=variance, columns=columns)
        self.log_period = _log_parameter("period", _checks.positive("period", period))

    def _covariance(self, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        angles = (2 * math.pi * x / self.log_period.exp() for x in (a, b))
        circles = (torch.cat([t.cos() / scale, t.sin() / scale], 1) for t in angles)
        return rbf(squared_distances(*circles))


class Linear(_Scaled):
    """Straight lines through the origin: ``variance`` times the dot product in length-scales.

    The arguments are those of :class:`RBF`.

    Example:
        >>> x = torch.tensor([[2.0], [3.0]], dtype=torch.float64)
        >>> Linear()(x, x)[0, 1].item()
        6.0
    """

    def _covariance(self, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        return (a / scale) @ (b / scale).T
