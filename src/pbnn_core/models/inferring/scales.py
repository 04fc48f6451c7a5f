"""Inferring the units of the inputs and of the targets, from each member's own rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.rows import Layer
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import choices, pretrained
from pbnn_core.models.inferring.pilot import Pilot
from pbnn_core.models.priors import SparseInputs

_FIRST_NOISE = (0.01, 0.3)  # of the targets' std; within that, it is half of the pilot's
_FARTHEST = 8  # standard units; no training input lies further out, however rare its value
_BENDS = (3, 1, 0.3, 0.1, 0.02)  # those tried, over the typical target
_STRAIGHT = 1000  # a bend at so many times the largest target changes nothing
_HEADROOM = 100  # no skewed prediction exceeds the largest target by more than this factor
_LEAST_GAIN, _AS_GOOD = 2, 15  # nats
_NO_NOISE = 0.12  # of the targets' std


def infer(model: Ensemble, data: Batches) -> None:
    """The units, and a start for the noise.

    Units are never inferred for a network that came trained; and again only if it is of no use for
    these data. A prior and a noise that are both given, or a prior on particular inputs, speak of
    the data as they are.
    """
    layout, record, pilots = model.weight_layout, model.inferred, list[Pilot]()
    if "centre" not in layout.units:  # an earlier fit's temperature is no unit
        layout.set_units({name: t for name, t in layout.units.items() if name != "unit"})
    if is_first := "was_trained" not in record:
        record["was_trained"] = pretrained.is_trained(model, data)
    if not (model.is_specified or isinstance(model.prior, SparseInputs) or record["was_trained"]):
        if is_first or "method" in record and not pretrained.beats_a_constant(model, data):
            layout.set_units(_units(model, data, pilots))
        name, options = record.get("likelihood", ("", {}))
        if name in ("Gaussian", "skewed"):
            choices.set_likelihood(
                model, "skewed" if "bend" in layout.units else "Gaussian", options
            )
    start_noise(model, data, pilots)


def _units(model: Ensemble, data: Batches, pilots: list[Pilot]) -> dict[str, Tensor]:
    """Units must not change which functions the network can be. So it must begin, or end, with a
    linear layer; and without a bias there, nothing is subtracted. Any pilots that it makes
    are added to ``pilots``."""
    samples, (first, last) = data.samples_by_member(), data.ends
    units = _stacked([_of_inputs(x, first) for x, _ in samples]) if first else {}
    role, shape = model.likelihood.output_role if last else None, data.first_output.shape[3:]
    outputs, is_centred = shape[0] if len(shape) == 1 else 1, bool(last and last.has_bias)
    if role == "location and std":
        found = [_standard(y.reshape(-1, shape[-1] // 2), model, is_centred) for _, y in samples]
        units |= {name: values.repeat(1, 2) for name, values in _stacked(found).items()}
        units["is_std"] = torch.arange(shape[-1])[None] >= shape[-1] // 2
    elif role == "log mean" and is_centred:
        means = torch.stack([y.reshape(-1, outputs).double().mean(0) for _, y in samples])
        units |= {"centre": means.clamp_min(0.01).log(), "unit": torch.ones_like(means)}
    elif role == "location":
        targets = [y.reshape(-1, outputs).double() for _, y in samples]
        found = [_standard(y, model, is_centred) for y in targets]
        if "likelihood" in model.unsaid and is_centred and len(shape) < 2:
            pilots += [Pilot(x, y) for (x, _), y in zip(samples, targets, strict=True)]
            bends = list(map(_bends, pilots, targets))
            if torch.stack(bends).isfinite().any():
                found = [_skewed(y, own, model) for y, own in zip(targets, bends, strict=True)]
        units |= _stacked(found)
    return units


def _stacked(found: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in found]) for name in found[0]}


def _of_inputs(x: Any, first: Layer) -> dict[str, Tensor]:
    """A linear or recurrent layer gets a scale for each input, and an image gets one in all."""
    (x,) = inputs.leaves(x)
    has_columns = issubclass(first.kind, nn.Linear | nn.RNNBase) and x.ndim > 1
    x = x.reshape(-1, x.shape[-1] if has_columns and first.shape[-1] == x.shape[-1] else 1).double()
    centre = x.mean(0) * first.has_bias
    scale = torch.maximum(
        (x - centre).square().mean(0).sqrt(), (x - centre).abs().amax(0) / _FARTHEST
    )
    is_constant = x.amax(0) == x.amin(0)
    return {
        "input_centre": centre,
        "input_scale": scale.where(~is_constant, x[0].abs().clamp_min(1)),
    }


def _standard(y: Tensor, model: Ensemble, is_centred: bool = True) -> dict[str, Tensor]:
    std, centre = torch.std_mean(y.double(), 0, correction=0)
    dtype, is_constant = model.weight_layout.loc.dtype, y.amax(0) == y.amin(0)
    if (~is_constant & (std < 100 * torch.finfo(dtype).eps * centre.abs())).any():
        raise ValueError(
            f"y varies too little around its mean for {dtype} to resolve; subtract a constant "
            "from it, or call model.double()"
        )
    if (~is_constant & (std.log().abs() > math.log(torch.finfo(dtype).max) / 2 - 7)).any():
        raise FloatingPointError(
            f"y is too large or too small for its squares in {dtype}; change its units, or call "
            "model.double()"
        )
    unit = std.where(~is_constant, 1e-3 * centre.abs().where(centre != 0, 1))
    return {"centre": centre * is_centred, "unit": unit if is_centred else unit.hypot(centre)}


def _bends(pilot: Pilot, y: Tensor) -> Tensor:
    """For each target, the bend with which the pilot explains asinh(y / bend) best; or infinity,
    if it is signed or gains too little.

    A sharp bend turns a smooth valley near 0 into a cusp, which a network finds hard. So targets
    that show little noise get the mildest bend that is about as good, or none.
    """
    may_bend = (y.amin(0) >= -0.05 * y.amax(0)) & ((y != y.amin(0)) & (y != y.amax(0))).any(0)
    if not may_bend.any():
        return torch.full_like(y[0], math.inf)
    bends = y.new_tensor([_STRAIGHT, *_BENDS])[:, None] * typical(y)
    scores, noise = pilot.fit(torch.asinh(pilot.y / bends[:, None]))
    scores -= torch.hypot(pilot.y, bends[:, None]).log().sum(1)
    gains = (scores - scores[0]).nan_to_num(0, 0, 0)
    is_good = gains >= gains.amax(0) - _AS_GOOD * (noise[0] < _NO_NOISE)
    mildest = is_good.byte().argmax(0, keepdim=True)
    is_bent = may_bend & (mildest[0] > 0) & (gains.amax(0) > _LEAST_GAIN)
    return bends.gather(0, mildest)[0].where(is_bent, math.inf)


def typical(y: Tensor) -> Tensor:
    """The median size of each column's entries that are not 0."""
    return y.abs().masked_fill(y == 0, math.nan).nanmedian(0).values.nan_to_num(1)


def _skewed(y: Tensor, bends: Tensor, model: Ensemble) -> dict[str, Tensor]:
    largest = y.abs().amax(0).maximum(typical(y))
    bends = bends.minimum(_STRAIGHT * largest)
    found = _standard(torch.asinh(y / bends), model)
    return found | {"bend": bends, "ceiling": torch.asinh(_HEADROOM * largest / bends)}


@torch.no_grad()
def start_noise(model: Ensemble, data: Batches, pilots: Sequence[Pilot] = ()) -> None:
    """Noise that is to be learned starts small, and in the targets' units."""
    likelihood: Any = model.likelihood
    if likelihood.output_role != "location" or likelihood.noise_parameter is None:
        return
    outputs, units = likelihood.log_scale.shape[1], model.weight_layout.units
    samples = data.samples_by_member()
    targets = [y.reshape(-1, outputs).double() for _, y in samples]
    stds = torch.stack([_standard(y, model)["unit"] for y in targets])
    pilots = pilots or [Pilot(x, y) for (x, _), y in zip(samples, targets, strict=True)]
    seen = [pilot.y for pilot in pilots]
    if "bend" in units:
        likelihood.typical.copy_(torch.stack([typical(y) for y in targets]))
        # Zeros are as good as rounded: to half of a small target.
        small = [y.abs().masked_fill(y == 0, math.nan).nanquantile(0.1, 0) / 2 for y in targets]
        has_zeros = torch.stack([(y == 0).any(0) for y in targets])
        # And where the outputs can cross 0, the noise must not shrink to nothing there.
        floor = (units["bend"] / 5).minimum(likelihood.typical)
        likelihood.least_bend.copy_(floor.maximum(torch.stack(small).nan_to_num(1) * has_zeros))
        likelihood.log_bend.copy_((units["bend"] / likelihood.typical).log().clamp_max(4))
        stds = units["unit"] * torch.hypot(units["bend"], likelihood.typical)
        bends = units["bend"].expand(len(targets), -1)
        seen = [torch.asinh(y / bend) for y, bend in zip(seen, bends, strict=True)]
    pairs = zip(pilots, seen, strict=True)
    shares = torch.stack([(pilot.fit(y)[1] / 2).clamp_min(pilot.resolution) for pilot, y in pairs])
    likelihood.log_scale.copy_((shares.nan_to_num(1).clamp(*_FIRST_NOISE) * stds).log())
