"""The neural agent: a method of exploring, on a schedule of refits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.bandits._agent import Refitting
from pbnn_core.bandits._methods import METHODS


class Neural(Refitting):
    """A ReLU network with an output for each arm, trained by :func:`~pbnn_core.fit`.

    Each round it draws a member and its weights, and plays the best arm. ``"laplace"`` averages
    a draw from every member instead, so it explores less if it has more of them.
    :ref:`bandit-agents` describes the methods.

    Args:
        method: ``"pbnn"``, ``"laplace"``, ``"fbnn"``, ``"bbb"``, ``"alpha"``, ``"greedy"``,
            ``"dropout"``, ``"bootstrap"``, ``"parameter noise"`` or ``"neural linear"``.
        hidden: The widths of the hidden layers.
        fraction, members, samples: The Bayesian fraction, the size of the ensemble, and the weight
            draws in a step. Each method has its own defaults; those of ``"laplace"`` are three
            members, each with a tenth of its weights Bayesian but at most 40.
        every: Rounds between trainings.
        steps: In each training, which goes on from the last.
        batch_size: Rows in a step.
        lr: Adam's rate.
        prior_steps: For ``"fbnn"``, the steps of its GP prior before each training.
        device: Where it computes.

    Example:
        >>> from pbnn_core.bandits import play, problem
        >>> agent = Neural("pbnn", steps=20, lr=0.01)
        >>> play(problem("statlog", 200, seed=0), agent, seed=0).relative_regret < 70
        True
    """

    def __init__(
        self,
        method: str = "pbnn",
        *,
        hidden: Sequence[int] = (50,),
        fraction: float | None = None,
        members: int | None = None,
        samples: int | None = None,
        every: int = 50,
        steps: int = 100,
        batch_size: int = 512,
        lr: float = 1e-3,
        prior_steps: int = 100,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(every, device)
        _checks.one_of("method", method, METHODS)
        self.method, self.hidden = method, [_checks.count("each hidden width", w) for w in hidden]
        self.steps, self.lr = _checks.count("steps", steps), _checks.positive("lr", lr)
        self.batch_size = _checks.count("batch_size", batch_size)
        self.prior_steps = _checks.count("prior_steps", prior_steps)
        if not self.hidden or (fraction == 0 and method in ("parameter noise", "laplace", "fbnn")):
            raise ValueError(f"{method} needs a hidden layer, and Bayesian weights if it draws any")
        given: dict[str, Any] = {}
        if fraction is not None:
            given |= {"fraction": _checks.share("fraction", fraction), "most_weights": None}
        if members is not None:
            given["members"] = _checks.count("members", members)
        if samples is not None:
            given["samples"] = _checks.count("samples", samples, 10 if method == "fbnn" else 1)
        self._explorer, self._trial, self._trials = replace(METHODS[method], **given), 0, 1

    def copies(self, count: int) -> list[Self]:
        """They share one explorer, so that their networks train as one batch."""
        agents, shared = super().copies(count), replace(self._explorer)
        for trial, agent in enumerate(agents):
            agent._explorer, agent._trial, agent._trials = shared, trial, count  # noqa: SLF001
        return agents

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        if self._trial == 0:
            self._explorer.start(self, context_size, self._trials)

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:
        if self._fitted:
            scaled = (reward - self._reward_centre) / self._reward_scale
            self._explorer.observe(self._trial, context[None] / self._context_scale, arm, scaled)
        super().update(context, arm, reward)

    def _refit(self, table: Tensor) -> None:
        tables = self._explorer.tables
        tables.append(table)
        if len(tables) == self._trials:  # the last trial to hand in its history trains them all
            self._explorer.refit(torch.stack(tables))
            tables.clear()

    def _choose(self, context: np.ndarray) -> int:
        return self._explorer.choose(self._trial, context, len(self._history), self.rng)

    def _best_guess(self, context: np.ndarray) -> int:
        return self._explorer.best_guess(self._trial, context)
