"""The side paths of :eq:`chain-coupled`. Each changes one variable of a main path, and then follows
that path's random numbers.

Paths in one state have one future, so they are advanced as one. A *slot* holds a distinct state for
each main path and element of the batch; slot 0 is the main path itself. A chain of S states thus
never needs more than S slots.
"""

import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from pbnn_core.estimators._discrete import Discrete

_PATIENCE = 16  # steps after which side paths ought to have begun to merge
_SHORTEST_JUDGED = 6


class SidePaths:
    """Shapes begin with ``[slots, K, *batch]``, or with ``[side paths, K, *batch]``."""

    def __init__(self, policy: Callable, step: Callable, state: Tensor, length: int) -> None:
        self.policy, self.step, self.length = policy, step, length
        #: Of slots 1 and up. Where fewer are in use, the rest repeat the main path.
        self.states = state.new_empty(0, *state.shape)
        #: Each side path's slot, and its cost so far less the main path's; the oldest come first.
        self.slot, self.difference = self.states.sum(-1).long(), self.states.sum(-1).float()
        self.finished: list[Tensor] = []  # the differences of those that have rejoined everywhere
        self.slots_used: list[float] = []  # the mean after each step
        self.any_rejoined = self.warned = False

    @torch.no_grad()
    def advance(
        self, t: int, state: Tensor, q: Discrete, u: Tensor, x: Tensor, after: Tensor, cost: Tensor
    ) -> None:
        """Repeat the main paths' step, in which the noise ``u`` chose ``x``, and branch off."""
        old, y = len(self.states), _neighbours(q, x) if q.attached.requires_grad else x[None][:0]
        if not old + len(y):
            return
        in_use, choices = (self.states != state).any(-1), y.flatten(0, 1)
        states = torch.cat([self.states, state.expand(len(y), *state.shape)]).flatten(0, 1)
        if old:
            theirs = self.policy(self.states.flatten(0, 1), t)
            choices = torch.cat([theirs.outcome(u.expand(old, *u.shape).flatten(0, 1)), choices])
        results = self.step(states, q, choices, t)
        reached, costs = (result.unflatten(0, (-1, len(state))) for result in results)
        carried_on = reached[:old].where(in_use[..., None], after)
        self.states, moves = _merged(after, torch.cat([carried_on, reached[old:]]))
        excess = costs - cost
        difference = torch.cat([self.difference + _of_slot(excess[:old], self.slot), excess[old:]])
        slot = torch.cat([_of_slot(moves[:old], self.slot), moves[old:]])
        done = int((slot.flatten(1).any(1).cumsum(0) == 0).sum())
        self.finished.append(difference[:done].clone())
        self.slot, self.difference = slot[done:], difference[done:]
        self.any_rejoined = self.any_rejoined or bool((in_use & (moves[:old] == 0)).any())
        self.slots_used.append(float(moves.amax(0).float().mean()))
        self._warn_if_apart()

    def gradients(self, choices: Collection[tuple[Discrete, Tensor]]) -> list[Tensor]:
        """For each distribution and choice at which side paths branched off."""
        counts = [(q.classes - 1) * q.size for q, _ in choices]
        differences = torch.cat([*self.finished, self.difference]).split(counts)
        return [_gradient(q, x, D) for (q, x), D in zip(choices, differences, strict=True)]

    def _warn_if_apart(self) -> None:
        """If the slots in use grow in step with time, or if none ever rejoined its main path."""
        used, steps = self.slots_used, len(self.slots_used)
        if self.warned or steps < max(_SHORTEST_JUDGED, min(_PATIENCE, self.length)):
            return
        rate, earlier_rate = used[-1] / steps, used[steps // 2 - 1] / (steps // 2)
        stay_apart = steps == self.length >= _PATIENCE and used[-1] and not self.any_rejoined
        if stay_apart or rate >= max(0.5, 0.85 * earlier_rate):
            self.warned = True
            warnings.warn(
                "the states of this Chain's side paths do not merge. Its gradient is still "
                "unbiased, but the time can grow as the square of the length, for little gain in "
                'variance. Use method="to_go", or leave out of the state what later steps ignore',
                RuntimeWarning,
                stacklevel=7,
            )


def _of_slot(values: Tensor, slot: Tensor) -> Tensor:
    """``values`` are for slots 1 and up; slot 0 has the value 0."""
    return torch.cat([values.new_zeros(1, *values.shape[1:]), values]).gather(0, slot)


def _merged(main: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ``states`` other than ``main``, padded with it; and the slot of each state."""
    # Sorting by a projection brings equal states together. Only exact equality then merges them.
    direction = torch.arange(1, 1 + main.shape[-1], dtype=torch.float64, device=main.device).sin()
    order = (states.nan_to_num() * direction).sum(-1).argsort(0)
    ordered = states.gather(0, order[..., None].expand_as(states))
    is_apart = (ordered != main).any(-1)
    is_first = is_apart.clone()
    is_first[1:] &= (ordered[1:] != ordered[:-1]).any(-1)
    slots = is_first.cumsum(0) * is_apart
    distinct = main.expand(1 + int(slots.max()), *main.shape).clone()
    distinct.scatter_(0, slots[..., None].expand_as(ordered), ordered)
    return distinct[1:], torch.empty_like(slots).scatter_(0, order, slots)


def _neighbours(q: Discrete, x: Tensor) -> Tensor:
    """``x`` with each variable moved on by 1, 2, ... classes: ``[(classes - 1) * d, *x.shape]``.

    ``x`` itself stands in for an impossible neighbour, which ``step`` need not accept.
    """
    shifts = torch.arange(1, q.classes, device=x.device)[:, None, None]
    shifts = shifts * torch.eye(q.size, dtype=torch.long, device=x.device)
    shifts = shifts.view((q.classes - 1) * q.size, *[1] * len(q.batch_shape), q.size)
    y = q.encode((q.digits(x) + shifts) % q.classes)
    is_possible = q.dot(q.conditional(x), (y != x).to(x.dtype)) > 0
    return y.where(q.broadcast(is_possible), x)


def _gradient(q: Discrete, x: Tensor, differences: Tensor) -> Tensor:
    """:eq:`chain-coupled`, from the differences in cost at the neighbours of ``x``."""
    by_shift = differences.unflatten(0, (q.classes - 1, q.size)).movedim((0, 1), (-1, -2))
    if not q.one_hot:
        return q.jacobian(by_shift[..., 0] * (1 - 2 * x))
    shifts = (torch.arange(q.classes, device=x.device) - q.digits(x)[..., None]) % q.classes
    return q.jacobian(torch.nn.functional.pad(by_shift, (1, 0)).gather(-1, shifts))
