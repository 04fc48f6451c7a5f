"""Finding the posterior of a model whose weights are trained already."""

from typing import Any, cast

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models.batches import Batches, LoaderBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import calibration, choices, held_out, importance, scales
from pbnn_core.models.inferring.held_out import HeldOut
from pbnn_core.models.posteriors import curvature, laplace
from pbnn_core.models.posteriors.conditioned import Conditioned

_NOISE_ROUNDS = 4


def check_options(model: Ensemble) -> None:
    """Of a new model."""
    if model.prior.dimension is not None and set(model.bayesian_counts) != {model.prior.dimension}:
        raise ValueError(
            f"prior is over {model.prior.dimension} weights, but the members have "
            f"{model.bayesian_counts} Bayesian ones"
        )
    if model.weight_posterior.is_variational:
        if model.needs_conditioning and (model.inference != "auto" or choices.needs_kl(model)):
            option = "select='importance'" if model.selects_by_importance else "rescale_prior"
            raise ValueError(f"{option} needs inference='laplace' or 'mcmc'")
        return
    if "kl" not in model.unsaid:
        raise ValueError("inference='laplace' and 'mcmc' have no KL; leave out kl=")
    if model.prior.dimension and model.weight_layout.train_points and not model.weight_decay:
        raise ValueError("a prior over a vector cannot serve the points too; give weight_decay=")
    cast(Conditioned, model.weight_posterior).check(model)


def choose(model: Ensemble, data: Batches) -> None:
    """For a model that is conditioned without a fit, and so is taken to be trained."""
    choices.infer_likelihood(model, data)
    data.checked()
    if model.inference == "auto" and not choices.needs_kl(model):
        if model.weight_posterior.is_variational:
            choices.set_family(model, "laplace", count=choices.laplace_count(model))
        model.inferred.setdefault("was_trained", True)


def check(model: Ensemble, data: Batches, *, on_a_sample: bool = False) -> Conditioned:
    """All that can be refused before any work."""
    if model.weight_posterior.is_variational:
        raise ValueError("condition needs a model with inference='laplace' or 'mcmc'; use fit")
    if not on_a_sample and isinstance(data, LoaderBatches) and data.loader.drop_last:
        raise ValueError("the posterior needs every row, so the DataLoader must not drop_last")
    if model.selects_by_importance:
        curvature.check(model, data)
    posterior = cast(Conditioned, model.weight_posterior)
    posterior.check(model, data)
    return posterior


@torch.no_grad()
def condition(
    model: Ensemble, data: Batches, seed: int, progress: bool, **options: Any
) -> dict[str, Tensor]:
    """A prior or a noise that is still unknown is inferred from the same rows."""
    posterior = check(model, data, on_a_sample=options.get("on_a_sample", False))
    has_weights = any(model.bayesian_counts)
    with _random.seeded(_random.derive(seed, "condition"), model.weight_layout.loc.device):
        if model.selects_by_importance and has_weights:
            importance.choose(model, data, seed, progress)
        if model.infers_noise and model.inferred.get("method") not in ("sampling", "held out"):
            _infer_noise(model, posterior, data, seed)
        return posterior.condition(model, data, seed, progress, **options) if has_weights else {}


def _infer_noise(model: Ensemble, posterior: Conditioned, data: Batches, seed: int) -> None:
    """The residuals' own noise is too small. For Gaussian noise, each weight that they have pinned
    down has used up one of them, and that number depends on the noise in turn."""
    batches, factor = curvature.sample(data, seed, is_cut=True)
    parts = [held_out.whole(*batch, model.members, data.per_member) for batch in batches]
    rows = HeldOut(parts, torch.arange(model.members), seed)
    scales.start_noise(model, data)
    calibration.Likeliest(model, rows, rows.outputs(model)).apply(model)
    log_std, rough = (
        model.likelihood.noise_parameter,
        laplace.approximation(model, posterior.inclusion),
    )
    if log_std is None or not (rough and model.likelihood.is_gaussian):
        return
    targets = (factor * rows.rows * data.first_output.shape[3:].numel()).to(log_std)
    if targets.min() >= 50 * max(model.bayesian_counts):
        return
    curvatures, left = curvature.estimated(model, data, seed), torch.ones_like(targets)
    for _ in range(_NOISE_ROUNDS):  # the variance is the residuals' over the share that is left
        stds = rough.invert(model, [H * share for H, share in zip(curvatures, left, strict=True)])
        left = (1 - rough.determined(stds) / targets).clamp_min(0.1 / targets)
    log_std -= left.log()[:, None] / 2


def move_to_the_exact_mode(model: Ensemble, data: Batches) -> None:
    """A linear model's loss is quadratic, so Newton's step lands on its mode from anywhere."""
    layout, posterior = model.weight_layout, cast(laplace.Laplace, model.weight_posterior)
    if not any(layout.counts) or (posterior.inclusion != 1).any():
        return
    for _ in range(2):  # the second one mends the rounding errors of the first
        means = layout.bayesian_means().detach().clone().requires_grad_()
        model.prior.log_prob(layout.from_center(means)).sum().backward()
        for x, y, weights in data.one_pass():
            how = {"per_member": data.per_member, "training": False}
            rows = model.log_likelihood(x, y, means[None], **how)
            (rows if weights is None else rows * weights).sum().backward()
        slopes = cast(Tensor, means.grad).split(layout.counts)
        moves = torch.cat([R @ (g @ R) for R, g in zip(posterior.roots(), slopes, strict=True)])
        places = layout.index if layout.train_points else torch.arange(len(moves)).to(layout.index)
        layout.loc.data.view(-1).index_add_(0, places, moves)
