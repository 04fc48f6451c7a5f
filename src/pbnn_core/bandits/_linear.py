"""Thompson sampling with an exact linear model."""

import numpy as np

from pbnn_core import _checks
from pbnn_core.bandits._agent import Agent


class LinearPosterior(Agent):
    """A Bayesian linear regression for each arm, with an intercept and unknown noise,
    :eq:`linear-thompson`.

    Args:
        precision: Of the weights' prior, in units of the noise's.
        shape, scale: Of the inverse-gamma prior on the noise's variance.

    Example:
        >>> agent = LinearPosterior()
        >>> agent.reset(1, 2, np.random.default_rng(0))
        >>> for arm in [0, 1] * 100:
        ...     agent.update(np.ones(1), arm, reward=arm)
        >>> agent.act(np.ones(1))
        1
    """

    def __init__(self, *, precision: float = 0.25, shape: float = 6.0, scale: float = 6.0) -> None:
        self.precision = _checks.positive("precision", precision)
        self.shape, self.scale = _checks.positive("shape", shape), _checks.positive("scale", scale)

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        self._mean = np.zeros((arms, context_size + 1))
        self._covariance = np.tile(np.eye(context_size + 1) / self.precision, (arms, 1, 1))
        self._shape, self._scale = np.full(arms, self.shape), np.full(arms, self.scale)

    def act(self, context: np.ndarray) -> int:
        # Only each arm's value here matters, so draw that one number in place of all the weights.
        x = np.append(context, 1)
        variance = self._scale / self.rng.standard_gamma(self._shape) * (self._covariance @ x @ x)
        std = np.sqrt(np.maximum(variance, 0))
        return int((self._mean @ x + std * self.rng.standard_normal(self.arms)).argmax())

    def best_guess(self, context: np.ndarray) -> int:
        return int((self._mean[:, :-1] @ context + self._mean[:, -1]).argmax())

    def update(self, context: np.ndarray, arm: int, reward: float) -> None:
        x = np.append(context, 1)
        gain, surprise = self._covariance[arm] @ x, reward - self._mean[arm] @ x
        spread = 1 + gain @ x
        self._mean[arm] += gain * surprise / spread
        self._covariance[arm] -= np.outer(gain, gain) / spread
        self._shape[arm] += 1 / 2
        self._scale[arm] += surprise**2 / spread / 2

    def regress(self, contexts: np.ndarray, arms: np.ndarray, rewards: np.ndarray) -> None:
        """After a reset: what an update with each of these rounds would give, at once.

        :meta private:
        """
        rows = np.column_stack([contexts, np.ones(len(contexts))])
        for arm in range(self.arms):
            X, y = rows[arms == arm], rewards[arms == arm]
            self._covariance[arm] = np.linalg.inv(X.T @ X + self.precision * np.eye(X.shape[1]))
            self._mean[arm] = self._covariance[arm] @ (X.T @ y)
            self._shape[arm] += len(y) / 2
            self._scale[arm] += y @ (y - X @ self._mean[arm]) / 2
