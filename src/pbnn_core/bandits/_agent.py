"""What an agent is."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks


class Agent(ABC):
    """The base of all agents. For one of your own, define :meth:`act`, and the others if needed.

    Example:
        >>> from pbnn_core.bandits import Problem, play
        >>> class AlwaysFirst(Agent):
        ...     def act(self, context):
        ...         return 0
        >>> play(Problem([[0.0]] * 4, [[1, 0]] * 4), AlwaysFirst(), opening=0).relative_regret
        0.0
    """

    #: The number of arms, set by :meth:`reset`.
    arms: int
    #: The source of the agent's randomness, set by :meth:`reset`.
    rng: np.random.Generator

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        """Forget everything, and get ready for a problem of this size."""
        self.arms, self.rng = arms, rng

    @abstractmethod
    def act(self, context: np.ndarray) -> int:
        """The arm to play, given the context ``[d]``."""

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:  # noqa: B027
        """Learn that this arm paid this much."""

    def best_guess(self, context: np.ndarray) -> int | None:
        """The arm that it expects most of, if it has one. To play another is to explore."""
        return None

    def copies(self, count: int) -> list[Self]:
        """Agents like this one, which :func:`play_trials` resets and then plays in turn."""
        return [copy.deepcopy(self) for _ in range(count)]


class Uniform(Agent):
    """Plays at random, and learns nothing.

    Example:
        >>> from pbnn_core.bandits import Problem, play
        >>> len(play(Problem([[0.0]] * 9, [[1, 0]] * 9), Uniform(), seed=0).arms)
        9
    """

    def act(self, context: np.ndarray) -> int:
        return int(self.rng.integers(self.arms))


class Refitting(Agent):
    """Keeps its history, and refits a model to it every so often; until then it plays at random.
    Contexts and rewards reach the model standardised, so that no setting depends on their units."""

    def __init__(self, every: int, device: str | torch.device) -> None:
        self.every, self.device = _checks.count("every", every), torch.device(device)

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        self._history: list[np.ndarray] = []
        self._fitted = False

    def act(self, context: np.ndarray) -> int:
        if not self._fitted:
            return int(self.rng.integers(self.arms))
        return self._choose(context[None] / self._context_scale)

    def best_guess(self, context: np.ndarray) -> int | None:
        return self._best_guess(context[None] / self._context_scale) if self._fitted else None

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:
        self._history.append(np.concatenate([context, [arm, reward]], dtype=float))
        rounds = len(self._history)
        if rounds % self.every and rounds != 2 * self.arms:  # the first fit follows the opening
            return
        table = np.array(self._history)
        contexts, rewards = table[:, :-2], table[:, -1]
        if not self._fitted:
            self._context_scale = np.sqrt(np.mean(contexts**2)) or 1.0
        self._reward_centre, self._reward_scale = rewards.mean(), rewards.std() or 1.0
        contexts /= self._context_scale
        rewards[:] = (rewards - self._reward_centre) / self._reward_scale
        self._refit(torch.tensor(table, dtype=torch.get_default_dtype(), device=self.device))
        self._fitted = True

    @abstractmethod
    def _refit(self, table: Tensor) -> None:
        """Each row is a round: its context, the arm's number, and the reward."""

    @abstractmethod
    def _choose(self, context: np.ndarray) -> int:
        """``context`` is standardised, and ``[1, d]``."""

    @abstractmethod
    def _best_guess(self, context: np.ndarray) -> int:
        """Likewise."""
