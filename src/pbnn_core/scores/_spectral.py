"""The two estimators that factorise the kernel matrix."""

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.scores._kernels import KernelEstimator, radial_derivatives, weighted_differences


class SSGE(KernelEstimator):
    """The spectral Stein gradient estimator, :eq:`ssge`. Fitting costs ``M^3 + M^2 d``.

    Args:
        share: Keep the fewest eigenfunctions whose eigenvalues hold this share of the total.
        terms: Keep this many instead. Those at the level of rounding error are always dropped.
        jitter: Added to each eigenvalue.
        kernel: ``"gaussian"``, or ``"imq"``, the inverse multiquadric.
        bandwidth: The kernel's width, in median distances between the samples. For several modes
            in few dimensions, 1 is better.
        width: The width in the samples' own units, in place of ``bandwidth``. Or ``"per_column"``,
            for columns of unlike scales: each then has ``bandwidth`` times its own median distance
            times the root of d. The functional BNN's authors use that, with a ``bandwidth`` of 1.

    Example:
        >>> x = torch.randn(500, 1, generator=torch.Generator().manual_seed(0))
        >>> SSGE().fit(x)([[-1.0], [1.0]]).round()  # the true score is -x
        tensor([[ 1.],
                [-1.]])
    """

    def __init__(
        self,
        *,
        share: float = 0.99,
        terms: int | None = None,
        jitter: float = 0.0,
        kernel: str = "gaussian",
        bandwidth: float = 2.0,
        width: float | str | None = None,
    ) -> None:
        self.share = _checks.share("share", _checks.positive("share", share))
        self.terms = None if terms is None else _checks.count("terms", terms)
        self.jitter = _checks.positive("jitter", jitter, or_zero=True)
        super().__init__(kernel, bandwidth, width)

    def _solve(self, t: Tensor) -> None:
        """All of :eq:`ssge` but the factor ``k(z, X)``: the coefficients, ``[..., M, d]``."""
        K, G = _gram_and_gradients(self.kernel, self._x, t)
        w, u = _leading_eigenpairs(K, self.share, self.terms)
        coordinates = -((w + self.jitter) ** -2) * (u.mT @ G)
        self._coefficients = u @ coordinates
        self._at_samples = u @ (w * coordinates) / self._sigma  # as K u = w u

    def _standardised_score(self, z: Tensor, t: Tensor) -> Tensor:
        (k,) = radial_derivatives(self.kernel, t, 0)
        return k @ self._coefficients


class Stein(KernelEstimator):
    """Li and Turner's estimator, :eq:`stein-estimator`. Fitting costs ``M^3 + M^2 d``.

    ``at_samples()`` is its own solution. A call treats each point as one more sample,
    :eq:`stein-new-point`, at a cost of ``M^2`` a point.

    Args:
        ridge: Added to the kernel matrix's diagonal, once for each copy if the rows repeat.
        kernel, bandwidth, width: As for :class:`SSGE`.

    Example:
        >>> x = torch.randn(3, 500, 2, generator=torch.Generator().manual_seed(0))  # three at once
        >>> bool((Stein().fit(x).at_samples() + x).square().mean() < 0.1)
        True
    """

    def __init__(
        self,
        *,
        ridge: float = 0.1,
        kernel: str = "gaussian",
        bandwidth: float = 2.0,
        width: float | str | None = None,
    ) -> None:
        self.ridge = _checks.positive("ridge", ridge)
        super().__init__(kernel, bandwidth, width)

    def _solve(self, t: Tensor) -> None:
        K, G = _gram_and_gradients(self.kernel, self._x, t)
        K.diagonal(0, -2, -1).add_(self.ridge * self._copies)
        self._cholesky, failed = torch.linalg.cholesky_ex(K)
        if failed.any():
            raise ValueError(f"ridge {self.ridge:g} is below the rounding error; raise it")
        self._solution = -self._inverse_times(G)
        self._at_samples = self._solution / self._sigma

    def _inverse_times(self, b: Tensor) -> Tensor:
        # torch.cholesky_solve takes several times as long for a few points.
        half = torch.linalg.solve_triangular(self._cholesky, b, upper=False)
        return torch.linalg.solve_triangular(self._cholesky.mT, half, upper=True)

    def _standardised_score(self, z: Tensor, t: Tensor) -> Tensor:
        k, slope = radial_derivatives(self.kernel, t, 1)
        a = self._inverse_times(k.mT).mT
        weights = (self._copies * a + 1) * slope  # the new point has as many copies as the others
        numerator = k @ self._solution + weighted_differences(weights, z, self._x)
        return -numerator / (self._copies * (1 + self.ridge - (a * k).sum(-1, keepdim=True)))


def _gram_and_gradients(kernel: str, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """K, ``[..., M, M]``, and G, ``[..., M, d]``, whose row n sums the gradients of k(., x_n)."""
    K, slope = radial_derivatives(kernel, t, 1)
    return K, weighted_differences(slope, x, x)


def _leading_eigenpairs(K: Tensor, share: float, terms: int | None) -> tuple[Tensor, Tensor]:
    """The J largest eigenvalues w, ``[..., J, 1]``, and their vectors u, ``[..., M, J]``.

    A member of the batch that keeps fewer than J is padded with w = 1 and u = 0.
    """
    w, u = torch.linalg.eigh(K)  # rising
    if terms is None:
        keep = w.cumsum(-1) > (1 - share) * w.sum(-1, keepdim=True)
    else:
        keep = torch.arange(w.shape[-1], 0, -1, device=w.device) <= terms
    keep = keep & (w > w[..., -1:] * w.shape[-1] * torch.finfo(w.dtype).eps)  # above rounding
    J = int(keep.sum(-1).max())
    return w.where(keep, 1)[..., -J:, None], u[..., -J:] * keep[..., None, -J:]
