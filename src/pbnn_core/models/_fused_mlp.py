"""A plain regression network's squared error and its gradient, arranged for a CPU's cache.

Autograd finishes the forward pass of every draw before it starts back, so each activation goes
out to main memory and returns. Here a few draws at a time go forward and back by hand, in buffers
that stay in the cache. That is over twice as fast for the paper's networks, with the same result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core.models._batched import precision
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import Batch
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.networks import RBFActivation, rbf

_BLOCK = 2**18  # hidden activations in one block; the best power of 2 on the paper's networks
_MOST_WEIGHTS = 2**19  # of a member; with more, reordering them costs more than the cache saves

# (write the value of z into a; turn the gradient g in a into that in z; a factor left out of it)
_ACTIVATIONS: dict[type, tuple[Any, Any, float]] = {
    RBFActivation: (lambda z, a: rbf(z, out=a), lambda g, z, a: g.mul_(z).mul_(a), -2),
    nn.ReLU: (lambda z, a: torch.clamp_min(z, 0, out=a), lambda g, z, a: g.mul_(a.sign()), 1),
    nn.Tanh: (lambda z, a: torch.tanh(z, out=a), lambda g, z, a: g.addcmul_(g * a, a, value=-1), 1),
}


def serves(model: Ensemble, x: Inputs) -> bool:
    layout, noise = model.weight_layout, model.likelihood.noise_parameter
    if not model.batched_network.is_stacked_mlp(x):
        return False
    layers = list(model.batched_network.template.module)
    names = [f"{i}.{kind}" for i in range(0, len(layers), 2) for kind in ("weight", "bias")]
    return (
        layout.loc.device.type == "cpu"
        and layout.floats in ((torch.float32,), (torch.float64,))
        and not precision.autocast_dtype(layout.loc.device)
        and layout.size <= _MOST_WEIGHTS
        and not (layout.hooks or layout.units)
        and layout.train_points
        and layout.packed == names
        and len(layers) % 2 == 1
        and all(type(layer) in _ACTIVATIONS for layer in layers[1::2])
        and model.likelihood.is_gaussian
        and (noise is None or noise.shape[1] == 1)
    )


class SquaredError:
    """For a fixed number of ``samples``, and batches of the size that ``data`` has."""

    def __init__(self, model: Ensemble, data: Any, samples: int) -> None:
        layout, layers = model.weight_layout, list(model.batched_network.template.module)
        rows = data.batch_size
        room = max(_BLOCK // (rows * sum(layer.out_features for layer in layers[::2])), 1)
        members = math.ceil(layout.members / math.ceil(layout.members / room))
        group = max(g for g in range(1, room // members + 1) if samples % g == 0)
        shared: Any = layout, layers, group, rows, data.per_member, {}
        self.blocks = [
            _Block(slice(first, min(first + members, layout.members)), *shared)
            for first in range(0, layout.members, members)
        ]

    def __call__(self, table: Tensor, draws: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """Half of each member's squared error, summed over the rows and the ``draws``
        ``[samples, K]``; and its gradients in the points of ``table`` and in the draws."""
        x, y, weights = batch
        x = x if x.ndim == 3 else x[None]
        y = y.reshape(*x.shape[:2], -1).mT.to(table.dtype)
        results = [block.run(table, draws, x.mT, y, weights) for block in self.blocks]
        if len(results) == 1:
            return results[0]
        errors, in_points, in_draws = zip(*results, strict=True)
        return torch.cat(errors), torch.cat(in_points), torch.cat(in_draws, 1)


class _Block:
    """``group`` draws of some members. A layer is ``[copies, out, in + 1]``, bias last, and an
    activation ``[copies, width + 1, rows]``, ones last, so that a layer is one product."""

    def __init__(
        self,
        members: slice,
        layout: Layout,
        layers: list[Any],
        group: int,
        rows: int,
        per_member: bool,
        scratch: dict[Any, Tensor],
    ) -> None:
        self.members, self.group = members, group
        self.bayesian = slice(
            sum(layout.counts[: members.start]), sum(layout.counts[: members.stop])
        )
        count, size = members.stop - members.start, sum(layout.sizes)
        copies = group * count

        # Where each entry of the buffer comes from in the members' table, and the way back.
        places = list(layout.split(torch.arange(group * count * size).view(copies, size)).values())
        joined = [
            torch.cat([w, b[..., None]], 2) for w, b in zip(places[::2], places[1::2], strict=True)
        ]
        order = torch.cat([layer.flatten() for layer in joined])
        self.source, self.back = order % (count * size), order.argsort()
        self.index = layout.index[self.bayesian] - members.start * size
        self.places = self.back.view(group, -1)[:, self.index].flatten()

        def buffer(name: str, *shape: int) -> Tensor:  # blocks run in turn, so they can share
            return scratch.setdefault((name, shape), layout.loc.new_ones(shape))

        def by_layer(flat: Tensor) -> list[Tensor]:
            parts = flat.split([layer.numel() for layer in joined])
            return [part.view(layer.shape) for part, layer in zip(parts, joined, strict=True)]

        self.flat, self.flat_grad = buffer("w", len(order)), buffer("grad", len(order))
        w, grad = by_layer(self.flat), by_layer(self.flat_grad)
        z = [buffer(f"z{i}", copies, layer.shape[1], rows) for i, layer in enumerate(w)]
        g = [buffer(f"g{i % 2}", *layer.shape) for i, layer in enumerate(z)]
        a = [buffer(f"a{i}", copies, layer.shape[2], rows) for i, layer in enumerate(w[1:])]
        sets = count if per_member else 1  # of data
        inputs = buffer("inputs", sets, w[0].shape[2], rows)
        self.inputs, self.data = inputs[:, :-1], members if per_member else slice(None)
        self.output, self.output_grad = (
            last.unflatten(0, (group, count)) for last in (z[-1], g[-1])
        )

        def by_set(first: Tensor) -> Tensor:  # copies that share their data share one product
            return first.unflatten(0, (group, count)) if per_member else first.flatten(0, 1)

        data = inputs if per_member else inputs[0]

        # Both passes are lists of calls on fixed buffers, so that a draw allocates nothing.
        self.forward = [_product(by_set(w[0]), data, by_set(z[0]))]
        self.backward = [_product(by_set(g[0]), data.mT, by_set(grad[0]))]
        self.factors = torch.ones_like(self.flat)
        for i, layer in enumerate(layers[1::2]):
            activate, differentiate, factor = _ACTIVATIONS[type(layer)]
            self.forward += [
                partial(activate, z[i], a[i][:, :-1]),
                _product(w[i + 1], a[i], z[i + 1]),
            ]
            self.backward[:0] = [
                _product(g[i + 1], a[i].mT, grad[i + 1]),
                _product(w[i + 1][..., :-1].mT, g[i + 1], g[i]),
                partial(differentiate, g[i], z[i], a[i][:, :-1]),
            ]
            self.factors[: sum(layer.numel() for layer in w[: i + 1])] *= factor
        self.draw_factors = self.factors[self.places]
        self.factors[self.places] = 0

    @np.errstate(all="ignore")  # fit reports an overflow, with its step
    def run(
        self, table: Tensor, draws: Tensor, x: Tensor, y: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        table, draws, y = table[self.members], draws[:, self.bayesian], y[self.data]
        self.inputs.copy_(x[self.data])
        torch.index_select(table.view(-1), 0, self.source, out=self.flat)
        squares, total = torch.zeros_like(self.output), torch.zeros_like(self.flat)
        groups = draws.reshape(len(draws) // self.group, len(self.places))
        in_draws = groups.new_empty(groups.shape)
        for group, gradient in zip(groups, in_draws, strict=True):
            self.flat.scatter_(0, self.places, group)
            for call in self.forward:
                call()
            error = torch.sub(self.output, y, out=self.output_grad)
            if weights is None:
                squares.addcmul_(error, error)
            else:
                squares.addcmul_(error.clone(), error.mul_(weights[self.members, None]))
            for call in self.backward:
                call()
            total += self.flat_grad
            torch.index_select(self.flat_grad, 0, self.places, out=gradient)
        in_points = total.mul_(self.factors).index_select(0, self.back)
        return (
            squares.flatten(2).sum((0, 2)) / 2,
            in_points.view(self.group, *table.shape).sum(0),
            in_draws.mul_(self.draw_factors).view(draws.shape),
        )


def _product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], Any]:
    """A call that writes ``left @ right`` into ``out``, by the fastest way for their sizes."""
    if left.shape[-1] == 1:
        return partial(torch.mul, left, right, out=out)
    # NumPy's BLAS has kernels for small matrices. Larger ones would start its own threads.
    if left.shape[-2:].numel() * right.shape[-1] <= 2**18:
        return partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
    return partial(torch.matmul, left, right, out=out)
