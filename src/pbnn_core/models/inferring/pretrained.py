"""Whether a network has been trained already, and for what."""

from typing import Any

import torch
from torch import Tensor

from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import choices

_LARGE = 10**6  # weights
_ROWS = 16  # whose outputs are looked at


def is_trained(model: Ensemble, data: Batches) -> bool:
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
    return is_in_eval_mode or layout.size > _LARGE or beats_a_constant(model, data)


def beats_a_constant(model: Ensemble, data: Batches) -> bool:
    """Clearly, in the squared error of the first member's predicted mean."""
    x, y = data.set_of(0)
    if data.probe.is_independent:
        x, y = inputs.take((x, y), slice(None, None, len(y) // 500 + 1))
    try:
        mean: Any = model[0].predict(x, use_means=True, seed=0).mean.double()
    except TypeError:  # the likelihood has no mean
        return False
    if model.likelihood.class_axis is not None:
        mean = mean.movedim(model.likelihood.class_axis, -1)
        y = y.reshape(*mean.shape[:-1], 1) == torch.arange(mean.shape[-1], device=y.device)
    if y.numel() != mean.numel():
        return False
    y = y.double().view(mean.shape)
    return bool((y - mean).square().sum() < 0.7 * (y - y.mean(0)).square().sum())


def read_outputs(model: Ensemble, data: Batches) -> None:
    """Infer a trained network's likelihood, which its outputs must suit."""
    is_unknown = "likelihood" in model.unsaid and "likelihood" not in model.inferred
    choices.infer_likelihood(model, data)
    y, likelihood = data.example[1], model.likelihood
    is_unclear = is_unknown and likelihood.is_gaussian and y.unique().tolist() == [0, 1]
    if not (is_unclear or likelihood.output_role == "logit"):
        return
    x, _ = data.some_rows(slice(_ROWS))
    f = torch.cat([*model.predict(x, use_means=True, seed=0).blocks()], 2).double()
    if is_unclear:
        is_one_hot = y.ndim == 2 and y.shape[1] > 1 and (y.sum(1) == 1).all()
        if is_one_hot or (f - 0.5).abs().max() < 1:
            raise ValueError(
                "y holds only 0 and 1. If the network gives logits, pass class numbers, or "
                "likelihood=BernoulliLikelihood(); if it gives values, GaussianLikelihood()"
            )
        choices.set_likelihood(model, "Bernoulli", {})
    elif (f - 0.5).abs().max() <= 0.5 and _are_probabilities(model, f):
        raise ValueError(
            "the network gives probabilities, but the likelihood needs logits: remove its last "
            "layer, or pass output=torch.log (torch.logit, after a sigmoid)"
        )


def _are_probabilities(model: Ensemble, f: Tensor) -> bool:
    """For outputs from 0 to 1. Logits that all lay there would call no row a 0."""
    if (axis := model.likelihood.class_axis) is None:
        return bool(f.min() < 0.2 and f.max() > 0.8)
    return bool(((f.sum(axis % (f.ndim - 2) + 2) - 1).abs() < 0.01).all())
