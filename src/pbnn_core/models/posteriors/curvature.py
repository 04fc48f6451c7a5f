"""The curvature of the loss in each member's Bayesian weights: sum_n J(x_n)' F(x_n) J(x_n).

J is the Jacobian of the outputs, and F the likelihood's Fisher information in them.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _progress, _random
from pbnn_core.models import likelihoods
from pbnn_core.models._batched import inputs, jacobian, taps
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import Batch, Batches, TensorBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods.base import ignored

_SAMPLE_ROWS, _PART = 4000, 256  # parts spare memory, of which many classes need much
_MANY_CLASSES = 20  # from here on, a last layer's curvature is found in closed form
_FEW_CLASSES = 3  # with more, one random direction a row stands for their Fisher information


def summed(
    model: Ensemble,
    batches: Iterable[Batch],
    data: Batches,
    progress: bool,
    directions: jacobian.Directions | None = None,
) -> list[Tensor]:
    """Over some ``batches`` of ``data``, in float64."""
    layout = model.weight_layout
    totals = [layout.loc.new_zeros(k, k, dtype=torch.float64) for k in layout.counts]
    if directions is None and (classes := _class_of_each_weight(model, data)):
        _add_last_layer(totals, classes, model, batches)
        return totals
    for parts in weighted_jacobians(model, layout, batches, data, progress, directions):
        for total, (J, FJ) in zip(totals, parts, strict=True):
            total.addmm_(J.T, FJ)
    return totals


def _class_of_each_weight(model: Ensemble, data: Batches) -> list[Tensor]:
    """By member, if there are many classes and each Bayesian weight moves the logit of one."""
    layout, logits = model.weight_layout, data.first_output
    is_plain = type(model.likelihood) is likelihoods.CategoricalLikelihood and not data.per_member
    if not (is_plain and logits.ndim == 4 and logits.shape[3] >= _MANY_CLASSES):
        return []
    is_log_softmax = logits.logsumexp(3).abs().max() < 0.1  # in which a weight moves them all
    if is_log_softmax or not (data.probe.is_independent and all(layout.counts)):
        return []
    head = taps.last_layer(model.batched_network, layout, data.some_rows(slice(3))[0])
    places = jacobian.Jacobian(model.batched_network, layout).places
    if not all(own.keys() <= set(head) for own in places):
        return []
    return [
        torch.cat([at // layout.shapes[name][1:].numel() for name, at in own.items()])
        for own in places
    ]


def _add_last_layer(
    totals: list[Tensor], classes: list[Tensor], model: Ensemble, batches: Iterable[Batch]
) -> None:
    """With F = diag(p) - p p', and psi the input that each weight multiplies."""
    of_rows = jacobian.Jacobian(model.batched_network, model.weight_layout)
    for x, y, weights in batches:
        inputs.check_finite(x)
        counts = ~ignored(model.likelihood, y).view(1, -1) * (1 if weights is None else weights)
        counts = counts.expand(model.members, -1)
        for rows, output, gradients in of_rows(x, directions=lambda f: [torch.ones_like(f)]):
            features = gradients[:, 0].double().split(model.bayesian_counts, 1)
            for member, (psi, own) in enumerate(zip(features, classes, strict=True)):
                p_psi = output[0, member].double().softmax(1)[:, own] * psi
                counted = p_psi.T * counts[member, rows]
                totals[member] += (own[:, None] == own) * (counted @ psi) - counted @ p_psi


def estimated(model: Ensemble, data: Batches, seed: int) -> list[Tensor]:
    """From a sample of the rows. A likelihood may name the ``directions`` that it cares for."""
    directions, size = getattr(model.likelihood, "directions", None), None
    if data.has_one_label and data.first_output.shape[3] > _FEW_CLASSES:
        stream = _random.generator(seed, model.weight_layout.loc.device)
        directions = functools.partial(random_direction, generator=stream)
        size = _PART if data.first_output.shape[3] >= _MANY_CLASSES else None
    batches, factor = sample(data, seed, size)
    return [total.mul_(factor) for total in summed(model, batches, data, False, directions)]


def sample(data: Batches, seed: int, size: int | None = None) -> tuple[list[Batch], float]:
    """Batches of a few thousand rows, and how many rows of the data each of those stands for.
    Tensors are one batch, unless they are to be cut to some ``size``."""
    if not isinstance(data, TensorBatches):  # it may be sorted, so take batches from all over
        batches = list(islice(data.one_pass(), 0, None, math.ceil(data.size / _SAMPLE_ROWS)))
        return batches, data.size / sum(len(y) for _, y, _ in batches)
    some = data
    if data.size > _SAMPLE_ROWS and data.probe.is_independent:
        order = torch.randperm(data.size, generator=_random.generator(seed))
        some = data.subset(order[:_SAMPLE_ROWS].to(data.y.device))
    if size is None or not some.probe.is_independent:
        return [(some.x, some.y, some.weights)], data.size / some.size
    slices = some.probe.slices(min(size, some.batch_size))
    return list(map(some.take, slices)), data.size / some.size


def random_direction(logits: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """One direction for any number of classes. Its outer product is diag(p) - p p' on average."""
    probs = likelihoods.widened(logits).softmax(-1)
    signs = 2 * torch.empty_like(probs).bernoulli_(0.5, generator=generator) - 1
    direction = probs.sqrt() * signs
    yield direction - probs * direction.sum(-1, keepdim=True)


def check(model: Ensemble, data: Batches) -> None:
    """The likelihood refuses if it has no curvature to give."""
    output = data.first_output.double()
    likelihoods.curvature(model.likelihood, output, data.example[1][: output.shape[2]])


def weighted_jacobians(
    model: Ensemble,
    layout: Layout,
    batches: Iterable[Batch],
    data: Batches,
    progress: bool,
    directions: jacobian.Directions | None = None,
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """For each chunk of rows, each member's J and F J, both ``[rows * C, count]``, in float64.

    ``directions`` stand for F, as the sum of their outer products; J is then taken along them.
    """
    curvature = functools.partial(
        likelihoods.curvature, model.likelihood, per_member=data.per_member
    )
    is_curved = bool(directions) or model.likelihood.knows_fisher
    of_rows = jacobian.Jacobian(model.batched_network, layout)
    with _progress.bar(data.size, "condition", show=progress) as bar:
        for x, y, weights in batches:
            inputs.check_finite(x)
            only = None if directions else _only_entries(model, data, y)
            along = directions or jacobian.each_output if only is None else only
            how: Any = {"per_member": data.per_member, "directions": along}
            for rows, output, gradients in of_rows(x, **how):
                if directions:
                    identity = torch.eye(gradients.shape[1]).to(output.device, torch.float64)
                    fisher = identity.expand(*output.shape[1:3], -1, -1)
                else:
                    targets = y[:, rows] if data.per_member else y[rows]
                    fisher = curvature(output.double(), targets)[0]
                if only is not None:
                    fisher = fisher.sum((2, 3), keepdim=True)
                is_curved = is_curved or bool(fisher.any())
                if weights is not None:
                    fisher = fisher * weights[:, rows, None, None]
                product = torch.mul if gradients.shape[1] == 1 else torch.matmul
                by_member = zip(gradients.double().split(layout.counts, 2), fisher, strict=True)
                yield [(J.flatten(0, 1), product(F, J).flatten(0, 1)) for J, F in by_member]
                bar.update(len(gradients))
    if not is_curved:
        raise ValueError(
            f"the log_prob of {type(model.likelihood).__name__} has no curvature at any target: "
            "give it a method fisher(output), or use inference='mcmc'"
        )


def _only_entries(model: Ensemble, data: Batches, y: Tensor) -> Tensor | None:
    """If each row observes one of its outputs, as a bandit's does, J is needed for that alone."""
    y = y if data.per_member else y[None]
    is_seen = ~ignored(model.likelihood, y)
    is_each = (
        model.likelihood.ignore_index is not None and y.shape[2:] == data.first_output.shape[3:]
    )
    return is_seen if is_each and y.ndim == 3 and (is_seen.sum(2) == 1).all() else None
