"""What HMC samples: log p(D | w) + log p(w), for each member's Bayesian weights w."""

import contextlib
import copy
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models import _fused_mlp
from pbnn_core.models._batched import jacobian
from pbnn_core.models.batches import Batch, Batches, TensorBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.priors import GaussianPrior


class LogPosterior:
    """The points and the likelihood stay as they are. The prior's variances are divided by
    ``inclusion``, ``[K]``.

    A sampler's positions are ``[chains * members, largest count]``, measured from the prior's
    centre. A smaller member is padded with entries that sample the prior and touch nothing else.
    """

    def __init__(
        self, model: Ensemble, data: Batches, inclusion: Tensor, chains: int, seed: int
    ) -> None:
        layout = model.weight_layout
        self.model = copy.deepcopy(model, {id(layout): layout.detached()}).requires_grad_(False)
        if not model.weight_posterior.is_variational:  # so that the network itself runs
            self.model.weight_posterior.forget()  # type: ignore[operator]
        self.data, self.chains, self.seed = data, chains, seed
        used = torch.arange(max(layout.counts)) < torch.tensor(layout.counts)[:, None]
        self._shape, self._places = used.shape, used.flatten().nonzero()[:, 0].to(layout.index)
        self._is_padded = len(set(layout.counts)) > 1
        self._centre = -layout.from_center(torch.zeros_like(inclusion))
        self._unit = self._padded(inclusion.rsqrt().expand(chains, -1), fill=1)
        self._is_one_batch = isinstance(data, TensorBatches) and data.batch_size == data.size
        is_repeatable = self._is_one_batch and not data.probe.is_random
        self.capturable = is_repeatable and not model.batched_network.recurrent

    def positions(self, weights: Tensor) -> Tensor:
        """Of ``[chains, K]`` weights."""
        return self._padded(weights - self._centre)

    def weights(self, positions: Tensor) -> Tensor:
        padded = positions.reshape(-1, self._shape.numel())
        return self._centre + (padded[:, self._places] if self._is_padded else padded)

    def _padded(self, values: Tensor, fill: float = 0) -> Tensor:
        if self._is_padded:
            padded = values.new_full((len(values), self._shape.numel()), fill)
            values = padded.index_copy(1, self._places, values)
        return values.reshape(-1, self._shape[1])

    def __call__(self, positions: Tensor) -> Tensor:
        log_prob = self.model.prior.log_prob(positions / self._unit).view(len(positions), -1).sum(1)
        # Every call must see the same rows, and the same random layers.
        same = _random.seeded(self.seed, positions.device)
        with contextlib.nullcontext() if self.capturable else same:
            for batch in self.data.one_pass():
                term = functools.partial(self._log_likelihood, batch)
                is_plain = self._is_one_batch and self.model.batched_network.is_mlp
                log_prob = log_prob + (term(positions) if is_plain else _at_once(term, positions))
        return log_prob

    def _log_likelihood(self, batch: Batch, positions: Tensor) -> Tensor:
        (x, y, counts), weights = batch, self.weights(positions)
        how = {"per_member": self.data.per_member, "training": False}
        rows = self.model.log_likelihood(x, y, weights, **how)
        return (rows if counts is None else rows * counts).sum(2).flatten()

    def force(self) -> Callable[[Tensor], Tensor] | None:
        """The gradient by a faster route, if there is one. HMC takes its decisions from the
        log-density, so this changes its speed and not what it samples."""
        model, batch = self.model, next(self.data.one_pass()) if self._is_one_batch else None
        if not (
            batch and type(model.prior) is GaussianPrior and _fused_mlp.serves(model, batch[0])
        ):
            return None
        fused = _fused_mlp.FusedMLP(model, self.chains, self.data.size, self.data.per_member)
        fused.load(batch)
        fused.weigh(-1)
        table, slopes = model.weight_layout.loc.numpy(), torch.from_numpy(fused.in_draws)
        stiffness = -((model.prior.std * self._unit) ** -2)

        @np.errstate(all="ignore")  # a path that overflows is rejected
        def at(positions: Tensor) -> Tensor:
            fused.run(table, self.weights(positions).numpy(force=True))
            return self._padded(slopes).addcmul(stiffness, positions)

        return at


def _at_once(function: Callable[[Tensor], Tensor], position: Tensor) -> Tensor:
    """``function(position)``, differentiated at once. So its activations need not be kept, and it
    may hold a checkpoint, which the sampler's ``autograd.grad`` cannot pass."""
    if not position.requires_grad:
        return function(position)
    leaf = position.detach().requires_grad_()
    value = function(leaf)
    gradient = jacobian.gradient(value.sum(), leaf)
    return value.detach() + (gradient * (position - position.detach())).sum(1)
