"""The rows that each member does not train on, and that therefore can judge it."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models.batches import Batches, LoaderBatches, TensorBatches
from pbnn_core.models.ensemble import Ensemble

FOLDS = 8
MOST_ROWS = 4000  # that are held out in all; more would tell no more
_FEWEST_ROWS = 40  # with fewer, the folds grow, up to a third of the rows each
_PART = 1024  # rows that the networks take at once


@dataclass(frozen=True)
class Part:
    """Some inputs, and among them each member's R held-out rows, padded with rows of weight 0."""

    x: Inputs
    per_member: bool
    #: Their positions in ``x``, their targets and their weights, each ``[members, R, ...]``.
    index: Tensor
    y: Tensor
    weights: Tensor
    #: Whether ``x`` is one tensor of independent rows, so that a member may run on its own alone.
    is_divisible: bool = False

    def pick(self, output: Tensor) -> Tensor:
        """From ``[samples, members, rows, ...]`` to ``[samples, members, R, ...]``."""
        members = torch.arange(len(self.index), device=self.index.device)
        return output[:, members[:, None], self.index]


class HeldOut:
    """Members with the same data are one *team*, and share verdicts. ``team`` numbers them."""

    def __init__(self, parts: list[Part], team: Tensor, seed: int) -> None:
        self.parts, self.team, self.teams, self.seed = parts, team, int(team.max()) + 1, seed
        #: Each team's total weight.
        self.rows = self.by_team(sum(part.weights.sum(1) for part in parts))

    def by_team(self, values: Any) -> Tensor:
        """Sums over the members, on the CPU."""
        values = values.detach().cpu().double()
        return values.new_zeros(self.teams, *values.shape[1:]).index_add(0, self.team, values)

    @torch.no_grad()
    def outputs(self, model: Ensemble, samples: int = 0, *, picked: bool = True) -> list[Tensor]:
        """For each part, in eval mode: of each member's held-out rows if ``picked``, or else of
        all. With no ``samples`` the weights are at their means."""
        found, was_training = [], model.training
        for part in self.parts:
            stream = _random.generator(_random.derive(self.seed, "held out"), part.y.device)
            how = {"samples": samples or 1, "use_means": not samples, "generator": stream}
            if picked and part.is_divisible:
                found.append(model.eval()(part.x[part.index], per_member=True, **how))
            else:
                output = model.eval()(part.x, per_member=part.per_member, **how)
                found.append(part.pick(output) if picked else output)
        model.train(was_training)
        return found


def split(
    data: Batches, members: int, groups: Any, seed: int, *, in_common: bool
) -> tuple[Batches, HeldOut | None]:
    """The data to train on, and the rest, if any can be spared.

    Each member holds out another fold, by a weight of 0. ``in_common``, and with a DataLoader, all
    hold out the same rows, which then appear in no batch.
    """
    if isinstance(data, LoaderBatches):
        rest, batches = data.split(min(data.size // _fold_count(data.size, 1), MOST_ROWS))
        parts = [whole(x, y, None, members, False) for x, y, _ in batches]
        return rest, HeldOut(parts, torch.zeros(members).long(), seed) if parts else None
    weights = data.weights_or_ones()
    numbers = None if groups is None else _numbered(groups, data.size)
    is_held = torch.zeros(members, data.size, dtype=torch.bool)
    for team in data.team.unique():
        (own,) = (data.team == team).nonzero(as_tuple=True)
        rows = weights[own[0]].nonzero()[:, 0]
        x, y = data.set_of(int(own[0]))
        x = inputs.take(x, rows) if data.probe.is_independent else rows
        some, judges = rows.cpu().numpy(), 1 if in_common else len(own)
        fold, count = folds(x, y[rows], None if numbers is None else numbers[some], judges)
        is_held[own[:, None], rows.cpu()] = fold == torch.arange(len(own))[:, None] % judges % count
    if not is_held.any():
        return data, None
    is_held = is_held.to(weights.device)
    training = copy.copy(data)
    training.weights = weights * ~is_held
    if in_common and data.probe.is_independent and not data.team.any():
        training = data.subset((~is_held[0]).nonzero()[:, 0])
    return training, HeldOut(_parts(data, weights * is_held), data.team, seed)


def whole(x: Inputs, y: Tensor, weights: Tensor | None, members: int, per_member: bool) -> Part:
    """A batch, all of whose rows judge every member."""
    y = y if per_member else y.expand(members, *y.shape)
    index = torch.arange(y.shape[1], device=y.device).expand(members, -1)
    return Part(x, per_member, index, y, torch.ones_like(index) if weights is None else weights)


def _parts(data: TensorBatches, weights: Tensor) -> list[Part]:
    parts, members = [], torch.arange(len(weights), device=weights.device)[:, None]
    is_whole = not data.probe.is_independent
    for rows in [slice(None)] if is_whole else weights.any(0).nonzero()[:, 0].split(_PART):
        x, y, _ = (data.x, data.y, None) if is_whole else data.take(rows)
        own = weights[:, rows]
        index = (own == 0).byte().argsort(dim=1, stable=True)[:, : own.count_nonzero(1).max()]
        y = y[members, index] if data.per_member else y[index]
        is_table = isinstance(x, Tensor) and x.ndim == 2 and not inputs.is_sparse(x)
        is_divisible = is_table and not (is_whole or data.per_member)
        parts.append(Part(x, data.per_member, index, y, own[members, index], is_divisible))
    return parts


def folds(x: Inputs, y: Tensor, groups: np.ndarray | None, members: int) -> tuple[Tensor, int]:
    """Each row's fold, or -1 if it is never held out; and the number of folds.

    A row's fold follows from its content, so it hardly changes when rows are reordered or added,
    and a second fit is not judged on the rows of the first. Classes are spread evenly.
    """
    key, copy_number = groups, np.zeros(len(y), int)
    if key is None:
        # Copies of a row are held out together, or a member would be tested on what it has seen.
        # But among a few categories or grades, equal rows are separate observations.
        key, with_target = _hashed(x), _hashed((x, y))
        distinct = len(np.unique(with_target))
        if len(np.unique(key)) < 0.8 * distinct or distinct < len(y) / 4:
            key, order = with_target, with_target.argsort(kind="stable")
            copy_number[order] = np.arange(len(y)) - key[order].searchsorted(key[order])
    _, first, unit = np.unique(key, return_index=True, return_inverse=True)
    units = len(y) if copy_number.any() else len(first)
    count = _fold_count(units, members)
    if count < 2:
        return torch.full((len(y),), -1), 1

    has_classes = groups is None and y.ndim == 1 and not y.is_floating_point()
    classes = y.cpu().numpy()[first] if has_classes else np.zeros(len(first))
    _, stratum, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if np.median(sizes) < 3:  # whole numbers, then, more than classes
        stratum, sizes = 0 * stratum, sizes.sum(keepdims=True)
    rank = stratum.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[stratum]
    place = (count * (rank + 0.5) / sizes[stratum] + stratum)[unit]
    fold = (place.astype(int) + copy_number) % count
    is_spared = (place + copy_number / np.pi) % 1 * len(y) * min(members / count, 1) < MOST_ROWS
    is_spared |= len(first) < 10 * count  # a few large groups
    is_lone = (np.bincount(stratum[unit]) == 1)[stratum[unit]]  # the only row of its class
    return torch.from_numpy(np.where(is_spared & ~is_lone, fold, -1)), count


def _fold_count(rows: int, members: int) -> int:
    return min(max(members, rows * members // _FEWEST_ROWS, 3), FOLDS, rows)


def _hashed(x: Inputs) -> np.ndarray:
    """A number for each row that is the same for equal rows, and otherwise as good as random."""
    total: Any = 0
    for number, part in enumerate(inputs.leaves(x)):
        part = part.detach().reshape(len(part), -1)
        factors = np.random.default_rng(number).integers(2**64, size=part.shape[1], dtype=np.uint64)
        blocks = part.split(max(2**22 // max(part.shape[1], 1), 1))
        bits = ((block.float() + 0).cpu().numpy().view(np.uint32) for block in blocks)
        total = total + np.concatenate([_mixed(block + factors).sum(1) for block in bits])
    return _mixed(total)


def _mixed(bits: np.ndarray) -> np.ndarray:
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return bits


def _numbered(groups: Any, rows: int) -> np.ndarray:
    """A number for each label, as good as random."""
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (rows,):
        raise ValueError(f"groups must have shape {(rows,)}, got {labels.shape}")
    distinct, numbers = np.unique(labels, return_inverse=True)
    if len(distinct) < 2:
        raise ValueError("groups must hold at least two groups, so that one can be held out")
    return _mixed(numbers.astype(np.uint64))
