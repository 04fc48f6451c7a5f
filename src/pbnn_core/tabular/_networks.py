"""Running an estimator's model on encoded rows."""

import torch
from torch import Tensor

from pbnn_core.models._batched import jacobian
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.posteriors import Laplace, linearised


@torch.no_grad()
def outputs(model: PartialBayes, x: Tensor, samples: int, seed: int) -> Tensor:
    """``[samples, members, N, C]``; but one sample, at the modes, for a Laplace posterior."""
    if isinstance(model.weight_posterior, Laplace):
        return model.outputs(x, model.weight_layout.loc[None], training=False)
    return torch.cat(list(model.predict(x, samples, seed=seed).blocks()), 2)


def has_laplace(model: PartialBayes) -> bool:
    return isinstance(model.weight_posterior, Laplace) and any(model.bayesian_counts)


def variances(model: PartialBayes, x: Tensor, directions: jacobian.Directions) -> Tensor:
    """Of the outputs along D directions, under the Laplace posterior: ``[1, members, N, D]``."""
    roots = model.weight_posterior.roots()  # type: ignore[operator]
    return linearised.variances(model.batched_network, model.weight_layout, x, roots, directions)


def changes(
    model: PartialBayes, x: Tensor, directions: jacobian.Directions, deviations: Tensor
) -> Tensor:
    """Along the same, ``[samples, members, N, D]``, if the weights move by ``[samples, K]``."""
    layout = model.weight_layout
    chunks = jacobian.by_chunk(model.batched_network, layout, x, directions=directions)
    return torch.cat([linearised.change(layout, J, deviations) for _, _, J in chunks], 2)
