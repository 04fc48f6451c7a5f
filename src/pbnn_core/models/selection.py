"""Which weights are Bayesian: each rule gives scores, and the highest are taken."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.models._batched import inputs, precision


class Trained:
    """A rule that has to train the networks before it can score their weights."""

    def learn(
        self, model: Any, counts: list[int], initial_std: float, train_points: bool, seed: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Scores and new means by name, each ``[members, *shape]``. ``model`` is a PartialBayes
        with no Bayesian weights; only its units and its likelihood may be changed."""
        raise NotImplementedError


Select = str | Sequence[str] | Mapping[str, Any]
#: A float is a fraction of the eligible weights, and an int is a count.
Budget = float | int | None
_DEFAULT_FRACTION = 0.1
_SCORING = ("random", "importance", "magnitude")


def narrow(
    select: Select | Trained, within: str | Sequence[str] | None, names: list[str], budget: Budget
) -> tuple[Select | Trained, list[str]]:
    """The rule, and the parameters that it chooses from. Names with a budget are a random part."""
    names = names if within is None else _named("within", within, names)
    if budget is None or isinstance(select, Mapping | Trained) or select in _SCORING:
        return select, names
    return "random", _named("select", select, names)


def choose(
    select: Select,
    budget: Budget,
    weights: Mapping[str, Tensor],
    *,
    member: int,
    members: int,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """One member's mask for each eligible tensor in ``weights``, on the CPU."""
    sizes = [weight.numel() for weight in weights.values()]
    if isinstance(select, Mapping):
        scores = _given(select, weights, member, members)
    elif select in ("random", "importance"):  # the latter chooses again once it has seen data
        dtype = torch.int32 if sum(sizes) < 2**31 else torch.int64
        scores = torch.randperm(sum(sizes), generator=generator, dtype=dtype, device="cpu")
    elif select == "magnitude":
        scores = torch.cat([weight.flatten().cpu() for weight in weights.values()]).abs_()
    else:
        names = _named("select", select, list(weights))
        scores = torch.cat([torch.full((w.numel(),), n in names) for n, w in weights.items()])
    if scores.dtype != torch.bool:
        scores = _highest(scores, budget)
    elif budget is not None:
        raise ValueError(
            f"select already says which weights are Bayesian; leave out {_argument(budget)}"
        )
    parts = zip(weights.items(), scores.split(sizes), strict=True)
    return {name: part.view(weight.shape) for (name, weight), part in parts}


def summary(select: Select | Trained) -> str:
    """What stays the same whenever a program is run again. Scores need not, but masks do."""
    if isinstance(select, Mapping):
        given = {name: torch.as_tensor(value) for name, value in sorted(select.items())}
        return str({n: v.dtype == torch.bool and inputs.checksum(v) for n, v in given.items()})
    return "learned" if isinstance(select, Trained) else str(select)


def _argument(budget: Budget) -> str:
    if isinstance(budget, int):
        return f"count={budget}"
    return f"fraction={_DEFAULT_FRACTION if budget is None else budget:g}"


def exact_count(budget: Budget, total: int) -> int:
    if isinstance(budget, int):
        if budget > total:
            raise ValueError(f"count={budget} exceeds the {total} weights to choose from")
        return budget
    count = max(round(_DEFAULT_FRACTION * total), 1) if budget is None else round(budget * total)
    if budget != 0 and count == 0:
        raise ValueError(
            f"{_argument(budget)} of {total} weights rounds to none; use at least "
            f"{1 / total:.3g}, or 0 for a plain network"
        )
    return count


def _highest(scores: Tensor, budget: Budget) -> Tensor:
    """Of equal scores the first are taken. Sorting millions would need ten times their memory."""
    values = scores.to(precision.widened(scores.dtype)).numpy()
    total, count = len(values), exact_count(budget, len(values))
    if np.isnan(values).any():
        raise ValueError("the network's weights must not hold NaN")
    if count > (eligible := np.count_nonzero(values > -math.inf)):
        raise ValueError(
            f"{_argument(budget)} asks for {count} of {total} weights, but select scores only "
            f"{eligible}"
        )
    lowest = np.partition(values, -count)[-count] if count else math.inf
    mask = values > lowest
    mask[np.flatnonzero(values == lowest)[: count - np.count_nonzero(mask)]] = True
    return torch.from_numpy(mask)


def _named(argument: str, given: Any, names: list[str]) -> list[str]:
    """Those of the parameters that match a pattern, or belong to a layer that does."""
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        others = ", a rule's name, or a dict from names to masks or scores" * (argument == "select")
        raise TypeError(
            f"{argument} must be patterns of parameter names{others}; got {type(given).__name__}"
        )
    chosen: set[str] = set()
    for pattern in patterns:
        if pattern == "last_layer":
            layer = names[-1].rpartition(".")[0]
            matches = {name for name in names if name.rpartition(".")[0] == layer}
        elif pattern == "biases":
            matches = {name for name in names if "bias" in name.rpartition(".")[2]}
        else:
            matches = {
                n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")
            }
        if not matches:
            rules = "'random', 'magnitude', " * (argument == "select")
            raise ValueError(
                f"{argument}={pattern!r} matches no trainable parameter. Use {rules}"
                f"'last_layer', 'biases', or a pattern for some of: {', '.join(names)}"
            )
        chosen |= matches
    if not chosen and argument == "within":
        raise ValueError("within must hold at least one pattern")
    return [name for name in names if name in chosen]


def _given(
    select: Mapping[str, Any], weights: Mapping[str, Tensor], member: int, members: int
) -> Tensor:
    given = {}
    for name, value in select.items():
        _checks.one_of("each key of select", name, weights)
        tensor, shape = torch.as_tensor(value).detach().cpu(), tuple(weights[name].shape)
        if tensor.shape not in (shape, (members, *shape)):
            raise ValueError(
                f"select[{name!r}] must have shape {shape} or {(members, *shape)}, "
                f"got {tuple(tensor.shape)}"
            )
        if tensor.isnan().any():
            raise ValueError(f"select[{name!r}] must not hold NaN")
        given[name] = (tensor if tensor.shape == shape else tensor[member]).flatten()
    is_mask = all(tensor.dtype == torch.bool for tensor in given.values())
    if not is_mask and not all(tensor.is_floating_point() for tensor in given.values()):
        raise TypeError("select must hold only boolean masks, or only floating-point scores")
    absent = False if is_mask else -math.inf
    return torch.cat([given.get(n, torch.full((w.numel(),), absent)) for n, w in weights.items()])
