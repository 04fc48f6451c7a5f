"""Finding hooks, which a fast route would skip."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module
from torch.overrides import TorchFunctionMode


def _registry(register: Callable[..., Any]) -> Mapping[int, Any]:
    """Where ``register`` keeps its hooks, as the handle of one more tells."""
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


_GLOBAL = (
    _registry(module.register_module_forward_pre_hook),
    _registry(module.register_module_forward_hook),
)
_IDENTITY, _LEAF = nn.Identity(), torch.zeros((), requires_grad=True)
_READS_GRAD_FN = inspect.getattr_static(Tensor, "grad_fn").__get__


def are_global() -> bool:
    """Under a backward hook, any layer returns a new tensor."""
    return any(_GLOBAL) or _IDENTITY(_LEAF) is not _LEAF


def of_tensor(tensor: Tensor) -> list[Any]:
    return list(_registry(tensor.register_hook).values())


def on_parameters(model: nn.Module) -> bool:
    moving = (p for p in model.parameters() if p.requires_grad)
    return any(of_tensor(p) or _registry(p.register_post_accumulate_grad_hook) for p in moving)


def on_layer(layer: nn.Module) -> bool:
    """Whether it holds any function: a hook, or a ``forward`` of its own."""
    tables = [vars(layer), *(each for each in vars(layer).values() if isinstance(each, dict))]
    held = (value for table in tables for value in table.values())
    return any(callable(value) and not isinstance(value, nn.Module) for value in held)


class Watch(TorchFunctionMode):
    """Notes whether the code inside it hooks into the backward pass, as a layer's hook does."""

    has_seen = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen |= call in (Tensor.register_hook, Tensor.retain_grad, _READS_GRAD_FN)
        return call(*args, **kwargs or {})
