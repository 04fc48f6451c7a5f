"""Whether a distribution's support moves with its parameters.

If it does, the gradient of an expectation has a term for the mass that crosses the support's edge,
and a score-function estimator misses it.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions import constraints

from pbnn_core.estimators._discrete import unwrapped


def support_of(distribution: Any) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):  # it need not declare one
        return distribution.support


def support_moves(distribution: Any, sample: Tensor) -> bool:
    """Whether an edge of the support wants a gradient. ``sample`` gives the dtype and device."""
    sample = sample.to(torch.promote_types(sample.dtype, torch.float32))
    base, transforms = _base_and_transforms(distribution)
    support = support_of(base)
    edges = _edges(support, sample)
    if any(edge.requires_grad and edge.isfinite().any() for edge in edges):
        return True
    if not transforms:
        return False
    if isinstance(base, D.Dirichlet) or (support is not None and support.is_discrete):
        edges.append(sample.new_tensor(0.5))  # a support with no volume is all edge
    shape = base.batch_shape + base.event_shape
    for transform in transforms:
        images = [_image(edge + sample.new_zeros(shape), transform) for edge in edges]
        edges = [each for each in images if each is not None] + _edges(transform.codomain, sample)
        if any(edge.requires_grad for edge in edges):
            return True
        shape = transform.forward_shape(shape)
    return False


def _base_and_transforms(distribution: Any) -> tuple[Any, list[D.Transform]]:
    """A subclass that declares its own support, as ``Gumbel`` does, is taken at its word."""
    base = unwrapped(distribution)
    if isinstance(base, D.MixtureSameFamily):
        return _base_and_transforms(base.component_distribution)
    if getattr(type(base), "support", None) is not D.TransformedDistribution.support:
        return base, []
    inner, transforms = _base_and_transforms(base.base_dist)
    parts = [part for each in base.transforms for part in getattr(each, "parts", [each])]
    return inner, transforms + parts


def _edges(support: Any, sample: Tensor) -> list[Tensor]:
    if isinstance(support, constraints.independent):
        return _edges(support.base_constraint, sample)
    ends = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    return [
        end if isinstance(end, Tensor) else sample.new_tensor(end)
        for end in ends
        if end is not None
    ]


def _image(edge: Tensor, transform: D.Transform) -> Tensor | None:
    """None for an end of the domain, which goes to an end of the codomain or to infinity."""
    if any((edge == end).all() for end in _edges(transform.domain, edge)):
        return None
    if isinstance(transform, D.AffineTransform) and not edge.any():  # no scale moves 0
        return edge + transform.loc
    return transform(edge)
