"""Finding the posterior of a model whose weights are trained already."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models._batched import taps
from pbnn_core.models._batched.jacobian import Jacobian
from pbnn_core.models.batches import Batches, LoaderBatches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import (
    calibration,
    choices,
    held_out,
    importance,
    pretrained,
    scales,
)
from pbnn_core.models.inferring.held_out import HeldOut
from pbnn_core.models.inferring.pilot import Pilot
from pbnn_core.models.posteriors import curvature, laplace
from pbnn_core.models.posteriors.conditioned import Conditioned

_NOISE_ROUNDS = 4
_FEW_WEIGHTS, _CONFIRMED = 0.5, 0.7  # for each target; of the pilot's noise
_TRIAL_ROWS, _PART = 3, 256  # rows
_FEWEST_WEIGHTS = 200
_WIDEST_HEAD = 4096  # inputs of a last layer whose covariance is affordable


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


def choose(model: Ensemble, data: Batches, has_validation: bool, tune_prior: bool | None) -> None:
    """For a model that is conditioned without a fit, and so is taken to be trained."""
    pretrained.read_outputs(model, data)
    data.checked()
    is_auto = model.inference == "auto" and not choices.needs_kl(model)
    if is_auto:
        model.inferred.setdefault("was_trained", True)
    if not (model.inference == "laplace" or is_auto and model.inferred.get("family") != "mcmc"):
        return
    likelihood, layout = model.likelihood, model.weight_layout
    tunes = model.infers_prior if tune_prior is None else tune_prior
    is_classes = likelihood.output_role == "logit" and likelihood.class_axis in (None, -1)
    is_probit = tunes and is_classes and not data.per_member and all(layout.counts)
    has_one_margin = data.has_one_label or data.first_output.shape[3:].numel() == 1
    x, _ = data.some_rows(slice(_TRIAL_ROWS))
    head = taps.last_layer(model.batched_network, layout, x) if is_probit or has_validation else []
    if head and layout.shapes[head[0]][1] > _WIDEST_HEAD:
        head = []
    if model.weight_posterior.is_variational:
        # Weights from all layers tell unfamiliar rows apart better, but take a pass an output.
        takes_head = layout.size_of(head) <= choices.AFFORDABLE_WEIGHTS
        if is_probit:
            takes_head = not (has_one_margin and data.probe.is_independent)
        takes_head &= {*head} <= {*model.eligible}
        _choose_weights(model, data, head if takes_head else [], is_probit)
    places = Jacobian(model.batched_network, layout).places
    is_head = all([*own] == head for own in places) and set(layout.counts) == {layout.size_of(head)}
    outputs = data.first_output.shape[3:].numel()
    is_probit = is_probit and (is_head or has_one_margin)
    if is_auto and tunes and outputs > choices.AFFORDABLE_OUTPUTS and not is_probit:
        raise ValueError(
            f"a Laplace posterior would take a backward pass for each of a row's {outputs:,} "
            "outputs. Only a classifier's own last linear layer avoids that; or say "
            "inference='laplace', and wait"
        )
    if is_probit:
        choices.set_family(model, "last layer" if is_head else "probit")
    elif is_auto or model.inferred.get("family") in choices.PROBIT:
        choices.set_family(model, "laplace")


def _choose_weights(model: Ensemble, data: Batches, head: list[str], is_probit: bool) -> None:
    """All of a small network; or else the ``head``, or random ones. Those keep to the linear and
    convolutional layers, whose gradients are cheap."""
    layout, counts, eligible = model.weight_layout, model.bayesian_counts, model.eligible
    count, x = min(layout.size_of(eligible), choices.LAPLACE_WEIGHTS), data.first_set[0]
    if (count < layout.size_of(eligible) or head and is_probit) and model.selects_at_random:
        if "count" in model.unsaid and head and not model.selects_by_importance:
            model.eligible, count = head, layout.size_of(head)
        elif data.probe.is_independent:
            cheap, products = taps.usable(model.batched_network, layout, x, eligible)
            if is_probit and cheap:  # a row's variance takes count^2 products: no more than a pass
                count = min(max(math.isqrt(products), _FEWEST_WEIGHTS), count)
            needed = count if "count" in model.unsaid else max(counts)
            model.eligible = cheap if layout.size_of(cheap) >= needed else eligible
    counts = (count,) * model.members if "count" in model.unsaid else counts
    if (counts, model.eligible) != (model.bayesian_counts, eligible):
        choices.draw_masks(model, model.eligible, counts)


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
def of_trained(
    model: Ensemble,
    data: Batches,
    validation: Batches | None,
    seed: int,
    progress: bool,
    **options: Any,
) -> dict[str, Tensor]:
    """All of ``PartialBayes.condition``. What is unknown comes from the ``validation`` rows."""
    choose(model, data, validation is not None, options.get("tune_prior"))
    check(model, data).forget()
    find = functools.partial(condition, model, data, seed, progress, **options)
    if model.inferred.get("family") in choices.PROBIT:
        return find(validation=validation)
    if validation is None:
        if model.infers_noise and model.inferred.get("method") not in ("sampling", "held out"):
            return find(infers_noise=True)
        return find()
    scales.start_noise(model, validation.checked())
    return calibrated(model, _judging(model, validation, seed)[0], find)


@torch.no_grad()
def condition(
    model: Ensemble,
    data: Batches,
    seed: int,
    progress: bool,
    infers_noise: bool = False,
    **options: Any,
) -> dict[str, Tensor]:
    """The posterior of the family that the model has."""
    posterior, has_weights = cast(Conditioned, model.weight_posterior), any(model.bayesian_counts)
    with _random.seeded(_random.derive(seed, "condition"), model.weight_layout.loc.device):
        if model.selects_by_importance and has_weights:
            importance.choose(model, data, seed, progress)
        if infers_noise:
            _infer_noise(model, posterior, data, seed)
        return posterior.condition(model, data, seed, progress, **options) if has_weights else {}


@torch.no_grad()
def calibrated(
    model: Ensemble, held: HeldOut, find: Callable[[], dict[str, Tensor]] | None
) -> dict[str, Tensor]:
    """Calibrate on rows that training has not seen, and ``find`` the posterior, if any."""
    calibrator, diagnostics = calibration.of(model), {}
    calibrator.calibrate(model, held)
    if (
        find
        and cast(Conditioned, model.weight_posterior).has_shortcut
        and any(model.bayesian_counts)
    ):
        diagnostics, find = find(), None
        calibrator.calibrate_with_laplace(model, held)
    if (log_scale := model.likelihood.noise_parameter) is not None:
        # An estimate from few rows is uncertain itself, and they may have stopped the training.
        log_scale += (1.5 / held.rows.clamp_min(1))[held.team, None].to(log_scale)
    return find() if find else diagnostics


def _judging(model: Ensemble, data: Batches, seed: int) -> tuple[HeldOut, float]:
    """A sample that judges each member alone, and how many rows each of its own stands for."""
    batches, factor = curvature.sample(data, seed, _PART)
    parts = [held_out.whole(*batch, model.members, data.per_member) for batch in batches]
    return HeldOut(parts, torch.arange(model.members), seed), factor


def _infer_noise(model: Ensemble, posterior: Conditioned, data: Batches, seed: int) -> None:
    """The residuals' own noise is too small. For Gaussian noise, each weight that they have pinned
    down has used up one of them, and that number depends on the noise in turn."""
    rows, factor = _judging(model, data, seed)
    scales.start_noise(model, data)
    calibration.Likeliest(model, rows, rows.outputs(model)).apply(model)
    _check_not_memorised(model, data)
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
        left = (1 - rough.effective_parameters(stds) / targets).clamp_min(0.1 / targets)
    log_std -= left.log()[:, None] / 2


def _check_not_memorised(model: Ensemble, data: Batches) -> None:
    """Its rows cannot tell whether a large network has learned a function or their noise. So its
    residuals count only if a Gaussian process, which does not memorise, leaves about as much."""
    log_scale, (x, y) = model.likelihood.noise_parameter, data.samples_by_member()[0]
    if log_scale is None or model.weight_layout.size <= _FEW_WEIGHTS * y.numel():
        return
    pilot = Pilot(x, y.reshape(-1, log_scale.shape[1]).double())
    confirmed = pilot.fit(pilot.y)[1] * pilot.y.std(0, correction=0)
    if (log_scale[0].exp() < _CONFIRMED * confirmed).any():
        raise ValueError(
            "the network may have memorised these rows, so they cannot tell the noise: pass "
            "validation= with rows that it was not trained on, or give the likelihood its noise"
        )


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
