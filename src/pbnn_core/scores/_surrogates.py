"""Scalars whose gradients are those of an entropy, a KL divergence or a mutual information."""

from collections.abc import Callable

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.scores._base import ScoreEstimator, checked_samples, copied
from pbnn_core.scores._spectral import Stein


class Whitened(ScoreEstimator):
    """Another estimator, fitted to the whitened sample and then corrected by :eq:`affine-repair`.

    Regularisation shrinks a score, and with it every gradient built on it. After the correction,
    the entropy's gradient is exact for any affine change of the samples. This is the default of
    the surrogates. What is left depends on the kernel: beyond about ten dimensions, a few hundred
    samples give little more than a fitted Gaussian's gradient.

    Directions in which the samples do not vary are left out, so with ``M <= d``
    it sees only the volume within their span.

    Args:
        estimator: By default a weakly regularised :class:`Stein`, which suits ``at_samples()``.
            For the score at other points, pass a smoother one, such as ``Stein(ridge=1)``. It is
            copied.

    Example:
        >>> x = torch.rand(100, 2, generator=torch.Generator().manual_seed(0))
        >>> s = Whitened().fit(x).at_samples()
        >>> torch.allclose(s.T @ x / 100, -torch.eye(2), atol=1e-5)  # Stein's identity
        True
    """

    def __init__(self, estimator: ScoreEstimator | None = None) -> None:
        self.estimator = Stein(bandwidth=0.5, ridge=0.01) if estimator is None else estimator

    def _fit(self, samples: Tensor) -> None:
        count, eps = samples.shape[-2], torch.finfo(samples.dtype).eps
        self._centre = samples.double().mean(-2, keepdim=True)
        x = samples - self._centre
        # Unit stds first, so that no coordinate is negligible merely by its units.
        varies = (samples != samples[..., :1, :]).any(-2, keepdim=True)
        per_std = torch.where(varies, x.square().mean(-2, keepdim=True).rsqrt(), 0)
        _, stds, axes = torch.linalg.svd(x * per_std / count**0.5, full_matrices=False)
        keep = stds > 100 * min(eps, 1e-5) * stds[..., :1]
        self._whitening = per_std.mT * axes.mT * torch.where(keep, 1 / stds, 0)[..., None, :]
        z = x @ self._whitening
        self._inner = fitted_copy(self.estimator, z)
        s = self._inner.at_samples()
        self._shift = -s.mean(-2, keepdim=True)
        self._slope = -(z.mT @ (s + z)) / count
        self._at_samples = self._corrected(s, z)

    def _score(self, z: Tensor) -> Tensor:
        z = (z - self._centre) @ self._whitening
        return self._corrected(self._inner(z), z)

    def _corrected(self, s: Tensor, z: Tensor) -> Tensor:
        return (s + self._shift + z @ self._slope) @ self._whitening.mT


class _PriorScore(Whitened):
    """For points other than the samples, which may be far more concentrated, as a posterior's are.

    In many dimensions the centre is nearer to every sample than they are to each other, and
    :class:`Whitened`'s narrow kernel would pull ten times too hard there.
    """

    def __init__(self) -> None:
        super().__init__(Stein(ridge=1))

    def _score(self, z: Tensor) -> Tensor:
        # The inverse of a sample covariance is too large on average, by M / (M - rank - 2).
        rank = self._whitening.any(-2, keepdim=True).sum(-1, keepdim=True)
        return super()._score(z) * (1 - (rank + 2).double() / self._samples.shape[-2])


def fitted_copy(estimator: ScoreEstimator | None, samples: Tensor) -> ScoreEstimator:
    # A training batch's chance repeats must not move the regulariser from step to step.
    own = copied(Whitened() if estimator is None else estimator, discounts_repeats=False)
    return own.fit(samples)


def _check_rows(name: str, samples: Tensor, advice: str = ", or pass estimator=Gaussian()") -> None:
    """:class:`Whitened` sees only the samples' span, and its gradient would leave out the rest."""
    if samples.shape[-2] <= samples.shape[-1]:
        raise ValueError(
            f"{name} must have more rows than columns, got {tuple(samples.shape)}; draw more "
            f"samples{advice}"
        )


def fewest_prior_samples(columns: int) -> int:
    """With fewer, some directions look far too thin, and the score at new points is too large."""
    return 3 * columns + 10


def entropy_surrogate(x: Tensor, *, estimator: ScoreEstimator | None = None) -> Tensor:
    """A number whose gradient is the entropy's, :eq:`entropy-gradient`. Its value means nothing.

    Args:
        x: Independent samples ``[..., M, d]``, differentiable in the parameters. The result is
            ``[...]``.
        estimator: By default :class:`Whitened`, and M must then exceed d. It is copied, and the
            copy fitted. Settings that are best for the score at a point can shrink this gradient
            to almost nothing.

    Example:
        >>> std = torch.tensor(2.0, requires_grad=True)
        >>> entropy_surrogate(std * torch.randn(100, 3)).backward()
        >>> std.grad  # 3 / std
        tensor(1.5000)
    """
    x = checked_samples("x", x)
    if estimator is None:
        _check_rows("x", x)
    return -(fitted_copy(estimator, x).at_samples() * x).sum(-1).mean(-1)


def kl_surrogate(
    x: Tensor,
    *,
    log_prob: Callable[[Tensor], Tensor] | None = None,
    prior_samples: Tensor | None = None,
    estimator: ScoreEstimator | None = None,
) -> Tensor:
    """A number whose gradient is that of KL(q || p), :eq:`kl-gradient`. Its value means nothing.

    Args:
        x: Samples of q, as for :func:`entropy_surrogate`. With :class:`Whitened`, M must exceed d.
        log_prob: Of p, up to a constant; maps ``[..., M, d]`` to ``[..., M]``.
        prior_samples: Samples of p, ``[..., N, d]``, in place of ``log_prob``. No gradient reaches
            them. They should cover ``x``: elsewhere p's score is a guess. With :class:`Whitened`,
            N must be at least 3 d + 10.
        estimator: As for :func:`entropy_surrogate`. For p's samples the default takes a wider
            kernel, which stays accurate where q is narrower or wider than p.

    Example:
        >>> mean = torch.tensor(3.0, requires_grad=True)
        >>> x = mean + torch.randn(500, 1)
        >>> kl_surrogate(x, log_prob=lambda x: -x.square().sum(-1) / 2).backward()
        >>> mean.grad.round()
        tensor(3.)
    """
    x = checked_samples("x", x)
    if whitens := isinstance(estimator, Whitened | None):
        _check_rows("x", x)
    if log_prob is not None and prior_samples is None:
        advice = "; sum over the last dimension, or wrap p in torch.distributions.Independent"
        log_p = _checks.returned("log_prob", log_prob(x), x.shape[:-1], advice)
    elif log_prob is None and prior_samples is not None:
        prior_samples = checked_samples("prior_samples", prior_samples)
        if prior_samples.shape[-1] != x.shape[-1]:
            raise ValueError(
                f"prior_samples must have {x.shape[-1]} columns, as x has; got "
                f"{prior_samples.shape[-1]}"
            )
        if whitens and prior_samples.shape[-2] < (fewest := fewest_prior_samples(x.shape[-1])):
            raise ValueError(
                f"prior_samples must have at least {fewest} rows for its {x.shape[-1]} columns, "
                f"got {prior_samples.shape[-2]}; draw more samples, or pass estimator=Gaussian()"
            )
        prior_score = fitted_copy(_PriorScore() if estimator is None else estimator, prior_samples)
        log_p = (prior_score(x.detach()) * x).sum(-1)
    else:
        raise ValueError("pass exactly one of log_prob and prior_samples")
    return -log_p.mean(-1) - entropy_surrogate(x, estimator=estimator)


def mutual_information_surrogate(
    x: Tensor, y: Tensor, *, estimator: ScoreEstimator | None = None
) -> Tensor:
    """A number whose gradient is that of I(x; y), :eq:`mige`. Its value means nothing.

    Args:
        x, y: Paired samples, ``[..., M, dx]`` and ``[..., M, dy]``. Either may carry gradients.
            With the default estimator, M must exceed ``dx + dy``.
        estimator: As for :func:`entropy_surrogate`.

    Example:
        >>> gain, (x, noise) = torch.tensor(1.0, requires_grad=True), torch.randn(2, 500, 4)
        >>> mutual_information_surrogate(x, gain * x + noise).backward()
        >>> gain.grad.round()  # 4 gain / (1 + gain ** 2)
        tensor(2.)
    """
    x, y = checked_samples("x", x), checked_samples("y", y)
    if x.shape[:-1] != y.shape[:-1]:
        raise ValueError(f"x and y must be paired, got {tuple(x.shape)} and {tuple(y.shape)}")
    pairs = torch.cat([x, y], -1)
    if estimator is None:
        _check_rows("x and y, side by side,", pairs, advice="")
    total = -entropy_surrogate(pairs, estimator=estimator)
    for part in (x, y):
        if part.requires_grad:
            total = total + entropy_surrogate(part, estimator=estimator)
    return total
