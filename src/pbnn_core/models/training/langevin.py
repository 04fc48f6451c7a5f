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

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _cuda_graph, _random
from pbnn_core.models._fused_mlp import FusedMLP
from pbnn_core.models.batches import Batch, TensorBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.objectives import negative_elbo
from pbnn_core.models.posteriors import mixing
from pbnn_core.models.training import by_hand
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

    def slopes(self, normals: Tensor, in_log_stds: Tensor) -> Tensor:
        """A gradient in the logarithms of the stds, as one in the ``normals``."""
        totals = normals.new_zeros(len(normals), self.count + 1)
        totals.index_add_(1, self.group, in_log_stds)
        layers = self.count - self.inputs
        inputs, biases = totals[:, layers:-1], totals[:, -1:]
        inputs.addcmul_(biases, (2 * _INPUT_SPREAD * normals[:, layers:]).softmax(1))
        totals[:, self.first].add_(inputs.sum(1))
        inputs.mul_(_INPUT_SPREAD)
        return totals[:, :-1]


class Move:
    """One step of all chains. It has fixed shapes, and never waits for the device.

    A position holds the standardised weights, then the scales, then the likelihood's parameters.
    """

    def __init__(self, model: Ensemble, data: TensorBatches, chains: int, seed: int) -> None:
        self.copies = model[list(range(model.members)) * chains].eval()
        self.chains, self.per_member, self.rows = chains, data.per_member, data.size
        self.batch, self.fused = data.repeated(chains), None
        if by_hand.serves(self.copies, data):
            self.fused = FusedMLP(self.copies, 1, data.size, data.per_member)
            self.fused.load(self.batch)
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
        # The blocks' momenta and squares lie side by side, so that one operation serves them all.
        self.momentum, self.square = torch.zeros_like(self.kick), torch.zeros_like(self.kick)
        parts = self._blocks(self.momentum), self._blocks(self.square)
        for soap, momentum, square in zip(self.soaps, *parts, strict=True):
            soap.mean, soap.square = momentum, square
        kinds = torch.arange(len(self.sizes)).repeat_interleave(torch.tensor(self.sizes))
        kinds_by_block = self.matrices.split(kinds.to(means)[None])
        self.kinds = kinds_by_block[-1]
        self.speed = 1 + (_SCALES_STEP - 1) * _side_by_side(kinds_by_block).sign()
        self.steady = torch.zeros_like(self.soaps[-1].mean)

    def _blocks(self, table: Tensor) -> list[Tensor]:
        """Views of blocks that lie side by side."""
        shapes = self.matrices.shapes
        parts = table.split_with_sizes([shape.numel() for shape in shapes], 1)
        return [part.view(len(table), *shape) for part, shape in zip(parts, shapes, strict=True)]

    def prior_stds(self, normals: Tensor) -> Tensor:
        return self.scales(normals) if self.scales else self.std

    def unpack(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The weights ``[chains * members, P]``, and their prior stds. It also gives the likelihood
        its parameters."""
        weights, scales, *noise = position.split_with_sizes(self.sizes, 1)
        for parameter, start, normals in zip(self.noise, self.noise_starts, noise, strict=True):
            torch.add(start, normals.view_as(start), alpha=_NOISE_SPREAD, out=parameter.data)
        stds = self.prior_stds(scales)
        return weights * stds, stds

    def nll(self, weights: Tensor) -> list[Tensor]:
        """The negative log-likelihood; its gradient in the weights; and that in each ``noise``."""
        if fused := self.fused:
            with np.errstate(all="ignore"):  # fit reports an overflow, with its step
                fused.weigh()
                fused.run(weights.numpy(), None)
                nll, in_noise = fused.loss()
            return [*map(torch.from_numpy, (nll, fused.in_table, in_noise))][: 2 + len(self.noise)]
        (x, y, counts), leaves = self.batch, [weights.detach().requires_grad_(), *self.noise]
        for parameter in self.noise:
            parameter.grad = None
        with torch.enable_grad():
            rows = self.copies.log_likelihood(x, y, leaves[0][None], per_member=self.per_member)
            total = negative_elbo(rows, {}, dataset_size=self.rows, weights=counts)["nll"]
            total.sum().backward()
        return [total.detach(), *(0 * leaf if leaf.grad is None else leaf.grad for leaf in leaves)]

    def force(self) -> tuple[list[Tensor], Terms]:
        """The blocks of the log-posterior's gradient, and the terms of its negative."""
        weights, stds = self.unpack(self.position)
        nll, in_weights, *in_noise = self.nll(weights)
        slopes = [in_weights * stds]
        if self.scales:
            normals = self.position.narrow(1, self.sizes[0], self.sizes[1])
            slopes.append(self.scales.slopes(normals, in_weights * weights))
        slopes += [_NOISE_SPREAD * slope.reshape(len(slope), -1) for slope in in_noise]
        force = torch.cat(slopes, 1).add_(self.position).neg_()
        prior = torch.linalg.vecdot(self.position, self.position) / 2
        nll, prior = torch.stack([nll, prior]).view(2, self.chains, -1).mean(1).unbind()
        return self.matrices.split(force), {"nll": nll, "prior": prior}

    @torch.no_grad()
    def descend(self, rate: float, *, frees_noise: bool) -> Terms:
        """A step of SOAP. The scales stay at their starts, and the noise never falls below its."""
        force, terms = self.force()
        moves = [soap.direction(block) for soap, block in zip(self.soaps, force, strict=True)]
        moves[-1] *= (self.kinds == 0) | (self.kinds > 1) & frees_noise
        self.position.add_(self.matrices.join(moves), alpha=rate)
        self.position[:, sum(self.sizes[:2]) :].clamp_min_(0)
        return terms

    @torch.no_grad()
    def __call__(self, size: Tensor, forgetting: Tensor) -> Terms:
        (force, terms), soaps, kept = self.force(), self.soaps, 1 - _FRICTION
        turned = [s.turned(f, 1 - _FORGETTING / 2) for s, f in zip(soaps, force, strict=True)]
        # A steady force on a scale means that it has far to go, and must not slow it down.
        varying = [*turned[:-1], turned[-1] - self.steady.lerp_(turned[-1], forgetting)]
        step = self.square.lerp_(_side_by_side(varying).square_(), forgetting).add(1).rsqrt_()
        step.mul_((size * self.log_brake.exp())[:, None]).mul_(self.speed)
        kick = _side_by_side(turned).mul_(step)
        kicked, std = self.momentum + kick, (1 - kept**2) ** 0.5
        noise = [f.new_empty(f.shape).normal_(0, std, generator=self.generator) for f in force]
        torch.add(_side_by_side(noise), kicked, alpha=kept, out=self.momentum)
        moves = zip(soaps, self._blocks(kicked.add_(self.momentum).mul_(step)), strict=True)
        self.position.add_(self.matrices.join([s.turned_back(m) for s, m in moves]), alpha=0.5)
        self._brake(kick)
        return terms

    def _brake(self, kick: Tensor) -> None:
        """A force that changes much from step to step shows that the step is too long, which heats
        the chain. For one oscillation this roughness is (h * frequency)^2, and 4 is unstable."""
        roughness = (kick - self.kick).square().sum(1) / (kick.square().sum(1) + 1e-30)
        self.log_brake += _BRAKING * (_ROUGHNESS - roughness.clamp_max(4))
        self.log_brake.clamp_(-3, 0)
        self.kick.copy_(kick)


def _side_by_side(blocks: list[Tensor]) -> Tensor:
    return torch.cat([block.flatten(1) for block in blocks], 1)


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
        self.most_draws = max(_DRAWS // (self.chains * model.members), 32)
        self.gap = max(int((1 - _WARM_UP) * steps / self.most_draws), 1)
        self.positions: list[Tensor] = []
        self.settings = self.move.position.new_zeros(2).unbind()

    def step(self, batch: Batch, number: int, factor: float) -> Terms:
        done, descent = number + 1, min(_DESCENT, math.ceil(_WARM_UP / 2 * self.steps))
        if done <= descent:
            rate = _RATE * min(done / 10, 2 - 2 * number / descent, 1)
            terms = self.move.descend(rate, frees_noise=done > descent / 2)
        else:
            if number == descent:
                self.move.momentum.zero_()
            speed = min((done - descent) / _RAMP, 1)
            is_early = done <= min(_WARM_UP * self.steps, 4 * _DESCENT)
            size, forgetting = self.settings
            size.fill_(_STEP * speed)
            forgetting.fill_((_EARLY_FORGETTING if is_early else _FORGETTING) + 0.3 * (1 - speed))
            terms = self.replay(size, forgetting)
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

        found = [(move.unpack(at)[0], *(p.clone() for p in move.noise)) for at in positions]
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
