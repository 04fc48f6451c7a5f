"""The members' starting state: their networks and their masks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core import _checks, _random
from pbnn_core.models import selection
from pbnn_core.models._batched import inputs, precision
from pbnn_core.models._batched.layout import Dense


def budgets(fraction: Any, count: Any, members: int | None) -> list[selection.Budget]:
    """One fraction or count a member."""
    if fraction is not None and count is not None:
        raise ValueError("give fraction or count, not both")
    name, given = ("fraction", fraction) if count is None else ("count", count)
    check = _checks.share if count is None else functools.partial(_checks.count, minimum=0)
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, Sequence) or isinstance(given, str):
        budget = None if given is None else check(name, given)
        return [budget] * _checks.count("members", 1 if members is None else members)
    if not given or members not in (None, len(given)):
        raise ValueError(
            f"{name} must have one entry a member, got {len(given)} with members={members}"
        )
    return [check(name, budget) for budget in given]


def networks(
    network: nn.Module | Callable[[], nn.Module], members: int, seed: int
) -> list[nn.Module]:
    """A member's start depends on the seed and its position, not on how many others there are."""
    made = []
    for member in range(members):
        if isinstance(network, nn.Module) or not callable(network):
            made.append(network)
        else:
            with _random.seeded(_random.derive(seed, "start", member), _random.device_in_use()):
                made.append(network())
        if not isinstance(made[-1], nn.Module):
            raise TypeError(
                "network must be an nn.Module or a function that returns one, "
                f"got {type(made[-1]).__name__}"
            )
    if any(nn.parameter.is_lazy(p) for p in made[0].parameters()):
        raise ValueError("network has lazy layers; call it once on an input to give them shapes")
    layouts = [[(n, p.shape, p.requires_grad) for n, p in m.named_parameters()] for m in made]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError("network must return the same architecture at every call")
    trainable = [p for p in made[0].parameters() if p.requires_grad]
    kinds = {(precision.widened(p.dtype), p.device) for p in trainable}
    if len(kinds) != 1:
        raise ValueError(
            "network must have trainable parameters, all of one dtype and on one device; "
            f"got {sorted(map(str, kinds)) or 'none. If it is frozen, call its requires_grad_()'}"
        )
    return made


def masks(
    weights: Sequence[Mapping[str, Tensor]],
    budgets: Sequence[selection.Budget],
    select: selection.Select,
    seed: int,
) -> dict[str, Tensor]:
    """``[members, *shape]`` for each of the members' eligible ``weights``."""
    chosen = []
    for member, (own, budget) in enumerate(zip(weights, budgets, strict=True)):
        stream = _random.generator(_random.derive(seed, "mask", member))
        how: dict[str, Any] = {"member": member, "members": len(weights), "generator": stream}
        chosen.append(selection.choose(select, budget, own, **how))
    return {
        n: torch.stack([each[n] for each in chosen]).to(w.device) for n, w in weights[0].items()
    }


@torch.no_grad()
def dense(
    made: list[nn.Module],
    eligible: list[str],
    is_centred: bool,
    seed: int,
    budgets: Sequence[selection.Budget],
    select: selection.Select,
) -> Dense:
    def stack(tensors: list[dict[str, Any]]) -> dict[str, Tensor]:
        if all(module is made[0] for module in made):
            return {n: t.detach().expand(len(made), *t.shape) for n, t in tensors[0].items()}
        return {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}

    parameters = [dict(module.named_parameters()) for module in made]
    buffers = [{n: b for n, b in m.named_buffers() if not inputs.is_sparse(b)} for m in made]
    mean = stack(parameters)
    mask = {n: t.new_zeros((), dtype=torch.bool).expand(t.shape) for n, t in mean.items()}
    mask |= masks([{n: own[n] for n in eligible} for own in parameters], budgets, select, seed)
    center = mean if is_centred else {}
    return {"mean": mean, "mask": mask, "center": center, "buffer": stack(buffers)}
