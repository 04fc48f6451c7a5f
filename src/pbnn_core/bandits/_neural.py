"""The neural agent: a method of exploring, on a schedule of refits."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.bandits._methods import METHODS, Greedy
from pbnn_core.bandits._refitting import Refitting


class _Team:
    """What the copies of an agent share, so that their networks train as one batch."""

    explorer: Greedy

    def __init__(self, size: int) -> None:
        self.size = size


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
        usual = METHODS[method]
        self.method, self.hidden = method, [_checks.count("each hidden width", w) for w in hidden]
        self.fraction = _checks.share("fraction", usual.fraction if fraction is None else fraction)
        self.most_weights = usual.most_weights if fraction is None else None
        self.members = _checks.count("members", usual.members if members is None else members)
        samples = usual.samples if samples is None else samples
        self.samples = _checks.count("samples", samples, usual.fewest_samples)
        self.steps, self.lr = _checks.count("steps", steps), _checks.positive("lr", lr)
        self.batch_size = _checks.count("batch_size", batch_size)
        self.prior_steps = _checks.count("prior_steps", prior_steps)
        self._team, self._trial = _Team(1), 0
        if not self.hidden or (usual.needs_bayesian_weights and not self.fraction):
            raise ValueError(f"{method} needs a hidden layer, and Bayesian weights if it draws any")

    def copies(self, count: int) -> list[Self]:
        agents, team = super().copies(count), _Team(count)
        for trial, agent in enumerate(agents):
            agent._team, agent._trial = team, trial  # noqa: SLF001 (of this class)
        return agents

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        if self._trial == 0:
            self._team.explorer = METHODS[self.method](self, context_size, self._team.size)

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:
        if self._fitted:
            standardised = (reward - self._reward_centre) / self._reward_scale
            self._team.explorer.observe(self._trial, self._scaled(context), arm, standardised)
        super().update(context, arm, reward)

    def _refit(self, pairs: Tensor, rewards: Tensor) -> None:
        self._team.explorer.hand_in(pairs, rewards)

    def _choose(self, context: np.ndarray) -> int:
        return self._team.explorer.choose(self._trial, context, self._rounds, self.rng)

    def _best_guess(self, context: np.ndarray) -> int:
        return self._team.explorer.best_guess(self._trial, context)
