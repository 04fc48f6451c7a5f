"""Discrete Stein operators: maps of any function to one whose mean is zero.

A *neighbour* of ``x`` has one variable changed. Values at the neighbours are laid out like ``x``.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from pbnn_core.estimators._base import evaluate
from pbnn_core.estimators._discrete import Discrete, Function, as_discrete


class SteinTerms(NamedTuple):
    """Two control variates. Each has mean zero under the distribution.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(3))
        >>> scalar, vector = Gibbs()(lambda x: x.sum(-1), coins, coins.sample((2,)))
        >>> scalar.shape, vector.shape
        (torch.Size([2]), torch.Size([2, 3]))
    """

    #: The operator applied to ``h``, ``[K, *batch]``.
    scalar: Tensor
    #: The operator applied to ``h`` times the score, :eq:`stein-vector`; shaped like ``x``.
    vector: Tensor


class SteinOperator(ABC):
    """The base of the four operators, which share the form :eq:`stein-form`.

    They need ``h`` at a sample and at its neighbours, and memory of the order of the sample.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(2))
        >>> every_state = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
        >>> Gibbs()(lambda x: x.prod(-1), coins, every_state).scalar
        tensor([ 0.0000,  0.2500,  0.2500, -0.5000])
    """

    def __call__(self, h: Function, distribution: Distribution, x: Tensor) -> SteinTerms:
        """Apply it at the samples ``x``, ``[K, *batch, d]``, calling ``h`` once a neighbour.

        ``h``, ``distribution`` and the shapes are as for :meth:`Estimator.forward`.
        """
        q = as_discrete(distribution, type(self).__name__)
        h, flat, values = q.on_flattened(h), q.checked("x", x), []
        slots = torch.arange(q.event_shape.numel(), device=flat.device)
        for slot in slots:
            marked = (slots == slot).to(flat).view(flat.shape[q.event[0] :])
            y = flat + _displacement(q, marked, flat)
            values.append(evaluate(h, q.possible_or_mode(y), q.batch_shape))
        here = evaluate(h, flat.clone(), q.batch_shape)
        return self.from_values(here, torch.stack(values, -1).view(x.shape), distribution, x)

    def from_values(
        self, here: Tensor, neighbours: Tensor, distribution: Distribution, x: Tensor
    ) -> SteinTerms:
        """The same, for an ``h`` whose values at all neighbours you can compute at once.

        Args:
            here: ``h(x)``, ``[K, *batch]``.
            neighbours: Shaped like ``x``. Entry ``i`` is ``h`` with bit ``i`` flipped; for classes,
                entry ``(i, c)`` is ``h`` with variable ``i`` set to class ``c``.
        """
        q = as_discrete(distribution, type(self).__name__)
        flat = q.checked("x", x)
        if here.shape != flat.shape[: q.event[0]] or neighbours.shape != x.shape:
            raise ValueError(
                f"here and neighbours must have shapes {tuple(flat.shape[: q.event[0]])} and "
                f"{tuple(x.shape)}, got {tuple(here.shape)} and {tuple(neighbours.shape)}"
            )
        scalar, vector = self._terms(q, flat, here, q.flattened(neighbours))
        return SteinTerms(scalar, q.unflattened(vector))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _terms(self, q: Discrete, x: Tensor, here: Tensor, neighbours: Tensor) -> SteinTerms:
        """:eq:`stein-form` and :eq:`stein-vector`."""
        r = self._rates(q, x) / self._divisor(q)
        # Differences first: the two sums of the formula are large and nearly equal.
        Ah = q.dot(r, neighbours - q.broadcast(here)) + self._row_sum(q, x, r) * here
        return SteinTerms(Ah, q.broadcast(Ah) * (x - q.mean) + _displacement(q, r * neighbours, x))

    @abstractmethod
    def _rates(self, q: Discrete, x: Tensor) -> Tensor:
        """The weight of each neighbour, before the divisor."""

    def _divisor(self, q: Discrete) -> int:
        return q.size

    def _row_sum(self, q: Discrete, x: Tensor, rates: Tensor) -> Tensor | float:
        """The neighbours' weights, less that of ``x``. It is 0 for a Markov chain."""
        return 0.0


class Gibbs(SteinOperator):
    """Draw one variable afresh. It alone has bounded weights, so it is safe at any logits.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1))
        >>> Gibbs()(lambda x: x.sum(-1), coin, torch.tensor([[0.0], [1.0]])).scalar
        tensor([ 0.5000, -0.5000])
    """

    def _rates(self, q: Discrete, x: Tensor) -> Tensor:
        return q.conditional(x)


class MPF(SteinOperator):
    """Minimum probability flow. Its weights grow as ``exp(|logit| / 2)``, so at large logits it
    stays unbiased but is unusable: a rare sample gives an enormous term.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1))
        >>> MPF()(lambda x: x.sum(-1), coin, torch.tensor([[0.0], [1.0]])).scalar
        tensor([ 1., -1.])
    """

    def _rates(self, q: Discrete, x: Tensor) -> Tensor:
        return (_log_ratio(q, x) / 2).exp()

    def _divisor(self, q: Discrete) -> int:
        return 1


class BirthDeath(SteinOperator):
    """A chain that moves a variable one class up or down. Its weights grow as ``exp(|logit|)``,
    which makes it unusable at large logits.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1))
        >>> BirthDeath()(lambda x: x.sum(-1), coin, torch.tensor([[0.0], [1.0]])).scalar
        tensor([ 2., -2.])
    """

    def _rates(self, q: Discrete, x: Tensor) -> Tensor:
        log_ratio = _log_ratio(q, x)
        deaths = _cyclic(q, x, -1) & (log_ratio > -torch.inf)
        return torch.where(_cyclic(q, x, 1), log_ratio.exp(), 0) + deaths


class Difference(SteinOperator):
    """Summation by parts, the direct analogue of the Gaussian operator. Its weights grow as
    ``exp(|logit|)``, which makes it unusable at large logits.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1))
        >>> Difference()(lambda x: x.sum(-1), coin, torch.tensor([[0.0], [1.0]])).scalar
        tensor([ 1., -1.])
    """

    def _rates(self, q: Discrete, x: Tensor) -> Tensor:
        return (_cyclic(q, x, 1) & (_log_ratio(q, x) > -torch.inf)).to(x.dtype)

    def _row_sum(self, q: Discrete, x: Tensor, rates: Tensor) -> Tensor:
        leaving = torch.where(_cyclic(q, x, -1), _log_ratio(q, x).exp(), 0) / q.size
        return (rates - leaving).sum(q.event)


def _displacement(q: Discrete, u: Tensor, x: Tensor) -> Tensor:
    """The sum of ``u[y] (y - x)`` over the neighbours ``y``."""
    return u - x * u.sum(-1, keepdim=True) if q.one_hot else u * (1 - 2 * x)


def _log_ratio(q: Discrete, x: Tensor) -> Tensor:
    """``log q(y) - log q(x)`` for each neighbour ``y``; minus infinity at the classes of ``x``."""
    if not q.one_hot:
        return (1 - 2 * x) * q.logits
    own = torch.where(x > 0, q.logits, 0).sum(-1, keepdim=True)
    return torch.where(x > 0, -torch.inf, q.logits - own)


def _cyclic(q: Discrete, x: Tensor, step: int) -> Tensor:
    """Marks the neighbours that move a variable ``step`` classes on, around a circle."""
    return x.roll(step, -1) > 0 if q.one_hot else torch.ones_like(x, dtype=torch.bool)
