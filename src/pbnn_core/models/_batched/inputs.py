"""A network's inputs: a tensor, a tuple of arguments or a dict of keyword arguments.

They may be nested, and hold constants such as numbers, text and ``None``.
"""

import dataclasses
import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from pbnn_core import _checks

Inputs = Any

_LABELS, _OTHER_TARGETS = ("labels", "label"), ("targets", "target", "y")
_HUGGING_FACE = {"input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features"}
_ADVICE: dict[Any, str] = {
    PackedSequence: "pass the padded sequences and their lengths, and pack them in forward",
    DataLoader: "only fit, condition and predict take one; here, pass all rows at once",
    Dataset: "put it in a DataLoader",
    Iterable: "pass its tensors as a tuple or a dict, or give batches by a DataLoader",
    object: "pass its tensors as a tuple or a dict, and rebuild it in forward",
}


def apply(function: Callable[[Any], Any], x: Inputs) -> Inputs:
    if isinstance(x, Tensor | PackedSequence):
        return function(x)
    if x is None or isinstance(x, str | Number):
        return x
    if isinstance(x, Mapping):
        return {key: apply(function, part) for key, part in x.items()}
    if isinstance(x, tuple | list):
        parts = [apply(function, part) for part in x]
        return getattr(x, "_make", tuple if isinstance(x, tuple) else list)(parts)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        fields = {each.name: getattr(x, each.name) for each in dataclasses.fields(x) if each.init}
        return dataclasses.replace(x, **apply(function, fields))
    return function(x)


def leaves(x: Inputs) -> list[Any]:
    found: list[Any] = []
    apply(found.append, x)
    return found


def rebuilt(x: Inputs, parts: Iterable[Any]) -> Inputs:
    """``x`` with other leaves."""
    remaining = iter(parts)
    return apply(lambda _: next(remaining), x)


def as_tensor(name: str, value: Any, like: Tensor, floats: Sequence[torch.dtype] = ()) -> Tensor:
    """On the device of ``like``. A float takes its dtype too; or the first of ``floats``, if it
    has none of those. Integers stay integers."""
    if hasattr(value, "to_numpy"):  # pandas
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if not isinstance(value, Tensor):
        advice = next(text for kind, text in _ADVICE.items() if isinstance(value, kind))
        raise TypeError(
            f"{name} must consist of tensors or numeric NumPy arrays, got {type(value).__name__}"
            + (f"; {advice}" if name == "x" and not isinstance(value, np.ndarray) else "")
        )
    if value.is_nested:
        raise TypeError(f"{name} must not be a nested tensor; pad it, and pass a mask or lengths")
    is_cast = value.is_floating_point() and value.dtype not in floats
    return value.to(like.device, (*floats, like.dtype)[0] if is_cast else None)


def as_targets(y: Any, like: Tensor) -> Tensor:
    """On the device of ``like``. Only the likelihood knows what rounding they can bear."""
    return as_tensor("y", y, like, (torch.float64, torch.float32, torch.float16, torch.bfloat16))


def need_gradient(x: Inputs) -> bool:
    return torch.is_grad_enabled() and any(getattr(p, "requires_grad", False) for p in leaves(x))


def is_sparse(part: Tensor) -> bool:
    return part.layout != torch.strided


def shapes(x: Inputs) -> list[tuple[int, ...]]:
    return [tuple(part.shape) for part in leaves(x)]


def take(x: Inputs, index: Any) -> Inputs:
    return apply(lambda part: part[index], x)


def cycle(x: Inputs, count: int) -> Inputs:
    """Repeat the first axis until it has ``count`` entries."""
    return apply(lambda part: part.expand(count // len(part), *part.shape).flatten(0, 1), x)


def check_members(name: str, x: Inputs, members: int) -> None:
    for part in leaves(x):
        if part.ndim < 2 or len(part) != members:
            raise ValueError(
                f"with per_member=True, {name} must have shape [{members}, N, ...], one data set "
                f"for each member; got {tuple(part.shape)}"
            )


def checksum(part: Tensor) -> int:
    if is_sparse(part):
        part = part.detach().to_sparse_coo().coalesce()
        return checksum(part.indices()) ^ checksum(part.values())
    if part.is_meta:
        return 0
    return zlib.crc32(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)


def check_finite(x: Inputs) -> None:
    for part in leaves(x):
        _checks.finite("x", part.to_sparse_coo().coalesce().values() if is_sparse(part) else part)


class Signature:
    """Matches a batch, as it comes, to the arguments of a network."""

    def __init__(self, network: nn.Module) -> None:
        inner = inspect.unwrap(network.forward)  # torch.compile wraps a module, or its __call__
        network = inner if isinstance(inner, nn.Module) else getattr(inner, "__self__", network)
        try:
            every = list(inspect.signature(network.forward).parameters.values())
        except ValueError:  # a TorchScript module has none
            every = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
        named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._names = frozenset(each.name for each in named)
        self._required = sum(each.default is each.empty for each in named)
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in every)

    def call(self, module: nn.Module, x: Inputs) -> Any:
        if isinstance(x, dict) and (self._takes_any or not self._names.isdisjoint(x)):
            return module(**x)
        return module(*x) if isinstance(x, tuple | list) else module(x)

    def _target_keys(self, x: Mapping[str, Any]) -> list[str]:
        others = [key for key in _OTHER_TARGETS if not self._takes_any and key not in self._names]
        return [key for key in (*_LABELS, *others) if key in x]

    def without_targets(self, x: Inputs) -> Inputs:
        """A network that names the labels gets them, but one from Hugging Face would only compute
        a loss of its own from them."""
        if not isinstance(x, Mapping):
            return x
        wanted = self._names if _HUGGING_FACE.isdisjoint(x) else frozenset()
        dropped = [key for key in self._target_keys(x) if key not in wanted]
        return {key: part for key, part in x.items() if key not in dropped}

    def targets(self, x: Inputs, y: Any) -> Any:
        """``y`` if it is given, and otherwise the targets in ``x``."""
        if y is not None or not isinstance(x, Mapping):
            return y
        if not (keys := self._target_keys(x)):
            raise ValueError(
                f"there are no targets: pass y, or put them in x as 'labels'; it has {list(x)}"
            )
        return x[keys[0]]

    def inputs_and_targets(self, batch: Any) -> tuple[Inputs, Any]:
        """Of a DataLoader's batch for training."""
        if isinstance(batch, Mapping):
            return batch, self.targets(batch, None)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise TypeError(
                "the DataLoader must give (x, y), (x1, x2, ..., y) or a dict with 'labels', got "
                f"{type(batch).__name__}; a collate_fn can turn it into one of those"
            )
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]

    def inputs(self, batch: Any) -> Inputs:
        """Of one for prediction. It ends in targets, unless the network needs all of its items."""
        if not isinstance(batch, tuple | list):
            return batch
        if len(batch) == 1:
            return batch[0]
        is_all_needed = len(batch) <= self._required and isinstance(batch[0], Tensor)
        return batch if is_all_needed else self.inputs_and_targets(batch)[0]
