"""The algebra of bits and of one-hot classes, so that each estimator is written once."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Independent, OneHotCategorical

Function = Callable[[Tensor], Tensor]


class Discrete:
    """Independent variables on one axis: bits ``[*batch, d]``, or classes ``[*batch, d, classes]``.

    ``attached`` are the logits in the caller's graph; every other tensor here is detached.
    ``event_shape`` is that of one sample as the caller has it.
    """

    def __init__(self, logits: Tensor, one_hot: bool, event_dims: int) -> None:
        split = logits.ndim - event_dims
        self.batch_shape, self.event_shape = logits.shape[:split], logits.shape[split:]
        self.one_hot, self.classes = one_hot, logits.shape[-1] if one_hot else 2
        self.event = (-2, -1) if one_hot else (-1,)
        self.attached = self.flattened(logits)
        self.logits = self.attached.detach().to(torch.promote_types(logits.dtype, torch.float32))
        self.size = self.logits.shape[split]

    def flattened(self, x: Tensor) -> Tensor:
        if len(self.event_shape) == len(self.event):
            return x
        event = (-1, self.classes) if self.one_hot else (-1,)
        return x.reshape(x.shape[: x.ndim - len(self.event_shape)] + event)

    def unflattened(self, x: Tensor) -> Tensor:
        is_flat = len(self.event_shape) == len(self.event)
        return x if is_flat else x.reshape(x.shape[: self.event[0]] + self.event_shape)

    def on_flattened(self, f: Function) -> Function:
        return lambda x: f(self.unflattened(x))

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(self.event)

    def broadcast(self, value: Tensor) -> Tensor:
        """One number a sample, shaped to multiply it."""
        return value.unsqueeze(-1).unsqueeze(-1) if self.one_hot else value.unsqueeze(-1)

    def digits(self, x: Tensor) -> Tensor:
        """The value of each variable, ``[..., d]``. Given logits, it is the mode's."""
        return x.max(-1).indices if self.one_hot else x > 0

    def encode(self, digits: Tensor) -> Tensor:
        if not self.one_hot:
            return digits.to(self.logits.dtype)
        return self.logits.new_zeros(*digits.shape, self.classes).scatter_(-1, digits[..., None], 1)

    def to_probs(self, logits: Tensor) -> Tensor:
        if self.one_hot and self.classes < 16 and logits.is_cpu:  # where torch's is far slower
            odds = (logits - logits.detach().amax(-1, keepdim=True)).exp_()
            return odds / odds.sum(-1, keepdim=True)
        return logits.softmax(-1) if self.one_hot else logits.sigmoid()

    @cached_property
    def mean(self) -> Tensor:
        return self.to_probs(self.logits)

    def jacobian(self, g: Tensor, at: Tensor | None = None) -> Tensor:
        """``g`` times the derivative of :meth:`to_probs`, where that equals ``at`` or the mean."""
        mu = self.mean if at is None else at
        if self.one_hot:
            return mu * (g - (mu * g).sum(-1, keepdim=True))
        return g * (mu * ((-self.logits).sigmoid() if at is None else 1 - mu))

    def log_prob(self, x: Tensor, logits: Tensor) -> Tensor:
        """Unlike torch's, it takes infinite logits."""
        if self.one_hot:
            return torch.where(x > 0, logits.log_softmax(-1), 0).sum(self.event)
        return torch.nn.functional.logsigmoid((2 * x - 1) * logits).sum(-1)

    def uniform(self, count: int, generator: torch.Generator | None) -> Tensor:
        return self.logits.new_empty(count, *self.logits.shape).uniform_(generator=generator)

    def perturbed(self, u: Tensor) -> Tensor:
        """The logits plus logistic or Gumbel noise, which round to the :meth:`outcome`."""
        u = u.clamp_min(torch.finfo(u.dtype).tiny)
        return self.logits - (u.log_().neg_().log_() if self.one_hot else u.logit_())

    def outcome(self, u: Tensor) -> Tensor:
        """The sample that these uniform numbers give."""
        return self.encode(self.digits(self.perturbed(u)) if self.one_hot else u < self.mean)

    def conditional(self, x: Tensor) -> Tensor:
        """The chance that drawing a variable afresh flips it, or moves it to each other class."""
        return self.mean * (1 - x) if self.one_hot else ((1 - 2 * x) * self.logits).sigmoid()

    def possible_or_mode(self, x: Tensor) -> Tensor:
        """``x``, with the mode in place of each impossible sample, which ``f`` need not accept."""
        is_possible = self.broadcast(self.log_prob(x, self.logits) > -math.inf)
        return x.where(is_possible, self.encode(self.digits(self.logits)))

    def checked(self, name: str, x: Tensor, count: int | None = None) -> Tensor:
        """The caller's samples, flattened."""
        x = checked_shape(name, x, count, self.batch_shape + self.event_shape)
        x = self.flattened(x.to(self.logits))
        if not x.is_meta and not torch.equal(x, self.encode(self.digits(x))):
            raise ValueError(f"{name} must hold only zeros and ones, and be one-hot for classes")
        return x


def checked_shape(name: str, x: Tensor, count: int | None, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(x, Tensor) or x.shape[1:] != shape or count not in (None, *x.shape[:1]):
        got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
        wanted = ", ".join(map(str, [count or "K", *shape]))
        raise ValueError(f"{name} must be a tensor of shape ({wanted}), got {got}")
    return x.detach()


def unwrapped(q: Any) -> Any:
    return unwrapped(q.base_dist) if isinstance(q, Independent) else q


def logits_of(distribution: Any, needed_by: str) -> tuple[Tensor, bool]:
    """The logits, and whether they are of one-hot classes."""
    base = unwrapped(distribution)
    if isinstance(base, Bernoulli):
        return base.logits, False
    if isinstance(base, OneHotCategorical):
        # Given probs=, torch lifts a zero to its epsilon; a class that was ruled out must stay so.
        return base.logits.masked_fill(base.probs == 0, -math.inf), True
    raise TypeError(
        f"{needed_by} needs a torch Bernoulli or OneHotCategorical, got {type(base).__name__}. For "
        "one class a row, use Independent(OneHotCategorical(logits=logits), 0). The estimators "
        "RLOO and Reinforce take any distribution, and Pathwise any that has rsample"
    )


def as_discrete(distribution: Any, needed_by: str) -> Discrete:
    logits, one_hot = logits_of(distribution, needed_by)
    is_wrapped = isinstance(distribution, Independent)
    event_dims = len(distribution.event_shape) if is_wrapped else 1 + one_hot
    if logits.ndim < event_dims or not logits.numel():
        raise ValueError(
            f"the logits must have shape [*batch, d{', classes' if one_hot else ''}] and not be "
            f"empty, got {tuple(logits.shape)}; one variable is d = 1"
        )
    q = Discrete(logits, one_hot, event_dims)
    if one_hot and logits.dtype == q.logits.dtype:  # the softmax is slow, and torch has kept it
        q.mean = q.flattened(unwrapped(distribution).probs.detach())
    return q
