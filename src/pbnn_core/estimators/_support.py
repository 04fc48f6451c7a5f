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
    like = sample.new_empty(0, dtype=torch.promote_types(sample.dtype, torch.float32))
    return any(edge.requires_grad and edge.isfinite().any() for edge in _edges(distribution, like))


def _edges(distribution: Any, like: Tensor) -> list[Tensor]:
    """Points on the edge of the support, each of which broadcasts to a sample."""
    q = unwrapped(distribution)
    if isinstance(q, D.MixtureSameFamily):
        components, axis = q.component_distribution, -1 - len(q.event_shape)
        shape = components.batch_shape + components.event_shape
        return [one for edge in _edges(components, like) for one in edge.expand(shape).unbind(axis)]
    # A subclass that declares its own support, as Gumbel does, is taken at its word.
    if getattr(type(q), "support", None) is not D.TransformedDistribution.support:
        is_all_edge = isinstance(q, D.Dirichlet) or getattr(support_of(q), "is_discrete", False)
        return _ends(support_of(q), like) + ([like.new_full((), 0.5)] if is_all_edge else [])
    edges, shape = _edges(q.base_dist, like), q.base_dist.batch_shape + q.base_dist.event_shape
    for transform in [part for each in q.transforms for part in getattr(each, "parts", [each])]:
        # The ends of its domain go to those of its codomain, or to infinity.
        ends = _ends(transform.domain, like)
        inside = [e for e in edges if e.requires_grad or not any((e == end).all() for end in ends)]
        edges = [_image(edge.expand(shape), transform) for edge in inside]
        edges, shape = edges + _ends(transform.codomain, like), transform.forward_shape(shape)
    return edges


def _ends(support: Any, like: Tensor) -> list[Tensor]:
    if isinstance(support, constraints.independent):
        return _ends(support.base_constraint, like)
    ends = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    return [
        end if isinstance(end, Tensor) else like.new_full((), end)
        for end in ends
        if end is not None
    ]


def _image(edge: Tensor, transform: D.Transform) -> Tensor:
    if isinstance(transform, D.AffineTransform) and not edge.any():  # no scale moves 0
        return edge + transform.loc
    return transform(edge)
