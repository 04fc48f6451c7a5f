"""Online adaptation. It is in float64 and has no absolute constant, so any scale of f will do."""

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.estimators._base import Draws, Estimator


def next_moments(moments: Tensor, values: Tensor, decay: float) -> Tensor:
    """Exponential moving averages from 0. Entry 0 is that of 1, which corrects the others' bias."""
    return moments.lerp(torch.cat([moments.new_ones(1), values]), 1 - decay)


def moving_means(moments: Tensor) -> Tensor:
    """The corrected averages; 0 before the first call."""
    return moments[1:] * reciprocal(moments[0])


def weighted_means(draws: Draws, values: Tensor) -> Tensor:
    """``[n]`` of them, from ``[n, samples, *batch]``, in float64."""
    return (values * draws.importance).flatten(1).sum(1) / values.shape[1]


def reciprocal(scale: Tensor) -> Tensor:
    """Or 0, where there is no scale yet."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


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

    def _adapt(self, draws: Draws, theta: Tensor, G: Tensor, tracked: Tensor) -> None:
        """One Adam step on the mean square of the estimate ``G``, whose mean ``theta`` cannot
        change, and one step of the moving averages of ``tracked``, ``[n, samples, *batch]``."""
        cotangent = G.detach() * draws.q.broadcast(draws.importance.to(G.dtype))
        size = cotangent.abs().max()  # taken out and put back, lest float32 overflow or underflow
        (slope,) = torch.autograd.grad(G, theta, cotangent * reciprocal(size))
        slope, steps = slope.double() * size, self.steps + 1
        first, second = self.adam[0].lerp(slope, 0.1), self.adam[1].lerp(slope.square(), 0.001)
        rate = self.lr * (1 - 0.999**steps).sqrt() / (1 - 0.9**steps)
        self.update(
            theta=self.theta.addcmul(first * rate, reciprocal(second.sqrt()), value=-1),
            adam=torch.stack([first, second]),
            steps=steps,
            moments=next_moments(self.moments, weighted_means(draws, tracked), 0.99),
        )
