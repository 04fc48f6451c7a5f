"""A plain regression network's negative log-likelihood and its gradient, arranged for a CPU.

Autograd finishes the forward pass of every draw before it starts back, so each activation goes
out to main memory and returns. Here a few draws at a time go forward and back by hand, in buffers
that stay in the cache. The small steps are NumPy's, whose calls cost a third of torch's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core.models._batched import precision, units
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import Batch
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.likelihoods.base import has_own_log_prob
from pbnn_core.models.networks import RBFActivation, rbf

Calls = list[Callable[[], Any]]
_BLOCK = 2**18  # hidden activations in one block; the best power of 2 on the paper's networks
_MOST_WEIGHTS = 2**19  # of a member; with more, reordering them costs more than the cache saves
_LINEAR_UNITS = {"input_centre", "input_scale", "centre", "unit"}


# Each gives the calls that write the activation of z into a, and those that turn the gradient g
# in a into that in z.
def _rbf(z: Tensor, a: Tensor, g: Tensor) -> tuple[Calls, Calls]:
    times_slope = partial(torch.addcmul, z.new_zeros(()), g, z, value=-2, out=g)
    return [partial(rbf, z, a)], [times_slope, partial(g.mul_, a)]


def _relu(z: Tensor, a: Tensor, g: Tensor) -> tuple[Calls, Calls]:
    backward = partial(torch.ops.aten.threshold_backward.grad_input, g, z, 0, grad_input=g)
    return [partial(torch.clamp_min, z, 0, out=a)], [backward]


def _tanh(z: Tensor, a: Tensor, g: Tensor) -> tuple[Calls, Calls]:
    backward = partial(torch.ops.aten.tanh_backward.grad_input, g, a, grad_input=g)
    return [partial(np.tanh, z.numpy(), a.numpy())], [backward]


def _gelu(z: Tensor, a: Tensor, g: Tensor) -> tuple[Calls, Calls]:
    backward = partial(torch.ops.aten.gelu_backward.grad_input, g, z, grad_input=g)
    return [lambda: a.copy_(nn.functional.gelu(z))], [backward]  # its out= ignores a's strides


_ACTIVATIONS = {RBFActivation: _rbf, nn.ReLU: _relu, nn.Tanh: _tanh, nn.GELU: _gelu}


def serves(model: Ensemble, x: Inputs) -> bool:
    layout, likelihood = model.weight_layout, model.likelihood
    if not model.batched_network.is_stacked_mlp(x):
        return False
    layers = list(model.batched_network.template.module)
    names = [f"{i}.{kind}" for i in range(0, len(layers), 2) for kind in ("weight", "bias")]
    return (
        layout.loc.device.type == "cpu"
        and layout.floats in ((torch.float32,), (torch.float64,))
        and not precision.autocast_dtype(layout.loc.device)
        and layout.size <= _MOST_WEIGHTS
        and not layout.hooks
        and layout.units.keys() <= _LINEAR_UNITS
        and layout.train_points
        and layout.packed == names
        and len(layers) % 2 == 1
        and all(type(layer) in _ACTIVATIONS for layer in layers[1::2])
        and all(getattr(layer, "approximate", "none") == "none" for layer in layers)
        and type(likelihood).distribution is GaussianLikelihood.distribution
        and not has_own_log_prob(likelihood)
    )


class FusedMLP:
    """For a fixed number of ``samples`` and of ``rows`` in a batch. Call :meth:`load`,
    :meth:`weigh` and :meth:`run`, each again only if what it reads has changed."""

    def __init__(self, model: Ensemble, samples: int, rows: int, per_member: bool) -> None:
        layout, layers = model.weight_layout, list(model.batched_network.template.module)
        self.likelihood: Any = model.likelihood
        self.units, self.per_member, members = layout.units, per_member, layout.members
        self.dtype = layout.loc.dtype

        def new(*shape: int) -> np.ndarray:
            return layout.loc.new_ones(shape).numpy()

        has_own_inputs = self.per_member or any(len(unit) > 1 for unit in self.units.values())
        self.inputs = new(members if has_own_inputs else 1, layers[0].in_features + 1, rows)
        self.errors = new(samples, members, layers[-1].out_features, rows)
        #: In the network's units. The loss is half of each squared error times its stiffness.
        self.targets, self.counts, self.stiffness = new(3, *self.errors.shape[1:])
        self.unit = self.units["unit"].numpy()[..., None] if "unit" in self.units else 1
        #: The gradients that each run overwrites.
        self.in_table, self.in_draws = new(*layout.loc.shape), new(samples, len(layout.index))

        room = max(_BLOCK // (rows * sum(layer.out_features for layer in layers[::2])), 1)
        count = math.ceil(members / math.ceil(members / room))
        group = max(g for g in range(1, min(room // count, samples) + 1) if samples % g == 0)
        shared: Any = layout, layers, group, _bias_last(layout), {}
        self.blocks = [
            _Block(self, slice(first, min(first + count, members)), *shared)
            for first in range(0, members, count)
        ]

    def load(self, batch: Batch) -> None:
        x, y, counts = batch
        if "input_scale" in self.units:
            x, _ = units.standard_inputs(self.units, x, len(self.targets), self.per_member)
        self.inputs[:, :-1] = x.numpy(force=True).swapaxes(-1, -2)
        _, outputs, rows = self.targets.shape
        targets = y.to(self.dtype).numpy(force=True).reshape(-1, rows, outputs).swapaxes(1, 2)
        self.targets[:] = targets
        self.counts[:] = 1 if counts is None else counts.numpy(force=True)[:, None]
        if self.likelihood.ignore_index is not None:
            self.counts *= targets != self.likelihood.ignore_index
        if "centre" in self.units:
            self.targets -= self.units["centre"].numpy()[..., None]
        if "unit" in self.units:
            self.targets /= self.unit

    def weigh(self, scale: float = 1) -> None:
        """By the likelihood's present noise. The loss is ``scale`` times the sum over the draws."""
        if (learned := self.likelihood.log_scale) is None:
            self.log_noise = np.array([[math.log(self.likelihood.std)]], self.errors.dtype)
        else:
            self.log_noise = learned.numpy(force=True)
        precisions = np.square(self.unit / np.exp(self.log_noise[..., None]))
        np.multiply(self.counts, scale * precisions, self.stiffness)
        self.scale = scale

    def run(self, table: np.ndarray, draws: np.ndarray | None) -> None:
        """Find the loss's gradient in the ``table`` ``[members, P]``, whose Bayesian places take
        each of the ``draws`` ``[samples, K]`` in turn; and its gradient in each draw."""
        for block in self.blocks:
            block.run(table, draws)

    def loss(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the last run, ``[members]``; and its gradient in the logarithm of the noise."""
        squares = np.einsum("smon,smon,mon->mo", self.errors, self.errors, self.stiffness)
        targets = self.counts.sum(2) * (self.scale * len(self.errors))
        loss = squares / 2 + targets * (self.log_noise + math.log(2 * math.pi) / 2)
        return loss.sum(1), (targets - squares).reshape(len(loss), self.log_noise.shape[1], -1).sum(
            2
        )


def _bias_last(layout: Layout) -> np.ndarray:
    """The order of a member's weights in which each layer is one matrix, ``[out, in + 1]``."""
    places = list(layout.split(torch.arange(layout.size)[None]).values())
    pairs = zip(places[::2], places[1::2], strict=True)
    return torch.cat([torch.cat([w, b[..., None]], 2).flatten() for w, b in pairs]).numpy()


class _Block:
    """``group`` draws of some members at a time. An activation is ``[width + 1, rows]`` for each,
    with ones last, so that a layer is one product. Blocks run in turn, and share a ``scratch``."""

    def __init__(
        self,
        whole: FusedMLP,
        members: slice,
        layout: Layout,
        layers: list[Any],
        group: int,
        order: np.ndarray,
        scratch: dict[Any, Tensor],
    ) -> None:
        self.members, self.order, self.back = members, order, order.argsort(kind="stable")
        self.bayesian = slice(*(sum(layout.counts[:end]) for end in (members.start, members.stop)))
        self.targets, self.stiffness = whole.targets[members], whole.stiffness[members]
        self.errors = whole.errors.reshape(-1, group, *whole.targets.shape)[:, :, members]
        self.in_table, self.in_draws = whole.in_table[members], whole.in_draws[:, self.bayesian]
        count, _, rows = self.targets.shape
        member, place = np.divmod(layout.index[self.bayesian].numpy(), len(order))
        copy = count * np.arange(group)[:, None] + member - members.start
        self.places = copy * len(order) + self.back[place]

        def buffer(name: str, *shape: int) -> Tensor:
            if (name, count, shape) not in scratch:
                scratch[name, count, shape] = layout.loc.new_ones(group, count, *shape)
            return scratch[name, count, shape]

        shapes = [(layer.out_features, layer.in_features + 1) for layer in layers[::2]]

        def by_layer(flat: Tensor) -> list[Tensor]:
            parts = flat.split([math.prod(shape) for shape in shapes], 2)
            return [part.unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True)]

        flat = [buffer(name, len(order)) for name in ("weights", "gradient", "total")]
        self.weights, self.gradient, self.total = (each.numpy() for each in flat)
        w, grad = by_layer(flat[0]), by_layer(flat[1])
        z = [buffer(f"z{i}", width, rows) for i, (width, _) in enumerate(shapes)]
        g = [buffer(f"g{i % 2}", width, rows) for i, (width, _) in enumerate(shapes)]
        a = [torch.from_numpy(whole.inputs[members] if len(whole.inputs) > 1 else whole.inputs)]
        a += [buffer(f"a{i}", width, rows) for i, (_, width) in enumerate(shapes) if i]
        self.output, self.output_gradient = z[-1].numpy(), g[-1].numpy()

        # Both passes are lists of calls on fixed buffers, so that a draw allocates nothing.
        self.forward, self.backward = (
            [_product(w[0], a[0], z[0])],
            [_product(g[0], a[0].mT, grad[0])],
        )
        for i, layer in enumerate(layers[1::2], 1):
            there, back = _ACTIVATIONS[type(layer)](z[i - 1], a[i][:, :, :-1], g[i - 1])
            self.forward += [*there, _product(w[i], a[i], z[i])]
            through_layer = _product(w[i][..., :-1].mT, g[i], g[i - 1])
            self.backward[:0] = [_product(g[i], a[i].mT, grad[i]), through_layer, *back]

    def run(self, table: np.ndarray, draws: np.ndarray | None) -> None:
        # With "wrap", take writes straight into its output.
        table[self.members].take(self.order, 1, self.weights[0], "wrap")
        self.weights[1:] = self.weights[0]
        group, total = len(self.weights), self.gradient
        for number, errors in enumerate(self.errors):
            samples = slice(number * group, (number + 1) * group)
            if draws is not None:
                self.weights.reshape(-1)[self.places] = draws[samples, self.bayesian]
            for call in self.forward:
                call()
            np.subtract(self.output, self.targets, errors)
            np.multiply(errors, self.stiffness, self.output_gradient)
            for call in self.backward:
                call()
            if draws is not None:
                self.gradient.take(self.places, None, self.in_draws[samples], "wrap")
            if len(self.errors) > 1:
                total = np.add(self.gradient, total if number else 0, self.total)
        (total.sum(0) if group > 1 else total[0]).take(self.back, 1, self.in_table, "wrap")


def _product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], Any]:
    """A call that writes ``left @ right`` into ``out``, by the fastest way for their sizes."""
    if left.shape[-1] == 1:
        return partial(torch.mul, left, right, out=out)
    # NumPy's BLAS has kernels for small matrices. Larger ones would start its own threads.
    if left.shape[-2:].numel() * right.shape[-1] <= 2**18:
        return partial(np.matmul, left.numpy(), right.numpy(), out.numpy())
    return partial(torch.matmul, left, right, out=out)
