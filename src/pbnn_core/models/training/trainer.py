"""What the loop of ``fit`` asks of a way to train."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models.batches import Batch

#: The parts of a loss by name, each ``[members]``.
Terms = dict[str, Tensor]


class Trainer:
    #: Set once further steps would gain nothing.
    is_done = False

    def step(self, batch: Batch, number: int, factor: float) -> Terms:
        """Make the step of this ``number``, from 0, at ``factor`` times the learning rate. Gives
        the loss before it."""
        raise NotImplementedError

    def show(self) -> None:
        """Let the model predict, for a callback."""

    def finish(self, steps: int) -> None:
        """Leave the result of so many steps in the model."""

    def state(self) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


def check_sizes(own: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    if [tensor.shape for tensor in own] != [tensor.shape for tensor in saved]:
        raise ValueError("state comes from a model with other sizes or another mask")


@torch.no_grad()
def overwrite(own: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    check_sizes(own, saved)
    for tensor, values in zip(own, saved, strict=True):
        tensor.copy_(values)


def set_streams(streams: Sequence[torch.Generator], saved: Sequence[Tensor]) -> None:
    for stream, state in zip(streams, saved, strict=True):
        stream.set_state(state.cpu())
