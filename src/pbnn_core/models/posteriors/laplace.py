"""The linearised Laplace posterior: a Gaussian with a full covariance, at the trained weights.

With J(x) the Jacobian of the outputs in a member's Bayesian weights, F(x) the likelihood's Fisher
information in the outputs, and v the weights' prior variances:

    covariance = (sum_n J(x_n)' F(x_n) J(x_n) + diag(1 / v))^-1
    f(x) = f(x; mode) + J(x) (w - mode)
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from pbnn_core import _progress
from pbnn_core.models._batched import inputs, jacobian
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.batches import Batch, Batches
from pbnn_core.models.likelihoods import members
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.priors import GaussianPrior

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes


class Laplace(Conditioned):
    """A member's rows of ``deviations`` hold a root R of its covariance R R', padded with zeros."""

    saved_as = "root"

    def roots(self) -> list[Tensor]:
        return [rows[:, : len(rows)] for rows in self.deviations.split(self.counts)]

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        if not self.is_ready:
            return mean.expand(samples, -1)
        noise = (
            mean.new_empty(samples, len(mean)).normal_(generator=generator).split(self.counts, 1)
        )
        return mean + torch.cat([z @ R.T for z, R in zip(noise, self.roots(), strict=True)], 1)

    def std(self) -> Tensor:
        return self.deviations.norm(dim=1)

    def check(self, model: "PartialBayes") -> None:
        if not isinstance(model.prior, GaussianPrior):
            raise ValueError("inference='laplace' needs a GaussianPrior; 'mcmc' takes any prior")
        _check_memory(self.counts, model.weight_layout, model.eligible)

    def condition(
        self,
        model: "PartialBayes",
        data: Batches,
        seed: int,
        progress: bool,
        *,
        tune_prior: bool = False,
        **unknown: Any,
    ) -> dict[str, Tensor]:
        if unknown:
            raise TypeError(f"inference='laplace' has no option {', '.join(unknown)}")
        curvatures = self.curvatures(model, data.one_pass(), data, progress)
        return {"prior_std": self.invert(model, curvatures, tune_prior=tune_prior)}

    def curvatures(
        self,
        model: "PartialBayes",
        batches: Iterable[Batch],
        data: Batches,
        progress: bool,
        directions: jacobian.Directions | None = None,
    ) -> list[Tensor]:
        """Each member's sum of J' F J, over some ``batches`` of ``data``."""
        found = [self.deviations.new_zeros(k, k, dtype=torch.float64) for k in self.counts]
        layout = model.weight_layout
        for parts in weighted_jacobians(model, layout, batches, data, progress, directions):
            for curvature, (J, FJ) in zip(found, parts, strict=True):
                curvature.addmm_(J.T, FJ)
        return found

    def invert(
        self,
        model: "PartialBayes",
        curvatures: list[Tensor],
        *,
        tune_prior: bool,
        widths: Tensor | None = None,
    ) -> Tensor:
        """Add the prior to the ``curvatures``, which are used up, and keep the covariances' roots.
        ``widths`` multiply the prior's variances. Gives each member's prior std."""
        like = self.deviations
        deviations, prior_stds = like.new_zeros(len(like), max(self.counts)), []
        # In these units the prior is N(0, s^2 I), whatever each weight's inclusion probability.
        units = ((1 if widths is None else widths) / self.inclusion.double()).sqrt()
        squares = _squared_norms(model) if tune_prior else []
        by_member = zip(units.split(self.counts), deviations.split(self.counts), strict=True)
        for member, (unit, rows) in enumerate(by_member):
            curvature = curvatures[member].mul_(unit).mul_(unit[:, None])
            if not curvature.isfinite().all():
                raise FloatingPointError(f"the gradients of member {member} are not finite")
            s = cast(GaussianPrior, model.prior).std
            s = _most_likely_std(curvature, squares[member], s) if tune_prior else s
            rows[:, : len(rows)] = unit[:, None] * _covariance_root(curvature, s)
            prior_stds.append(s)
        self.deviations = deviations
        return like.new_tensor(prior_stds)

    def determined(self, prior_stds: Tensor) -> Tensor:
        """How many weights of each member the data have pinned down (MacKay's gamma)."""
        kept = self.std().square() * self.inclusion / prior_stds[self.member].square()
        return self.sum_by_member(1 - kept)


def weighted_jacobians(
    model: "PartialBayes",
    layout: Layout,
    batches: Iterable[Batch],
    data: Batches,
    progress: bool,
    directions: jacobian.Directions | None = None,
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """For each chunk of rows, each member's J and F J, both ``[rows * C, count]``, in float64.

    ``directions`` stand for F, as the sum of their outer products; J is then taken along them.
    """
    curvature = functools.partial(members.curvature, model.likelihood, per_member=data.per_member)
    is_curved = bool(directions) or members.knows_fisher(model.likelihood)
    how: Any = {"per_member": data.per_member, "directions": directions or jacobian.each_output}
    with _progress.bar(data.size, "condition", show=progress) as bar:
        for x, y, weights in batches:
            inputs.check_finite(x)
            for rows, output, gradients in jacobian.by_chunk(
                model.batched_network, layout, x, **how
            ):
                if directions:
                    identity = torch.eye(gradients.shape[1]).to(output.device, torch.float64)
                    fisher = identity.expand(*output.shape[1:3], -1, -1)
                else:
                    targets = y[:, rows] if data.per_member else y[rows]
                    fisher = curvature(output.double(), targets)[0]
                is_curved = is_curved or bool(fisher.any())
                if weights is not None:
                    fisher = fisher * weights[:, rows, None, None]
                product = torch.mul if gradients.shape[1] == 1 else torch.matmul
                by_member = zip(gradients.double().split(layout.counts, 2), fisher, strict=True)
                yield [(J.flatten(0, 1), product(F, J).flatten(0, 1)) for J, F in by_member]
                bar.update(len(gradients))
    if not is_curved:
        raise ValueError(
            f"the log_prob of {type(model.likelihood).__name__} has no curvature at any target: "
            "give it a method fisher(output), or use inference='mcmc'"
        )


def _covariance_root(curvature: Tensor, prior_std: float) -> Tensor:
    """R with R R' = (curvature + I / prior_std^2)^-1."""
    identity = torch.eye(len(curvature), dtype=curvature.dtype, device=curvature.device)
    lower, failed = torch.linalg.cholesky_ex(curvature + identity / prior_std**2)
    if not failed:
        return torch.linalg.solve_triangular(lower.T, identity, upper=True)
    # The curvature's rounding errors exceed the prior's precision, and made it indefinite.
    values, vectors = torch.linalg.eigh(curvature)
    return vectors * (values.clamp_min(0) + prior_std**-2).rsqrt()


def _squared_norms(model: "PartialBayes") -> list[float]:
    """Of the weights that the posterior stands for: all eligible ones, if its prior is rescaled."""
    layout, posterior = model.weight_layout, model.weight_posterior
    total = posterior.sum_by_member(layout.from_center(layout.bayesian_means()).square())
    if model.rescale_prior:
        total = total + layout.squared_points(model.eligible)
    return list(total.tolist())


def _most_likely_std(curvature: Tensor, squared_norm: float, otherwise: float) -> float:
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
