"""A rough Gaussian process on a few hundred rows, for a first look at the targets."""

import functools
from typing import cast

import torch
from torch import Tensor

from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs

_ROWS = 300
_RESOLUTION = 0.13
_WIDTHS = (0.3, 0.6, 1.2, 2.5, 5)  # of its kernels, in stds of the inputs


class Pilot:
    """``y`` is ``[rows, targets]``. If ``x`` does not have those rows, it looks at ``y`` alone."""

    def __init__(self, x: Inputs, y: Tensor) -> None:
        some, first = slice(None, None, len(y) // _ROWS + 1), inputs.leaves(x)[0]
        is_table = first.shape[:1] == y.shape[:1] and not inputs.is_sparse(first)
        #: The targets of the rows that it looks at.
        self.y = y[some]
        x = first[some].reshape(len(self.y), -1).double() if is_table else 0 * self.y
        x = (x - x.mean(0)) / (x.std(0, correction=0) + 1e-300)
        #: It can pass through a few rows of many inputs whatever their noise, and so cannot tell
        #: less noise than this share of the targets' std.
        self.resolution = _RESOLUTION * x.shape[1] ** 2 / len(x)
        self._x = x

    @functools.cached_property
    def _spectra(self) -> tuple[Tensor, Tensor]:
        distances = torch.cdist(self._x, self._x).square() / self._x.shape[1]
        kernels = torch.stack([(-distances / (2 * width**2)).exp() for width in _WIDTHS])
        return cast(tuple[Tensor, Tensor], torch.linalg.eigh(kernels))

    def fit(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """For each column of ``y``, ``[..., rows, columns]``: the log marginal likelihood, up to a
        constant, at the best amplitude, width and noise; and that noise over the column's std."""
        y, ratios = y - y.mean(-2, keepdim=True), torch.logspace(-6, 2, 17).to(y)[:, None]
        values, vectors = self._spectra
        variances = values.clamp_min(0)[:, None] + ratios  # [widths, ratios, rows]
        squares = (vectors.mT @ y.unsqueeze(-3)).square()
        amplitudes = variances.reciprocal() @ squares / y.shape[-2]
        scores = -(y.shape[-2] * amplitudes.log() + variances.log().sum(2, keepdim=True)) / 2
        score, best = scores.flatten(-3, -2).max(-2, keepdim=True)
        noise = (amplitudes * ratios).flatten(-3, -2).gather(-2, best)
        share = (noise.squeeze(-2) / y.square().mean(-2)).sqrt()
        return score.squeeze(-2), share.clamp_min(self.resolution)
