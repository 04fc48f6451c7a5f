"""Partial Bayes by Backprop, :eq:`update`; or plain descent, to the mode of a posterior."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pbnn_core import _cuda_graph, _random
from pbnn_core.models.batches import Batch, Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.training import by_hand
from pbnn_core.models.training.step import Objective, Step
from pbnn_core.models.training.trainer import Terms, Trainer, check_sizes, set_streams


class Adam(Trainer):
    def __init__(
        self,
        model: Ensemble,
        data: Batches,
        objective: Objective | None,
        *,
        steps: int,
        lr: float,
        samples: int,
        seed: int,
    ) -> None:
        self.lr, self.device = lr, model.weight_layout.loc.device
        self.parameters = [p for p in model.parameters() if p.numel()] or list(model.parameters())
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(self.parameters, lr=0.0, fused=fused)
        options = {"dataset_size": data.size, "samples": samples}
        options |= {"per_member": True} if data.per_member else {}  # an objective need not know it
        loss: Objective = objective or Ensemble.loss_terms
        if loss is Ensemble.loss_terms and by_hand.serves(model, data):
            loss = by_hand.ByHand(model, data, samples)
        step = Step(model, loss, self.optimizer, seed, **options)
        is_known = objective in (None, Ensemble.loss_terms) or _cuda_graph.is_capturable(objective)
        self.update = step.replayed(steps) if is_known else step
        self.streams = [step.generator, *_random.global_generators(self.device)]

    def step(self, batch: Batch, number: int, factor: float) -> Terms:
        lr = self.lr * factor
        # A graph holds the rate in float32, and eager steps must be the same.
        self.optimizer.param_groups[0]["lr"] = (
            float(np.float32(lr)) if self.device.type == "cuda" else lr
        )
        return self.update(batch)

    def state(self) -> dict[str, Any]:
        return {
            "device": self.device.type,
            "adam": self.optimizer.state_dict()["state"],
            "streams": [stream.get_state() for stream in self.streams],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["device"] != self.device.type:
            raise ValueError(f"state comes from {state['device']}; the model is on {self.device}")
        adam = copy.deepcopy(state["adam"])
        own = [parameter for i, parameter in enumerate(self.parameters) if i in adam]
        check_sizes(own, [adam[i]["exp_avg"] for i in sorted(adam)])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": adam})
        set_streams(self.streams, state["streams"])
