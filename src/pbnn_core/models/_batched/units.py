"""Between the data's own units and the standard ones in which a network works.

    input  = (x - input_centre) / input_scale
    output = centre + unit * network(input)

Two kinds of output then pass through one more function. That of a skewed target becomes
``bend * sinh(output)``, which grows exponentially beyond ``bend``. One that ``is_std`` keeps its
meaning under a softplus.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import softplus

#: Any of the names above, each ``[members or 1, entries of the last axis or 1]``.
Units = Mapping[str, Tensor]


def standard_inputs(units: Units, x: Tensor, members: int, stacked: bool) -> tuple[Tensor, bool]:
    """And whether they are a stack of data sets, as they must be if the members' units differ."""
    centre, scale = units["input_centre"], units["input_scale"]
    dtype = x.dtype if x.is_floating_point() else centre.dtype
    if len(centre) == len(scale) == 1:
        return ((x - centre[0]) / scale[0]).to(dtype), stacked
    sets = x.unflatten(0, (-1, members)) if stacked else x[None, None]
    sets = (sets - _by_member(centre, sets)) / _by_member(scale, sets)
    return sets.flatten(0, 1).to(dtype), True


def own_outputs(units: Units, raw: Tensor) -> Tensor:
    """``raw`` is ``[samples, members, N, ...]``."""
    if "unit" not in units:
        return raw
    unit = _by_member(units["unit"], raw)
    output = unit * raw + (_by_member(units["centre"], raw) if "centre" in units else 0)
    if "is_std" in units:
        std = (unit * softplus(raw)).clamp_min(1e-30)
        inverse = std + torch.log(-torch.expm1(-std))
        return torch.where(_by_member(units["is_std"], raw) > 0, inverse, output)
    return _bent(units, output) if "bend" in units else output


def moved(units: Units, output: Tensor, change: Tensor) -> Tensor:
    """Where a ``change`` of first order takes ``output``, if it is linear before the sinh."""
    if "bend" not in units:
        return output + change
    bend = _by_member(units["bend"], output)
    return _bent(units, torch.asinh(output / bend) + change / torch.hypot(output, bend))


def _bent(units: Units, output: Tensor) -> Tensor:
    """The ceiling keeps the exponential from running away, far from the data."""
    ceiling = _by_member(units["ceiling"], output)
    return _by_member(units["bend"], output) * output.clamp(-ceiling, ceiling).sinh()


def _by_member(values: Tensor, like: Tensor) -> Tensor:
    return values.view(len(values), *[1] * (like.ndim - 3), -1)
