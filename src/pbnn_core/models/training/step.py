"""One step of gradient descent, for all members at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _cuda_graph, _random
from pbnn_core.models.batches import Batch
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.training.by_hand import ByHand
from pbnn_core.models.training.trainer import Terms

Objective = Callable[..., Mapping[str, Tensor]]


class Step:
    """It has fixed shapes, and never waits for the device. ``options`` are for the objective."""

    def __init__(
        self, model: Ensemble, objective: Objective, optimizer: Any, seed: int, **options: Any
    ) -> None:
        self.model, self.objective, self.optimizer = model, objective, optimizer
        self.device = model.weight_layout.loc.device
        self.generator = _random.generator(_random.derive(seed, "weights"), self.device)
        self.options = options | {"generator": self.generator}
        self.parameters = list(model.parameters())

    def __call__(self, batch: Batch) -> Terms:
        x, y, weights = batch
        for parameter in self.parameters:
            parameter.grad = None
        terms = self.objective(self.model, x, y, weights=weights, **self.options)
        shape = (self.model.members,)
        if not isinstance(terms, Mapping) or any(t.shape != shape for t in terms.values()):
            raise ValueError(f"objective must return a dict of tensors of shape {shape}")
        if not isinstance(self.objective, ByHand) or not self.objective.knows_penalties:
            torch.stack(list(terms.values())).sum().backward()
        self.optimizer.step()
        return {name: term.detach() for name, term in terms.items()}

    def replayed(self, calls: int) -> Callable[[Batch], Terms]:
        """As a CUDA graph, where that can be done."""
        is_plain = not (self.model.batched_network.recurrent or self.model.weight_layout.is_large)
        return _cuda_graph.graphed(self, self.device, calls) if is_plain else self
