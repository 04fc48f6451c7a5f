"""Sampling all weights together with the prior's scales and the noise, for small data sets.

Each weight is a standard normal times a scale. Every weight matrix and bias has a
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
from pbnn_core.models.batches import Batch, TensorBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.posteriors import mixing
from pbnn_core.models.training.soap import Matrices, Soap
from pbnn_core.models.training.trainer import Terms, Trainer, overwrite, set_streams

STEPS = 3000
_CHAINS, _DRAWS = 4, 400  # in all, if there are no more members than that
_WARM_UP = 0.3  # of the steps
_DESCENT = 120  # steps, or half of the warm-up
_RATE = 0.1  # of the descent, in prior stds
_RAMP = 30  # steps in which the sampler then comes up to speed
_FRICTION = 0.03  # a step
_FORGETTING, _EARLY_FORGETTING = 0.01, 0.05  # of the forces' sizes, in a step
_STEP = 0.12  # at most
_ROUGHNESS, _BRAKING = 0.45, 0.01  # the aim for a chain, and how fast its step follows
_AXES_EVERY = 50
# The prior stds of the logarithms of an input's scale and of the noise. A layer's is 1.
_INPUT_SPREAD, _NOISE_SPREAD = 1.5, 1.0
_SCALES_STEP = 0.6  # of the weights' step; a scale moves many weights at once, and not linearly


class Scales:
    """Each weight's prior std, from ``count`` standard normal numbers."""

    def __init__(self, model: Ensemble, first: str | None) -> None:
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

    def __init__(self, model: Ensemble, data: TensorBatches, chains: int, seed: int) -> None:
        self.copies = model[list(range(model.members)) * chains].eval()
        self.chains, self.per_member, self.rows = chains, data.per_member, data.size
        means = self.copies.weight_layout.loc.detach()
        self.scales = Scales(model, data.first_weights) if model.infers_prior else None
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
        weights.copy_(start + 0.3 * start.new_empty(start.shape).normal_(generator=self.generator))
        self.matrices = Matrices(model.weight_layout, sum(self.sizes), {})
        self.soaps = [Soap(block) for block in self.matrices.split(self.position)]
        self.kick, self.log_brake = torch.zeros_like(self.position), torch.zeros_like(means[:, 0])
        kinds = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))
        self.kinds = self.matrices.split(kinds.to(means)[None])[-1]
        self.speed = 1 + (_SCALES_STEP - 1) * self.kinds.sign()
        self.steady = torch.zeros_like(self.soaps[-1].mean)

    def prior_stds(self, normals: Tensor) -> Tensor:
        return self.scales(normals) if self.scales else self.std

    def weights(self, position: Tensor) -> Tensor:
        """``[chains * members, P]``. It also gives the likelihood its parameters."""
        weights, scales, *noise = position.split(self.sizes, 1)
        for parameter, start, normals in zip(self.noise, self.noise_starts, noise, strict=True):
            parameter.data.copy_(start + _NOISE_SPREAD * normals.detach().view_as(start))
        return weights * self.prior_stds(scales)

    def force(self, batch: Batch) -> tuple[Tensor, Terms]:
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
        by_member = {name: t.detach().view(self.chains, -1).mean(0) for name, t in terms.items()}
        return gradient.add_(self.position).neg_(), by_member

    @torch.no_grad()
    def descend(self, batch: Batch, rate: float, *, frees_noise: bool) -> Terms:
        """A step of SOAP. The scales stay at their starts, and the noise never falls below its."""
        force, terms = self.force(batch)
        blocks = zip(self.soaps, self.matrices.split(force), strict=True)
        moves = [soap.direction(block) for soap, block in blocks]
        moves[-1] *= (self.kinds == 0) | (self.kinds > 1) & frees_noise
        self.position.add_(self.matrices.join(moves), alpha=rate)
        self.position[:, sum(self.sizes[:2]) :].clamp_min_(0)
        return terms

    @torch.no_grad()
    def __call__(self, batch: Batch, size: Tensor, forgetting: Tensor) -> Terms:
        force, terms = self.force(batch)
        size, kept, moves, kicks = size * self.log_brake.exp(), 1 - _FRICTION, [], []
        for soap, block in zip(self.soaps, self.matrices.split(force), strict=True):
            turned, momentum = soap.turned(block, 1 - _FORGETTING / 2), soap.mean
            is_last = soap is self.soaps[-1]
            # A steady force on a scale means that it has far to go, and must not slow it down.
            varying = turned - self.steady.lerp_(turned, forgetting) if is_last else turned
            step = soap.square.lerp_(varying.square(), forgetting).add(1).rsqrt_()
            step *= size.view(-1, *[1] * (step.ndim - 1))
            if is_last:
                step *= self.speed
            kicks.append(turned.mul(step).flatten(1))
            kicked = momentum + kicks[-1].view_as(momentum)
            momentum.normal_(0, (1 - kept**2) ** 0.5, generator=self.generator)
            momentum.add_(kicked, alpha=kept)
            moves.append(soap.turned_back(kicked.add_(momentum).mul_(step)))
        self.position.add_(self.matrices.join(moves), alpha=0.5)
        self._brake(torch.cat(kicks, 1))
        return terms

    def _brake(self, kick: Tensor) -> None:
        """A force that changes much from step to step shows that the step is too long, which heats
        the chain. For one oscillation this roughness is (h * frequency)^2, and 4 is unstable."""
        roughness = (kick - self.kick).square().sum(1) / (kick.square().sum(1) + 1e-30)
        self.log_brake += _BRAKING * (_ROUGHNESS - roughness.clamp_max(4))
        self.log_brake.clamp_(-3, 0)
        self.kick.copy_(kick)


class Langevin(Trainer):
    """The chains first descend with little noise, so that they find the signal before they can
    explain it away. With ``until_mixed``, it is done once they agree, from ``steps`` on."""

    def __init__(
        self, model: Ensemble, data: TensorBatches, *, steps: int, until_mixed: bool, seed: int
    ) -> None:
        self.model, self.data, self.steps, self.until_mixed = model, data, steps, until_mixed
        self.chains = max(_CHAINS // model.members, 1)
        self.move = Move(model, data, self.chains, seed)
        self.replay = self.move
        if not model.batched_network.recurrent:
            self.replay = _cuda_graph.graphed(self.move, self.move.position.device, steps)
        self.batch = data.repeated(self.chains)
        self.most_draws = max(_DRAWS // (self.chains * model.members), 32)
        self.gap = max(int((1 - _WARM_UP) * steps / self.most_draws), 1)
        self.positions: list[Tensor] = []
        self.settings = self.move.position.new_zeros(2)

    def step(self, batch: Batch, number: int, factor: float) -> Terms:
        done, descent = number + 1, min(_DESCENT, math.ceil(_WARM_UP / 2 * self.steps))
        if done <= descent:
            rate = _RATE * min(done / 10, 2 - 2 * number / descent, 1)
            terms = self.move.descend(self.batch, rate, frees_noise=done > descent / 2)
        else:
            if number == descent:
                for soap in self.move.soaps:
                    soap.mean.zero_()
            speed = min((done - descent) / _RAMP, 1)
            is_early = done <= min(_WARM_UP * self.steps, 4 * _DESCENT)
            size, forgetting = self.settings
            size.fill_(_STEP * speed)
            forgetting.fill_((_EARLY_FORGETTING if is_early else _FORGETTING) + 0.3 * (1 - speed))
            terms = self.replay(self.batch, size, forgetting)
        if done % _AXES_EVERY == 0 or done in (10, 20, 30):
            for soap in self.move.soaps:
                soap.find_axes()
        if done > _WARM_UP * self.steps and done % self.gap == 0:
            self.positions.append(self.move.position.clone())
            if len(self.positions) >= 2 * self.most_draws:
                self.positions, self.gap = self.positions[1::2], 2 * self.gap
        if self.until_mixed and done % self.steps == 0:
            self.show()
            self.is_done = mixing.has_mixed(self._diagnostics())
            if not self.is_done:  # the warm-up was too short, perhaps
                del self.positions[: len(self.positions) // 3]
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
        found = mixing.of_model(self.model, self.data, self.chains, len(self.positions))
        ones = torch.ones_like(found["r_hat"])
        return found | {"acceptance": ones, "divergences": (0 * ones).long()}

    def finish(self, steps: int) -> None:
        self.show()
        self.model.diagnostics = self._diagnostics()
        self.model.inferred |= {"steps": steps, "chains": self.chains}

    def _tensors(self) -> list[Tensor]:
        move = self.move
        soaps = [tensor for soap in move.soaps for tensor in soap.tensors()]
        return [move.position, move.kick, move.steady, move.log_brake, *move.noise_starts, *soaps]

    def state(self) -> dict[str, Any]:
        kept = {"steps": self.steps, "gap": self.gap, "positions": list(self.positions)}
        return kept | {"tensors": self._tensors(), "stream": self.move.generator.get_state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        overwrite(self._tensors(), state["tensors"])
        self.steps, self.gap = state["steps"], state["gap"]
        self.positions = [position.to(self.move.position) for position in state["positions"]]
        set_streams([self.move.generator], [state["stream"]])
