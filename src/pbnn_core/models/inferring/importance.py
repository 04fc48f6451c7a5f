"""Choosing the Bayesian weights at random, with a higher chance for those that matter more."""

import copy
from typing import cast

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models._batched import taps
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.posteriors import curvature

# A weight that no training row depends on may still matter elsewhere. With no chance of being
# chosen, it would be missing from the estimate of the tangent kernel.
_UNIFORM_SHARE = 0.1
_LARGE, _PART = 50_000, 64  # weights; rows


def choose(model: Ensemble, data: Batches, seed: int, progress: bool) -> None:
    """Give the model new masks with the same counts. A weight's probability of being in them grows
    with the norm of its column in the Jacobian of the training rows."""
    old = model.weight_layout
    dense = old.dense()
    dense["mask"] |= {name: torch.ones_like(dense["mask"][name]) for name in model.eligible}
    whole = old.repacked(dense, model.eligible, train_points=True)
    is_large = (
        old.size_of(model.eligible) > _LARGE and data.probe.is_independent and not data.per_member
    )
    if (
        is_large
        and taps.usable(model.batched_network, old, data.first_set[0], model.eligible)[0]
        == model.eligible
    ):
        squares = torch.stack(
            [_by_taps(model, member, data, seed) for member in range(model.members)]
        )
    else:
        squares = torch.zeros_like(whole.loc, dtype=torch.float64)
        for parts in curvature.weighted_jacobians(model, whole, data.one_pass(), data, progress):
            squares += torch.stack([(J * FJ).sum(0) for J, FJ in parts])
    if not squares.isfinite().all():
        raise FloatingPointError("the gradients are not finite")
    masks, chances = [], []
    for member, norms in enumerate(squares.cpu().abs().sqrt()):
        shares, count = (norms / norms.sum()).nan_to_num(0), old.counts[member]
        shares = (1 - _UNIFORM_SHARE) * shares + _UNIFORM_SHARE / len(shares)
        chances.append(inclusion_probabilities(shares, count))
        generator = _random.generator(_random.derive(seed, "importance", member))
        masks.append(systematic_sample(chances[-1], count, generator))
    mask, chance = (whole.split(torch.stack(p).to(old.loc.device)) for p in (masks, chances))
    old.pack(dense | {"mask": dense["mask"] | mask})
    if model.rescale_prior:
        model.weight_posterior.inclusion = old.gather(old.join(dense["mask"] | chance)).to(old.loc)


@torch.enable_grad()
def _by_taps(model: Ensemble, member: int, data: Batches, seed: int) -> Tensor:
    """Roughly, from a sample of rows and one random direction each. For squared inputs and slopes,
    a layer's gradient is the sum of squares, with each token or pixel counted as a row."""
    tapped = taps.Taps(model.batched_network, model.weight_layout, member, model.eligible)
    totals = {
        name: torch.zeros_like(tapped.tensors[name]).requires_grad_() for name in model.eligible
    }
    stream = _random.generator(seed, model.weight_layout.loc.device)
    for x, _, _ in curvature.sample(data, seed, _PART)[0]:
        output, calls = tapped(x)
        direction = torch.empty_like(output).normal_(generator=stream)
        if data.has_one_label:
            (direction,) = curvature.random_direction(output.detach(), stream)
        results = [call.result for call in calls]
        slopes = torch.autograd.grad(output, results, direction, materialize_grads=True)
        for call, slope in zip(calls, slopes, strict=True):
            path = call.names[0].rpartition(".")[0]
            own = {kind: f"{path}.{kind}".lstrip(".") for kind, _ in call.layer.named_parameters()}
            zeros = {kind: totals.get(name, tapped.tensors[name]) for kind, name in own.items()}
            layer = model.batched_network.template.module.get_submodule(path)
            weights = {kind: tensor.to(slope.dtype) for kind, tensor in zeros.items()}
            given = call.given.detach().to(slope.dtype).square()
            torch.func.functional_call(copy.deepcopy(layer), weights, given).backward(
                slope.square()
            )
    return torch.cat([cast(Tensor, total.grad).flatten() for total in totals.values()]).double()


def inclusion_probabilities(shares: Tensor, count: int) -> Tensor:
    """Proportional to the positive ``shares`` but capped at 1, with a sum of ``count``."""
    ordered = shares.sort(descending=True).values
    capped = torch.arange(len(shares))
    factors = (count - capped) / ordered.flip(0).cumsum(0).flip(0)  # if the first few are capped
    return (factors[(factors * ordered <= 1 + 1e-12).byte().argmax()] * shares).clamp_max(1)


def systematic_sample(probabilities: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """A mask of exactly ``count`` entries, each of which is in it with its own probability.

    The probabilities are laid end to end in a random order, and ``count`` points, one unit apart
    from a random start, pick the entries on which they fall.
    """
    order = torch.randperm(len(probabilities), generator=generator)
    points = torch.rand((), generator=generator, dtype=torch.float64) + torch.arange(count)
    hit = torch.searchsorted(probabilities[order].cumsum(0), points).clamp_max(len(order) - 1)
    return torch.zeros_like(order, dtype=torch.bool).index_fill(0, order[hit], True)
