"""The training objective of a plain regression network, arranged for a CPU's cache.

Autograd finishes the forward pass of every draw before it starts back, so each activation goes
out to main memory and returns. Here a few draws at a time go forward and back by hand, in buffers
that stay in the cache. The noise and the result are those of ``PartialBayes.loss_terms``.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core.models._batched import hooks, precision
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.networks import RBFActivation, rbf
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import FAMILIES, MeanField
from pbnn_core.models.priors import GaussianPrior

_BLOCK = 2**18  # hidden activations in one block; the best power of 2 on the paper's networks
_MOST_WEIGHTS = 2**19  # of a member; with more, reordering them costs more than the cache saves
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_aten = torch.ops.aten

# (write the value of z into a; turn the gradient g in a into that in z; a factor left out of it)
_ACTIVATIONS: dict[type, tuple[Any, Any, float]] = {
    RBFActivation: (lambda z, a: rbf(z, out=a), lambda g, z, a: g.mul_(z).mul_(a), -2),
    nn.ReLU: (lambda z, a: torch.clamp_min(z, 0, out=a), lambda g, z, a: g.mul_(a.sign()), 1),
    nn.Tanh: (
        lambda z, a: torch.tanh(z, out=a),
        lambda g, z, a: _aten.tanh_backward.grad_input(g, a, grad_input=g),
        1,
    ),
}


def supports(model: PartialBayes, x: Inputs) -> bool:
    layout, likelihood = model.weight_layout, model.likelihood
    if not (model.batched_network.is_mlp and isinstance(x, Tensor) and x.ndim == 2):
        return False
    layers = list(model.batched_network.template.module)
    names = [f"{i}.{kind}" for i in range(0, len(layers), 2) for kind in ("weight", "bias")]
    return (
        type(model) is PartialBayes
        and type(model.weight_posterior) in FAMILIES.values()
        and layout.loc.device.type == "cpu"
        and layout.floats in ((torch.float32,), (torch.float64,))
        and not precision.autocast_dtype(layout.loc.device)
        and layout.size <= _MOST_WEIGHTS
        and not (layout.hooks or hooks.are_global() or hooks.on_parameters(model))
        and layout.train_points
        and not layout.units
        and all(parameter.requires_grad for parameter in model.parameters())
        and layout.packed == names
        and len(layers) % 2 == 1
        and all(type(layer) in _ACTIVATIONS for layer in layers[1::2])
        and type(likelihood) is GaussianLikelihood
        and (likelihood.log_scale is None or likelihood.log_scale.shape[1] == 1)
    )


class Objective:
    """Called like ``PartialBayes.loss_terms``, with batches of one size and a fixed ``samples``.

    It sets the parameters' gradients itself. A term that it leaves to autograd requires grad.
    """

    def __init__(self, model: PartialBayes, rows: int, samples: int, per_member: bool) -> None:
        layout, layers = model.weight_layout, list(model.batched_network.template.module)
        self.samples = (
            samples if any(layout.counts) and type(model.weight_posterior) is MeanField else 1
        )
        room = max(_BLOCK // (rows * sum(layer.out_features for layer in layers[::2])), 1)
        parts = math.ceil(layout.members / room)
        members = math.ceil(layout.members / parts)
        group = max(g for g in range(1, room // members + 1) if self.samples % g == 0)
        self.counts = torch.tensor(layout.counts)
        scratch: dict[Any, Tensor] = {}
        shared = layout, layers, group, rows, per_member, scratch
        self.blocks = [
            _Block(slice(m, min(m + members, layout.members)), *shared)
            for m in range(0, layout.members, members)
        ]

    def __call__(
        self,
        model: PartialBayes,
        x: Tensor,
        y: Tensor,
        *,
        dataset_size: int,
        samples: int,
        weights: Tensor | None,
        generator: torch.Generator,
        per_member: bool = False,
    ) -> dict[str, Tensor]:
        layout, posterior = model.weight_layout, model.weight_posterior
        if isinstance(posterior, MeanField):
            noise, std = posterior.noise(self.samples, generator), posterior.log_std.exp()
        else:  # the others train the mode
            noise = std = layout.loc.new_zeros(1, len(layout.index))
        with torch.no_grad():
            x = x if per_member else x[None]
            rows = x.shape[1]
            targets = y.reshape(len(x), rows, -1).mT.to(noise.dtype)
            batch = layout.loc, noise * std, x.mT, targets, weights
            parts = zip(*(block.run(*batch) for block in self.blocks), strict=True)
            squares, loc_grad, log_std_grad = (torch.cat(p) if p[1:] else p[0] for p in parts)

            likelihood: Any = model.likelihood
            scale = dataset_size / rows
            count = scale * targets.shape[1] * (rows if weights is None else weights.sum(1))
            if likelihood.log_scale is None:
                log_noise: Any = math.log(likelihood.std)
                factor = by_row = by_weight = scale / self.samples / likelihood.std**2
            else:
                log_noise = likelihood.log_scale[:, 0]
                factor = (-2 * log_noise).exp_().mul_(scale / self.samples)
                by_row, by_weight = factor[:, None], factor.index_select(0, posterior.member)
                likelihood.log_scale.grad = (count - squares * factor)[:, None]
            terms = {"nll": squares.mul_(factor / 2).add_(count * (log_noise + _LOG_ROOT_TWO_PI))}
            layout.loc.grad, prior = loc_grad.mul_(by_row), model.prior
            is_plain = not model.samples_kl
            if isinstance(posterior, MeanField):
                posterior.log_std.grad = log_std_grad.mul_(by_weight)
            if isinstance(posterior, MeanField) and type(prior) is GaussianPrior and is_plain:
                means, prior_precision = layout.from_center(layout.bayesian_means()), prior.std**-2
                loc_grad.view(-1).index_add_(0, layout.index, means, alpha=prior_precision)
                log_std_grad.addcmul_(std, std, value=prior_precision).sub_(1)
                kl = prior.kl(means, posterior.log_std)
                terms["kl"] = torch.segment_reduce(kl, "sum", lengths=self.counts)
                if model.weight_decay:
                    offset = layout.offset_of_points()
                    loc_grad.add_(offset, alpha=model.weight_decay)
                    terms["decay"] = offset.square().sum(1) * (model.weight_decay / 2)
                return terms
        draws = layout.table(layout.bayesian_means() + std * noise)
        return terms | model.penalties(draws)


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
        self.bayesian_factors = self.factors[self.places]

    @np.errstate(all="ignore")  # fit reports an overflow, with its step
    def run(
        self, means: Tensor, deviations: Tensor, x: Tensor, y: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sums over all draws: the squared error, and half its gradient in means and log stds."""
        means, deviations = means[self.members], deviations[:, self.bayesian]
        if weights is not None:
            weights = weights[self.members].unsqueeze(1)
        self.inputs.copy_(x[self.data])
        y = y[self.data]
        torch.index_select(means.view(-1), 0, self.source, out=self.flat)
        centre = self.flat.index_select(0, self.places)
        squares, total = torch.zeros_like(self.output), torch.zeros_like(self.flat)
        log_std_grad = torch.zeros_like(centre)
        for deviation in deviations.reshape(len(deviations) // self.group, len(centre)):
            self.flat.scatter_(0, self.places, centre + deviation)
            for call in self.forward:
                call()
            error = torch.sub(self.output, y, out=self.output_grad)
            if weights is None:
                squares.addcmul_(error, error)
            else:
                squares.addcmul_(error.clone(), error.mul_(weights))
            for call in self.backward:
                call()
            total += self.flat_grad
            log_std_grad.addcmul_(self.flat_grad.index_select(0, self.places), deviation)
        total = total.mul_(self.factors).index_select(0, self.back)
        return (
            squares.flatten(2).sum((0, 2)),
            total.view(self.group, *means.shape).sum(0),
            log_std_grad.mul_(self.bayesian_factors).view(self.group, len(self.index)).sum(0),
        )


def _product(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], Any]:
    """A call that writes ``left @ right`` into ``out``, by the fastest way for their sizes."""
    if left.shape[-1] == 1:
        return partial(torch.mul, left, right, out=out)
    # NumPy's BLAS has kernels for small matrices. Larger ones would start its own threads.
    if left.shape[-2:].numel() * right.shape[-1] <= 2**18:
        return partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
    return partial(torch.matmul, left, right, out=out)
