"""A Gaussian process over pairs of a context and an arm."""

import numpy as np
import torch
from torch import Tensor, nn

from pbnn_core import _checks, _pairwise, kernels
from pbnn_core.bandits._agent import Refitting
from pbnn_core.models.gaussian_process import GaussianProcess, cholesky, conditional


class _ContextsAndArms(kernels.Kernel):
    """A kernel on contexts, times one on learned embeddings of the arms."""

    def __init__(self, size: int, arms: int) -> None:
        super().__init__()
        scales = [size**0.5] * size
        self.contexts = kernels.Matern(scales) + kernels.Linear(scales, variance=0.3)
        self.embedding = nn.Parameter(0.5 * torch.randn(arms, 5, dtype=torch.float64))

    def between_arms(self) -> Tensor:
        return _pairwise.rbf(2 * _pairwise.squared_distances(self.embedding, self.embedding))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        # Products with indicators pick the arms' entries: an index has a far slower gradient.
        arms = torch.arange(len(self.embedding), device=a.device)
        arm_a, arm_b = ((pairs[:, -1:] == arms).double() for pairs in (a, b))
        return self.contexts(a[:, :-1], b[:, :-1]) * (arm_a @ self.between_arms() @ arm_b.T)


class MultitaskPrior(GaussianProcess):
    kernel: _ContextsAndArms

    def __init__(self, size: int, arms: int) -> None:
        super().__init__(_ContextsAndArms(size, arms), noise_std=0.5)

    def tune(self, table: Tensor, rows: int, steps: int) -> None:
        self.fit(*_some_rounds(table, rows), steps=steps, progress=False)


def _some_rounds(table: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Their pairs of a context and an arm, and their rewards."""
    rows = table[torch.randperm(len(table), device=table.device)[:most]]
    return rows[:, :-1], rows[:, -1]


class MultitaskGP(Refitting):
    """Thompson sampling with an exact Gaussian process, whose kernel is :eq:`multitask-kernel`.

    Args:
        every: Rounds between refits. It learns nothing in between.
        steps: Of the kernel's parameters, in each refit.
        batch_size: The most rows that those steps see.
        memory: The most rows that the posterior is given; a random subset, beyond that.
        device: Where it computes.

    Example:
        >>> from pbnn_core.bandits import play, problem
        >>> play(problem("statlog", 60, seed=0), MultitaskGP(steps=2), seed=0).arms.shape
        (60,)
    """

    def __init__(
        self,
        *,
        every: int = 50,
        steps: int = 100,
        batch_size: int = 512,
        memory: int = 2000,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(every, device)
        self.steps, self.memory = _checks.count("steps", steps), _checks.count("memory", memory)
        self.batch_size = _checks.count("batch_size", batch_size)

    def reset(self, context_size: int, arms: int, rng: np.random.Generator) -> None:
        super().reset(context_size, arms, rng)
        self._gp = MultitaskPrior(context_size, arms).to(self.device)

    @torch.no_grad()
    def _refit(self, table: Tensor) -> None:
        self._gp.tune(table, self.batch_size, self.steps)
        pairs, self._rewards = _some_rounds(table.double(), self.memory)
        self._L = cholesky(self._gp.noisy_covariance(pairs))
        self._between = self._gp.kernel.between_arms()
        self._contexts, self._to_arms = pairs[:, :-1], self._between[pairs[:, -1].long()]
        self._last: tuple[np.ndarray, list[np.ndarray]] | None = None

    @torch.no_grad()
    def _moments(self, context: np.ndarray) -> list[np.ndarray]:
        """Of the arms' rewards. A round asks twice, for the best guess and for the draw."""
        if self._last is None or not np.array_equal(self._last[0], context):
            x = torch.tensor(context, device=self.device)
            k = self._gp.kernel.contexts(x, torch.cat([x, self._contexts])).T
            moments = conditional(
                self._L, self._rewards, k[1:] * self._to_arms, k[0] * self._between
            )
            self._last = context, [moment.cpu().numpy() for moment in moments]
        return self._last[1]

    def _best_guess(self, context: np.ndarray) -> int:
        return int(self._moments(context)[0].argmax())

    def _choose(self, context: np.ndarray) -> int:
        mean, covariance = self._moments(context)
        variances, axes = np.linalg.eigh(covariance)
        return int((mean + axes @ self.rng.normal(0, np.sqrt(variances.clip(0)))).argmax())
