"""The estimators that only multiply by the kernel, at ``M^2 d`` a step, :eq:`kernel-field`."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.scores._degenerate import Span
from pbnn_core.scores._kernels import KernelEstimator, radial_derivatives, weighted_differences

#: Multiplies coefficients ``[..., M, d]`` by the matrix-valued kernel.
_Gram = Callable[[Tensor], Tensor]


def _projections(z: Tensor, x: Tensor, c: Tensor) -> Tensor:
    """Entry ``(i, j)`` is ``(z[i] - x[j]) . c[j]``."""
    return (z @ c.mT).sub_((x * c).sum(-1)[..., None, :])


class _Iterative(KernelEstimator):
    """The estimate is ``a * zeta + kernel @ c``. A subclass finds the number a and the array c."""

    def __init__(self, curl_free: bool, kernel: str, bandwidth: float, width: Any) -> None:
        self.curl_free = bool(curl_free)
        super().__init__(kernel, bandwidth, width)

    def log_prob(self, z: Any) -> Tensor:
        """The log-density at ``[..., N, d]``, up to a constant; gives ``[..., N]``.

        Only a curl-free estimate has one. It levels off far from the samples, so it cannot be
        normalised there.
        """
        if not self.curl_free:
            raise ValueError("a diagonal kernel's field is no gradient; use curl_free=True")

        def potential(z: Tensor, t: Tensor) -> Tensor:
            first, second = radial_derivatives(self.kernel, t, 2)[1:]
            laplacian = (t * second - self._span.dimension * first).mean(-1, keepdim=True)
            along = (first * _projections(z, self._x, self._c)).sum(-1, keepdim=True)
            return self._a * laplacian + along

        z = self._points(z)
        return self._in_chunks(potential, z).squeeze(-1).to(z.dtype)

    def _kernel(self, z: Tensor, t: Tensor) -> tuple[_Gram, Tensor]:
        """The kernel between ``z`` and the samples, and ``zeta(z)``, its mean divergence."""
        x, M = self._x, t.shape[-1]
        if not self.curl_free:
            k, slope = radial_derivatives(self.kernel, t, 1)
            return k.matmul, weighted_differences(slope, z, x) / M
        first, second, third = radial_derivatives(self.kernel, t, 3)[1:]

        def times(c: Tensor) -> Tensor:
            return first @ c - weighted_differences(_projections(z, x, c) * second, z, x)

        weights = (t * third).neg_().addcmul_(second, self._span.dimension + 2)
        return times, weighted_differences(weights, z, x) / M

    def _solve(self, t: Tensor) -> None:
        self._span = Span(self._x, t.shape[-1] / self._copies)
        # In blocks of rows, to keep temporaries small.
        blocks = list(map(self._kernel, self._chunks(self._x), self._chunks(t)))

        def gram(c: Tensor) -> Tensor:
            return torch.cat([times(c) for times, _ in blocks], -2)

        zeta = torch.cat([rows for _, rows in blocks], -2)
        self._a, self._c = self._iterate(gram, zeta, t.shape[-1])

    def _standardised(self, z: Tensor) -> Tensor:
        return self._span.project(super()._standardised(z))

    def _standardised_score(self, z: Tensor, t: Tensor) -> Tensor:
        times, zeta = self._kernel(z, t)
        return self._a * zeta + times(self._c)

    @abstractmethod
    def _iterate(self, gram: _Gram, zeta: Tensor, M: int) -> tuple[float, Tensor]: ...


class Tikhonov(_Iterative):
    """Ridge regression, :eq:`tikhonov`; with a curl-free kernel, the kernel exponential family.

    It is solved by conjugate gradients, and raises an error if they stop short.

    Args:
        ridge: The penalty. The default is ``3 / M``. Here and in the other estimators' defaults,
            the repeats of a row do not count towards M.
        tolerance: The residual to reach, relative to the right-hand side.
        max_steps: Of conjugate gradients.
        curl_free: Whether the estimate is a gradient field, as a true score is. If not, the
            kernel is diagonal, and each coordinate is estimated by itself.
        kernel, bandwidth, width: As for :class:`SSGE`.

    Example:
        >>> x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
        >>> centre, edge = Tikhonov().fit(x).log_prob([[0.0, 0.0], [2.0, 0.0]])
        >>> bool(1 < centre - edge < 3)  # truly 2
        True
    """

    def __init__(
        self,
        *,
        ridge: float | None = None,
        tolerance: float = 1e-7,
        max_steps: int = 500,
        curl_free: bool = True,
        kernel: str = "imq",
        bandwidth: float = 2.0,
        width: float | str | None = None,
    ) -> None:
        self.ridge = None if ridge is None else _checks.positive("ridge", ridge)
        self.tolerance = _checks.share("tolerance", tolerance, ends=False)
        self.max_steps = _checks.count("max_steps", max_steps)
        super().__init__(curl_free, kernel, bandwidth, width)

    def _iterate(self, gram: _Gram, zeta: Tensor, M: int) -> tuple[float, Tensor]:
        def dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum((-2, -1), keepdim=True)

        ridge = self.ridge or 3 * self._copies / M
        c, residual = torch.zeros_like(zeta), zeta / ridge
        direction, square = residual, dot(residual, residual)
        initial = square
        for _ in range(self.max_steps):
            # A member of the batch that has converged stands still, as it would alone.
            active = square > self.tolerance**2 * initial
            if not active.any():
                break
            image = gram(direction) + M * ridge * direction
            step = torch.where(active, square / dot(direction, image), 0)
            c, residual = c + step * direction, residual - step * image
            previous, square = square, dot(residual, residual)
            direction = residual + torch.where(active, square / previous, 0) * direction
        if (error := float((square / initial).nan_to_num().max().sqrt())) > self.tolerance:
            raise ValueError(
                f"conjugate gradients did not converge in {self.max_steps} steps: the residual is "
                f"{error:.1g} and the tolerance {self.tolerance:g}; raise max_steps or ridge"
            )
        return -1 / ridge, c


class Landweber(_Iterative):
    """Gradient descent from zero, stopped early, :eq:`landweber`.

    Args:
        steps: The regulariser: it acts like a ridge of ``1 / steps``. The default is ``M / 3``.
        curl_free, kernel, bandwidth, width: As for :class:`Tikhonov`.

    Example:
        >>> x = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
        >>> bool((Landweber(steps=20).fit(x).at_samples() + x).square().mean() < 0.1)
        True
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        curl_free: bool = True,
        kernel: str = "imq",
        bandwidth: float = 2.0,
        width: float | str | None = None,
    ) -> None:
        self.steps = None if steps is None else _checks.count("steps", steps)
        super().__init__(curl_free, kernel, bandwidth, width)

    def _iterate(self, gram: _Gram, zeta: Tensor, M: int) -> tuple[float, Tensor]:
        steps = self.steps or math.ceil(M / self._copies / 3)
        return _descend(gram, zeta, [(0, 1)] * steps)


class NuMethod(_Iterative):
    """Landweber's iteration with momentum, :eq:`nu-method`, which needs the root of its steps.

    Args:
        steps: The regulariser: it acts like a ridge of ``1 / steps ** 2``. The default is
            ``sqrt(M) / 2``.
        nu: The smoothness up to which it converges at the best rate.
        step_size: At most 1, beyond which the iteration can diverge.
        curl_free, kernel, bandwidth, width: As for :class:`Tikhonov`.

    Example:
        >>> x = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
        >>> bool((NuMethod().fit(x).at_samples() + x).square().mean() < 0.1)
        True
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        nu: float = 1.0,
        step_size: float = 1.0,
        curl_free: bool = True,
        kernel: str = "imq",
        bandwidth: float = 2.0,
        width: float | str | None = None,
    ) -> None:
        self.steps = None if steps is None else _checks.count("steps", steps)
        self.nu = _checks.positive("nu", nu)
        self.step_size = _checks.share("step_size", _checks.positive("step_size", step_size))
        super().__init__(curl_free, kernel, bandwidth, width)

    def _iterate(self, gram: _Gram, zeta: Tensor, M: int) -> tuple[float, Tensor]:
        nu, h = self.nu, self.step_size
        schedule = [(0.0, h * (4 * nu + 2) / (4 * nu + 1))]
        for n in range(2, (self.steps or round((M / self._copies) ** 0.5 / 2)) + 1):
            shared = (2 * n + 2 * nu - 1) / ((n + 2 * nu - 1) * (2 * n + 4 * nu - 1))
            u = shared * (n - 1) * (2 * n - 3) / (2 * n + 2 * nu - 3)
            schedule.append((u, shared * 4 * h * (n + nu - 1)))
        return _descend(gram, zeta, schedule)


def _descend(
    gram: _Gram, zeta: Tensor, schedule: Iterable[tuple[float, float]]
) -> tuple[float, Tensor]:
    """``s += u (s - previous s) - omega (L s + zeta)`` from 0, for each pair ``(u, omega)``."""
    a = previous_a = 0.0
    c = previous_c = torch.zeros_like(zeta)
    for n, (u, omega) in enumerate(schedule):
        s = a * zeta + gram(c) if n > 1 else a * zeta  # c is still 0
        previous_c, c = c, c + u * (c - previous_c) - omega / zeta.shape[-2] * s
        previous_a, a = a, a + u * (a - previous_a) - omega
    return a, c
