"""Where a chain may stand."""

from collections.abc import Callable

import torch
from torch import Tensor

from pbnn_core import _checks

_OUTSIDE = (ValueError, torch.linalg.LinAlgError)


def check_start(start: Tensor) -> None:
    if not isinstance(start, Tensor) or not start.is_floating_point():
        raise TypeError(f"start must be a floating-point tensor, got {start!r:.80}")
    _checks.finite("start", start)


def nan_outside_support(
    function: Callable[[Tensor], tuple[Tensor, ...]], x: Tensor, safe: Tensor
) -> tuple[Tensor, ...]:
    """``function(x)``, but NaN for the chains at which it raises, as torch's distributions do.

    One chain's error stops the call for all, so bisection finds it, with the others at ``safe``.
    Every call has all the chains in their order, since each may have a density of its own.
    """
    try:
        return function(x)
    except _OUTSIDE:  # an error at `safe` has another cause, and is raised
        results = tuple(result * torch.nan for result in function(safe))
    pending = [(0, len(x))]
    while pending:
        first, last = pending.pop()
        try:
            found = function(torch.cat([safe[:first], x[first:last], safe[last:]]))
            for result, values in zip(results, found, strict=True):
                result[first:last] = values[first:last]
        except _OUTSIDE:
            if (middle := (first + last) // 2) > first:
                pending += [(first, middle), (middle, last)]
    return results
