"""Finding the posterior of a model whose weights are trained already."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core.models import _choices
from pbnn_core.models.batches import Batch, Batches, LoaderBatches, TensorBatches
from pbnn_core.models.likelihoods import GaussianLikelihood
from pbnn_core.models.likelihoods.base import widened
from pbnn_core.models.likelihoods.members import curvature
from pbnn_core.models.posteriors import Laplace, MeanField
from pbnn_core.models.posteriors.conditioned import Conditioned
from pbnn_core.models.priors import GaussianPrior, SparseInputs
from pbnn_core.models.selection import importance
from pbnn_core.models.training import calibration, held_out, scales
from pbnn_core.models.training.held_out import HeldOut

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

_GUIDED_WEIGHTS = 2000  # the most for which a Laplace posterior guides the sampler
_NOISE_ROUNDS = 4
_FEW_CLASSES = 3  # with more, one random direction a row stands for their Fisher information
_SHRINK, _MOST_SHRINKS = 0.2, 5  # of a posterior's variance, while it harms the held-out rows
_HARM = 0.005  # nats a row


def check_options(model: "PartialBayes") -> None:
    """Of a new model."""
    posterior, layout = model.weight_posterior, model.weight_layout
    if not isinstance(posterior, Conditioned):
        if model.needs_conditioning and (model.inference != "auto" or model.needs_kl):
            option = "select='importance'" if model.selects_by_importance else "rescale_prior"
            raise ValueError(f"{option} needs inference='laplace' or 'mcmc'")
        return
    if "kl" not in model.unsaid:
        raise ValueError("inference='laplace' and 'mcmc' have no KL; leave out kl=")
    if model.prior.dimension is not None and layout.train_points and not model.weight_decay:
        raise ValueError("a prior over a vector cannot serve the points too; give weight_decay=")
    posterior.check(model)


def choose(model: "PartialBayes", data: Batches) -> None:
    """For a model that is conditioned without a fit, and so is taken to be trained."""
    if model.inference in _choices.INFERRING:
        _choices.infer_likelihood(model, data)
    data.checked()
    if model.inference == "auto" and not model.needs_kl:
        if type(model.weight_posterior) is MeanField:
            _choices.set_family(model, "laplace", count=_choices.laplace_count(model))
        model.inferred.setdefault("was_trained", True)


def check(model: "PartialBayes", data: Batches, *, needs_every_row: bool = True) -> Conditioned:
    """All that can be refused before any work."""
    posterior = model.weight_posterior
    if not isinstance(posterior, Conditioned):
        raise ValueError("condition needs a model with inference='laplace' or 'mcmc'; use fit")
    if needs_every_row and isinstance(data, LoaderBatches) and data.loader.drop_last:
        raise ValueError("the posterior needs every row, so the DataLoader must not drop_last")
    posterior.check(model)
    if isinstance(posterior, Laplace) or model.selects_by_importance:
        output = data.first_output.double()
        curvature(model.likelihood, output, data.example[1][: output.shape[2]])
    return posterior


@torch.no_grad()
def condition(
    model: "PartialBayes", data: Batches, seed: int, progress: bool, **options: Any
) -> dict[str, Tensor]:
    """On all rows. A prior or a noise that is still unknown is inferred from the same rows."""
    posterior, layout = check(model, data), model.weight_layout
    with _random.seeded(_random.derive(seed, "condition"), layout.loc.device):
        _choose_by_importance(model, data, seed, progress)
        if model.infers_noise and model.inferred.get("method") not in ("sampling", "held out"):
            _noise_from_training_rows(model, data, seed)
        if not any(layout.counts):
            return {}
        if isinstance(posterior, Laplace):
            options.setdefault("tune_prior", model.infers_prior)
            found = posterior.condition(model, data, seed, progress, **options)
            _keep_prior(model, found["prior_std"])
            return found
        tunes = model.infers_prior and model.inferred.get("method") != "sampling"
        is_guided = not options.keys() & {"adapt_mass", "step_size", "force"}
        if (tunes or is_guided) and (rough := _rough_laplace(model, data, seed, tunes)):
            options["guide"] = rough[0].roots() if is_guided else None
        return posterior.condition(model, data, seed, progress, **options)


@torch.no_grad()
def conclude(
    model: "PartialBayes", data: Batches, held: HeldOut, seed: int, progress: bool, *, laplace: bool
) -> dict[str, Tensor]:
    """After training on ``data``: calibrate on the held-out rows; and with ``laplace``, find that
    posterior, and calibrate again."""
    likelihood, posterior = model.likelihood, model.weight_posterior
    draws = 0 if isinstance(posterior, Conditioned) else calibration.DRAWS
    model.inferred["held_out"] = round(float(held.rows.sum()))
    if isinstance(likelihood, calibration.CalibratesItself):
        likelihood.calibrate(model, held, with_laplace=False)
    else:
        plain = calibration.best(model, held, draws)
        plain.apply(model)
    found = {}
    if laplace and isinstance(posterior, Laplace) and any(posterior.counts):
        with _random.seeded(_random.derive(seed, "condition"), posterior.member.device):
            _choose_by_importance(model, data, seed, progress)
            found["prior_std"] = _laplace_on_a_sample(
                model, posterior, data, seed, model.infers_prior
            )
        if isinstance(likelihood, calibration.CalibratesItself):
            likelihood.calibrate(model, held, with_laplace=True)
        else:
            _calibrate_with_laplace(model, posterior, held, plain.scores)
    if isinstance(likelihood, scales.LOCATIONS) and likelihood.log_scale is not None:
        # An estimate from few rows is uncertain itself, and the same rows chose when to stop.
        margin = 1.5 / held.rows.clamp_min(1)
        likelihood.log_scale.add_(margin[held.team, None].to(likelihood.log_scale))
    return found


def _calibrate_with_laplace(
    model: "PartialBayes", posterior: Laplace, held: HeldOut, without: Tensor
) -> None:
    """Rows like the training rows would often choose no posterior at all. So an inferred prior is
    narrowed only for as long as they are clearly the worse for it."""
    for attempt in range(_MOST_SHRINKS + 1):
        found = calibration.best(model, held, calibration.DRAWS)
        harms = found.scores < without - _HARM - 1 / held.rows.clamp_min(1)
        if not (model.infers_prior and harms.any()) or attempt == _MOST_SHRINKS:
            break
        factors = torch.where(harms, _SHRINK**0.5, 1)[held.team].to(posterior.deviations)
        posterior.deviations = posterior.deviations * factors[posterior.member, None]
    model.inferred["laplace_temperature"] = float(found.apply(model).mean())


def _choose_by_importance(model: "PartialBayes", data: Batches, seed: int, progress: bool) -> None:
    layout = model.weight_layout
    if model.selects_by_importance and any(layout.counts):
        masks, probabilities = importance.choose(model, data, seed, progress)
        layout.pack(layout.dense() | {"mask": masks})
        if model.rescale_prior:
            inclusion = layout.gather(layout.join(probabilities)).to(layout.loc)
            model.weight_posterior.inclusion = inclusion


def _keep_prior(model: "PartialBayes", stds: Tensor) -> None:
    if "prior" in model.unsaid:
        model.inferred["prior_std"] = std = float(stds.log().mean().exp())
        model.prior.std = std  # type: ignore[assignment]


def _sample(data: Batches, seed: int) -> tuple[list[Batch], float]:
    """Batches of a few thousand rows, and how many rows of the data each of those stands for."""
    if isinstance(data, TensorBatches):
        if data.size <= held_out.MOST_ROWS or not data.probe.is_independent:
            return [(data.x, data.y, data.weights)], 1
        order = torch.randperm(data.size, generator=_random.generator(seed))
        some = order[: held_out.MOST_ROWS].to(data.y.device)
        return [data.take(some)], data.size / len(some)
    batches, rows = [], 0
    for batch in data.one_pass():
        batches.append(batch)
        if (rows := rows + len(batch[1])) >= held_out.MOST_ROWS:
            break
    return batches, data.size / rows


def _laplace_on_a_sample(
    model: "PartialBayes", posterior: Laplace, data: Batches, seed: int, tunes: bool
) -> Tensor:
    """Gives each member's prior std."""
    likelihood, directions, widths = model.likelihood, None, None
    if isinstance(likelihood, calibration.CalibratesItself):
        directions = likelihood.directions
    elif data.has_one_label and data.first_output.shape[3] > _FEW_CLASSES:
        stream = _random.generator(seed, posterior.member.device)
        directions = functools.partial(random_direction, generator=stream)
    if isinstance(model.prior, SparseInputs):
        widths = model.prior.widths(model.weight_layout)
    batches, factor = _sample(data, seed)
    curvatures = posterior.curvatures(model, batches, data, False, directions)
    curvatures = [curvature.mul_(factor) for curvature in curvatures]
    stds = posterior.invert(model, curvatures, tune_prior=tunes and widths is None, widths=widths)
    if tunes:
        _keep_prior(model, stds)
    return stds


def random_direction(logits: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """One direction for any number of classes. Its outer product is diag(p) - p p' on average."""
    probs = widened(logits).softmax(-1)
    signs = 2 * torch.empty_like(probs).bernoulli_(0.5, generator=generator) - 1
    direction = probs.sqrt() * signs
    yield direction - probs * direction.sum(-1, keepdim=True)


def _rough_laplace(
    model: "PartialBayes", data: Batches, seed: int, tunes: bool
) -> tuple[Laplace, Tensor] | None:
    """Beside the model's own posterior, and with its prior stds; if there can be one."""
    own: Any = model.weight_posterior
    if isinstance(model.prior, GaussianPrior) and 0 < max(own.counts) <= _GUIDED_WEIGHTS:
        rough = Laplace(own.counts, own.inclusion)
        rough.inclusion = own.inclusion
        with contextlib.suppress(ValueError):  # the likelihood's curvature is not known
            return rough, _laplace_on_a_sample(model, rough, data, seed, tunes)
    return None


def _noise_from_training_rows(model: "PartialBayes", data: Batches, seed: int) -> None:
    """The residuals' own noise is too small. For Gaussian noise, each weight that they have pinned
    down has used up one of them, and that number depends on the noise in turn."""
    members, likelihood = model.members, model.likelihood
    batches, factor = _sample(data, seed)
    parts = [held_out.whole(*batch, members, data.per_member) for batch in batches]
    rows = HeldOut(parts, torch.arange(members), seed)
    scales.start_noise(model, data)
    calibration.Calibration(model, rows, rows.outputs(model)).apply(model)
    if not isinstance(likelihood, GaussianLikelihood) or likelihood.log_scale is None:
        return
    residual = likelihood.log_scale.clone()
    targets = (factor * rows.rows * data.first_output.shape[3:].numel()).to(residual)
    for _ in range(_NOISE_ROUNDS if targets.min() < 50 * max(model.bayesian_counts) else 0):
        if rough := _rough_laplace(model, data, seed, model.infers_prior):
            left = (1 - rough[0].determined(rough[1]) / targets).clamp_min(0.1 / targets)
            likelihood.log_scale.copy_(residual - left.log()[:, None] / 2)
