"""The linearised Laplace posterior: a Gaussian with a full covariance, at the trained weights.

It is :eq:`laplace-covariance`. ``curvature.py`` takes the sum, which is the Gauss-Newton matrix.
With J(x) the Jacobian of the outputs in a member's Bayesian weights, F(x) the likelihood's Fisher
information in the outputs, and v the weights' prior variances:

    covariance = (sum_n J(x_n)' F(x_n) J(x_n) + diag(1 / v))^-1
    f(x) = f(x; mode) + J(x) (w - mode)
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models._batched import chunks, inputs
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.jacobian import Directions, Jacobian
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import Likelihood
from pbnn_core.models.posteriors import curvature, linearised
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.predictive import Marginalised, Predictive
from pbnn_core.models.priors import GaussianPrior, SparseInputs

Blocks = Callable[[], Iterator[Tensor]]
_CHEAP = 2000  # weights of a member


class Laplace(Conditioned):
    """A member's rows of ``deviations`` hold a root R of its covariance R R', padded with zeros."""

    saved_as, has_shortcut = "root", True

    def roots(self) -> list[Tensor]:
        return [rows[:, : len(rows)] for rows in self.deviations.split(self.counts)]

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        if not self.is_ready:
            return mean.expand(samples, -1)
        noise = mean.new_empty(samples, len(mean)).normal_(generator=generator)
        by_member = zip(noise.split(self.counts, 1), self.roots(), strict=True)
        return mean + torch.cat([z @ R.T for z, R in by_member], 1)

    def std(self) -> Tensor:
        return self.deviations.norm(dim=1)

    def condition(
        self,
        model: Ensemble,
        data: Batches,
        seed: int,
        progress: bool,
        *,
        tune_prior: bool | None = None,
        on_a_sample: bool = False,
        **unknown: Any,
    ) -> dict[str, Tensor]:
        self.check_options(unknown)
        if on_a_sample:
            curvatures = curvature.estimated(model, data, seed)
        else:
            curvatures = curvature.summed(model, data.one_pass(), data, progress)
        return {"prior_std": self.invert(model, curvatures, tune_prior)}

    def invert(
        self, model: Ensemble, curvatures: list[Tensor], tune_prior: bool | None = None
    ) -> Tensor:
        """Add the prior to each member's sum of J' F J, and keep the roots of the inverses.

        Gives each member's prior std s. A model that was given no prior keeps their average.
        """
        prior: Any = model.prior
        widths = prior.widths(model.weight_layout) if isinstance(prior, SparseInputs) else None
        tunes = model.infers_prior and widths is None if tune_prior is None else tune_prior
        # In these units the prior is N(0, s^2 I), whatever each weight's inclusion probability.
        units = ((1 if widths is None else widths) / self.inclusion.double()).sqrt()
        deviations, stds = self.inclusion.new_zeros(len(units), max(self.counts)), []
        norms = _squared_norms(model) if tunes else []
        by_member = zip(units.split(self.counts), deviations.split(self.counts), strict=True)
        for member, (unit, rows) in enumerate(by_member):
            H = (curvatures[member] * unit).mul_(unit[:, None])
            if not H.isfinite().all():
                raise FloatingPointError(f"the gradients of member {member} are not finite")
            stds.append(_empirical_bayes_std(H, norms[member], prior.std) if tunes else prior.std)
            rows[:, : len(rows)] = unit[:, None] * _covariance_root(H, stds[-1])
        self.deviations, found = deviations, deviations.new_tensor(stds)
        if "prior" in model.unsaid:
            model.inferred["prior_std"] = prior.std = float(found.log().mean().exp())
        return found

    def effective_parameters(self, prior_stds: Tensor) -> Tensor:
        """How many weights of each member the data have pinned down (MacKay's gamma)."""
        kept = self.std().square() * self.inclusion / prior_stds[self.member].square()
        return self.sum_by_member(1 - kept)

    def blocks(
        self, jacobian: Jacobian, x: Inputs, deviations: Tensor, per_member: bool = False
    ) -> Iterator[Tensor]:
        return linearised.outputs(jacobian, x, deviations, per_member)

    def outputs(
        self, network: BatchedNetwork, layout: Layout, draws: Tensor, x: Inputs, **how: Any
    ) -> Tensor:
        """Of the linearised network. Their gradient in the weights is that at the mode."""
        if not self.is_ready:
            return network(layout, draws, x, **how)
        mode, drawn = layout.bayesian_means(), draws if draws.ndim == 2 else layout.gather(draws)
        has_own_points = draws.ndim == 3 and not draws.equal(layout.table(drawn))
        if has_own_points or not (deviations := (drawn - mode).detach()).any():
            return network(layout, draws, x, **how)
        x, per_member = network.prepared(x, layout), how["per_member"]
        if per_member:
            inputs.check_members("x", x, layout.members)
        found = torch.cat([*self.blocks(Jacobian(network, layout), x, deviations, per_member)], 2)
        if torch.is_grad_enabled() and mode.requires_grad:
            how["training"], x = False, inputs.apply(Tensor.detach, x)
            at_mode = network(layout, mode[None], x, **how)
            found = found + (at_mode - at_mode.detach()).nan_to_num(0)
        return found

    def predict(
        self, network: BatchedNetwork, layout: Layout, likelihood: Likelihood, x: Inputs, **how: Any
    ) -> Predictive:
        """Like any prediction it works on copies, and ``chunk_size`` can only lower its memory."""
        parts, posterior = chunks.parts(network, layout, x, how["chunk_size"]), self.sharing()
        with torch.inference_mode(False):
            jacobian = Jacobian(network, layout.snapshot())
        jacobian.probe(parts[0])  # a wrong x fails here

        def draws() -> Iterator[Tensor]:
            zero = torch.zeros_like(posterior.inclusion)
            stream = _random.generator(how["seed"], zero.device)
            deviations = posterior.draw(zero, how["samples"], stream)
            for part in parts:
                yield from posterior.blocks(jacobian, part, deviations)

        return posterior.marginalised(draws, likelihood, jacobian, parts)

    def marginalised(
        self, draws: Blocks, likelihood: Likelihood, jacobian: Jacobian, parts: list[Inputs]
    ) -> Predictive:
        """With the weights integrated out, where that can be done."""
        if not likelihood.is_gaussian:
            return Predictive(draws, likelihood)
        exact = Predictive(
            lambda: (each for x in parts for each in linearised.moments(jacobian, x, self.roots())),
            linearised.WithWeightUncertainty(likelihood),
        )
        return Marginalised(draws, likelihood, exact, self.inclusion.dtype)

    @torch.no_grad()
    def variances(self, model: Ensemble, x: Inputs, directions: Directions) -> Tensor:
        """Of the outputs along D directions, ``[1, members, N, D]``."""
        blocks, jacobian = [], Jacobian(model.batched_network, model.weight_layout)
        for _, _, gradients in jacobian(x, directions=directions):
            pairs = zip(gradients.permute(1, 2, 0).split(self.counts, 1), self.roots(), strict=True)
            blocks.append(torch.stack([(R.T @ J).square_().sum(1).T for J, R in pairs]))
        return torch.cat(blocks, 1)[None]

    def check_options(self, unknown: Collection[str]) -> None:
        if unknown:
            raise TypeError(f"inference='laplace' has no option {', '.join(unknown)}")

    def check(self, model: Ensemble, data: Batches | None = None) -> None:
        if not isinstance(model.prior, GaussianPrior):
            raise ValueError("inference='laplace' needs a GaussianPrior; 'mcmc' takes any prior")
        _check_memory(self.counts, model.weight_layout, model.eligible)
        if data is not None:
            curvature.check(model, data)


def approximation(model: Ensemble, inclusion: Tensor) -> Laplace | None:
    """One to condition beside the model's own posterior, if there can be one and it is cheap."""
    if not (isinstance(model.prior, GaussianPrior) and 0 < max(model.bayesian_counts) <= _CHEAP):
        return None
    rough = Laplace(model.bayesian_counts, inclusion)
    rough.inclusion = inclusion
    return rough


def _covariance_root(curvature: Tensor, prior_std: float) -> Tensor:
    """R with R R' = (curvature + I / prior_std^2)^-1."""
    identity = torch.eye(len(curvature), dtype=curvature.dtype, device=curvature.device)
    lower, failed = torch.linalg.cholesky_ex(curvature + identity / prior_std**2)
    if not failed:
        return torch.linalg.solve_triangular(lower.T, identity, upper=True)
    # The curvature's rounding errors exceed the prior's precision, and made it indefinite.
    values, vectors = torch.linalg.eigh(curvature)
    return vectors * (values.clamp_min(0) + prior_std**-2).rsqrt()


def _squared_norms(model: Ensemble) -> list[float]:
    """Of the weights that the posterior stands for: all eligible ones, if its prior is rescaled."""
    layout, posterior = model.weight_layout, model.weight_posterior
    total = posterior.sum_by_member(layout.from_center(layout.bayesian_means()).square())
    if model.rescale_prior:
        total = total + layout.squared_points(model.eligible)
    return list(total.tolist())


def _empirical_bayes_std(curvature: Tensor, squared_norm: float, otherwise: float) -> float:
    """The s that maximises the Laplace estimate of the marginal likelihood, at a fixed mode:

        -|w|^2 / (2 s^2) - sum_i log(1 + s^2 eigenvalue_i) / 2

    Its derivative in log s, below, falls as s grows, so bisection finds the one maximum.
    """
    eigenvalues = torch.linalg.eigvalsh(curvature).clamp_min(0).cpu()
    if not (squared_norm > 0 and eigenvalues.sum() > 0):  # there is no maximum
        return otherwise
    low, high = -30.0, 30.0
    for _ in range(50):
        variance = math.exp(2 * (middle := (low + high) / 2))
        slope = squared_norm / variance - (eigenvalues / (eigenvalues + 1 / variance)).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return math.exp(low)


def _check_memory(counts: tuple[int, ...], layout: Layout, eligible: list[str]) -> None:
    """Every member's curvature and root are held, and four more matrices while one is factored."""
    largest, device = max(counts), layout.loc.device
    needed = 8 * (sum(k**2 for k in counts) + 4 * largest**2)
    needed += layout.loc.element_size() * sum(counts) * largest
    if needed > (available := _memory(device) // 2):
        fits = int(largest * math.sqrt(available / needed))
        fraction = fits / layout.size_of(eligible)
        digits = 1 - math.floor(math.log10(fraction))  # rounded down, to two digits
        raise MemoryError(
            f"the covariances of {largest:,} Bayesian weights in {len(counts)} members need "
            f"{needed / 1e9:,.1f} GB, and half of the memory of {device} is {available / 1e9:,.1f} "
            f"GB. Up to {fits:,} weights would fit: fraction="
            f"{math.floor(fraction * 10**digits) / 10**digits:g}"
        )


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1])
    import psutil  # not at the top, since importing the package loads torch and numpy only

    return int(psutil.virtual_memory().total)
