"""Inferring the units of the inputs and of the targets, from each member's own rows."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pbnn_core.models import likelihoods as kinds
from pbnn_core.models._batched import inputs
from pbnn_core.models.training.batches import Batches

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

#: Their outputs are in the targets' units.
LOCATIONS = (kinds.GaussianLikelihood, kinds.StudentTLikelihood, kinds.SkewedLikelihood)
_COUNTS = (kinds.PoissonLikelihood, kinds.NegativeBinomialLikelihood)
_FIRST_NOISE = 0.12  # of the targets' std
_FARTHEST = 8  # standard units; no training input lies further out, however rare its value
_BENDS = (3, 1, 0.3, 0.1, 0.02)  # those tried, over the typical target
_STRAIGHT = 1000  # a bend at so many times the largest target changes nothing
_HEADROOM = 100  # no skewed prediction exceeds the largest target by more than this factor
_PILOT_ROWS = 2000


def infer_units(model: "PartialBayes", data: Batches, *, may_skew: bool) -> None:
    """With ``may_skew`` the likelihood may become a skewed one."""
    samples = data.samples_by_member()
    units = _of_inputs(data, samples)
    kind, shape = type(model.likelihood), data.first_output.shape[3:]
    outputs = shape[0] if len(shape) == 1 else 1
    if kind is kinds.HeteroscedasticLikelihood:
        found = [_standard(y.reshape(-1, shape[-1] // 2), model) for _, y in samples]
        units |= {name: values.repeat(1, 2) for name, values in _stacked(found).items()}
        units["is_std"] = torch.arange(shape[-1])[None] >= shape[-1] // 2
    elif kind in _COUNTS:
        means = torch.stack([y.reshape(-1, outputs).double().mean(0) for _, y in samples])
        units |= {"centre": means.clamp_min(0.01).log(), "unit": torch.ones_like(means)}
    elif kind in LOCATIONS:
        targets = [y.reshape(-1, outputs).double() for _, y in samples]
        found = [_standard(y, model) for y in targets]
        if may_skew and len(shape) < 2:
            bends = [_bends(x, y) for (x, _), y in zip(samples, targets, strict=True)]
            if torch.stack(bends).isfinite().any():
                found = [_skewed(y, own, model) for y, own in zip(targets, bends, strict=True)]
        units |= _stacked(found)
    model.weight_layout.set_units(units)


def _stacked(found: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in found]) for name in found[0]}


def _of_inputs(data: Batches, samples: list[tuple[Any, Tensor]]) -> dict[str, Tensor]:
    """Only what goes straight into a layer is known to be a plain number. A linear or recurrent
    layer gets a scale for each input, and an image gets one in all."""
    if data.first_layer is None:
        return {}
    _, layer, given = data.first_layer
    found = []
    for x, _ in samples:
        (x,) = inputs.leaves(x)
        has_columns = isinstance(layer, nn.Linear | nn.RNNBase) and x.ndim > 1
        x = x.reshape(-1, x.shape[-1] if has_columns and given.shape[-1] == x.shape[-1] else 1)
        std, centre = torch.std_mean(x.double(), 0, correction=0)
        farthest = torch.maximum(x.amax(0) - centre, centre - x.amin(0))
        scale = torch.maximum(std, farthest / _FARTHEST)
        is_constant = x.amax(0) == x.amin(0)
        scale = torch.where(is_constant, centre.abs().clamp_min(1), scale)
        found.append({"input_centre": centre, "input_scale": scale})
    return _stacked(found)


def _standard(y: Tensor, model: "PartialBayes") -> dict[str, Tensor]:
    std, centre = torch.std_mean(y.double(), 0, correction=0)
    dtype, is_constant = model.weight_layout.loc.dtype, y.amax(0) == y.amin(0)
    if (~is_constant & (std < 100 * torch.finfo(dtype).eps * centre.abs())).any():
        raise ValueError(
            f"y varies too little around its mean for {dtype} to resolve; subtract a constant "
            "from it, or call model.double()"
        )
    tiny = 1e-3 * torch.where(centre == 0, 1, centre.abs())
    return {"centre": centre, "unit": torch.where(is_constant, tiny, std)}


def _bends(x: Any, y: Tensor) -> Tensor:
    """For each target, the bend with which a ridge regression explains asinh(y / bend) best; or
    infinity, if it is signed or gains too little."""
    some = slice(None, None, len(y) // _PILOT_ROWS + 1)
    columns, first = y.new_zeros(len(y[some]), 0), inputs.leaves(x)[0]
    if first.ndim == 2 and len(first) == len(y) and not inputs.is_sparse(first):
        columns = first[some].double() if first.shape[1] <= len(columns) / 3 else columns
    y, rows = y[some], len(columns)
    columns = columns - columns.mean(0)
    columns = columns / (columns.square().mean(0).sqrt() + 1e-300)
    bends = y.new_tensor([_STRAIGHT, *_BENDS])[:, None] * typical(y)
    values = torch.asinh(y / bends[:, None])
    values = values - values.mean(1, keepdim=True)
    ridge = columns.T @ columns + torch.eye(columns.shape[1]).to(y)
    errors = values - columns @ torch.linalg.solve(ridge, columns.T) @ values
    scores = -errors.square().mean(1).log() / 2 - torch.hypot(y, bends[:, None]).log().mean(1)
    gain, best = (scores - scores[0]).nan_to_num(0, 0, 0).max(0)
    is_skewed = (gain > 0.01 + 1 / rows) & (y.amin(0) >= -0.05 * y.amax(0))
    is_skewed &= y.new_tensor([len(column.unique()) for column in y.T]) > 2
    return torch.where(is_skewed, bends.gather(0, best[None])[0], math.inf)


def typical(y: Tensor) -> Tensor:
    """The median size of each column's entries that are not 0."""
    return y.abs().masked_fill(y == 0, math.nan).nanmedian(0).values.nan_to_num(1)


def _skewed(y: Tensor, bends: Tensor, model: "PartialBayes") -> dict[str, Tensor]:
    largest = y.abs().amax(0).maximum(typical(y))
    bends = bends.minimum(_STRAIGHT * largest)
    found = _standard(torch.asinh(y / bends), model)
    return found | {"bend": bends, "ceiling": torch.asinh(_HEADROOM * largest / bends)}


@torch.no_grad()
def start_noise(model: "PartialBayes", data: Batches) -> None:
    """Noise that is to be learned starts small, and in the targets' units."""
    likelihood: Any = model.likelihood
    if type(likelihood) not in LOCATIONS or likelihood.log_scale is None:
        return
    outputs, units = likelihood.log_scale.shape[1], model.weight_layout.units
    targets = [y.reshape(-1, outputs).double() for _, y in data.samples_by_member()]
    stds = torch.stack([_standard(y, model)["unit"] for y in targets])
    if isinstance(likelihood, kinds.SkewedLikelihood):
        likelihood.typical.copy_(torch.stack([typical(y) for y in targets]))
        # Zeros are as good as rounded: to half of a small target.
        small = [y.abs().masked_fill(y == 0, math.nan).nanquantile(0.1, 0) / 2 for y in targets]
        has_zeros = torch.stack([(y == 0).any(0) for y in targets])
        likelihood.least_bend.copy_(torch.stack(small).nan_to_num(1) * has_zeros)
        likelihood.log_bend.copy_((units["bend"] / likelihood.typical).log().clamp(-1, 4))
        stds = units["unit"] * torch.hypot(units["bend"], likelihood.typical)
    likelihood.log_scale.copy_((_FIRST_NOISE * stds).log())
