"""The score of a fitted Gaussian: the baseline that any other estimator has to beat."""

import torch
from torch import Tensor

from pbnn_core.scores._base import ScoreEstimator
from pbnn_core.scores._degenerate import for_cross_validation


class Gaussian(ScoreEstimator):
    """The score of a Gaussian fitted to the samples, :eq:`shrunk-gaussian`.

    It is linear, so it misses modes and curves. But it needs few samples, and it keeps pulling
    inward far from them, where a kernel estimate fades to zero.

    Args:
        shrink: Add a ridge to the covariance and rescale it, choosing both by cross-validating
            :eq:`score-matching`. That needs 10 distinct rows; repeats are held out together, as in
            :func:`auto`. If False it is the samples' own covariance, which is what the gradient of
            an entropy needs, and the score is 0 in any direction in which they do not vary.

    Example:
        >>> x = torch.randn(50, 100, generator=torch.Generator().manual_seed(0))
        >>> bool((Gaussian().fit(x).at_samples() + x).square().mean() < 0.1)  # with M below d
        True
    """

    def __init__(self, *, shrink: bool = True) -> None:
        self.shrink = bool(shrink)

    def _fit(self, samples: Tensor) -> None:
        samples = samples.double()
        self._mean, variances, self._axes = _principal_axes(samples)
        if self.shrink:
            sets = samples.reshape(-1, *samples.shape[-2:])
            chosen = torch.stack([_cross_validated(x) for x in sets])
            ridge, scale = chosen.view(*samples.shape[:-2], 1, 2).split(1, -1)
            self._along, self._across = scale / (variances + ridge), scale / ridge
        else:
            self._along = torch.where(variances > 1e-12 * variances[..., :1], 1 / variances, 0)
            self._across = variances.new_zeros(())

    def _score(self, z: Tensor) -> Tensor:
        offset = z - self._mean
        coordinates = offset @ self._axes.mT
        outside = offset - coordinates @ self._axes  # fewer than d samples do not span the space
        return -(coordinates * self._along) @ self._axes - outside * self._across


def _principal_axes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean ``[..., 1, d]``, the ``r = min(M, d)`` variances ``[..., 1, r]``, falling, and their
    axes ``[..., r, d]``. No ``d x d`` matrix is formed, so the cost is linear in a large d."""
    mean = x.mean(-2, keepdim=True)
    _, lengths, axes = torch.linalg.svd(x - mean, full_matrices=False)
    return mean, lengths[..., None, :].square() / x.shape[-2], axes


def _cross_validated(x: Tensor) -> Tensor:
    """The ridge and the scale c for one set ``[M, d]``, by ten folds. The held-out loss is
    ``c^2 square / 2 - c trace``, so the best c is ``trace / square``, and the ridge is searched."""
    x, groups = for_cross_validation(x, "; or pass shrink=False")
    ridges = x.var(0).mean() * torch.logspace(-10, 3, 53, dtype=x.dtype, device=x.device)
    square, trace = torch.zeros_like(ridges), torch.zeros_like(ridges)
    for fold in range(10):
        is_held = groups % 10 == fold
        mean, variances, axes = _principal_axes(x[~is_held])
        offset = x[is_held] - mean
        coordinates = offset @ axes.T
        outside = (offset - coordinates @ axes).square().sum()
        precisions = 1 / (variances + ridges[:, None])
        square += precisions.square() @ coordinates.square().sum(0) + outside / ridges.square()
        trace += len(offset) * (precisions.sum(1) + (x.shape[1] - len(axes)) / ridges)
    best = (trace.square() / square).argmax()
    return torch.stack([ridges[best], trace[best] / square[best]])
