"""Choosing how a model is trained, from what its maker left unsaid and the size of the problem.

- ``"as given"``: Adam on all rows. There is nothing to infer, or the paper's method was named.
- ``"sampling"``: for small problems. See ``langevin.py``.
- ``"held out"``: for the rest. Held-out rows stop the training, and then set the noise.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pbnn_core.models import _choices
from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batches, TensorBatches
from pbnn_core.models.likelihoods import CategoricalLikelihood, GaussianLikelihood
from pbnn_core.models.priors import GaussianPrior, SparseInputs
from pbnn_core.models.training import scales

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

SAMPLED_ROWS = 2500
# A step of the sampler takes all rows: these bound rows times weights, and times activations.
_SAMPLED_PRODUCTS, _SAMPLED_ACTIVATIONS = 2**24, 2**20
# Beyond these, a Laplace posterior is too slow to be chosen unasked.
_AFFORDABLE_OUTPUTS, _AFFORDABLE_WEIGHTS = 100, 3000
_LARGE = 10**6  # weights


def choose(
    model: "PartialBayes", data: Batches, *, has_objective: bool, optimises: bool, has_steps: bool
) -> tuple[str, Batches]:
    """The method, and the checked data for it. The model gets its likelihood, units and family.

    ``optimises`` says that the call has an option that the sampler could not respect.
    """
    is_auto = model.inference == "auto"
    if model.inference not in _choices.INFERRING or has_objective and not is_auto:
        return "as given", data.checked()
    _choices.infer_likelihood(model, data)
    data.checked()
    is_variational = is_auto and (has_objective or model.needs_kl)
    if is_variational:
        _choices.set_family(model, "mean_field")
    is_exact = model.is_specified and (has_steps or is_linear(model))
    if has_objective and not model.infers_noise:
        return "as given", data
    if model.is_specified and (is_variational or not is_auto):
        return "as given", data
    data = data.in_memory()
    infer_units(model, data)
    if "prior" in model.unsaid:
        model.prior = GaussianPrior()
    if not (is_variational or optimises) and _suits_sampling(model, data):
        _choices.set_family(model, "mcmc", count=model.weight_layout.size_of(model.eligible))
        method = "sampling"
    else:
        if is_auto and not is_variational:
            choose_family(model, data)
        method = "as given" if is_exact else "held out"
    model.inferred["method"] = method
    return method, data


def infer_units(model: "PartialBayes", data: Batches) -> None:
    """Never for a network that came trained; and again only if it is of no use for these data. A
    prior and a noise that are both given, or a prior on particular inputs, speak of the data as
    they are."""
    layout, record = model.weight_layout, model.inferred
    if "centre" not in layout.units:  # an earlier fit's temperature is no unit
        layout.set_units({name: t for name, t in layout.units.items() if name != "unit"})
    is_first = "was_trained" not in record
    if is_first:
        record["was_trained"] = _is_trained(model, data)
    is_as_given = model.is_specified or isinstance(model.prior, SparseInputs)
    if not (is_as_given or record["was_trained"]):
        if is_first or "method" in record and not _beats_a_constant(model, data):
            scales.infer_units(model, data, may_skew="likelihood" in model.unsaid)
        name, options = record.get("likelihood", ("", {}))
        if name in ("Gaussian", "skewed"):
            _choices.set_likelihood(
                model, "skewed" if "bend" in layout.units else "Gaussian", options
            )
    scales.start_noise(model, data)


def choose_family(model: "PartialBayes", data: Batches) -> None:
    """A Laplace posterior, where that is affordable."""
    layout, count, output = model.weight_layout, _choices.laplace_count(model), data.first_output
    is_affordable = (
        data.probe.is_independent and (count or max(layout.counts)) <= _AFFORDABLE_WEIGHTS
    )
    is_affordable &= data.has_one_label or output.shape[3:].numel() <= _AFFORDABLE_OUTPUTS
    if is_affordable or model.needs_conditioning:
        _choices.set_family(model, "laplace", count=count)
    else:
        _choices.set_family(model, "mean_field")


def is_linear(model: "PartialBayes") -> bool:
    """With Gaussian noise, so that the Laplace posterior is exact."""
    module = model.batched_network.template.module
    layers = list(module) if type(module) is nn.Sequential else [module]
    is_gaussian = type(model.likelihood) is GaussianLikelihood
    return is_gaussian and [type(layer) for layer in layers] == [nn.Linear]


def _suits_sampling(model: "PartialBayes", data: Batches) -> bool:
    layout, earlier = model.weight_layout, model.inferred.get("method")
    layers = model.batched_network.template.module.modules()
    is_plain = not any(isinstance(layer, nn.Dropout) and layer.training for layer in layers)
    is_plain &= not (layout.hooks or model.weight_decay or model.needs_conditioning)
    is_plain &= all(part.is_floating_point() for part in layout.held("stateful").values())
    is_plain &= layout.floats in ((torch.float32,), (torch.float64,))
    is_whole = set(layout.counts) == {layout.size} or "subset" in model.unsaid
    is_whole &= model.eligible == layout.packed and isinstance(model.prior, GaussianPrior)
    if not (is_plain and is_whole and isinstance(data, TensorBatches)):
        return False
    if model.inference == "laplace" or model.inferred["was_trained"]:
        return False
    if earlier or model.inference == "mcmc":
        return earlier in (None, "sampling")
    return (
        data.size <= SAMPLED_ROWS
        and data.size * layout.size <= _SAMPLED_PRODUCTS
        and data.probe.rows * data.probe.width <= _SAMPLED_ACTIVATIONS
        and not (model.is_specified and is_linear(model))
    )


def _is_trained(model: "PartialBayes", data: Batches) -> bool:
    layout = model.weight_layout
    if not layout.train_points or layout.frozen or layout.center is not None:
        return True
    buffers = layout.held("stateful").items()
    if any(name.endswith("num_batches_tracked") and count.any() for name, count in buffers):
        return True
    matrices = [each for each in layout.split(layout.loc.detach()).values() if each.ndim > 2]
    # PyTorch starts linear and convolutional layers within this bound, and training leaves it.
    if all(each.abs().max() <= 1.001 * each.shape[2:].numel() ** -0.5 for each in matrices):
        return False
    is_in_eval_mode = not model.batched_network.template.module.training
    return is_in_eval_mode or layout.size > _LARGE or _beats_a_constant(model, data)


def _beats_a_constant(model: "PartialBayes", data: Batches) -> bool:
    """Clearly, in the squared error of the first member's predicted mean."""
    x, y = data.set_of(0)
    if data.probe.is_independent:
        x, y = inputs.take((x, y), slice(None, None, len(y) // 500 + 1))
    try:
        mean: Any = model[0].predict(x, use_means=True, seed=0).mean.double()
    except TypeError:  # the likelihood has no mean
        return False
    if isinstance(model.likelihood, CategoricalLikelihood):
        mean = mean.movedim(model.likelihood.class_axis, -1)
        y = y.reshape(*mean.shape[:-1], 1) == torch.arange(mean.shape[-1], device=y.device)
    if y.numel() != mean.numel():
        return False
    y = y.double().view(mean.shape)
    return bool((y - mean).square().sum() < 0.7 * (y - y.mean(0)).square().sum())
