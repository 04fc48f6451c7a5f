"""A posterior that is known by a sampler's draws."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pbnn_core import _checks, _random, samplers
from pbnn_core.models._batched import jacobian
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.predictive import Predictive, mean_of
from pbnn_core.models.priors import Prior

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

_LARGEST_R_HAT = 1.05
_WATCHED_ROWS = 32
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
        return self.deviations.mean(1) if self.deviations.numel() else 0

    def std(self) -> Tensor:
        return (
            self.deviations.std(1, correction=0) if self.deviations.numel() else 0 * self.inclusion
        )

    def draws_in_groups(self, mean: Tensor, samples: int, size: int, seed: int) -> Iterator[Tensor]:
        """Evenly spaced along the chains, since neighbours are alike."""
        chosen = torch.arange(samples, device=mean.device) * self.deviations.shape[1] // samples
        for group in chosen.split(size):
            yield mean + self.deviations.T[group]

    def condition(
        self,
        model: "PartialBayes",
        data: Batches,
        seed: int,
        progress: bool,
        *,
        chains: int = 2,
        draws: int | None = None,
        guide: list[Tensor] | None = None,
        **options: Any,
    ) -> dict[str, Tensor]:
        """HMC over each member's Bayesian weights, from their trained values. Without ``draws``,
        it runs again for longer if the chains have not mixed.

        ``guide`` holds a root of each member's rough covariance. The sampler moves in its units.
        """
        layout, padding = model.weight_layout, Padding(self.counts, self.member.device)
        chains = _checks.count("chains", chains)
        lengths = _LENGTHS if draws is None else [_checks.count("draws", draws, minimum=4)]
        mode = layout.bayesian_means().detach()
        start = padding.add(layout.from_center(mode).expand(chains, -1))
        unit = padding.add(self.inclusion.rsqrt().expand(chains, -1), fill=1)
        fixed = copy.deepcopy(model, {id(layout): layout.detached()}).requires_grad_(False)

        def log_likelihood(x: Any, y: Tensor, weights: Tensor | None, position: Tensor) -> Tensor:
            values = mode + padding.remove(position - start)
            rows = fixed.log_likelihood(x, y, values, per_member=data.per_member, training=False)
            return (rows if weights is None else rows * weights).sum(2).flatten()

        def log_prob(position: Tensor) -> Tensor:
            with _random.seeded(seed, mode.device):  # a DataLoader must give the same rows
                terms = (functools.partial(log_likelihood, *batch) for batch in data.one_pass())
                total = sum(with_gradient_alone(term, position) for term in terms)
            return total + padding.log_prior(model.prior, position / unit)

        force = None
        if (
            isinstance(data, TensorBatches)
            and data.batch_size == data.size
            and data.weights is None
            and not data.per_member
        ):
            from pbnn_core.models.training import fused_force  # which imports this module

            how: dict[str, Any] = {"index": layout.index, "padding": padding, "chains": chains}
            force = fused_force.force(model, *data.example, inclusion=unit**-2, **how)
        defaults = {"warmup": 200, "steps": 32, "step_size": 1e-3, "force": force}
        options = defaults | {"seed": seed, "progress": progress} | options
        for length in lengths:
            if guide is None:
                result = samplers.hmc(log_prob, start, draws=length, **options)
                changes = result.draws - start
            else:
                result, changes = _guided(log_prob, start, guide, draws=length, **options)
            by_draw = padding.remove(changes).view(length, chains, -1)
            self.deviations = by_draw.transpose(0, 1).flatten(0, 1).T.contiguous()
            if has_mixed(found := diagnose(model, data, chains, length)):
                break
        warn_unless_mixed(found, "Call condition with more draws, warmup or steps")
        return found | {
            "acceptance": result.acceptance.view(chains, -1).mean(0),
            "divergences": result.divergences.view(chains, -1).sum(0),
        }


def _guided(
    log_prob: Callable[[Tensor], Tensor], start: Tensor, guide: list[Tensor], **options: Any
) -> tuple[samplers.Chains, Tensor]:
    """HMC on z, where the position is start + root z. Also gives the draws of root z."""
    identity, force = torch.eye(start.shape[1]).to(start), options.pop("force")
    roots = torch.stack([torch.block_diag(R, identity[len(R) :, len(R) :]) for R in guide])

    def times(matrices: Tensor, z: Tensor) -> Tensor:
        by_member = z.reshape(-1, *matrices.shape[:2]).transpose(0, 1)
        return (by_member @ matrices.mT).transpose(0, 1).reshape(z.shape)

    if force:
        options["force"] = lambda z: times(roots.mT, force(start + times(roots, z)))
    result = samplers.hmc(
        lambda z: log_prob(start + times(roots, z)), 0 * start, adapt_mass=False, **options
    )
    return result, times(roots, result.draws)


def diagnose(model: "PartialBayes", data: Batches, chains: int, draws: int) -> dict[str, Tensor]:
    """Each member's worst R-hat and effective sample size of its predictions at some rows."""
    x, _ = data.some_rows(slice(None, None, max(len(data.example[1]) // _WATCHED_ROWS, 1)))
    in_order = model.predict(x, chains * draws, seed=0)
    report = mixing(in_order, lambda f: f.unflatten(0, (chains, draws)).transpose(0, 1))
    r_hat = report["r_hat"].transpose(0, 1).flatten(1).nan_to_num(torch.inf).amax(1)
    size = report["effective_sample_size"].transpose(0, 1).flatten(1).nan_to_num(0).amin(1)
    has_weights = r_hat.new_tensor(model.bayesian_counts) > 0
    return {
        "r_hat": torch.where(has_weights, r_hat, 1),
        "effective_sample_size": torch.where(has_weights, size, chains * draws),
    }


def has_mixed(diagnostics: dict[str, Tensor]) -> bool:
    return "r_hat" in diagnostics and bool(diagnostics["r_hat"].max() <= _LARGEST_R_HAT)


def warn_unless_mixed(diagnostics: dict[str, Tensor], advice: str) -> None:
    if diagnostics and not has_mixed(diagnostics):
        warnings.warn(
            "the chains have not mixed: R-hat of the predictions is up to "
            f"{diagnostics['r_hat'].max():.2f}, and should be below {_LARGEST_R_HAT}. {advice}",
            stacklevel=5,
        )


def mixing(pred: Predictive, as_chains: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Of the predicted mean, each ``[rows, posteriors, ...]``. ``as_chains`` turns its draws
    ``[samples, members, ...]`` into ``[draws, chains, posteriors, ...]``. Where the likelihood
    has no mean, the network's outputs stand in."""

    def block(output: Tensor) -> list[Tensor]:
        with contextlib.suppress(NotImplementedError, TypeError):
            mean = mean_of(pred.likelihood.distribution(output))
            output = mean if mean.isfinite().all() else output
        draws = as_chains(output)
        measures = samplers.r_hat(draws), samplers.effective_sample_size(draws)
        return [measure.transpose(0, 1) for measure in measures]

    return dict(zip(("r_hat", "effective_sample_size"), pred.map_blocks(block), strict=True))


def with_gradient_alone(function: Callable[[Tensor], Tensor], position: Tensor) -> Tensor:
    """``function(position)``, differentiated at once, so that its activations need not be kept."""
    if not position.requires_grad:
        return function(position)
    leaf = position.detach().requires_grad_()
    value = function(leaf)
    gradient = jacobian.gradient(value.sum(), leaf)
    return value.detach() + (gradient * (position - position.detach())).sum(1)


class Padding:
    """Between ``[chains, K]`` and a sampler's ``[chains * members, largest count]``."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        self.shape, self._places = used.shape, used.flatten().nonzero().squeeze(1).to(device)

    def add(self, values: Tensor, fill: float = 0) -> Tensor:
        padded = values.new_full((len(values), self.shape.numel()), fill)
        return padded.index_copy(1, self._places, values).view(-1, self.shape[1])

    def remove(self, positions: Tensor) -> Tensor:
        return positions.reshape(-1, self.shape.numel()).index_select(1, self._places)

    def log_prior(self, prior: Prior, positions: Tensor) -> Tensor:
        """The padding samples the prior, and touches nothing else."""
        log_prob = prior.log_prob(positions)
        return log_prob.sum(1) if prior.dimension is None else log_prob
