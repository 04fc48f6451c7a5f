"""The bookkeeping of one fit: where it starts, what its losses were, and how it can go on."""

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch

from pbnn_core import _checks, _random
from pbnn_core.models.batches import Batch, Batches
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.training.checkpoint import FitCheckpoint, infers_nothing
from pbnn_core.models.training.plan import Plan, Request
from pbnn_core.models.training.trainer import Terms, Trainer

_CHECK_EVERY = 50  # steps between looks at the loss; a look waits for the device
# Version 2 adds the method, and 3 the earlier held-out scores. A fit that infers nothing writes 1.
_STATE_VERSION = 3


class Run:
    """It starts from the ``checkpoint`` if there is one, or else from the ``state``."""

    done: int  # steps, with those of the runs that it goes on from
    seed: int

    def __init__(
        self,
        model: PartialBayes,
        data: Batches,
        request: Request,
        state: Mapping[str, Any] | None,
        seed: int | None,
        checkpoint: str | os.PathLike[str] | None,
        callback: Callable[[int, PartialBayes], Any] | None,
        callback_every: int | Iterable[int],
    ) -> None:
        is_state = isinstance(state, Mapping) and state.get("version") in (1, 2, _STATE_VERSION)
        if state is not None and not is_state:
            raise ValueError(f"state must be a History.state of version 1 to {_STATE_VERSION}")
        self.done, self.seed = (
            (state["step"], state["seed"]) if state else (0, _random.resolve(seed))
        )
        is_as_given = infers_nothing(checkpoint) or bool(state and "method" not in state)
        self.model, self.plan = model, Plan(model, data, request, is_as_given)
        if state and state.get("method", "as given") != self.plan.method:
            raise ValueError("state comes from a fit by another method; give the same options")
        self.last, self._state = self.done + self.plan.steps, state
        self._callback, self._pauses = (
            callback,
            _callback_steps(callback, callback_every, self.last),
        )
        objective = getattr(request.objective, "__name__", type(request.objective).__name__)
        job = {"seed": str(seed), "objective": objective, "steps": [self.done, self.last]}
        self._file = FitCheckpoint(
            checkpoint, model, data, job | self.plan.job, in_sweeps=not callback
        )
        self._curves: list[Terms] = []  # each ``[steps, members]``
        self._unchecked: list[Terms] = []
        if saved := self._file.load():
            self._state, self._curves = saved["state"], [saved["terms"]]
            self.done, self.seed = saved["state"]["step"], saved["state"]["seed"]
        self.steps = range(self.done, self.last)

    @contextlib.contextmanager
    def started(self) -> Iterator[Trainer]:
        with self._seeded("layers"):
            self.trainer = self.plan.start(self.seed, len(self.steps))
            if self._state:
                self.trainer.restore(self._state)
            self.model.train().is_fitting = True
            self._fallbacks = [(self.done, self.model.snapshot())] * 2
            yield self.trainer

    def _seeded(self, *purpose: object) -> contextlib.AbstractContextManager[None]:
        device = self.model.weight_layout.loc.device
        return _random.seeded(_random.derive(self.seed, *purpose), device)

    def batches(self) -> Iterator[Batch]:
        return self.plan.data.start_at(self.done, self.seed)

    def record(self, terms: Terms) -> None:
        self._unchecked.append(terms)
        self.done += 1
        is_last = self.trainer.is_done or self.done == self.last
        if is_last or self.done in self._pauses or self.done % _CHECK_EVERY == 0:
            self._check()

    def _check(self) -> None:
        """After an overflow, the model goes back to the last check but one: at the last, it may
        already have had the weights that overflowed."""
        recent, self._unchecked = self._unchecked, []
        self._curves.append({n: torch.stack([each[n] for each in recent]).cpu() for n in recent[0]})
        bad = (~torch.stack([*self._curves[-1].values()]).isfinite().all(0)).nonzero().tolist()
        if not bad and all(p.isfinite().all() for p in self.model.parameters()):
            self._fallbacks = [self._fallbacks[1], (self.done, self.model.snapshot())]
            return
        what = f"the weights are not finite after step {self.done - 1}"
        for step, member in bad[:1]:
            step += self.done - len(recent)
            what = f"the loss of member {member} is not finite at step {step}"
        step, go_back = self._fallbacks[0]
        go_back()
        when = f"step {step}" if self.plan.keeps_progress else "this fit"
        raise FloatingPointError(
            f"{what}; the model is back as it was before {when}. Try a lower lr, or standardise x "
            "and y"
        )

    def callback_says_stop(self) -> bool:
        if not (self._callback and (self.done in self._pauses or self.trainer.is_done)):
            return False
        self.trainer.show()
        with self._seeded("callback", self.done):
            stops = bool(self._callback(self.done, self.model))
        self.model.train()
        return stops

    def so_far(self) -> dict[str, Any]:
        place: dict[str, Any] = {"version": 1, "step": self.done, "seed": self.seed}
        if self.plan.method != "as given":
            place |= {"version": _STATE_VERSION, "method": self.plan.method}
        terms = {name: torch.cat([each[name] for each in self._curves]) for name in self._curves[0]}
        return {"terms": terms, "state": place | self.trainer.state()}

    def save_if_due(self) -> None:
        if not self._unchecked:
            self._file.save_if_due(self.so_far)

    def finish(self, progress: bool) -> None:
        self.trainer.finish(self.done)
        self.plan.conclude(self.seed, progress)  # with the checkpoint still there: it may take long
        self.model.weight_posterior.settle(self.model.weight_layout)
        self._file.finish(self.so_far if self.plan.method == "as given" else None)


def _callback_steps(callback: Any, every: Any, last: int) -> Container[int]:
    if callback is None:
        return ()
    if not callable(callback):
        raise TypeError(f"callback must be a function of (step, model), got {callback!r:.60}")
    if isinstance(every, Iterable):
        return {_checks.count("each step of callback_every", step) for step in every}
    return {*range(0, last, _checks.count("callback_every", every)), last}
