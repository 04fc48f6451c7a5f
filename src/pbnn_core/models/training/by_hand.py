"""The gradient of a plain regression network's loss by the chain rule, in place of autograd.

For a draw w = mean + std * noise, and the slope g of the loss in w:

    d loss / d mean = g,        d loss / d log std = g * (w - mean)

On the paper's networks that is two to three times as fast. The loss itself is the model's own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pbnn_core.models import _fused_mlp
from pbnn_core.models._batched import hooks
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import MeanField
from pbnn_core.models.priors import GaussianPrior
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
        self.varies = model.weight_posterior.is_variational
        self.samples = samples if self.varies and any(model.bayesian_counts) else 1
        self.squared_error, self.data = _fused_mlp.SquaredError(model, data, self.samples), data
        is_closed = type(model.prior) is GaussianPrior and not model.monte_carlo_kl
        self.knows_penalties = self.varies and is_closed and not model.weight_decay

    def __call__(
        self, model: Any, x: Tensor, y: Tensor, *, weights: Any, generator: Any, **_: Any
    ) -> Terms:
        layout, posterior, rows = model.weight_layout, model.weight_posterior, self.data.batch_size
        with torch.set_grad_enabled(not self.knows_penalties):
            mean = layout.bayesian_means()
            draws = posterior.draw(mean, self.samples, generator)
            penalties = model.penalties(draws)
        with torch.no_grad():
            error, in_points, g = self.squared_error(layout.loc, draws, (x, y, weights))
            targets = (
                y.numel() / x.shape[:-1].numel() * (rows if weights is None else weights.sum(1))
            )
            learned, batches = model.likelihood.noise_parameter, self.data.size / rows
            log_noise = (
                torch.full_like(error, math.log(model.likelihood.std))
                if learned is None
                else learned[:, 0]
            )
            precision = (-2 * log_noise).exp_().div_(self.samples)
            misfit = error.mul_(precision)
            nll = misfit + targets * (log_noise + math.log(2 * math.pi) / 2)
            if learned is not None:
                learned.grad = batches * (targets - 2 * misfit)[:, None]
            scale = precision.mul_(batches).index_select(0, posterior.member)
            in_means = g.sum(0).mul_(scale)
            if self.varies:
                deviations = draws.sub_(mean) if self.knows_penalties else draws - mean
                posterior.log_std.grad = g.mul_(deviations).sum(0).mul_(scale)
            if self.knows_penalties:  # the slopes of :eq:`gaussian-kl`
                in_means.add_(layout.from_center(mean), alpha=model.prior.std**-2)
                ratio = (2 * posterior.log_std).exp_().div_(model.prior.std**2)
                posterior.log_std.grad += ratio.sub_(1)
            layout.loc.grad = in_points.mul_(precision[:, None])
            layout.loc.grad.view(-1).index_copy_(0, layout.index, in_means)
        return negative_elbo(nll.div_(-rows)[None, :, None], penalties, dataset_size=self.data.size)
