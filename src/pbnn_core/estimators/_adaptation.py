"""Online adaptation. It is in float64 and has no absolute constant, so any scale of f will do."""

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.estimators._base import Draws, Estimator


def next_moments(moments: Tensor, values: list[Tensor], decay: float) -> Tensor:
    """Exponential moving averages from 0. Entry 0 is that of 1, which corrects the others' bias."""
    return moments.lerp(torch.stack([moments.new_ones(()), *values]).to(moments), 1 - decay)


def moving_means(moments: Tensor) -> Tensor:
    """The corrected averages; 0 before the first call."""
    return moments[1:] * reciprocal(moments[0])


def relative_weights(draws: Draws) -> Tensor:
    """How much each element's variance counts: the squared weights, with a sum of 1."""
    squares = draws.weights.double().square()
    return squares / squares.sum()


def weighted_mean(draws: Draws, values: Tensor) -> Tensor:
    """Of ``[..., *batch]``, in float64."""
    weights = relative_weights(draws).flatten()
    return (values.double().reshape(-1, len(weights)) @ weights).mean()


def reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, 1 / scale, 0)


class LearnedControlVariate(Estimator):
    """Adam moves its ``theta`` to lower the variance. As a buffer, it escapes the user's loss."""

    theta: Tensor
    adam: Tensor
    steps: Tensor
    moments: Tensor

    def _register_state(self, theta: Tensor, moments: int, lr: float) -> None:
        self.lr = _checks.positive("lr", lr, or_zero=True)
        self.register_buffer("theta", theta.double())
        self.register_buffer("adam", self.theta.new_zeros(2, len(theta)))
        self.register_buffer("steps", self.theta.new_zeros(()))
        self.register_buffer("moments", self.theta.new_zeros(1 + moments))

    def _adapt(self, draws: Draws, theta: Tensor, G: Tensor, tracked: list[Tensor]) -> None:
        """One Adam step on the mean square of the estimate ``G``, whose mean ``theta`` cannot
        change, and one step of the moving averages of ``tracked``, each ``[..., *batch]``."""
        cotangent = G.detach() * draws.q.broadcast(relative_weights(draws).to(G.dtype))
        size = cotangent.abs().max()  # taken out and put back, lest float32 overflow or underflow
        (slope,) = torch.autograd.grad(G, theta, cotangent * reciprocal(size))
        slope, steps = slope.double() * size, self.steps + 1
        first, second = self.adam[0].lerp(slope, 0.1), self.adam[1].lerp(slope.square(), 0.001)
        move = first / (1 - 0.9**steps) * reciprocal((second / (1 - 0.999**steps)).sqrt())
        self.update(
            theta=self.theta - self.lr * move,
            adam=torch.stack([first, second]),
            steps=steps,
            moments=next_moments(self.moments, [weighted_mean(draws, v) for v in tracked], 0.99),
        )
