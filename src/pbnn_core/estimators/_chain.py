"""Gradients through a sequence of discrete choices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pbnn_core import _checks
from pbnn_core.estimators._base import CustomGradient, others_mean
from pbnn_core.estimators._discrete import Discrete, logits_of, unwrapped
from pbnn_core.estimators._side_paths import SidePaths

Policy = Callable[[Tensor, int], Distribution]
Step = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


class Chain(nn.Module):
    """An unbiased gradient of the expected total cost of a sequence of discrete choices.

    Args:
        method: ``"whole"`` is RLOO on whole sequences, :eq:`chain-whole`. ``"to_go"`` charges a
            choice with the costs from its step on, :eq:`chain-to-go`, and suits any state. Both
            take time and memory in proportion to the length. ``"coupled"``, :eq:`chain-coupled`,
            also tries every other value of each variable, and follows that side path until its
            state equals another path's. It has far less variance if states soon merge, as a Markov
            chain's do. If they do not, as a recurrent network's may not, its time can grow as the
            square of the length, and it warns. It starts ``d * (classes - 1)`` side paths a step,
            so it is not for a large vocabulary, and it waits for the device in every step.
        samples: K, the number of paths for each element of the batch. Only ``"coupled"`` can do
            with one.

    Example:
        >>> bias = torch.zeros(1, requires_grad=True)
        >>> def policy(state, t):  # the state is the last bit
        ...     return torch.distributions.Bernoulli(logits=bias + 2 * state - 1)
        >>> def step(state, x, t):  # each 1 costs 1
        ...     return x, x.sum(-1)
        >>> cost = Chain("coupled")(policy, step, torch.zeros(500, 1), 20)
        >>> cost.mean().backward()
        >>> cost.shape, bias.grad.round()
        (torch.Size([500]), tensor([7.]))
    """

    unbiased = True

    def __init__(self, method: str = "coupled", samples: int = 2) -> None:
        super().__init__()
        _checks.one_of("method", method, ("coupled", "to_go", "whole"))
        self.method, fewest = method, 1 if method == "coupled" else 2
        self.samples = _checks.count(f"the samples of Chain({method!r})", samples, minimum=fewest)

    def extra_repr(self) -> str:
        return f"method={self.method!r}, samples={self.samples}"

    def forward(
        self,
        policy: Policy,
        step: Step,
        start: Tensor,
        length: int,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The mean total cost of K paths, ``[*batch]``, to call ``backward`` through.

        The gradient reaches ``start`` and all that the two functions use. The loss must be linear
        in the result, with any weights.

        Both functions see one more axis, of paths, before ``*batch``. Its size can change between
        calls, and they can be called twice for one ``t``. So they must treat each path by itself,
        and keep all that they remember in the state. They may draw noise of their own.

        Args:
            policy: ``policy(state, t)`` gives a ``Bernoulli`` with logits ``[paths, *batch, d]``,
                or a ``OneHotCategorical`` with ``[paths, *batch, d, classes]`` or, for one
                variable, ``[paths, *batch, classes]``. Either may be wrapped in ``Independent``.
                Logits that ignore the state are broadcast.
            step: ``step(state, x, t)`` gives the next state, shaped like ``state``, and the cost,
                ``[paths, *batch]``. The choice ``x`` is shaped like the logits.
            start: The first state, ``[*batch, s]``.
            length: The number of steps; ``t`` is an int, from 0.
            generator: The source of the choices' noise, on the logits' device.
        """
        process, length = _Process(policy, step), _checks.count("length", length)
        if not isinstance(start, Tensor) or not start.ndim or not start.shape[:-1].numel():
            got = tuple(start.shape) if isinstance(start, Tensor) else type(start).__name__
            raise ValueError(
                f"start must be a tensor [*batch, s] whose batch is not empty, got {got}; join "
                "the parts of a state along its last axis"
            )
        state, costs = start.expand(self.samples, *start.shape).clone(), []
        sides = SidePaths(process.policy, process.step, state, length)
        choices: dict[int, tuple[Discrete, Tensor]] = {}  # those whose logits want a gradient
        for t in range(length):
            q = process.policy(state, t)
            u = q.uniform(1, generator)[0]
            x = q.outcome(u)
            following, cost = process.step(state, q, x, t)
            if torch.is_grad_enabled() and q.attached.requires_grad:
                choices[t] = q, x
            if choices and self.method == "coupled":
                sides.advance(t, state, q, u, x, following, cost)
            state = following
            costs.append(cost)
        paid = torch.stack(costs, 1)  # [K, length, *batch]
        total = paid.sum(1).mean(0)
        if not choices:
            return total
        if self.method == "coupled":
            gradients = sides.gradients(choices.values())
        else:
            signals = self._signals(paid.detach())
            gradients = [q.broadcast(signals[:, t]) * (x - q.mean) for t, (q, x) in choices.items()]
        logits = torch.cat([q.attached.flatten(start.ndim) for q, _ in choices.values()], -1)
        G = torch.cat([G_t.flatten(start.ndim) for G_t in gradients], -1)

        def weighted(weights: Tensor, _: None) -> Tensor:  # without a weight, a cost may be NaN
            return (G * weights[..., None] / len(G)).masked_fill_(weights[..., None] == 0, 0)

        _, zero = CustomGradient.apply(logits, total.detach(), total.shape, weighted, self)
        return total + zero.to(total.dtype)

    def _signals(self, costs: Tensor) -> Tensor:
        """What multiplies the score of each choice; like ``costs``, ``[K, length, *batch]``."""
        costs = costs.to(torch.promote_types(costs.dtype, torch.float32))
        excess = costs - others_mean(costs)  # before the sum, lest a large total swamp it
        if self.method == "whole":
            return excess.sum(1, keepdim=True).expand_as(excess)
        return excess.flip(1).cumsum(1).flip(1)


class _Process:
    """The caller's two functions, on states ``[paths, *batch, s]``, behind checks."""

    def __init__(self, policy: Policy, step: Step) -> None:
        self._functions: dict[str, Callable] = {"policy": policy, "step": step}
        self._has_paths: dict[tuple[bool, int], bool] = {}  # by the kind and rank of the logits
        for name, function in self._functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}")

    def policy(self, state: Tensor, t: int) -> Discrete:
        """The distribution of the choice, with the batch shape ``[paths, *batch]``."""
        distribution = self._call("policy", t, state)
        logits, one_hot = logits_of(distribution, f"at step {t}, Chain")
        base, lead = unwrapped(distribution), state.shape[:-1]
        if not one_hot and "probs" in vars(base):  # a side path must not take a barred value
            logits = logits.masked_fill(base.probs == 0, -math.inf)
            logits = logits.masked_fill(base.probs == 1, math.inf)
        # Logits [2, 3] may or may not hold 2 paths. We see once if one more path changes them.
        key, has_paths = (one_hot, logits.ndim), logits.ndim > len(lead) + one_hot
        if not has_paths and key not in self._has_paths:
            with torch.no_grad():
                more = self._call("policy", t, torch.cat([state, state[:1]]))
            self._has_paths[key] = logits_of(more, "Chain")[0].shape != logits.shape
        has_paths = has_paths or self._has_paths[key]
        is_one_variable = logits.shape[:-1] in ([lead] if has_paths else [lead[1:], ()])
        event_dims = 2 if one_hot and not is_one_variable else 1
        if base is not distribution:
            event_dims = len(distribution.event_shape)
        given = logits.shape[: max(logits.ndim - event_dims, 0)]
        fits = all(a in (1, b) for a, b in zip(given[::-1], lead[::-1], strict=False))
        if not (fits and logits.ndim and logits.numel()) or (has_paths and len(given) != len(lead)):
            wanted = ", ".join([*map(str, lead), "[d,] classes" if one_hot else "d"])
            raise ValueError(
                f"at step {t}, policy must give logits of shape ({wanted}) for a state of shape "
                f"{tuple(state.shape)}, got {tuple(logits.shape)}; one bit is d = 1"
            )
        return Discrete(logits.expand(lead + logits.shape[len(given) :]), one_hot, event_dims)

    def step(self, state: Tensor, q: Discrete, x: Tensor, t: int) -> tuple[Tensor, Tensor]:
        """The next state and the cost. ``q`` tells how the caller lays out a choice."""
        x = q.unflattened(x).to(q.attached.dtype, copy=True)  # copies, as step may write to them
        name, result = f"at step {t}, step", self._call("step", t, state.clone(), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"{name} must return a pair (state, cost), got {type(result).__name__}"
            )
        following = _checks.returned(name, result[0], state.shape, " for the next state")
        cost = _checks.returned(name, result[1], state.shape[:-1], " for the cost of each path")
        return following, cost if cost.is_floating_point() else cost.to(x.dtype)

    def _call(self, name: str, t: int, *tensors: Tensor) -> Any:
        try:
            return self._functions[name](*tensors, t)
        except Exception as error:
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
            error.add_note(f"At step {t}, Chain called {name} on {shapes}; axis 0 holds the paths.")
            raise
