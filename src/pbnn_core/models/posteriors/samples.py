"""A posterior that is known by a sampler's draws."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _checks, samplers
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.posteriors import laplace, mixing
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.posteriors.log_posterior import LogPosterior

_LENGTHS = (200, 1000)  # draws a chain


class Samples(Conditioned):
    """An equal mixture of points: each column of ``deviations`` is a draw, less the mean."""

    saved_as = "draws"

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        if not (count := self.deviations.shape[1]):
            return mean.expand(samples, -1)
        shape = (samples, len(self.counts))
        chosen = torch.randint(count, shape, generator=generator, device=mean.device)
        return mean + self.deviations.T.gather(0, chosen[:, self.member])

    def shift(self) -> Tensor | float:
        return self.deviations.mean(1) if self.is_ready else 0

    def std(self) -> Tensor:
        return self.deviations.std(1, correction=0) if self.is_ready else 0 * self.inclusion

    def draws_in_groups(self, mean: Tensor, samples: int, size: int, seed: int) -> Iterator[Tensor]:
        """Evenly spaced along the chains, since neighbours are alike."""
        chosen = torch.arange(samples, device=mean.device) * self.deviations.shape[1] // samples
        for group in chosen.split(size):
            yield mean + self.deviations.T[group]

    def condition(
        self,
        model: Ensemble,
        data: Batches,
        seed: int,
        progress: bool,
        *,
        chains: int = 2,
        draws: int | None = None,
        **options: Any,
    ) -> dict[str, Tensor]:
        """HMC over each member's Bayesian weights, from their trained values. Without ``draws``,
        it runs again for longer if the chains have not mixed."""
        chains = _checks.count("chains", chains)
        lengths = _LENGTHS if draws is None else [_checks.count("draws", draws, minimum=4)]
        is_guided = not options.keys() & {"adapt_mass", "step_size", "force"}
        guide = self._rough_roots(model, data, seed, is_guided)
        target = LogPosterior(model, data, self.inclusion, chains, seed)
        mode = model.weight_layout.bayesian_means().detach()
        start = target.positions(mode.expand(chains, -1))
        defaults = {"warmup": 200, "steps": 32, "step_size": 1e-3, "force": target.force()}
        options = defaults | {"seed": seed, "progress": progress} | options
        for length in lengths:
            if guide:
                result = _preconditioned_hmc(target, start, guide, draws=length, **options)
            else:
                result = samplers.hmc(target, start, draws=length, **options)
            by_chain = target.weights(result.draws).view(length, chains, -1).transpose(0, 1)
            self.deviations = (by_chain.flatten(0, 1) - mode).T.contiguous()
            if mixing.has_mixed(found := mixing.of_model(model, data, chains, length)):
                break
        mixing.warn_unless_mixed(found, "Call condition with more draws, warmup or steps")
        return found | {
            "acceptance": result.acceptance.view(chains, -1).mean(0),
            "divergences": result.divergences.view(chains, -1).sum(0),
        }

    def _rough_roots(
        self, model: Ensemble, data: Batches, seed: int, is_wanted: bool
    ) -> list[Tensor] | None:
        """Of a Laplace approximation's covariances. It also finds a prior that is still unknown."""
        tunes = model.infers_prior and model.inferred.get("method") != "sampling"
        if (tunes or is_wanted) and (rough := laplace.approximation(model, self.inclusion)):
            with contextlib.suppress(ValueError):  # the likelihood's curvature is not known
                rough.condition(model, data, seed, False, tune_prior=tunes, on_a_sample=True)
                return rough.roots() if is_wanted else None
        return None


def _preconditioned_hmc(
    target: LogPosterior, start: Tensor, guide: list[Tensor], *, force: Any, **options: Any
) -> samplers.Chains:
    """HMC on z, where the position is start + R z, with each member's root R in ``guide``."""
    identity = torch.eye(start.shape[1]).to(start)
    roots = torch.stack([torch.block_diag(R, identity[len(R) :, len(R) :]) for R in guide])

    def times(matrices: Tensor, z: Tensor) -> Tensor:
        by_member = z.reshape(-1, *matrices.shape[:2]).transpose(0, 1)
        return (by_member @ matrices.mT).transpose(0, 1).reshape(z.shape)

    def position(z: Tensor) -> Tensor:
        return start + times(roots, z)

    if force:
        options["force"] = lambda z: times(roots.mT, force(position(z)))
    result = samplers.hmc(lambda z: target(position(z)), 0 * start, adapt_mass=False, **options)
    return dataclasses.replace(result, draws=position(result.draws))
