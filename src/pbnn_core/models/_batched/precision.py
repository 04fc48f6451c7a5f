"""Networks in half precision, whose means, stds and losses stay in single precision."""

from collections.abc import Callable

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
_GRADIENT_TOTAL = 256.0  # far from both ends of float16's range


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def never_to_half(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For ``Module._apply``. In bfloat16, a log std of -5 cannot take a step of 0.01."""

    def careful(tensor: Tensor) -> Tensor:
        moved = convert(tensor)
        return tensor.to(moved.device, torch.float32) if moved.dtype in HALF else moved

    return careful


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


class GradientScale:
    """The gradient of a sum over many rows exceeds float16's largest number, 65,504. So it crosses
    the network multiplied by a power of two, which changes no digit."""

    def __init__(self) -> None:
        self._factor: Tensor | float = 1.0

    def applied_at(self, output: Tensor) -> Tensor:
        def scale(gradient: Tensor) -> Tensor:
            largest = gradient.detach().abs().flatten(2).sum(2).max()
            self._factor = (_GRADIENT_TOTAL / largest).log2().floor().clamp(-100, 100).exp2()
            return gradient * self._factor

        return _hooked(output, scale)

    def undone_at(self, source: Tensor) -> Tensor:
        return _hooked(source, lambda gradient: gradient / self._factor)


def _hooked(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    """A view, so that the hook does not see the gradient of the tensor's other uses."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(hook)
    return tensor
