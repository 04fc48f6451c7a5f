"""The call that all estimators share, and the way their gradient enters autograd."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.distributions import Distribution

from pbnn_core import _checks, _random
from pbnn_core.estimators._discrete import Discrete, Function, as_discrete

SHAPE_ADVICE = "; sum over the variables, and keep the sample and batch dimensions"


class Draws:
    """One call's samples and what is known at them, as :meth:`Estimator.gradient` gets it.

    Every tensor is detached. For classes, read ``d, classes`` for ``d``. The event axes of an
    ``Independent`` are flattened into ``d``.

    Example:
        >>> class Plain(Estimator):
        ...     def gradient(self, draws):
        ...         print(draws.x.shape, draws.values.shape)
        ...         return draws.reinforce(draws.values)
        >>> coins = torch.distributions.Bernoulli(logits=torch.zeros(3, requires_grad=True))
        >>> Plain(4)(lambda x: x.sum(-1), coins).backward()
        torch.Size([4, 3]) torch.Size([4])
    """

    #: The samples, ``[K, *batch, d]``.
    x: Tensor
    #: ``f`` at each of them, ``[K, *batch]``. Like ``gradients``, it is 0 where ``weights`` is.
    values: Tensor
    #: The gradient of ``f`` at each, ``[K, *batch, d]``, if the estimator ``needs_gradient``.
    gradients: Tensor
    #: The derivative of the caller's loss in the returned values, ``[*batch]``.
    weights: Tensor
    #: The estimator's buffers as they were before ``x`` was drawn. Reading these, and not the
    #: live ones, keeps an estimator unbiased when it is called twice before one ``backward``.
    state: dict[str, Tensor]
    #: Whether to learn from these samples. True in ``train()`` mode, on the first ``backward``.
    adapt: bool
    distribution: Distribution
    generator: Generator | None
    returned: Tensor  # the values before any is set to 0
    saved: Any  # whatever an estimator works out in forward, and needs in backward

    def __init__(self, q: Discrete, x: Tensor, state: dict[str, Tensor], adapt: bool) -> None:
        self.q, self.x, self.state, self.adapt = q, x, state, adapt

    @property
    def mean(self) -> Tensor:
        """The probabilities, ``[*batch, d]``."""
        return self.q.mean

    @cached_property
    def score(self) -> Tensor:
        """The gradient of each sample's log-probability in the logits, ``x - mean``."""
        return self.x - self.q.mean

    @cached_property
    def importance(self) -> Tensor:
        """How much each element's variance counts. The squared weights, with a sum of 1."""
        squares = self.weights.double().square()
        return squares / squares.sum()

    def reinforce(self, signal: Tensor) -> Tensor:
        """The mean over samples of ``signal``, ``[K, *batch]``, times the score."""
        return (self.q.broadcast(signal / len(signal)) * self.score).sum(0)

    def rloo(self, values: Tensor) -> Tensor:
        """The operation R of :eq:`rloo`, on any ``values``, ``[K, *batch]``."""
        return self.reinforce(values - others_mean(values))


class Estimator(nn.Module):
    """The base of all gradient estimators. For one of your own, define :meth:`gradient`.

    Args:
        samples: K, the number of samples for each element of the batch.

    Example:
        >>> class Centred(Estimator):  # RLOO, if the factor is there
        ...     unbiased = True
        ...     def gradient(self, draws):
        ...         signal = draws.values - draws.values.mean(0)
        ...         return draws.reinforce(signal * self.samples / (self.samples - 1))
        >>> logits = torch.zeros(5, 3, requires_grad=True)
        >>> value = Centred(4)(lambda x: x.sum(-1), torch.distributions.Bernoulli(logits=logits))
        >>> value.sum().backward()
        >>> value.shape, logits.grad.shape
        (torch.Size([5]), torch.Size([5, 3]))
    """

    #: Whether the gradient's expectation is the true gradient, for every ``f``.
    unbiased = False
    #: Whether it uses the gradient of ``f`` in ``x``, so that ``f`` must take real inputs.
    needs_gradient = False
    #: Whether the gradient is a fixed function of K independent samples, so that
    #: :func:`check_bias` can enumerate them.
    enumerable = True
    _min_samples = 1
    _bernoulli_only = False

    def __init__(self, samples: int = 1) -> None:
        super().__init__()
        name = f"the samples of {type(self).__name__}"
        self.samples = _checks.count(name, samples, minimum=self._min_samples)

    def extra_repr(self) -> str:
        return f"samples={self.samples}"

    def forward(
        self,
        f: Function,
        distribution: Distribution,
        *,
        generator: Generator | None = None,
        draws: Tensor | None = None,
    ) -> Tensor:
        """An estimate of the expectation of ``f``, ``[*batch]``, to call ``backward`` through.

        The logits get this estimator's gradient, and whatever ``f`` uses gets the ordinary one.
        The loss must be linear in the result, with any weights.

        Args:
            f: Maps ``[K, *batch, d]`` (classes: ``[K, *batch, d, classes]``) to ``[K, *batch]``.
                It must treat each sample by itself, which BatchNorm in training does not. It may
                call an estimator in turn.
            distribution: ``Bernoulli`` or ``OneHotCategorical``, with logits ``[*batch, d]`` or
                ``[*batch, d, classes]``. A logit of minus infinity rules a class out. Wrapped in
                ``Independent``, its event axes take the place of ``d``, so that ``f`` returns
                ``[K, *distribution.batch_shape]``. :class:`Reinforce` and :class:`RLOO` take any
                other distribution too. On a GPU, torch's validation of a distribution waits for
                the device; for classes only ``Distribution.set_default_validate_args(False)``
                turns all of it off.
            generator: The source of the noise, on the logits' device.
            draws: Samples to use in place of fresh ones.
        """
        return self._estimate(f, distribution, generator, draws)

    def gradient(self, draws: Draws) -> Tensor:
        """The estimate of the gradient in the logits, shaped like them. Runs in ``backward``."""
        raise NotImplementedError(f"{type(self).__name__} must define gradient(self, draws)")

    @torch.no_grad()
    def update(self, **values: Tensor) -> None:
        """Set these buffers, unless any value is not finite. It does not wait for the device."""
        spoilt = reduce(torch.add, ((value - value).sum() for value in values.values())).isnan()
        may_be_spoilt = _may_hold(spoilt)
        for name, value in values.items():
            buffer = self.get_buffer(name)
            buffer.copy_(buffer.where(spoilt, value) if may_be_spoilt else value)

    def _estimate(
        self, f: Function, distribution: Distribution, generator: Generator | None, x: Tensor | None
    ) -> Tensor:
        name = type(self).__name__
        q = as_discrete(distribution, name)
        if self._bernoulli_only and q.one_hot:
            raise TypeError(f"{name} is for Bernoulli variables only; use RLOO, DoubleCV or RODEO")
        f = q.on_flattened(f)
        is_given = x is not None
        x = self._draw(q, generator) if x is None else q.checked("draws", x, self.samples)
        draws = Draws(q, x, self._snapshot(x.device), self.training)
        draws.distribution, draws.generator = distribution, generator
        x = self._inputs(draws, is_given).to(q.attached.dtype)
        if not (torch.is_grad_enabled() and q.attached.requires_grad):
            return evaluate(f, x, q.batch_shape).mean(0)
        self._prepare(draws, f)
        x, zero = self._attach(draws, x)
        values = evaluate(f, x if self.needs_gradient else x.detach(), q.batch_shape, self)
        draws.returned = values.detach().to(q.logits.dtype, copy=True)
        return values.mean(0) + zero

    def _attach(self, draws: Draws, x: Tensor) -> tuple[Tensor, Tensor]:
        rule = partial(self._backward, draws)
        return CustomGradient.apply(draws.q.attached, x, draws.q.batch_shape, rule, self)

    def _backward(self, draws: Draws, weights: Tensor, grad_x: Tensor) -> Tensor:
        draws.weights = weights.to(draws.returned.dtype)
        w, unused = draws.q.broadcast(draws.weights), weights == 0  # in padding, f may be NaN
        has_padding = _may_hold(unused)

        def cleared(values: Tensor) -> Tensor:
            return values.masked_fill_(draws.q.broadcast(unused), 0) if has_padding else values

        draws.values = draws.returned.masked_fill(unused, 0)
        if self.needs_gradient:
            draws.gradients = cleared(grad_x / (w / self.samples))
        G, draws.adapt = self.gradient(draws), False
        _checks.returned(f"{type(self).__name__}.gradient", G, draws.q.logits.shape)
        return cleared(G * w)

    def _draw(self, q: Discrete, generator: Generator | None) -> Tensor:
        return q.outcome(q.uniform(self.samples, generator))

    def _inputs(self, draws: Draws, is_given: bool) -> Tensor:
        return draws.x

    def _prepare(self, draws: Draws, f: Function) -> None:
        """Whatever needs the caller's functions, whose variables may change before ``backward``."""

    def _snapshot(self, device: torch.device) -> dict[str, Tensor]:
        state = dict(self.named_buffers())
        if any(buffer.device != device for buffer in state.values()):
            self.to(device)
        return {name: buffer.to(device, copy=True) for name, buffer in state.items()}

    def _apply(self, fn: Function, recurse: bool = True) -> "Estimator":
        """Casting the model that holds an estimator must not round its float64 state."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            keep = tensor.dtype == torch.float64 != result.dtype
            return tensor.to(result.device) if keep and not tensor.requires_grad else result

        return super()._apply(moved, recurse)


class CustomGradient(torch.autograd.Function):
    """Gives a copy of ``x`` for ``f``, and a zero to add to the result. So ``rule`` receives the
    caller's weights and the gradient of ``f`` together, from the pass that ``f`` needs anyway."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, x: Tensor, shape: Any, rule: Callable, by: Any) -> Any:
        ctx.rule, ctx.name = rule, type(by).__name__
        ctx.set_materialize_grads(False)
        return x.clone(), logits.new_zeros(shape)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor | None, weights: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                f"{ctx.name} cannot be called inside RELAX, nor with create_graph=True: it gives "
                "first derivatives only. Put RELAX innermost, or RLOO, DoubleCV or RODEO outside"
            )
        if weights is None:
            raise RuntimeError("the loss uses the samples, but not the estimator's result")
        return ctx.rule(weights, grad_x), None, None, None, None


def evaluate(f: Function, x: Tensor, batch: torch.Size, by: Estimator | None = None) -> Tensor:
    """``f(x)``, checked. For an estimator ``by``, any gradient that ``x`` awaits must reach it."""
    name, source = f"f, at samples {tuple(x.shape)},", x.grad_fn
    values = _checks.returned(name, f(x), (len(x), *batch), SHAPE_ADVICE)
    if by is not None and source is not None and not _depends_on(values, source):
        raise ValueError(
            f"{type(by).__name__} needs the gradient of f in x, and f has none; write f in "
            "differentiable torch operations on real x, or use RLOO, which needs values only"
        )
    return values if values.is_floating_point() else values.to(x.dtype)


def _depends_on(output: Tensor, source: torch.autograd.graph.Node) -> bool:
    waiting, seen = [output.grad_fn], set()
    while waiting and source not in seen:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return source in seen


def _may_hold(condition: Tensor) -> bool:
    """Whether it may be true anywhere. We look only on a CPU, where that takes no wait."""
    return not condition.is_cpu or bool(condition.any())


def drawing_from(generator: Generator | None) -> contextlib.AbstractContextManager[None]:
    """For torch's distributions, which take no generator. It waits for the device."""
    if generator is None:
        return contextlib.nullcontext()
    seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return _random.seeded(int(seed), generator.device)


def others_mean(values: Tensor) -> Tensor:
    """For each sample, the mean over the others."""
    return values.flip(0) if len(values) == 2 else (values.sum(0) - values) / (len(values) - 1)
