"""The two estimators that are plain autograd: summing everything, and reparameterising."""

import math

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution, Independent

from pbnn_core import _checks
from pbnn_core.estimators._base import Estimator, drawing_from, evaluate
from pbnn_core.estimators._discrete import Discrete, Function, as_discrete
from pbnn_core.estimators._support import support_of


class Exact(Estimator):
    """The sum over every state, :eq:`exact-gradient`. ``f`` gets them all as its K samples.

    Args:
        limit: The most states to accept.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(3))
        >>> Exact()(lambda x: x.sum(-1) ** 2, coins)
        tensor(3.)
    """

    unbiased = True
    enumerable = False

    def __init__(self, *, limit: int = 2**20) -> None:
        super().__init__()
        self.limit = _checks.count("limit", limit)

    def _estimate(
        self, f: Function, distribution: Distribution, generator: Generator | None, x: Tensor | None
    ) -> Tensor:
        if x is not None:
            raise ValueError("Exact takes no draws: it visits every state")
        q = as_discrete(distribution, "Exact")
        x = all_states(q, 1, self.limit, "use an estimator that samples, or raise limit=")[0]
        inputs = q.unflattened(q.possible_or_mode(x)).to(q.attached.dtype)
        return (q.log_prob(x, q.attached).exp() * evaluate(f, inputs, q.batch_shape)).sum(0)


def all_states(q: Discrete, copies: int, limit: int, remedy: str) -> Tensor:
    """Every tuple of ``copies`` samples, as ``[copies, tuples, *batch, d]`` (and classes)."""
    n, device = q.size * copies, q.logits.device
    if q.classes**n > limit:
        terms = f"{q.classes}^{n} (about 10^{n * math.log10(q.classes):.1f})"
        raise ValueError(f"there are {terms} terms to sum, and the limit is {limit:,}; {remedy}")
    powers = q.classes ** torch.arange(n, device=device)
    digits = torch.arange(q.classes**n, device=device)[:, None] // powers % q.classes
    digits = digits.view(-1, copies, *[1] * len(q.batch_shape), q.size).transpose(0, 1)
    return q.encode(digits).expand(copies, -1, *q.logits.shape)


class Pathwise(Estimator):
    """The reparameterisation gradient, :eq:`pathwise-gradient`, for continuous variables.

    The distribution is any with ``rsample``, whose samples are ``[*batch, d]``; or an
    ``Independent``, whose event axes take the place of ``d``. Passing a ``generator`` waits for
    the device, because torch's distributions take only a seed from it.

    Example:
        >>> mean = torch.zeros(2, requires_grad=True)
        >>> Pathwise()(lambda x: 3 * x.sum(-1), torch.distributions.Normal(mean, 1)).backward()
        >>> mean.grad
        tensor([3., 3.])
    """

    unbiased = True
    needs_gradient = True
    enumerable = False

    def _estimate(
        self, f: Function, distribution: Distribution, generator: Generator | None, x: Tensor | None
    ) -> Tensor:
        is_discrete = getattr(support_of(distribution), "is_discrete", False)
        if is_discrete or not getattr(distribution, "has_rsample", False):
            raise TypeError(
                "Pathwise needs a continuous distribution with rsample, got "
                f"{type(distribution).__name__}; use RLOO, which takes any"
            )
        if x is not None:
            raise ValueError("Pathwise takes no draws: it differentiates the act of sampling")
        with drawing_from(generator):
            x = distribution.rsample((self.samples,))
        if isinstance(distribution, Independent):
            return evaluate(f, x, distribution.batch_shape, self).mean(0)
        if x.ndim < 2:
            raise ValueError("the samples must be [*batch, d]; one variable is d = 1")
        return evaluate(f, x, x.shape[1:-1], self).mean(0)
