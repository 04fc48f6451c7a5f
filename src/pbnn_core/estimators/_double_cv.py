"""Double control variates."""

import math
from numbers import Real

import torch
from torch import Tensor

from pbnn_core import _checks
from pbnn_core.estimators._adaptation import next_moments, reciprocal
from pbnn_core.estimators._base import Draws, Estimator, Function, evaluate, others_mean


class DoubleCV(Estimator):
    """RLOO on ``f`` plus a linear term, less that term's known gradient, :eq:`double-cv`.

    Args:
        samples: K.
        slope: Where the linear term comes from. ``"leave-one-out"`` averages the other samples'
            gradients, which cost nothing. ``"mean-field"`` is the gradient at the probabilities,
            which costs one more pass through ``f``.
        alpha: A fixed coefficient. By default it is the regression :eq:`best-alpha` on earlier
            calls, and starts at 0, which is RLOO.
        decay: Of that regression's moving averages.

    Example:
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(3, requires_grad=True))
        >>> DoubleCV(alpha=-1)(lambda x: 4 * x.sum(-1), coins).backward()  # exact if f is linear
        >>> coins.logits.grad
        tensor([1., 1., 1.])
    """

    unbiased = True
    needs_gradient = True
    _min_samples = 2
    moments: Tensor

    def __init__(
        self,
        samples: int = 2,
        *,
        slope: str = "leave-one-out",
        alpha: float | None = None,
        decay: float = 0.95,
    ) -> None:
        super().__init__(samples)
        _checks.one_of("slope", slope, ("leave-one-out", "mean-field"))
        if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
            raise ValueError(f"alpha must be a finite number or None, got {alpha!r}")
        self.slope, self._fixed = slope, alpha
        self.decay = _checks.share("decay", decay, ends=False)
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    @property
    def alpha(self) -> Tensor:
        """The coefficient that the next call will use."""
        return self._alpha(self.moments)

    def _alpha(self, moments: Tensor) -> Tensor:
        if self._fixed is not None:
            return moments.new_full((), self._fixed)
        # The normaliser starts at 0, which shrinks the estimate while it rests on few calls.
        normaliser, covariance, variance = moments
        return -normaliser * covariance * reciprocal(variance)

    def _prepare(self, draws: Draws, f: Function) -> None:
        if self.slope == "mean-field":
            q = draws.q
            mean = q.mean[None].to(q.attached.dtype).clone().requires_grad_()
            values = evaluate(f, mean.clone(), q.batch_shape, self)  # f may write to its input
            (draws.saved,) = torch.autograd.grad(values.sum(), mean)

    def gradient(self, draws: Draws) -> Tensor:
        q = draws.q
        if self.slope == "mean-field":
            slopes = draws.saved.to(draws.x).masked_fill(q.broadcast(draws.weights == 0), 0)
        else:
            slopes = others_mean(draws.gradients)
        R_f = draws.rloo(draws.values)
        D = draws.rloo(q.dot(slopes, draws.score))
        D.sub_(q.jacobian(slopes.sum(0)), alpha=1 / len(slopes))
        if draws.adapt and self._fixed is None:
            D64 = D.double()
            weighted = (D64 * q.broadcast(draws.importance)).flatten()
            products = torch.stack([weighted @ R_f.double().flatten(), weighted @ D64.flatten()])
            self.update(moments=next_moments(self.moments, products, self.decay))
        return R_f.addcmul_(D, self._alpha(draws.state["moments"]).to(D.dtype))
