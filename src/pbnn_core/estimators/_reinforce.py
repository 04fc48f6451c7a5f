"""Score-function estimators that need only the values of ``f``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.distributions import Bernoulli, Distribution, Independent, OneHotCategorical

from pbnn_core import _checks
from pbnn_core.estimators._adaptation import moving_means, next_moments, weighted_means
from pbnn_core.estimators._base import SHAPE_ADVICE, Draws, Estimator, drawing_from
from pbnn_core.estimators._discrete import Discrete, Function, checked_shape, unwrapped
from pbnn_core.estimators._support import support_moves


class _LogProbDraws(Draws):
    """The K samples' log-probabilities stand in for logits, so autograd supplies the score."""

    def reinforce(self, signal: Tensor) -> Tensor:
        return (signal / len(signal)).movedim(0, -1)


class _ForAnyDistribution(Estimator):
    """An estimator whose gradient is ``draws.reinforce`` of a signal, and so needs no logits."""

    def _estimate(
        self, f: Function, distribution: Distribution, generator: Generator | None, x: Tensor | None
    ) -> Tensor:
        base = unwrapped(distribution)
        name = type(base).__name__
        if isinstance(base, Bernoulli | OneHotCategorical):
            return super()._estimate(f, distribution, generator, x)
        if not (hasattr(base, "sample") and hasattr(base, "log_prob")):
            raise TypeError(f"distribution must have the methods sample and log_prob; got {name}")
        if x is None:
            with drawing_from(generator):
                x = distribution.sample(torch.Size([self.samples])).detach()
        else:
            x = checked_shape("draws", x, self.samples, base.batch_shape + base.event_shape)
        if torch.is_grad_enabled() and support_moves(base, x):
            raise ValueError(
                f"the support of this {name} moves with its parameters, and the score function "
                "misses that part of the gradient. Use Pathwise; or draw from a distribution "
                "whose support is fixed, and shift or scale the samples inside a differentiable f"
            )
        # Each gets a copy: f may write to it, and a transform that knows the tensor returns its
        # cached inverse, which has no gradient.
        log_q, values = distribution.log_prob(x.clone()), f(x.clone())
        has_variables = log_q.ndim > 1 and not isinstance(distribution, Independent)
        if has_variables and getattr(values, "shape", None) != log_q.shape:
            log_q = log_q.sum(-1)
        _checks.returned(f"f, at {tuple(x.shape)},", values, log_q.shape, SHAPE_ADVICE)
        values = values if values.is_floating_point() else values.to(log_q.dtype)
        if not log_q.requires_grad:
            return values.mean(0)
        q = Discrete(log_q.movedim(0, -1), one_hot=False, event_dims=1)
        draws = _LogProbDraws(q, x, self._snapshot(log_q.device), self.training)
        draws.distribution, draws.returned = distribution, values.detach().to(q.logits, copy=True)
        self._prepare(draws, f)
        return values.mean(0) + self._attach(draws, x)[1]


class Reinforce(_ForAnyDistribution):
    """The score-function estimator with a baseline, :eq:`reinforce`.

    It takes any distribution that :class:`RLOO` does.

    Args:
        samples: K.
        baseline: What to subtract from ``f``. ``"moving"`` is its average over earlier calls. A
            number or a tensor ``[*batch]`` is used as it is, and a function is called with the
            distribution. The true mean of ``f`` makes R*.
        decay: Of the moving average.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(3, requires_grad=True))
        >>> r_star = Reinforce(baseline=lambda q: q.probs.sum(-1))
        >>> r_star(lambda x: x.sum(-1), coins, draws=torch.ones(1, 3)).backward()
        >>> coins.logits.grad
        tensor([0.7500, 0.7500, 0.7500])
    """

    unbiased = True
    moments: Tensor

    def __init__(
        self,
        samples: int = 1,
        *,
        baseline: float | Tensor | str | Callable[[Any], Tensor] | None = None,
        decay: float = 0.9,
    ) -> None:
        super().__init__(samples)
        if isinstance(baseline, str):
            _checks.one_of("a baseline given by name", baseline, ["moving"])
            self.register_buffer("moments", torch.zeros(2, dtype=torch.float64))
        self.baseline = 0.0 if baseline is None else baseline
        self.decay = _checks.share("decay", decay, ends=False)

    @torch.no_grad()
    def _prepare(self, draws: Draws, f: Function) -> None:
        q, b = draws.q, self.baseline
        if isinstance(b, str):
            draws.saved = moving_means(self.moments)[0].to(q.logits)
            return
        b = b(draws.distribution) if callable(b) else b
        b = b if isinstance(b, Tensor) else q.logits.new_full((), b)
        try:
            draws.saved = b.to(q.logits, copy=True).expand(q.batch_shape)
        except RuntimeError:
            shapes = f"{tuple(q.batch_shape)}, got {tuple(b.shape)}"
            raise ValueError(f"baseline must broadcast to the batch shape {shapes}") from None

    def gradient(self, draws: Draws) -> Tensor:
        if draws.adapt and isinstance(self.baseline, str):
            mean = weighted_means(draws, draws.values[None])
            self.update(moments=next_moments(self.moments, mean, self.decay))
        return draws.reinforce(draws.values - draws.saved)


class RLOO(_ForAnyDistribution):
    """REINFORCE with the mean of the other samples as each one's baseline, :eq:`rloo`.

    Besides bits and one-hot classes it takes any distribution with ``sample`` and ``log_prob``.
    ``f`` then gets the samples as ``sample`` gives them, and needs no gradient. It returns
    ``[K, *batch]`` for a ``batch_shape`` of ``[*batch, d]``, as for bits. Or it returns
    ``[K, *batch_shape]``, if each value depends on its own variable alone; for an ``Independent``
    it must. Bits and one-hot classes get that second form from ``Independent(distribution, 0)``.

    It refuses a support that moves with the parameters, as that of ``Uniform(0, t)`` does. It
    follows transforms and mixtures, but a class of your own must declare its ``support``.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(2, requires_grad=True))
        >>> RLOO()(lambda x: 100 + x[..., 0], coins, draws=torch.eye(2)).backward()
        >>> coins.logits.grad
        tensor([ 0.5000, -0.5000])
        >>> rate = torch.ones(1, requires_grad=True)
        >>> counts = torch.distributions.Poisson(rate)
        >>> RLOO(20_000)(lambda x: x.sum(-1) ** 2, counts).backward()
        >>> rate.grad.round()  # of rate + rate ** 2
        tensor([3.])
    """

    unbiased = True
    _min_samples = 2

    def __init__(self, samples: int = 2) -> None:
        super().__init__(samples)

    def gradient(self, draws: Draws) -> Tensor:
        return draws.rloo(draws.values)


class DisARM(Estimator):
    """Antithetic pairs of samples, :eq:`disarm`. K is even, and the variables are Bernoulli.

    Given ``draws``, sample ``k`` is the partner of sample ``k + K / 2``.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1, requires_grad=True))
        >>> DisARM()(lambda x: x[..., 0], coin).backward()  # exact for one fair coin
        >>> coin.logits.grad
        tensor([0.2500])
    """

    unbiased = True
    enumerable = False
    _min_samples = 2
    _bernoulli_only = True

    def __init__(self, samples: int = 2) -> None:
        super().__init__(samples)
        if samples % 2:
            raise ValueError(f"the samples of DisARM must be even, got {samples}; ARMS takes any")

    def _draw(self, q: Discrete, generator: Generator | None) -> Tensor:
        u = q.uniform(self.samples // 2, generator)
        return q.encode(torch.cat([u < q.mean, u >= 1 - q.mean]))

    def gradient(self, draws: Draws) -> Tensor:
        (f, f_partner), (x, partner) = draws.values.chunk(2), draws.x.chunk(2)
        pairs = (f - f_partner)[..., None] * (x - partner)
        return pairs.mean(0) / 2 * draws.q.logits.abs().sigmoid()


class ARMS(Estimator):
    """RLOO on K negatively correlated samples, rescaled by :eq:`arms`. For Bernoulli variables.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(4, 10))
        >>> ARMS(3)(lambda x: x.sum(-1), coins).shape
        torch.Size([4])
    """

    unbiased = True
    enumerable = False
    _min_samples = 2
    _bernoulli_only = True

    def __init__(self, samples: int = 2) -> None:
        super().__init__(samples)

    def _draw(self, q: Discrete, generator: Generator | None) -> Tensor:
        e = -(-q.uniform(self.samples, generator)).log1p()
        is_rare = (1 - e / e.sum(0)) ** (self.samples - 1) < (-q.logits.abs()).sigmoid()
        return q.encode(is_rare ^ (q.logits > 0))

    def gradient(self, draws: Draws) -> Tensor:
        m, K = (-draws.q.logits.abs()).sigmoid(), self.samples  # the chance of the rarer value
        P = (2 * m ** (1 / (K - 1)) - 1).clamp_min(0) ** (K - 1)  # that two samples both take it
        # With no epsilon in the divisor, which would shrink the gradient at large logits.
        return (1 - m) * torch.where(P > 0, m / (m - P), 1) * draws.rloo(draws.values)
