"""RODEO: RLOO with two Stein control variates, whose surrogate is learned."""

import torch
from torch import Tensor

from pbnn_core import _checks, _random
from pbnn_core.estimators._adaptation import LearnedControlVariate, moving_means, reciprocal
from pbnn_core.estimators._base import Draws, others_mean
from pbnn_core.estimators._discrete import Discrete
from pbnn_core.estimators._operators import Gibbs, SteinOperator

_NEGATIVE_SLOPE = 0.3


class RODEO(LearnedControlVariate):
    """RLOO with a global and a local Stein control variate, :eq:`rodeo-gradient`.

    Both surrogates come from one small network of the other samples' values and gradients,
    :eq:`rodeo-surrogate`. It starts at zero, which is RLOO, and takes one Adam step on the
    variance in each ``backward``. Its inputs and outputs are scaled by moving averages.

    Args:
        samples: K. The cost beyond ``f`` grows as its square.
        operator: :class:`Gibbs` by default. The others are unusable at large logits.
        hidden: The network's width.
        lr: Adam's rate.
        seed: Fixes the network's first layer.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(8, 5, requires_grad=True))
        >>> estimator = RODEO()
        >>> estimator(lambda x: x.sum(-1) ** 2, coins).mean().backward()
        >>> estimator.state_dict()["steps"].item()
        1.0
    """

    unbiased = True
    needs_gradient = True
    _min_samples = 2

    def __init__(
        self,
        samples: int = 2,
        *,
        operator: SteinOperator | None = None,
        hidden: int = 100,
        lr: float = 3e-3,
        seed: int = 0,
    ) -> None:
        super().__init__(samples)
        self.operator = Gibbs() if operator is None else operator
        if not isinstance(self.operator, SteinOperator):
            raise TypeError(f"operator must be a SteinOperator such as Gibbs(), got {operator!r}")
        # A row each for the weights on f, on the linear term, the biases, and the two outputs.
        theta = torch.zeros(5, _checks.count("hidden", hidden), dtype=torch.float64, device="cpu")
        generator = _random.generator(_random.derive(_random.resolve(seed), "rodeo"))
        theta[:3].uniform_(-1, 1, generator=generator)
        self._register_state(theta.flatten(), 4, lr)

    def gradient(self, draws: Draws) -> Tensor:
        """:eq:`rodeo-gradient`. RLOO's part is summed apart, lest a large ``f`` swamp ``A h``."""
        A, q, x, f = self.operator, draws.q, draws.x, draws.values
        changes = _linear_changes(q, x, draws.gradients)
        # Only earlier calls set the scales, or G would be biased.
        mean, square, gap_square, change_square = moving_means(draws.state["moments"])
        per_std = reciprocal((square - mean.square()).sqrt()).to(f.dtype)
        per_change = reciprocal(change_square.sqrt()).to(f.dtype)
        standardised = ((f - mean.to(f.dtype)) * per_std).clamp(-5, 5)
        scale = gap_square.sqrt() * A._divisor(q)  # noqa: SLF001 (undoes the operator's 1 / d)
        with torch.set_grad_enabled(draws.adapt):
            theta = draws.state["theta"].to(f.dtype, copy=True).requires_grad_(draws.adapt)
            h = surrogate(theta, standardised, changes * per_change)
            # The operator's public methods check their input, which waits for the device.
            terms = A._terms(q, x, h[..., 0], h[..., 1:].view(2, *x.shape))  # noqa: SLF001
            Ah, Ah_star_s = terms.scalar[0], terms.vector[1]
            control = Ah_star_s.mean(0) - draws.reinforce(others_mean(Ah))
            G = draws.rloo(f) + scale.to(f.dtype) / (len(x) - 1) * control
        if draws.adapt:
            squares = torch.stack([f, f - others_mean(f)]).double().square()
            of_changes = changes[..., 0].double().square().mean(-1)
            self._adapt(draws, theta, G, torch.stack([f.double(), *squares, of_changes]))
        return G.detach()


def surrogate(theta: Tensor, f: Tensor, changes: Tensor) -> Tensor:
    """The sum in :eq:`rodeo-surrogate`, for ``h`` and ``h*``: ``[2, K, *batch, 1 + neighbours]``.

    ``f`` is ``[K, *batch]``, and ``changes`` is laid out by :func:`_linear_changes`.
    """
    H = network(theta.view(5, -1), f, changes.flatten(-2)).unflatten(-1, changes.shape[-2:])
    from_others = (part.roll(shift, 1) for shift, part in enumerate(H.unbind(-2), 1))
    return sum(from_others, H.new_zeros(()))


def _linear_changes(q: Discrete, x: Tensor, g: Tensor) -> Tensor:
    """``g_j . (y - x_j)``, where ``y`` is another sample ``x_k`` and then each of its neighbours.

    It is ``[K, *batch, K - 1, 1 + neighbours]``, indexed by ``j`` and by ``k - j - 1`` modulo K.
    """
    x_k = torch.stack([x.roll(-shift, 0) for shift in range(1, len(x))], 1)
    g = g[:, None]
    to_sample = q.dot(g, x_k - x[:, None])
    onwards = g - (g * x_k).sum(-1, keepdim=True) if q.one_hot else g * (1 - 2 * x_k)
    to_neighbours = (q.broadcast(to_sample) + onwards).flatten(q.event[0])
    return torch.cat([to_sample[..., None], to_neighbours], -1).movedim(1, -2)


def network(theta: Tensor, f: Tensor, inputs: Tensor) -> Tensor:
    """Both outputs, ``[2, ..., n]``, of a leaky ReLU layer at ``f`` ``[...]`` and ``[..., n]``.

    With ``f`` fixed it is piecewise linear, with a kink for each unit. Sorting the kinks and
    looking each input up among them costs ``(n + units) log(units)``, in place of ``n * units``.
    """
    slope, out = theta[1], theta[3:].reshape(2, *[1] * f.ndim, -1)
    offset = torch.addcmul(theta[2], f[..., None], theta[0])
    falls = slope.detach().signbit().to(f.dtype)
    left = out * (_NEGATIVE_SLOPE + (1 - _NEGATIVE_SLOPE) * falls)
    jump = out * ((1 - _NEGATIVE_SLOPE) * (1 - 2 * falls))
    kinks, order = (-offset / slope).detach().nan_to_num().sort(-1)
    piece = torch.searchsorted(kinks, inputs.contiguous()).expand(2, *inputs.shape)

    def coefficient(of_units: Tensor) -> Tensor:
        jumps = (jump * of_units).gather(-1, order.expand(2, *order.shape))
        first = (left * of_units).sum(-1, keepdim=True)
        return torch.cat([first, jumps], -1).cumsum(-1).gather(-1, piece)

    return torch.addcmul(coefficient(offset), coefficient(slope.expand_as(offset)), inputs)
