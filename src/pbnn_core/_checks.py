"""Argument checks. Each message names the argument, what came and what was expected."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch


def count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def _real(value: Any) -> float:
    """The value as a float, or NaN (which fails every comparison) if it is not a number."""
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.item()
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    number = _real(value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        kind = "non-negative" if or_zero else "positive"
        raise ValueError(f"{name} must be a finite {kind} number, got {value!r}")
    return number


def share(name: str, value: Any, *, ends: bool = True) -> float:
    number = _real(value)
    if not (0 < number < 1 or (ends and number in (0, 1))):
        strictly = "" if ends else "strictly "
        raise ValueError(f"{name} must lie {strictly}between 0 and 1, got {value!r}")
    return number


def one_of(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def returned(name: str, value: Any, shape: tuple[int, ...], advice: str = "") -> torch.Tensor:
    """``value``, which the user's function ``name`` gave, if it is a tensor of this shape."""
    if not isinstance(value, torch.Tensor) or value.shape != shape:
        got = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise ValueError(f"{name} must return a tensor of shape {tuple(shape)}, got {got}{advice}")
    return value


def finite(name: str, values: torch.Tensor) -> None:
    """Waits for the device, so it belongs outside a training step."""
    if not values.is_floating_point() or values.is_meta or values.sum().isfinite():  # with no copy
        return
    if not values.isfinite().all():
        row = int(torch.atleast_1d(~values.isfinite()).nonzero()[0, 0])
        raise ValueError(f"{name} must be finite, but row {row} holds a NaN or an infinity")
