"""Exact posteriors of small regression problems, to score an approximate one against."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core import _checks, datasets
from pbnn_core.metrics._distances import wasserstein_distance
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.networks import mlp
from pbnn_core.models.predictive import Predictive

_FUNCTIONS, _SEEDS = ("f1", "f2", "f3"), 5  # in the order of the stored file


@dataclass(frozen=True, repr=False)
class ReferencePosterior:
    """A regression problem with a gap in its data, and its posterior as HMC finds it.

    The model is :meth:`network`, with a standard Gaussian prior on every weight and bias, and
    Gaussian noise of std 0.5. :ref:`score-your-own` has a recipe.

    Example:
        >>> reference = ReferencePosterior.load("f3", seed=0)
        >>> reference.x.shape, reference.inputs.shape, bool(reference.r_hat.max() < 1.05)
        (torch.Size([32, 1]), torch.Size([120, 1]), True)
        >>> reference.score(reference.quantiles)["gap"]["distance"]
        0.0
    """

    #: The training inputs in rising order, ``[N, 1]``.
    x: Tensor
    #: Their targets, ``[N, 1]``.
    y: Tensor
    #: Where the posterior is known, ``[T, 1]``.
    inputs: Tensor
    #: The function that made the data, at ``inputs``, ``[T, 1]``.
    truth: Tensor
    #: Evenly spaced quantiles of the posterior over the function's value, ``[levels, T, 1]``.
    quantiles: Tensor
    #: The sampler's R-hat at each input, ``[T, 1]``.
    r_hat: Tensor

    @classmethod
    def load(cls, function: str, seed: int = 0) -> Self:
        """One of the 15 that ship with the package. ``function`` is ``"f1"``, ``"f2"`` or
        ``"f3"``, and ``seed``, from 0 to 4, picks the noise of the data."""
        _checks.one_of("function", function, _FUNCTIONS)
        _checks.one_of("seed", _checks.count("seed", seed, minimum=0), range(_SEEDS))
        number, dtype = _FUNCTIONS.index(function) * _SEEDS + seed, torch.get_default_dtype()
        with np.load(datasets.BUNDLE / "reference_posteriors.npz") as stored:
            return cls(*(torch.tensor(stored[f.name][number], dtype=dtype) for f in fields(cls)))

    @staticmethod
    def network() -> nn.Sequential:
        """A new 1-40-40-1 network of radial units, drawn from the prior."""
        return mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0)

    @property
    def regions(self) -> dict[str, Tensor]:
        """Masks of the inputs ``"among"`` the data, in their ``"gap"`` and ``"outside"``."""
        x, inputs = self.x.flatten(), self.inputs.flatten()
        widest = int(x.diff().argmax())
        gap = (x[widest] < inputs) & (inputs < x[widest + 1])
        outside = (inputs < x[0]) | (x[-1] < inputs)
        return {"among": ~(gap | outside), "gap": gap, "outside": outside}

    def score(self, draws: Any) -> dict[str, dict[str, float]]:
        """For each region, the Wasserstein ``"distance"`` from this posterior, the mean ``"std"``,
        and the ``"coverage"`` of the true function by the central 90% of the draws.

        ``draws`` are values of the function at ``inputs``, without noise: a tensor or an array
        ``[..., T, 1]`` or ``[..., T]``, whose leading axes all count draws.
        """
        draws, count = torch.as_tensor(draws).detach().to(self.truth), len(self.inputs)
        if (count,) != draws.shape[-1:] and (count, 1) != draws.shape[-2:] or not draws.numel():
            raise ValueError(
                f"draws must have shape [..., {count}, 1] or [..., {count}], a value for each of "
                f"inputs; got {tuple(draws.shape)}"
            )
        _checks.finite("draws", draws)
        draws = draws.reshape(-1, count, 1)
        lower, upper = draws.quantile(draws.new_tensor([0.05, 0.95]), 0)
        covered = (lower <= self.truth) & (self.truth <= upper)
        both = [Predictive(f[:, None], GaussianLikelihood(0.5)) for f in (draws, self.quantiles)]
        return {
            name: {
                "distance": wasserstein_distance(*both, rows=rows),
                "std": float(draws.std(0, correction=0)[rows].mean()),
                "coverage": float(covered[rows].double().mean()),
            }
            for name, rows in self.regions.items()
        }
