"""The bias and variance of any estimator's gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributions

from pbnn_core import _checks, _random
from pbnn_core.estimators._base import Estimator
from pbnn_core.estimators._direct import Exact, all_states
from pbnn_core.estimators._discrete import Discrete, Function, as_discrete

_CHUNK = 2**18  # numbers in the samples of one call


@dataclass(frozen=True)
class BiasCheck:
    """What :func:`check_bias` returns. Each tensor is shaped like the logits.

    Example:
        >>> from pbnn_core.estimators import RLOO
        >>> coin = distributions.Bernoulli(logits=torch.zeros(1, dtype=torch.float64))
        >>> check = check_bias(RLOO(), lambda x: x.sum(-1), coin)
        >>> check.exact.item(), check.passed
        (0.25, True)
    """

    #: The true gradient.
    exact: Tensor
    #: The estimator's mean, less that.
    bias: Tensor
    #: The standard error of ``bias``; 0 after an enumeration.
    standard_error: Tensor
    #: Whether every bias is within five standard errors, plus rounding error.
    passed: bool


def check_bias(
    estimator: Estimator,
    f: Function,
    distribution: distributions.Distribution,
    *,
    repeats: int | None = None,
    seed: int | None = None,
) -> BiasCheck:
    """Compare an estimator's mean gradient in the logits with the exact one, on a small problem.

    The estimator is frozen meanwhile. Let it adapt first: most start with no control variate, and
    a check of that shows little. Use float64. ``f`` gets one more batch dimension, after K.

    Args:
        repeats: How many independent estimates to average. By default every tuple of K samples is
            enumerated instead, which is exact, and needs an ``enumerable`` estimator and an ``f``
            with no noise of its own.
        seed: Fixes the repeats.

    Example:
        >>> from pbnn_core.estimators import RLOO, StraightThrough
        >>> coins = distributions.Bernoulli(logits=torch.tensor([-1.0, 2.0], dtype=torch.float64))
        >>> f = lambda x: x.sum(-1).exp()
        >>> check_bias(RLOO(), f, coins).passed, check_bias(StraightThrough(), f, coins).passed
        (True, False)
    """
    q = as_discrete(distribution, "check_bias")
    exact = _gradients(Exact(), f, q, 1)[0]
    if repeats is not None:
        mean, variance = _moments(estimator, f, q, repeats, seed)
        error, size = (variance / repeats).sqrt(), (variance + mean.square()).sqrt()
    elif not estimator.enumerable:
        name = type(estimator).__name__
        raise ValueError(f"{name} is not a function of independent samples alone; pass repeats=")
    else:
        tuples = all_states(q, estimator.samples, 2**20, "use fewer variables, or pass repeats=")
        mean, size, error = (torch.zeros_like(exact) for _ in range(3))
        for x in tuples.split(max(1, _CHUNK // tuples[:, 0].numel()), 1):
            terms = _gradients(estimator, f, q, x.shape[1], draws=q.possible_or_mode(x))
            terms = terms * q.broadcast(q.log_prob(x, q.logits).sum(0).exp())
            mean, size = mean + terms.sum(0), size + terms.abs().sum(0)
    rounding = 100 * torch.finfo(q.logits.dtype).eps * size.max()
    passed = bool(((mean - exact).abs() <= 5 * error + rounding).all())
    exact, bias, error = (q.unflattened(part.to(q.logits)) for part in (exact, mean - exact, error))
    return BiasCheck(exact, bias, error, passed)


def gradient_variance(
    estimator: Estimator,
    f: Function,
    distribution: distributions.Distribution,
    *,
    repeats: int = 1000,
    seed: int | None = None,
) -> Tensor:
    """The variance of an estimator's gradient in each logit, over independent repeats.

    The estimator is frozen meanwhile; put any that ``f`` calls in ``eval()`` yourself. No
    ``.grad`` changes. The repeats reach ``f`` as one more batch dimension, after K.

    Example:
        >>> from pbnn_core.estimators import RLOO, Reinforce
        >>> coins, f = distributions.Bernoulli(logits=torch.zeros(4)), lambda x: 10 + x.sum(-1)
        >>> plain, rloo = (gradient_variance(e, f, coins, seed=0) for e in (Reinforce(2), RLOO(2)))
        >>> bool((plain > 30 * rloo).all())
        True
    """
    q = as_discrete(distribution, "gradient_variance")
    return q.unflattened(_moments(estimator, f, q, repeats, seed)[1].to(q.logits))


def _moments(
    estimator: Estimator, f: Function, q: Discrete, repeats: int, seed: int | None
) -> tuple[Tensor, Tensor]:
    repeats = _checks.count("repeats", repeats, minimum=2)
    chunk = max(1, _CHUNK // (estimator.samples * q.logits.numel()))
    mean = squares = torch.zeros_like(q.logits, dtype=torch.float64)
    with _random.seeded(_random.derive(_random.resolve(seed), "repeats"), q.logits.device):
        for done in range(0, repeats, chunk):
            new = _gradients(estimator, f, q, min(chunk, repeats - done))
            previous, mean = mean, mean + (new - mean).sum(0) / (done + len(new))
            squares = squares + ((new - previous) * (new - mean)).sum(0)
    return mean, squares / (repeats - 1)


@torch.enable_grad()
def _gradients(
    estimator: Estimator, f: Function, q: Discrete, count: int, draws: Tensor | None = None
) -> Tensor:
    logits = q.attached.detach().expand(count, *q.logits.shape).clone().requires_grad_()
    kind = distributions.OneHotCategorical if q.one_hot else distributions.Bernoulli
    was_training = estimator.training
    try:
        repeated = kind(logits=logits, validate_args=False)
        value = estimator.eval()(q.on_flattened(f), repeated, draws=draws)
        return torch.autograd.grad(value.sum(), logits)[0].double()
    finally:
        estimator.train(was_training)
