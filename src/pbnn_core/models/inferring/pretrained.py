"""Whether a network has been trained already."""

from typing import Any

import torch

from pbnn_core.models._batched import inputs
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble

_LARGE = 10**6  # weights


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
