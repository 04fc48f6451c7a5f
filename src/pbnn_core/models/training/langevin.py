"""Sampling all weights together with the prior's scales and the noise, for small data sets.

Each weight is a standard normal times a scale (Neal 1996). Every weight matrix and bias has a
log-normal scale of its own, and so has every input, which lets the data switch an input off.

The sampler is underdamped Langevin dynamics. With position q, momentum p and force F = grad log p:

    p <- p + h F,    p' <- a p + sqrt(1 - a^2) noise,    q <- q + h (p + p') / 2

The step h is taken along SOAP's axes, and shrinks with the root mean square of F along each. No
move is ever rejected, and h goes on adapting, so the draws are approximate.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _cuda_graph, _random
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import samples
from pbnn_core.models.training.batches import Batch, TensorBatches
from pbnn_core.models.training.soap import Matrices, Soap
from pbnn_core.models.training.trainer import Trainer, overwrite

STEPS = 3000
_CHAINS, _DRAWS = 4, 400  # in all, if there are no more members than that
_COLD, _WARM_UP = 0.1, 0.3  # shares of the steps
_FRICTION, _MEMORY = 0.03, 0.01  # a step
_AXES_EVERY = 50
# The prior stds of the logarithms of an input's scale and of the noise. A layer's is 1.
_INPUT_SPREAD, _NOISE_SPREAD = 1.5, 2.0
_SCALES_STEP = 0.6  # of the weights' step; a scale moves many weights at once, and not linearly


class Scales:
    """Each weight's prior std, from ``count`` standard normal numbers."""

    def __init__(self, model: PartialBayes, first: str | None) -> None:
        layout = model.weight_layout
        self.inputs = layout.shapes[first][1] if first else 0
        self.first = layout.packed.index(first) if first else 0
        self.count = len(layout.packed) + self.inputs
        groups, usual = [], []
        for number, name in enumerate(layout.packed):
            shape = layout.shapes[name]
            group = torch.full(shape, number)
            if name == first:
                group = len(layout.packed) + torch.arange(self.inputs).expand(shape)
            elif first and name == first.replace("weight", "bias"):
                group = torch.full(shape, self.count)
            groups.append(group.flatten())
            usual.append(torch.full((shape.numel(),), shape[1:].numel() ** -0.5))
        self.group = torch.cat(groups).to(layout.loc.device)
        self.usual = torch.cat(usual).to(layout.loc)

    def __call__(self, normals: Tensor) -> Tensor:
        """The first biases vary as much as the first layer's sums, so that its units bend all
        over the range of the inputs."""
        layers, inputs = normals.tensor_split([self.count - self.inputs], 1)
        inputs = (layers[:, self.first, None] + _INPUT_SPREAD * inputs).exp()
        biases = inputs.norm(dim=1, keepdim=True) / max(self.inputs, 1) ** 0.5
        return torch.cat([layers.exp(), inputs, biases], 1).index_select(1, self.group) * self.usual


class Move:
    """One step of all chains. It has fixed shapes, and never waits for the device.

    A position holds the standardised weights, then the scales, then the likelihood's parameters.
    """

    def __init__(
        self, model: PartialBayes, data: TensorBatches, first: str | None, chains: int, seed: int
    ) -> None:
        self.copies = model[list(range(model.members)) * chains].eval()
        self.chains, self.per_member, self.rows = chains, data.per_member, data.size
        means = self.copies.weight_layout.loc.detach()
        self.scales = Scales(model, first) if model.infers_prior else None
        self.std: Any = model.prior.std
        self.noise = [p for p in self.copies.likelihood.parameters() if p.requires_grad]
        self.noise_starts = [parameter.detach().clone() for parameter in self.noise]
        self.sizes = [means.shape[1], self.scales.count if self.scales else 0]
        self.sizes += [parameter[0].numel() for parameter in self.noise]
        self.generator = _random.generator(_random.derive(seed, "langevin"), means.device)

        self.position = means.new_zeros(len(means), sum(self.sizes))
        weights, scales, *_ = self.position.split(self.sizes, 1)
        start = means / self.prior_stds(scales)
        start /= start.square().mean(1, keepdim=True).sqrt().clamp_min(1)
        weights.copy_(start + 0.3 * self._normal(start))
        self.matrices = Matrices(model.weight_layout, sum(self.sizes), {})
        self.soaps = [Soap(block) for block in self.matrices.split(self.position)]
        kinds = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))
        kinds = self.matrices.split(kinds.to(means)[None])[-1]
        self.is_noise, self.speed = (kinds > 1).to(means), 1 + (_SCALES_STEP - 1) * kinds.sign()

    def _normal(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).normal_(generator=self.generator)

    def prior_stds(self, normals: Tensor) -> Tensor:
        return self.scales(normals) if self.scales else self.std

    def weights(self, position: Tensor) -> Tensor:
        """``[chains * members, P]``. It also gives the likelihood its parameters."""
        weights, scales, *noise = position.split(self.sizes, 1)
        for parameter, start, normals in zip(self.noise, self.noise_starts, noise, strict=True):
            parameter.data.copy_(start + _NOISE_SPREAD * normals.detach().view_as(start))
        return weights * self.prior_stds(scales)

    def force(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The gradient of the log-posterior, and the terms of its negative."""
        x, y, counts = batch
        position = self.position.detach().requires_grad_()
        self.copies.zero_grad()
        with torch.enable_grad():
            draws = self.weights(position)[None]
            log_likelihood = self.copies.log_likelihood(x, y, draws, per_member=self.per_member)
            prior = {"prior": self.position.square().sum(1) / 2}
            terms = negative_elbo(log_likelihood, prior, dataset_size=self.rows, weights=counts)
            terms["nll"].sum().backward()
        gradient: Any = position.grad
        for part, parameter in zip(gradient.split(self.sizes, 1)[2:], self.noise, strict=True):
            if parameter.grad is not None:
                part.copy_(_NOISE_SPREAD * parameter.grad.view(part.shape))
        return gradient.add_(self.position).neg_(), torch.stack([*terms.values()]).detach()

    @torch.no_grad()
    def __call__(self, batch: Batch, settings: Tensor) -> Tensor:
        size, kept, fresh, memory, holds_noise = settings
        force, terms = self.force(batch)
        moves = []
        for soap, block in zip(self.soaps, self.matrices.split(force), strict=True):
            turned, momentum = soap.turned(block, 1 - _MEMORY / 2), soap.mean
            step = soap.square.lerp_(turned.square(), memory).add(1).rsqrt_().mul_(size)
            if soap is self.soaps[-1]:
                step *= self.speed * (1 - holds_noise * self.is_noise)
            kicked = momentum.addcmul(turned, step)
            torch.addcmul(self._normal(momentum).mul_(fresh), kicked, kept, out=momentum)
            moves.append(soap.turned_back(kicked.add_(momentum).mul_(step)))
        self.position.add_(self.matrices.join(moves), alpha=0.5)
        return terms.unflatten(1, (self.chains, -1)).mean(1)


class Langevin(Trainer):
    """The chains start cold and with little noise, so that they find the signal before they can
    explain it away. With ``until_mixed``, it is done once they agree, from ``steps`` on.

    ``first`` names the weights that leave the inputs, if there are such.
    """

    def __init__(
        self,
        model: PartialBayes,
        data: TensorBatches,
        first: str | None,
        *,
        steps: int,
        until_mixed: bool,
        seed: int,
    ) -> None:
        self.model, self.data, self.steps, self.until_mixed = model, data, steps, until_mixed
        self.names, self.chains = ["nll", "prior"], max(_CHAINS // model.members, 1)
        self.move = Move(model, data, first, self.chains, seed)
        self.replay = self.move
        if not model.batched_network.recurrent:
            self.replay = _cuda_graph.graphed(self.move, self.move.position.device, steps)
        self.batch = data.repeated(self.chains)
        self.most_draws = max(_DRAWS // (self.chains * model.members), 32)
        self.gap = max(int((1 - _WARM_UP) * steps / self.most_draws), 1)
        self.positions: list[Tensor] = []
        self.settings = self._settings()

    def _settings(self) -> Tensor:
        """For each step of the cold start, and then for all others. With few rows the posterior
        is far from a Gaussian, and bears only short steps."""
        cold = math.ceil(_COLD * self.steps)
        done = torch.arange(1, cold + 2, dtype=torch.float64)
        is_cold = done <= cold
        size = min(0.1 * (self.data.size / 20) ** 0.25, 0.22) * (done / min(20, cold)).clamp_max(1)
        kept = 1 - torch.where(is_cold, 0.1, _FRICTION)
        fresh = (1 - kept**2).sqrt() * done / (cold + 1)
        memory = torch.where(is_cold, (1 / done).clamp_min(0.05), _MEMORY)
        return torch.stack([size, kept, fresh, memory, is_cold], 1).to(self.move.position)

    def step(self, batch: Batch, number: int, factor: float) -> Tensor:
        terms = self.replay(self.batch, self.settings[min(number, len(self.settings) - 1)])
        done = number + 1
        if done % _AXES_EVERY == 0 or done in (10, 20, 30):
            for soap in self.move.soaps:
                soap.find_axes()
        if done > _WARM_UP * self.steps and done % self.gap == 0:
            self.positions.append(self.move.position.clone())
            if len(self.positions) >= 2 * self.most_draws:
                self.positions, self.gap = self.positions[1::2], 2 * self.gap
        if self.until_mixed and done % self.steps == 0:
            self.show()
            self.is_done = samples.has_mixed(self._diagnostics())
        return terms

    @torch.no_grad()
    def show(self) -> None:
        move, layout = self.move, self.model.weight_layout
        positions = self.positions or [move.position]

        def by_member(values: Any) -> Tensor:
            """``[chains * draws, members, ...]``, chain after chain."""
            return torch.stack(values).unflatten(1, (self.chains, -1)).transpose(0, 1).flatten(0, 1)

        found = [(move.weights(at), *(p.clone() for p in move.noise)) for at in positions]
        draws, *noise = map(by_member, zip(*found, strict=True))
        layout.loc.copy_(draws[-1])
        posterior: Any = self.model.weight_posterior
        posterior.deviations = layout.gather(draws - layout.loc).T.contiguous()
        learned = [p for p in self.model.likelihood.named_parameters() if p[1].requires_grad]
        for (name, parameter), values in zip(learned, noise, strict=True):
            root_mean_square = ((2 * values).logsumexp(0) - math.log(len(values))) / 2
            parameter.copy_(root_mean_square if name == "log_scale" else values.mean(0))
        if move.scales:
            stds = by_member([move.scales(at.split(move.sizes, 1)[1]) for at in positions])
            posterior.inclusion = layout.gather(stds.log().mean(0).exp() / move.std) ** -2

    def _diagnostics(self) -> dict[str, Tensor]:
        if len(self.positions) < 4:
            return {}
        found = samples.diagnose(self.model, self.data, self.chains, len(self.positions))
        ones = torch.ones_like(found["r_hat"])
        return found | {"acceptance": ones, "divergences": (0 * ones).long()}

    def finish(self, steps: int) -> None:
        self.show()
        self.model.diagnostics = self._diagnostics()
        self.model.inferred |= {"steps": steps, "chains": self.chains}

    def _tensors(self) -> list[Tensor]:
        soaps = [tensor for soap in self.move.soaps for tensor in soap.tensors()]
        return [self.move.position, *self.move.noise_starts, *soaps]

    def state(self) -> dict[str, Any]:
        kept = {"steps": self.steps, "gap": self.gap, "positions": list(self.positions)}
        return kept | {"tensors": self._tensors(), "stream": self.move.generator.get_state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        overwrite(self._tensors(), state["tensors"])
        self.steps, self.gap = state["steps"], state["gap"]
        self.positions = [position.to(self.move.position) for position in state["positions"]]
        self.settings = self._settings()
        self.move.generator.set_state(state["stream"].cpu())
