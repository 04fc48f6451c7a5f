"""A Gaussian process: a prior for a functional BNN, and the exact posterior to compare it with."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

from pbnn_core import _checks, _progress, _random
from pbnn_core.kernels import Kernel
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.predictive import Predictive

_LEAST_NOISE = 1e-3  # in stds of y: it keeps the covariance invertible
_SINGULAR = "the covariance is singular; standardise the data, or add noise"


class GaussianProcess(nn.Module):
    """Functions of mean zero with a given covariance, observed with Gaussian noise.

    It holds no data, and computes in float64. Inputs are ``[N, d]``, and targets ``[N]`` or
    ``[N, 1]``; standardise both. Time grows as the cube of N.

    Args:
        kernel: From :mod:`pbnn_core.kernels`. It is copied.
        noise_std: The noise's std, or where a fit of it starts.
        learn_noise: Whether :meth:`fit` moves it.

    Example:
        >>> from pbnn_core.kernels import RBF
        >>> x = torch.linspace(-3, 3, 30)[:, None]
        >>> gp = GaussianProcess(RBF()).fit(x, x.sin(), steps=50)
        >>> mean, covariance = gp.posterior(x, x.sin(), [[1.5708]])
        >>> round(mean.item(), 2)
        1.0
    """

    def __init__(self, kernel: Kernel, *, noise_std: float = 0.1, learn_noise: bool = True) -> None:
        super().__init__()
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a pbnn_core.kernels.Kernel, got {kernel!r}")
        self.kernel = copy.deepcopy(kernel)
        log_noise = math.log(_checks.positive("noise_std", noise_std))
        self.log_noise = nn.Parameter(torch.tensor(log_noise, dtype=torch.float64), learn_noise)

    @property
    def noise_std(self) -> float:
        """The noise's std."""
        return self.log_noise.exp().item()

    def log_marginal_likelihood(self, x: Any, y: Any) -> Tensor:
        """The log-density of the targets, :eq:`gp-evidence`; differentiable in the parameters."""
        x, y = self._data(x, y)
        L = cholesky(self.noisy_covariance(x))
        return MultivariateNormal(torch.zeros_like(y), scale_tril=L).log_prob(y)

    def fit(
        self, x: Any, y: Any, *, steps: int = 300, lr: float = 0.05, progress: bool = True
    ) -> Self:
        """Move the parameters up the marginal likelihood by Adam, in place, and return ``self``."""
        steps, (x, y) = _checks.count("steps", steps), self._data(x, y)
        optimizer = torch.optim.Adam(self.parameters(), _checks.positive("lr", lr))
        least = (_LEAST_NOISE * y.square().mean().sqrt()).clamp_min(1e-8).log()
        failed, identity = y.new_zeros((), dtype=torch.bool), torch.ones_like(y).diag()
        with torch.enable_grad(), _progress.bar(steps, "GP", show=progress) as bar:
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = lr * min(1, 2 * (1 - step / steps))
                # The loss's gradient in K takes one inverse; autograd would take several.
                K = self.noisy_covariance(x)
                L, info = torch.linalg.cholesky_ex(K.detach())
                failed |= info > 0  # read after the loop, so that no step waits for a GPU
                L = torch.where(failed, identity, L)
                alpha = torch.cholesky_solve(y[:, None], L)[:, 0]
                K.backward((torch.cholesky_inverse(L) - alpha.outer(alpha)) / 2)
                optimizer.step()
                optimizer.zero_grad()
                if self.log_noise.requires_grad:
                    self.log_noise.data.clamp_(min=least)
                bar.update()
        if failed:
            raise FloatingPointError(_SINGULAR)
        return self

    @torch.no_grad()
    def posterior(self, x: Any, y: Any, x_new: Any) -> tuple[Tensor, Tensor]:
        """The mean ``[M]`` and covariance ``[M, M]`` of the function at ``x_new``, given the data,
        :eq:`gp-posterior`."""
        (x, y), x_new = self._data(x, y), self._inputs("x_new", x_new)
        if x_new.shape[1] != x.shape[1]:
            raise ValueError(f"x_new must have {x.shape[1]} columns, got {x_new.shape[1]}")
        L = cholesky(self.noisy_covariance(x))
        return conditional(L, y, self.kernel(x, x_new), self.kernel(x_new, x_new))

    def predict(
        self, x: Any, y: Any, x_new: Any, samples: int = 1000, *, seed: int | None = None
    ) -> Predictive:
        """Joint draws of the :meth:`posterior`, as a :class:`Predictive` of shape ``[M, 1]``."""
        mean, covariance = self.posterior(x, y, x_new)
        variances, axes = torch.linalg.eigh(covariance)
        generator = _random.generator(_random.derive(_random.resolve(seed), "gp"), mean.device)
        noise = mean.new_empty(_checks.count("samples", samples), len(mean))
        draws = mean + noise.normal_(generator=generator) * variances.clamp_min(0).sqrt() @ axes.T
        like = x_new if isinstance(x_new, Tensor) and x_new.is_floating_point() else mean
        return Predictive(
            draws[:, None, :, None].to(like.dtype), GaussianLikelihood(self.noise_std)
        )

    def noisy_covariance(self, x: Tensor) -> Tensor:
        return self.kernel(x, x) + (2 * self.log_noise).exp().expand(len(x)).diag()

    def _inputs(self, name: str, x: Any) -> Tensor:
        x = x.detach() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)
        if x.ndim != 2 or not x.numel():
            raise ValueError(f"{name} must have shape [N, d], got {tuple(x.shape)}")
        _checks.finite(name, x)
        return x.to(self.log_noise.device, torch.float64)

    def _data(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        x, y = self._inputs("x", x), torch.as_tensor(y, dtype=torch.float64)
        if y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"y must have shape [{len(x)}] or [{len(x)}, 1], got {tuple(y.shape)}")
        return x, self._inputs("y", y.reshape(-1, 1))[:, 0]


def conditional(L: Tensor, y: Tensor, K_cross: Tensor, K_new: Tensor) -> tuple[Tensor, Tensor]:
    """:eq:`gp-posterior`, given the Cholesky factor ``L`` of the covariance of ``y``."""
    solved = torch.linalg.solve_triangular(L, torch.cat([y[:, None], K_cross], 1), upper=False)
    white_y, white_cross = solved[:, 0], solved[:, 1:]
    return white_y @ white_cross, K_new - white_cross.T @ white_cross


def cholesky(covariance: Tensor) -> Tensor:
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        raise FloatingPointError(_SINGULAR)
    return root
