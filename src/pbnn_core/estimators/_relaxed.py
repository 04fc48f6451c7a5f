"""Estimators that differentiate ``f`` as if its input were continuous."""

import math
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pbnn_core import _checks, _random
from pbnn_core.estimators._adaptation import LearnedControlVariate, moving_means
from pbnn_core.estimators._base import Draws, Estimator, Function, evaluate
from pbnn_core.estimators._discrete import Discrete

_MAX_LOGIT = 1e9  # stands for an infinite logit where 0 * inf would spoil a derivative


def noisy_logits(draws: Draws, logits: Tensor) -> Tensor:
    """The logits plus noise, drawn given that they round to ``x``; differentiable in ``logits``."""
    x, logits = draws.x, logits.clamp(-_MAX_LOGIT, _MAX_LOGIT)
    u = draws.q.uniform(len(x), draws.generator).clamp_min_(torch.finfo(x.dtype).tiny)
    if not draws.q.one_hot:
        sign = 2 * x - 1
        return sign * (functional.softplus(sign * logits + u.log()) - (-u).log1p())
    # The largest of the noisy logits is a Gumbel draw, and the rest are truncated at it.
    minus_gumbel = u.log_().neg_().log_()
    first = (minus_gumbel * x).sum(-1, keepdim=True)
    log_mean = logits - logits.logsumexp(-1, keepdim=True)
    return -torch.where(x > 0, first, torch.logaddexp(minus_gumbel - log_mean, first))


class StraightThrough(Estimator):
    """Biased: the gradient at the sample, passed on as if the sample were its mean.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1, requires_grad=True))
        >>> StraightThrough()(lambda x: x[..., 0] ** 2, coin, draws=torch.ones(1, 1)).backward()
        >>> coin.logits.grad
        tensor([0.5000])
    """

    needs_gradient = True

    def gradient(self, draws: Draws) -> Tensor:
        return draws.q.jacobian(draws.gradients.mean(0))


class ReinMax(Estimator):
    """Biased: straight-through with a second-order correction, :eq:`reinmax`.

    At a temperature of 1 it is unbiased for a quadratic ``f``.

    Example:
        >>> coin = torch.distributions.Bernoulli(logits=torch.zeros(1, requires_grad=True))
        >>> both = torch.tensor([[0.0], [1.0]])
        >>> ReinMax(2)(lambda x: x[..., 0] ** 2, coin, draws=both).backward()
        >>> coin.logits.grad
        tensor([0.2500])
    """

    needs_gradient = True

    def __init__(self, samples: int = 1, *, temperature: float = 1.0) -> None:
        super().__init__(samples)
        self.temperature = _checks.positive("temperature", temperature)
        if temperature < 1:
            raise ValueError(f"the temperature of ReinMax must be at least 1, got {temperature}")

    def gradient(self, draws: Draws) -> Tensor:
        q, g = draws.q, draws.gradients
        midpoint = (q.to_probs(q.logits / self.temperature) + draws.x) / 2
        return (2 * q.jacobian(g, midpoint) - q.jacobian(g) / 2).mean(0)


class GumbelSoftmax(Estimator):
    """Biased: the pathwise gradient of a relaxed sample, :eq:`gumbel-softmax`.

    Args:
        samples: K.
        temperature: Lower is less biased and more variable. You may change it between calls.
        hard: Give ``f`` the rounded sample, and relax the gradient alone. Without this the
            returned value is biased too.

    Example:
        >>> dice = torch.distributions.OneHotCategorical(logits=torch.zeros(2, 6))
        >>> GumbelSoftmax(hard=True)(lambda x: x.sum((-2, -1)), dice)
        tensor(2.)
    """

    needs_gradient = True
    enumerable = False

    def __init__(self, samples: int = 1, *, temperature: float = 0.5, hard: bool = False) -> None:
        super().__init__(samples)
        self.temperature, self.hard = _checks.positive("temperature", temperature), hard

    def _draw(self, q: Discrete, generator: Generator | None) -> Tensor:
        """The noisy logits, in place of the samples that they round to."""
        return q.perturbed(q.uniform(self.samples, generator))

    def _inputs(self, draws: Draws, is_given: bool) -> Tensor:
        q, temperature = draws.q, _checks.positive("temperature", self.temperature)
        z = noisy_logits(draws, q.logits) if is_given else draws.x
        relaxed = q.to_probs(z / temperature)
        draws.saved = relaxed, temperature
        if not is_given:
            draws.x = q.encode(q.digits(z)) if self.hard else relaxed
        return draws.x if self.hard else relaxed

    def gradient(self, draws: Draws) -> Tensor:
        relaxed, temperature = draws.saved
        return draws.q.jacobian(draws.gradients, relaxed).sum(0) / (self.samples * temperature)


class RELAX(LearnedControlVariate):
    """REINFORCE with a relaxed sample as its control variate, :eq:`relax`.

    The control variate is a multiple of ``f`` at a relaxed sample, plus a network of that sample
    and the probabilities. The multiple, the temperature and the network are learned. Each sample
    costs three passes through ``f``, which must have second derivatives. So in training ``f``
    cannot call another sampling estimator, though another estimator's ``f`` can call this one. A
    compiled ``f`` runs uncompiled in two of the three passes.

    It lowers the variance in the logits. In the weights of a network that computes them, it can
    then be noisier than :class:`RLOO`: see :ref:`vae-relax`.

    Args:
        samples: K.
        hidden: The network's width. With 0 there is none, which is REBAR. It is sized by the
            first call, so an instance serves one number of variables.
        temperature: Where the temperature starts.
        lr: Adam's rate.
        seed: Fixes the network's first layer.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(8, 5, requires_grad=True))
        >>> rebar = RELAX(hidden=0)
        >>> rebar(lambda x: x.sum(-1) ** 2, coins).mean().backward()
        >>> coins.logits.grad.shape
        torch.Size([8, 5])
    """

    unbiased = True
    enumerable = False

    def __init__(
        self,
        samples: int = 1,
        *,
        hidden: int = 137,
        temperature: float = 0.1,
        lr: float = 1e-3,
        seed: int = 0,
    ) -> None:
        super().__init__(samples)
        self.hidden, self._seed = _checks.count("hidden", hidden, minimum=0), _random.resolve(seed)
        start = [1, math.log(_checks.positive("temperature", temperature))]
        self._register_state(torch.tensor(start, dtype=torch.float64), 2, lr)
        self.register_load_state_dict_pre_hook(RELAX._take_saved_size)

    def _resize(self, theta: Tensor) -> None:
        self.theta, self.adam = theta, theta.new_zeros(2, len(theta))

    def _take_saved_size(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if self.hidden and (saved := state.get(f"{prefix}theta")) is not None:
            self._resize(self.theta.new_empty(saved.shape))

    def _prepare(self, draws: Draws, f: Function) -> None:
        # After the multiple and the log temperature, a row a unit: weights, bias, output weight.
        width = 2 * draws.x.shape[draws.q.event[0] :].numel() + 2
        if self.hidden and len(self.theta) == 2:
            generator = _random.generator(_random.derive(self._seed, "relax"))
            rows = torch.zeros(self.hidden, width, dtype=torch.float64, device="cpu")
            rows[:, :-2].normal_(0, width**-0.5, generator=generator)
            self._resize(torch.cat([self.theta, rows.flatten().to(self.theta)]))
        if len(self.theta) != 2 + self.hidden * width:
            raise ValueError("this RELAX is for another number of variables; make one a layer")
        torch.compiler.disable(self._control_variate)(draws, f)

    def _control_variate(self, draws: Draws, f: Function) -> None:
        """The terms of :eq:`relax` that hold ``c``."""
        q, x = draws.q, draws.x
        theta = self.theta.to(x.dtype, copy=True).requires_grad_(draws.adapt)
        centre, square = moving_means(self.moments)
        centre, std = centre.to(x.dtype), (square - centre.square()).clamp_min(0).sqrt()
        logits = q.logits.clamp(-_MAX_LOGIT, _MAX_LOGIT).requires_grad_()
        # Both round to x. The first moves with the logits as a free draw would; the second is
        # redrawn given x, and its gradient must pass through that.
        z = noisy_logits(draws, q.logits) + (logits - logits.detach())
        z_tilde = noisy_logits(draws, logits)
        relaxed = q.to_probs(torch.cat([z, z_tilde]) / theta[1].exp())
        with torch.compiler.set_stance("force_eager"):  # compiled code has no second derivative
            values = evaluate(f, relaxed.to(q.attached.dtype, copy=True), q.batch_shape, self)
        c = centre + theta[0] * (values.to(x.dtype) - centre)
        if self.hidden:
            rows = theta[2:].view(self.hidden, -1)
            both = [part.flatten(q.event[0]) for part in (relaxed, q.mean.expand_as(relaxed))]
            units = functional.linear(torch.cat(both, -1) - 0.5, rows[:, :-2], rows[:, -2])
            c = c + std.to(x.dtype) * (functional.leaky_relu(units, 0.3) @ rows[:, -1])
        c_z, c_z_tilde = c.chunk(2)
        total = (c_z - c_z_tilde).mean(0).sum()
        (pathwise,) = torch.autograd.grad(total, logits, create_graph=draws.adapt)
        offset = pathwise - draws.reinforce(c_z_tilde)
        draws.saved = theta, offset if draws.adapt else offset.detach()

    def gradient(self, draws: Draws) -> Tensor:
        theta, offset = draws.saved
        with torch.set_grad_enabled(draws.adapt):
            G = draws.reinforce(draws.values) + offset
        if draws.adapt:
            values = draws.values.double()
            self._adapt(draws, theta, G, torch.stack([values, values.square()]))
        return G.detach()
