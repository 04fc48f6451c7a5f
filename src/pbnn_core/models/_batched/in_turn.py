"""Running one copy of a network at a time, and running it again in the backward pass.

Memory then holds the weights and activations of one copy, however many there are. The module also
has its tensors while its gradient is taken, which a network with checkpointing of its own needs.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models._batched import precision
from pbnn_core.models._batched.template import WorkingCopy


class InTurn(torch.autograd.Function):
    """Outputs ``[copies, N, ...]`` for a call, its flattened draws, and the tensors of its data."""

    @staticmethod
    def forward(ctx: Any, call: Any, draws: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(draws, *parts)
        ctx.call, ctx.layout, ctx.states = call, call.layout.detached(), {}
        ctx.dtype, data, results = precision.autocast_dtype(draws.device), call.data_sets(), {}
        for copy, tensors, _, _ in _copies(ctx, draws):
            ctx.states[copy] = [s.get_state() for s in _random.global_generators(draws.device)]
            output, buffers = call.working.alone(tensors, data[copy % len(data)], call.training)
            results[copy] = output.clone(), buffers if copy < ctx.layout.members else {}
        return call.stacked_results([results[copy] for copy in sorted(results)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (draws, *parts), call, layout = ctx.saved_tensors, ctx.call, ctx.layout
        total, kind = torch.zeros_like(draws), draws.device.type
        starts = layout.index.new_tensor([0, *layout.sizes]).cumsum(0)
        leaves = [part.detach().requires_grad_(part.requires_grad) for part in parts]
        working = WorkingCopy(call.working.template)  # autograd has threads of its own
        run = working.with_autograd if working.template.differentiates else working.run
        with _random.seeded(0, draws.device), torch.enable_grad():  # which restores the streams
            data = call.data_sets(leaves)
            for copy, tensors, own, places in _copies(ctx, draws):
                counts = torch.searchsorted(places, starts).diff().tolist()
                pieces = total[copy // layout.members, own].split(counts), places.split(counts)
                for name, into, chosen, start in zip(layout.packed, *pieces, starts, strict=False):
                    tensors[name] = leaf = tensors[name].data.requires_grad_()
                    move = functools.partial(_move, into, chosen - start)
                    leaf.register_post_accumulate_grad_hook(move)
                for i, stream in enumerate(_random.global_generators(draws.device)):
                    stream.set_state(ctx.states[copy][i])
                with torch.autocast(kind, ctx.dtype, bool(ctx.dtype), cache_enabled=False):
                    then = functools.partial(_backward, gradients[0][copy])
                    run(tensors, data[copy % len(data)], call.training, then)
        return None, total, *(leaf.grad for leaf in leaves)


def _copies(ctx: Any, draws: Tensor) -> Iterator[tuple[int, dict[str, Tensor], slice, Tensor]]:
    """A copy's number; its tensors, which the next copy's overwrite; which entries of a draw are
    its own; and their places among its weights."""
    layout, size = ctx.layout, sum(ctx.layout.sizes)
    row = draws.new_empty(size)
    for member in range(layout.members):
        if draws.shape[1] == layout.members * size:  # whole tables
            own = slice(member * size, (member + 1) * size)
            places = torch.arange(size, device=row.device)
        else:
            own, places = layout.places(member)
            row.copy_(layout.means_of_points(member))
        for sample, draw in enumerate(draws.detach()):
            tensors = layout.of_member(member, row.index_copy_(0, places, draw[own]))
            yield sample * layout.members + member, tensors | ctx.call.constants, own, places


def _backward(gradient: Tensor, output: Tensor) -> Tensor:
    if output.requires_grad:
        with torch.autocast(output.device.type, enabled=False):
            output.backward(gradient)
    return output


def _move(into: Tensor, places: Tensor, leaf: Any) -> None:
    """At once, so that the dense gradients of all parameters are never held together."""
    into.add_(leaf.grad.to_dense().flatten()[places])
    leaf.grad = None
