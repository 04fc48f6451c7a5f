"""Posteriors that are computed from a trained network, in place of being trained with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.posterior import Posterior


class Conditioned(Posterior):
    """Training takes all weights to their mode, and ``condition`` then finds the posterior around
    it. Until then, every draw is the mean."""

    is_variational = False
    #: Each weight's prior variance is divided by this, ``[K]``: the probability with which it was
    #: chosen, or 1 if the prior is not rescaled.
    inclusion: Tensor
    #: ``[K, columns]``, which span or list the deviations from the mean; none until conditioned.
    deviations: Tensor
    #: The name under which they are saved, so that no family loads another's.
    saved_as: str
    #: Whether ``condition`` takes ``on_a_sample=True``, and is then quick enough to be calibrated.
    has_shortcut = False

    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__(counts, std)
        self.register_buffer("inclusion", torch.ones_like(std))
        self.register_buffer("deviations", std.new_zeros(len(std), 0))

    @property
    def is_ready(self) -> bool:  # type: ignore[override]
        return self.deviations.shape[1] > 0

    def state(self) -> dict[str, Tensor]:
        return {"inclusion": self.inclusion, self.saved_as: self.deviations}

    def forget(self) -> None:
        self.deviations = self.deviations.new_zeros(len(self.deviations), 0)

    def check(self, model: Ensemble, data: Batches | None = None) -> None:
        """Refuse a model that cannot be conditioned, before it is trained."""

    def condition(
        self, model: Ensemble, data: Batches, seed: int, progress: bool, **options: Any
    ) -> dict[str, Tensor]:
        """On all rows. Gives diagnostics, each ``[members]``."""
        raise NotImplementedError
