"""One update of all members, and the state from which training can go on."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _cuda_graph, _random
from pbnn_core.models.batches import Batch, Batches, TensorBatches
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.models.training import fused_mlp
from pbnn_core.models.training.trainer import Trainer

Objective = Callable[..., Mapping[str, Tensor]]
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"amsgrad": False, "maximize": False}


class Step:
    """One update. It has fixed shapes, keeps its state on the device and never waits for it.

    ``options`` are for the objective.
    """

    def __init__(
        self, model: PartialBayes, objective: Objective | None, seed: int, **options: Any
    ) -> None:
        self.model = model
        self.objective: Objective = objective or PartialBayes.loss_terms
        self.device = model.weight_layout.loc.device
        self.generator = _random.generator(_random.derive(seed, "weights"), self.device)
        self.options = options | {"generator": self.generator}
        self.names: list[str] = []
        is_known = objective is None or _cuda_graph.is_capturable(objective)
        is_plain = not (model.batched_network.recurrent or model.weight_layout.is_large)
        self.capturable = is_known and is_plain
        self.parameters = [p for p in model.parameters() if p.numel()] or list(model.parameters())
        fused = self.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(self.parameters, lr=0.0, fused=fused)

    def set_lr(self, lr: float) -> None:
        if self.device.type == "cuda":
            lr = float(np.float32(lr))  # as a graph holds it, so that eager steps are the same
        self.optimizer.param_groups[0]["lr"] = lr

    def __call__(self, batch: Batch) -> Tensor:
        """Gives the objective's terms before the update, ``[terms, members]``."""
        x, y, weights = batch
        for parameter in self.parameters:
            parameter.grad = None
        terms = self.objective(self.model, x, y, weights=weights, **self.options)
        shape = (self.model.members,)
        if not isinstance(terms, Mapping) or any(t.shape != shape for t in terms.values()):
            raise ValueError(f"objective must return a dict of tensors of shape {shape}")
        self.names[:] = terms
        values = torch.stack(list(terms.values()))
        if values.requires_grad or not isinstance(self.objective, fused_mlp.Objective):
            values.sum().backward()
        self._update()
        return values.detach()

    def _update(self) -> None:
        """For a small network ``Adam.step`` costs far more than its kernel, so a CPU calls that."""
        moving = [p for p in self.parameters if p.grad is not None]
        states = [self.optimizer.state.get(p) for p in moving]
        if self.device.type != "cpu" or not all(states):
            self.optimizer.step()
            return
        kinds = ("exp_avg", "exp_avg_sq", "step")
        first, second, steps = ([state[kind] for state in states if state] for kind in kinds)
        torch._foreach_add_(steps, 1)
        values, lr = [p.data for p in moving], self.optimizer.param_groups[0]["lr"]
        gradients: list[Any] = [p.grad for p in moving]
        torch._fused_adam_(values, gradients, first, second, [], steps, lr=lr, **_ADAM)

    def _streams(self) -> list[torch.Generator]:
        return [self.generator, *_random.global_generators(self.device)]

    def state(self) -> dict[str, Any]:
        return {
            "device": self.device.type,
            "adam": self.optimizer.state_dict()["state"],
            "streams": [stream.get_state() for stream in self._streams()],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["device"] != self.device.type:
            raise ValueError(f"state comes from {state['device']}; the model is on {self.device}")
        shapes = dict(enumerate(p.shape for p in self.parameters))
        if any(shapes.get(i) != adam["exp_avg"].shape for i, adam in state["adam"].items()):
            raise ValueError("state comes from a model with other sizes or another mask")
        groups = self.optimizer.state_dict()["param_groups"]
        adam = copy.deepcopy(state["adam"])
        self.optimizer.load_state_dict({"state": adam, "param_groups": groups})
        for stream, saved in zip(self._streams(), state["streams"], strict=True):
            stream.set_state(saved.cpu())


class Adam(Trainer):
    """Partial Bayes by Backprop, :eq:`update`; or plain descent, to the mode of a posterior."""

    def __init__(
        self,
        model: PartialBayes,
        data: Batches,
        objective: Objective | None,
        *,
        steps: int,
        lr: float,
        samples: int,
        seed: int,
    ) -> None:
        is_plain = not objective and isinstance(data, TensorBatches)
        if is_plain and fused_mlp.supports(model, data.example[0]):
            rows = cast(TensorBatches, data).batch_size
            objective = fused_mlp.Objective(model, rows, samples, data.per_member)
        options = {"per_member": True} if data.per_member else {}  # an objective need not know it
        step = Step(model, objective, seed, dataset_size=data.size, samples=samples, **options)
        self._step, self._lr, self.names = step, lr, step.names
        self._update = _cuda_graph.graphed(step, step.device, steps) if step.capturable else step

    def step(self, batch: Batch, number: int, factor: float) -> Tensor:
        self._step.set_lr(self._lr * factor)
        return self._update(batch)

    def state(self) -> dict[str, Any]:
        return self._step.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._step.restore(state)
