"""The gradient of a plain regression network's loss by the chain rule, in place of autograd.

For a draw w = mean + std * noise, and the slope g of the loss in w:

    d loss / d mean = g,        d loss / d log std = g * (w - mean)

On the paper's networks that is several times as fast. Autograd is its test.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core.models import _fused_mlp
from pbnn_core.models._batched import hooks
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import MeanField
from pbnn_core.models.priors import GaussianPrior, SparseInputs
from pbnn_core.models.training.trainer import Terms


def serves(model: Any, data: Batches) -> bool:
    posterior = model.weight_posterior
    return (
        type(model) is PartialBayes
        and (type(posterior) is MeanField or not posterior.is_variational)
        and isinstance(data, TensorBatches)
        and all(parameter.requires_grad for parameter in model.parameters())
        and not hooks.on_parameters(model)
        and _fused_mlp.serves(model, data.example[0])
    )


class ByHand:
    """An objective that sets the gradients itself. A penalty that it leaves to autograd has one."""

    def __init__(self, model: Any, data: Any, samples: int) -> None:
        layout, self.varies = model.weight_layout, model.weight_posterior.is_variational
        samples = samples if self.varies and any(model.bayesian_counts) else 1
        self.fused = _fused_mlp.FusedMLP(model, samples, data.batch_size, data.per_member)
        self.scale = data.size / data.batch_size / samples
        is_gaussian = type(model.prior) in (GaussianPrior, SparseInputs)
        self.knows_penalties = is_gaussian and not (self.varies and model.monte_carlo_kl)
        self.index, self.counts = layout.index.numpy(), np.array(layout.counts)
        self.starts = (self.counts.cumsum() - self.counts)[self.counts > 0]
        self.noise = layout.loc.new_empty(self.fused.in_draws.shape)
        self.draws = np.empty_like(self.fused.in_draws)

    @np.errstate(all="ignore")  # fit reports an overflow, with its step
    def __call__(
        self, model: Any, x: Tensor, y: Tensor, *, weights: Any, generator: Any, **_: Any
    ) -> Terms:
        layout, posterior, fused = model.weight_layout, model.weight_posterior, self.fused
        table = layout.loc.numpy(force=True)
        mean = table.take(self.index)
        fused.load((x, y, weights))
        fused.weigh(self.scale)
        if self.varies:
            log_std = posterior.log_std.numpy(force=True)
            std, noise = np.exp(log_std), self.noise.normal_(generator=generator).numpy()
            np.multiply(std, noise, self.draws)
            fused.run(table, np.add(mean, self.draws, self.draws))
            in_log_std = std * np.einsum("sk,sk->k", fused.in_draws, noise)
            posterior.log_std.grad = torch.from_numpy(in_log_std) if len(std) else None
        else:
            fused.run(table, None)
        layout.loc.grad = torch.from_numpy(fused.in_table)
        nll, in_noise = map(torch.from_numpy, fused.loss())
        if (log_noise := model.likelihood.log_scale) is not None:
            log_noise.grad = in_noise

        if not self.knows_penalties:
            draws = layout.bayesian_means()[None]
            draws = draws.addcmul(posterior.log_std.exp(), self.noise) if self.varies else draws
            return {"nll": nll} | model.penalties(draws)
        # The prior and weight decay both pull a mean to the centre.
        precision, center = model.prior.std**-2, layout.center
        if center is not None:
            mean = (table := table - center.numpy()).take(self.index)
        if on_points := model.weight_decay or (0 if self.varies else precision):
            fused.in_table += on_points * table
        fused.in_table.reshape(-1)[self.index] += (precision - on_points) * mean
        if self.varies:  # :eq:`gaussian-kl` and its slope
            in_log_std += (slope := precision * std**2 - 1)
            kl = (slope + precision * mean**2) / 2 + (math.log(model.prior.std) - log_std)
            if not model.weight_decay:
                return {"nll": nll, "kl": self._sum_by_member(kl)}
        with torch.no_grad():
            return {"nll": nll} | model.penalties(torch.from_numpy(self.draws))

    def _sum_by_member(self, values: np.ndarray) -> Tensor:
        totals = np.zeros(len(self.counts), values.dtype)
        totals[self.counts > 0] = np.add.reduceat(values, self.starts)
        return torch.from_numpy(totals)
