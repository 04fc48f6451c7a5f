"""The paper's posterior: an independent Gaussian on each Bayesian weight."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pbnn_core.models.posterior import Posterior
from pbnn_core.models.priors import GaussianPrior, Prior


class MeanField(Posterior):
    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__(counts, std)
        self.log_std = nn.Parameter(std.log())

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        noise = mean.new_empty(samples, len(mean)).normal_(generator=generator)
        return torch.addcmul(mean, self.log_std.exp(), noise)

    def log_prob(self, mean: Tensor, draws: Tensor) -> Tensor:
        """For the posterior's own draws. Their noise does not depend on the parameters, and is
        detached so that two large gradients need not cancel."""
        noise = ((draws - mean) / self.log_std.exp()).detach()
        return self.sum_by_member(-(noise.square() + math.log(2 * math.pi)) / 2 - self.log_std)

    def kl(self, mean: Tensor, draws: Tensor, prior: Prior) -> Tensor:
        if isinstance(prior, GaussianPrior):
            return self.sum_by_member(prior.kl(mean, self.log_std))
        return super().kl(mean, draws, prior)

    def std(self) -> Tensor:
        """In float64, from which ``restore`` gets a float32 ``log_std`` back to the last bit."""
        return self.log_std.double().exp()

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, counts: Sequence[int], std: Tensor, state: Mapping[str, Tensor]) -> None:
        if not (std > 0).all():
            raise ValueError("the std of every Bayesian weight must be positive")
        super().restore(counts, std, state)
        self.log_std.data, self.log_std.grad = std.detach().log().to(self.log_std), None
