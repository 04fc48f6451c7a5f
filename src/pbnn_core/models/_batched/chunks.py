"""Evaluating a fixed set of weight draws on any number of rows, in bounded memory."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pbnn_core import _checks, _random
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.rows import Probe

_OUTPUTS = 2**20  # numbers in one block of outputs
_ACTIVATIONS = {"cpu": 2**22, "cuda": 2**27}  # numbers in one call of the network
_CACHED = 2**20


def parts(
    network: BatchedNetwork, layout: Layout, x: Inputs, chunk_size: int | None
) -> list[Inputs]:
    """``x``, or each batch of a DataLoader: checked, copied, and cut to ``chunk_size`` rows."""
    batches = []
    for batch in map(network.signature.inputs, x) if isinstance(x, DataLoader) else [x]:
        inputs.check_finite(batch := network.prepared(batch, layout))
        batches.append(inputs.apply(torch.clone, batch))
    if not batches:
        raise ValueError("the DataLoader must give at least one batch")
    if chunk_size is None:
        return batches
    size = _checks.count("chunk_size", chunk_size)
    return [part for batch in batches for part in Probe(network, layout, batch).split(size)]


def outputs(
    network: BatchedNetwork,
    layout: Layout,
    posterior: Any,
    x: Inputs,
    *,
    samples: int = 1,
    seed: int | None = 0,
    chunk_size: int | None,
) -> Callable[[], Iterator[Tensor]]:
    """A function that yields outputs ``[samples, members, rows, ...]``, block after block.

    It works on copies of the weights and inputs, so that nothing done to them later changes it.
    The ``posterior`` draws the weights again for each block, since all draws at once may not fit
    in memory. If it is None, they are at their means.
    """
    layout, posterior = (
        layout.snapshot(),
        posterior and copy.deepcopy(posterior).requires_grad_(False),
    )
    chunks, mean = parts(network, layout, x, chunk_size), layout.bayesian_means()
    probe = Probe(network, layout, chunks[0])
    # Drawing the weights costs little beside a few activations for each weight.
    room = max(_ACTIVATIONS.get(mean.device.type, 2**22), 4 * layout.size)
    if network.is_mlp and mean.is_cpu:  # its calls are cheap enough to be cut to the cache's size
        room = min(room, max(_CACHED, 16 * layout.size * layout.members))
    room //= 1 if layout.is_large else layout.members
    rows, per_row = probe.rows, samples * layout.members * probe.outputs
    is_small = per_row * rows * len(chunks) <= 16 * _OUTPUTS
    if chunk_size is None and len(chunks) == 1:
        size = max(min(room // probe.width, _OUTPUTS // per_row), 1)
        chunks = probe.split(size)
        rows = size if len(chunks) > 1 else rows
    if layout.is_large:  # its copies run in turn, so only their draws are held together
        group = max(layout.size // max(len(mean), 1), 1)
    else:
        buffers = sum(buffer[0].numel() for buffer in layout.held("stateful").values())
        group = max(room // max(probe.width * rows, sum(layout.sizes), buffers), 1)
    seed = _random.resolve(seed) if probe.is_random else seed or 0

    def block(number: int, x: Inputs, is_random: bool = probe.is_random) -> Tensor:
        groups = (
            [layout.loc[None]]
            if posterior is None
            else posterior.draws_in_groups(mean, samples, group, seed)
        )
        with contextlib.ExitStack() as stack:
            if is_random:  # such as dropout that stays on in eval mode
                stack.enter_context(_random.TURN)
                stack.enter_context(_random.seeded(_random.derive(seed, number), mean.device))
            return torch.cat([network(layout, draws, x, training=False) for draws in groups])

    def blocks() -> Iterator[Tensor]:
        return map(block, range(len(chunks)), chunks)

    return list(blocks()).__iter__ if is_small else blocks
