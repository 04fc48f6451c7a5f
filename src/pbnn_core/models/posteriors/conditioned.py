"""Posteriors that are computed from a trained network, in place of being trained with it."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pbnn_core.models._batched.layout import Layout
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
    found_at: list[int] | None = None

    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__(counts, std)
        self.register_buffer("inclusion", torch.ones_like(std))
        self.register_buffer("deviations", std.new_zeros(len(std), 0))

    @property
    def is_ready(self) -> bool:  # type: ignore[override]
        return self.deviations.shape[1] > 0

    def state(self) -> dict[str, Tensor]:
        return {"inclusion": self.inclusion, self.saved_as: self.deviations}

    def forget(self) -> Self:
        self.deviations, self.found_at = self.deviations.new_zeros(len(self.deviations), 0), None
        return self

    def sharing(self) -> Self:
        """A copy that stays as this is now. Its tensors are replaced, and never overwritten."""
        return copy.deepcopy(self, {id(tensor): tensor.detach() for tensor in self.buffers()})

    def settle(self, layout: Layout) -> None:
        self.found_at = _fingerprint(layout) if self.is_ready else None

    def at(self, layout: Layout) -> Self:
        if self.found_at is None or _fingerprint(layout) in (None, self.found_at):
            return self
        return self.sharing().forget()

    def check(self, model: Ensemble, data: Batches | None = None) -> None:
        """Refuse a model that cannot be conditioned, before it is trained."""

    def condition(
        self, model: Ensemble, data: Batches, seed: int, progress: bool, **options: Any
    ) -> dict[str, Tensor]:
        """On all rows. Gives diagnostics, each ``[members]``."""
        raise NotImplementedError


def _fingerprint(layout: Layout) -> list[int] | None:
    """It changes with any weight or running statistic, but not with the dtype or the device."""
    if layout.loc.is_meta or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    tensors = layout.loc.detach(), *layout.held("stateful").values()
    bits = (tensor.flatten().float().view(torch.int32) for tensor in tensors)
    return torch.stack([each[::step].sum() for each in bits for step in (1, 7)]).tolist()
