"""What every score estimator shares: ``fit``, the call, and their checks."""

import copy
from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from pbnn_core import _checks


class ScoreEstimator(ABC):
    """Estimates the gradient of a log-density from samples of it.

    Shifting the samples shifts the estimate, and scaling them by ``c`` divides it by ``c``. No
    gradient flows to the samples. Results have their device, and the dtype of the points asked for.

    Example:
        >>> from pbnn_core.scores import SSGE
        >>> score = SSGE().fit(torch.randn(3, 50, 2))  # three sets of 50 samples
        >>> score(torch.zeros(3, 7, 2)).shape, score.at_samples().shape
        (torch.Size([3, 7, 2]), torch.Size([3, 50, 2]))
    """

    _samples: Tensor
    _at_samples: Tensor | None = None  # the score there, if fitting yields it
    _discounts_repeats = True  # whether a regulariser goes by the number of distinct rows

    def fit(self, samples: Any) -> Self:
        """Fit to ``[..., M, d]``, one distribution for each leading index, and return ``self``."""
        samples = checked_samples("samples", samples).detach().clone()
        vars(self).pop("_samples", None)  # a fit that fails must not leave half of an old one
        with torch.no_grad():
            self._fit(samples)
        self._samples = samples
        return self

    def __call__(self, z: Any) -> Tensor:
        """The score at ``[..., N, d]``, of that shape. It is differentiable in ``z``, and each
        row's result is independent of the other rows."""
        z = self._points(z)
        return self._score(z).to(z.dtype)

    def at_samples(self) -> Tensor:
        """The score at the samples that were fitted, ``[..., M, d]``."""
        samples, known = self._fitted(), self._at_samples
        return self(samples) if known is None else known.to(samples.dtype, copy=True)

    def __repr__(self) -> str:
        settings = (f"{key}={value!r}" for key, value in vars(self).items() if key[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"

    @abstractmethod
    def _fit(self, samples: Tensor) -> None: ...

    @abstractmethod
    def _score(self, z: Tensor) -> Tensor: ...

    def _fitted(self) -> Tensor:
        if not hasattr(self, "_samples"):
            raise RuntimeError(f"this {type(self).__name__} is not fitted; call fit(samples) first")
        return self._samples

    def _points(self, z: Any) -> Tensor:
        samples, z = self._fitted(), _floats(z)
        batches = zip(z.shape[-3::-1], samples.shape[-3::-1], strict=False)
        clash = z.ndim > 2 < samples.ndim and any(a != b and 1 not in (a, b) for a, b in batches)
        if z.ndim < 2 or z.shape[-1] != samples.shape[-1] or clash:
            wanted = ", ".join(map(str, [*samples.shape[:-2], "N", samples.shape[-1]]))
            raise ValueError(f"z must have shape [{wanted}], as fitted; got {tuple(z.shape)}")
        return z.to(samples.device)


def copied(estimator: ScoreEstimator, *, discounts_repeats: bool = True) -> ScoreEstimator:
    if not isinstance(estimator, ScoreEstimator):
        raise TypeError(f"estimator must be a score estimator such as SSGE(), got {estimator!r}")
    own = copy.copy(estimator)
    own._discounts_repeats = discounts_repeats  # noqa: SLF001  (our own copy)
    return own


def _floats(values: Any) -> Tensor:
    values = values if isinstance(values, Tensor) else torch.tensor(values)
    return values if values.is_floating_point() else values.to(torch.get_default_dtype())


def checked_samples(name: str, samples: Any, minimum: int = 2) -> Tensor:
    samples = _floats(samples)
    if samples.ndim < 2 or samples.shape[-2] < minimum or not samples.numel():
        hint = "; for one dimension, pass a column" if samples.ndim == 1 else ""
        raise ValueError(
            f"{name} must have shape [..., M, d] with M at least {minimum}, got "
            f"{tuple(samples.shape)}{hint}"
        )
    _checks.finite(name, samples.movedim(-2, 0))
    if (samples == samples[..., :1, :]).flatten(-2).all(-1).any():
        raise ValueError(f"the rows of {name} are all identical, so they have no density")
    return samples
