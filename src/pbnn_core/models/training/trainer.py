"""What the loop of ``fit`` asks of a way to train."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models.batches import Batch


class Trainer:
    #: Of the terms that a step gives.
    names: list[str]
    #: Set once further steps would gain nothing.
    is_done = False

    def step(self, batch: Batch, number: int, factor: float) -> Tensor:
        """Make the step of this ``number``, from 0, at ``factor`` times the learning rate. Gives
        the objective's terms before it, ``[terms, members]``."""
        raise NotImplementedError

    def show(self) -> None:
        """Let the model predict, for a callback."""

    def finish(self, steps: int) -> None:
        """Leave the result of so many steps in the model."""

    def state(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


@torch.no_grad()
def overwrite(tensors: list[Tensor], saved: list[Tensor]) -> None:
    if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in saved]:
        raise ValueError("state comes from a model with other sizes or another mask")
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)
