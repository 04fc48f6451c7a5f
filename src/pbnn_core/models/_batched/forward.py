"""Running one architecture under many sets of weights, by the fastest route that it allows."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from pbnn_core import _random
from pbnn_core.models._batched import hooks, inputs, precision, stacked_mlp, units
from pbnn_core.models._batched.in_turn import InTurn
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.template import Output, Result, Template, WorkingCopy


class BatchedNetwork:
    """A module's code, for which every call supplies the tensors. There are four routes:

    - a plain multilayer network is a few batched products;
    - ``"vmap"`` batches any other, if torch can;
    - ``"loop"`` calls it once for each copy;
    - ``"in turn"`` does too, but holds the weights and activations of one copy at a time.
    """

    def __init__(self, network: nn.Module, output: Output, independent_rows: bool | None) -> None:
        self.template, self.independent_rows = Template(network, output), independent_rows
        self.is_mlp = output is None and stacked_mlp.supports(network)
        self.signature = self.template.signature
        #: These layers rebuild their list of weights in every call, so no graph replays them.
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
        #: For each kind of input whose rows have proved independent, the fewest in a part.
        self.fewest_rows: dict[Any, int] = {}
        self._routes: dict[tuple[Any, ...], str] = {}
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_working": None, "_routes": self._routes.copy(), "fewest_rows": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The working copy is made now, since torch.export could not follow that in a call."""
        vars(self).update(state)
        self._working: Any = None if self.is_mlp else WorkingCopy(self.template)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def prepared(self, x: Inputs, layout: Layout) -> Inputs:
        """``x`` as the network takes it."""
        x = layout.converted(self.signature.without_targets(x))
        if not (parts := inputs.leaves(x)):
            raise TypeError(
                "x must consist of tensors or numeric NumPy arrays, and this "
                f"{type(x).__name__} holds none; a tokenizer needs return_tensors='pt'"
            )
        if all(part.shape[:1] in ((), (0,)) for part in parts):
            raise ValueError(f"x must have at least one row; got shapes {inputs.shapes(x)}")
        return x

    def is_stacked_mlp(self, x: Inputs, axes: int = 2) -> bool:
        """Whether ``x`` may take the first route."""
        is_table = isinstance(x, Tensor) and x.ndim == axes and not inputs.is_sparse(x)
        return self.is_mlp and is_table and not hooks.are_global()

    def __call__(
        self,
        layout: Layout,
        draws: Tensor,
        x: Inputs,
        *,
        training: bool,
        per_member: bool = False,
        widened: bool = False,
    ) -> Tensor:
        """Outputs ``[samples, members, N, ...]`` under ``draws``, which are whole tables
        ``[samples, members, P]`` or the Bayesian weights alone, ``[samples, K]``.

        With ``per_member``, each tensor of ``x`` has the members on an axis before its rows.
        With ``widened``, the outputs are for a loss, and so have at least single precision.
        """
        x = self.prepared(x, layout)
        if per_member:
            inputs.check_members("x", x, layout.members)
        layout.attach_gradient_hooks()
        dtypes = *layout.floats, precision.autocast_dtype(draws.device)
        if not (widened and torch.float16 in dtypes):
            return self.run(layout, draws, x, training, per_member)
        scale = precision.GradientScale()
        draws = layout.table(draws) if draws.ndim == 2 and layout.train_points else draws
        draws, x = inputs.apply(scale.undone_at, (draws, x))
        return scale.applied_at(self.run(layout, draws, x, training, per_member).to(draws.dtype))

    def run(
        self,
        layout: Layout,
        draws: Tensor,
        x: Inputs,
        training: bool,
        stacked: bool,
        trace: Any = None,
    ) -> Tensor:
        """If ``stacked``, ``x`` is a stack of data sets, which the copies take in turn. A plain
        multilayer network fills ``trace``."""
        copies, scales = len(draws) * layout.members, layout.units
        is_large = draws.ndim == 2 and layout.is_large and copies > 1
        if self.is_mlp and isinstance(x, Tensor) and not inputs.is_sparse(x):
            x = x.to(layout.floats[0])
            stacked_mlp.check_width(self.template.module, x.shape[stacked:])
        if "input_scale" in scales:
            part, *others = inputs.leaves(x)
            part, stacked = units.standard_inputs(scales, part, layout.members, stacked)
            x = inputs.rebuilt(x, [part, *others])
        if self.is_stacked_mlp(x, 2 + stacked) and not is_large:
            tensors, sets = layout.tensors(draws), x if stacked else x[None]
            output = stacked_mlp.run(self.template, tensors, sets, copies, training, trace)
        else:
            # Threads share the working copy. vmap warns of each operation that it loops over; the
            # network's own warnings are seen when its rows are probed.
            with _random.TURN, warnings.catch_warnings(action="ignore", category=UserWarning):
                self._working = self._working or _uncompiled(WorkingCopy)(self.template)
                call = _Call(self._working, layout, x, training, stacked)
                output = _uncompiled(call.in_turn)(draws) if is_large else self._routed(call, draws)
        return units.own_outputs(scales, output.unflatten(0, (len(draws), layout.members)))

    def _routed(self, call: "_Call", draws: Tensor) -> Tensor:
        """By the route that has worked for such a call."""
        is_exporting = getattr(torch.compiler, "is_exporting", bool)  # from torch 2.7 on
        if torch.jit.is_tracing() or is_exporting():  # neither can follow a trial
            return call(_Call.loop, draws)
        is_many = len(draws) * call.layout.members > 1
        parts = len(inputs.leaves(call.x))
        case = call.training, torch.is_grad_enabled(), parts, call.stacked, is_many
        route = self._routes.get(case) or _uncompiled(call.best_route)(draws, is_many)
        if route == "vmap":
            try:
                output = call(_Call.vmap, draws)
            except Exception:  # these values may take a branch that the trial's did not
                route = "loop"
        if route == "loop":
            output = _uncompiled(call)(_Call.loop, draws)
        elif route == "in turn":
            output = _uncompiled(call.in_turn)(draws)
        self._routes[case] = route
        return output


def _uncompiled(function: Any) -> Any:
    """Hidden from torch.compile, whose import takes seconds and is spared if it is not at work."""
    if not torch.compiler.is_compiling():
        return function
    return torch.compiler.disable(lambda *arguments: function(*arguments))


@dataclasses.dataclass
class _Call:
    """Each route gives outputs ``[copies, N, ...]``, and updates the layout's buffers."""

    working: WorkingCopy
    layout: Layout
    x: Inputs
    training: bool
    stacked: bool

    def __post_init__(self) -> None:
        self.constants = self.layout.converted(self.working.template.sparse)

    def __call__(self, route: Any, draws: Tensor) -> Tensor:
        return route(self, self.layout.tensors(draws))

    def vmap(self, tensors: Mapping[str, Tensor]) -> Tensor:
        shared = {name: tensor[0] for name, tensor in tensors.items() if len(tensor) == 1}
        own = {name: tensor for name, tensor in tensors.items() if len(tensor) > 1}

        def one(own: dict[str, Tensor], parts: list[Tensor]) -> Result:
            x = inputs.rebuilt(self.x, parts)
            return self.working.run(self.constants | shared | own, x, self.training)

        x = inputs.cycle(self.x, max(map(len, own.values()))) if self.stacked else self.x
        every = torch.vmap(one, in_dims=(0, 0 if self.stacked else None), randomness="different")
        output, buffers = every(own, inputs.leaves(x))
        self.layout.keep_buffers(buffers)
        return output

    def loop(self, tensors: Mapping[str, Tensor]) -> Tensor:
        # One unbind a tensor, where indexing would cost a full-size gradient a copy. Buffers get
        # version counters of their own, or one copy's update would spoil another's backward.
        is_traced = torch.jit.is_tracing()
        parts = {
            name: tensor.unbind()
            if tensor.requires_grad or is_traced
            else [part.data for part in tensor]
            for name, tensor in tensors.items()
        }
        data, results = self.data_sets(), []
        for i in range(max(map(len, parts.values()))):
            own = {name: part[i % len(part)] for name, part in parts.items()} | self.constants
            results.append(self.working.alone(own, data[i % len(data)], self.training))
        return self.stacked_results(results)

    def in_turn(self, draws: Tensor) -> Tensor:
        draws = self.layout.table(draws) if draws.ndim == 2 and self.layout.train_points else draws
        return InTurn.apply(self, draws.flatten(1), *inputs.leaves(self.x))

    def data_sets(self, parts: Sequence[Tensor] = ()) -> list[Inputs]:
        """Of ``x``, or of other ``parts`` in its place."""
        parts = parts or inputs.leaves(self.x)
        sets = zip(*parts, strict=True) if self.stacked else [parts]
        return [inputs.rebuilt(self.x, each) for each in sets]

    def stacked_results(self, results: list[Result]) -> Tensor:
        outputs, buffers = zip(*results, strict=True)
        first = buffers[: self.layout.members]
        self.layout.keep_buffers({n: torch.stack([each[n] for each in first]) for n in first[0]})
        return torch.stack(outputs)

    def best_route(self, draws: Tensor, is_many: bool) -> str:
        """vmap has no rule for LSTM, GRU or value-dependent branches, and it skips gradient hooks.
        A fault of the network itself is not hidden: the route that is chosen meets it again."""
        watch = hooks.Watch()
        if torch.is_grad_enabled() and not self._works(_Call.loop, draws, 1, watch):
            return "in turn"
        may_batch = is_many and not watch.has_seen
        return "vmap" if may_batch and self._works(_Call.vmap, draws, 2, nullcontext()) else "loop"

    def _works(self, route: Any, draws: Tensor, copies: int, watch: Any) -> bool:
        """Forwards and backwards, in a trial that leaves no trace. It fails for a network that
        runs again in the backward pass, when the module no longer has its tensors."""
        x = inputs.apply(lambda part: (part[:copies] if self.stacked else part).detach(), self.x)
        working, layout = WorkingCopy(self.working.template), self.layout.detached()
        moving = draws[:copies].detach().requires_grad_(torch.is_grad_enabled())
        tensors = {name: tensor[:copies] for name, tensor in layout.tensors(moving).items()}
        layout.stateful = []  # so that it keeps no buffers
        trial = dataclasses.replace(self, working=working, layout=layout, x=x)
        no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks("they need the module")
        try:
            with _random.seeded(0, moving.device), no_checkpoints, watch:
                if (output := route(trial, tensors)).requires_grad:
                    torch.autograd.grad(output.sum(), moving, allow_unused=True)
        except Exception:
            return False
        return True
