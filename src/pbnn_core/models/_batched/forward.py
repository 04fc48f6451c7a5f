"""Running one architecture under many sets of weights, by the fastest route that it allows."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pbnn_core import _random
from pbnn_core.models._batched import hooks, in_turn, inputs, precision, stacked_mlp, units
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.template import Output, Template, WorkingCopy

_VMAP_LOOPS = "There is a performance drop"  # its warning of a missing rule

Result = tuple[Tensor, dict[str, Tensor]]


class BatchedNetwork:
    """A module's code, for which every call supplies the tensors. There are four routes:

    - a plain multilayer network is a few batched products;
    - ``"vmap"`` batches any other, if torch can;
    - ``"loop"`` calls it once for each copy;
    - ``"in turn"`` does too, but holds the weights and activations of one copy at a time.
    """

    def __init__(self, network: nn.Module, output: Output, independent_rows: bool | None) -> None:
        self.template, self.independent_rows = Template(network, output), independent_rows
        self.is_mlp = output is None and stacked_mlp.supports(self.template.module)
        self.signature = self.template.signature
        self._routes: dict[tuple[Any, ...], str] = {}
        self._working: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_working": None, "_routes": self._routes.copy()}

    @property
    def recurrent(self) -> list[nn.RNNBase]:
        """These layers rebuild their list of weights in every call, so no graph replays them."""
        return [each for each in self.template.module.modules() if isinstance(each, nn.RNNBase)]

    def prepared(self, x: Inputs, layout: Layout) -> Inputs:
        """``x`` as the network takes it."""
        x = inputs.convert(self.signature.without_targets(x), layout.loc.device, layout.floats)
        inputs.check_not_empty(x)
        return x

    def constants(self, layout: Layout) -> dict[str, Tensor]:
        """What the module needs and the layout cannot hold."""
        return inputs.convert(self.template.sparse, layout.loc.device, layout.floats)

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
        if not (widened and precision.has_float16(layout)):
            return self.run(layout, draws, x, training=training, stacked=per_member)
        scale = precision.GradientScale()
        draws = layout.table(draws) if draws.ndim == 2 and layout.train_points else draws
        draws, x = inputs.apply(scale.undone_at, (draws, x))
        output = self.run(layout, draws, x, training=training, stacked=per_member)
        return scale.applied_at(output.to(layout.loc.dtype))

    def run(
        self,
        layout: Layout,
        draws: Tensor,
        x: Inputs,
        *,
        training: bool,
        stacked: bool,
        trace: stacked_mlp.Trace | None = None,
    ) -> Tensor:
        """If ``stacked``, ``x`` is a stack of data sets, which the copies take in turn. A plain
        multilayer network fills ``trace``."""
        copies, scales = len(draws) * layout.members, layout.units
        is_large = draws.ndim == 2 and layout.is_large and copies > 1
        is_mlp = self.is_mlp and isinstance(x, Tensor) and not inputs.is_sparse(x)
        if is_mlp:
            x = x.to(layout.floats[0])
            stacked_mlp.check_width(self.template.module, x[0] if stacked else x)
        if "input_scale" in scales:
            part, *others = inputs.leaves(x)
            part, stacked = units.standard_inputs(scales, part, layout.members, stacked)
            x = inputs.rebuilt(x, [part, *others])
        if is_mlp and x.ndim == 2 + stacked and not is_large and not hooks.are_global():
            tensors = layout.tensors(draws)
            tensors = {name: tensors[first] for name, first in self.template.aliases.items()}
            sets = x if stacked else x[None]
            output = stacked_mlp.run(self.template.module, tensors, sets, copies, training, trace)
            output = output.unflatten(0, (len(draws), layout.members))
        else:
            output = self._run_any(layout, draws, x, training, stacked, is_large)
        return units.own_outputs(scales, output)

    def _run_any(
        self,
        layout: Layout,
        draws: Tensor,
        x: Inputs,
        training: bool,
        stacked: bool,
        is_large: bool,
    ) -> Tensor:
        # Threads share the working copy, the filters of warnings and cuDNN's switch.
        with (
            _random.TURN,
            self._differentiable_on(layout.loc.device, training),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", _VMAP_LOOPS)
            self._working = self._working or _uncompiled(WorkingCopy)(self.template)
            call = _Call(self._working, layout, self.constants(layout), x, training, stacked)
            many = len(draws) * layout.members > 1
            case = (training, torch.is_grad_enabled(), len(inputs.leaves(x)), stacked, many)
            route = "in turn" if is_large else self._routes.get(case)
            route = route or _uncompiled(call.first_route_that_works)(draws)
            try:
                output, buffers = (call if route == "vmap" else _uncompiled(call))(route, draws)
            except Exception:
                if route != "vmap":
                    raise
                route = "loop"  # these values may take a branch that the trial's did not
                output, buffers = _uncompiled(call)(route, draws)
            if not is_large:
                self._routes[case] = route
        if training:
            layout.keep_buffers(buffers)
        return output.unflatten(0, (len(draws), layout.members))

    @contextmanager
    def _differentiable_on(self, device: torch.device, training: bool) -> Iterator[None]:
        """cuDNN has no backward pass for an RNN in eval mode, so torch's own kernels run that."""
        may_differentiate = device.type == "cuda" and torch.is_grad_enabled()
        if not may_differentiate or all(training and layer.training for layer in self.recurrent):
            yield
            return
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = was_enabled


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hidden from torch.compile, which takes seconds to import and cannot be at work before."""
    if "torch._dynamo" not in sys.modules:
        return function
    return torch.compiler.disable(lambda *arguments: function(*arguments))


class _Call:
    """Each route gives outputs ``[copies, N, ...]``, and the buffers after the call."""

    def __init__(
        self,
        working: WorkingCopy,
        layout: Layout,
        constants: dict[str, Tensor],
        x: Inputs,
        training: bool,
        stacked: bool,
    ) -> None:
        self.working, self.layout, self.constants = working, layout, constants
        self.x, self.training, self.stacked = x, training, stacked

    def __call__(self, route: str, draws: Tensor) -> Result:
        if route == "in turn":
            parts = self.working, self.layout, self.constants
            return in_turn.run(*parts, draws, self._data_sets(), training=self.training)
        tensors, copies = self.layout.tensors(draws), len(draws) * self.layout.members
        output, replaced = (self._vmap if route == "vmap" else self._loop)(tensors, copies)
        return output, tensors | replaced

    def first_route_that_works(self, draws: Tensor) -> str:
        """vmap has no rule for LSTM, GRU or value-dependent branches, and it skips gradient hooks.
        After a loop the module is empty, which fails a network that runs again in the backward
        pass, as checkpointing does.

        A fault of the network itself is not hidden: the route that is chosen meets it again.
        """
        if torch.is_grad_enabled():
            with hooks.Watch() as watch:
                if not self._works("loop", draws, 1):
                    return "in turn"
            if watch.has_seen or hooks.in_backward(self.working.module):
                return "loop"
        is_many = len(draws) * self.layout.members > 1
        return "vmap" if is_many and self._works("vmap", draws, 2) else "loop"

    def _works(self, route: str, draws: Tensor, copies: int) -> bool:
        """The trial leaves no trace."""
        x = inputs.apply(lambda part: (part[:copies] if self.stacked else part).detach(), self.x)
        working = WorkingCopy(self.working.template, for_trial=True)
        trial = _Call(working, self.layout, self.constants, x, self.training, self.stacked)
        moving = draws[:copies].detach().requires_grad_(torch.is_grad_enabled())
        tensors = {
            n: tensor[:copies] for n, tensor in self.layout.detached().tensors(moving).items()
        }
        with _random.seeded(0, moving.device), warnings.catch_warnings():
            # A rule of vmap that warns is not to be trusted.
            warnings.simplefilter("error" if route == "vmap" else "ignore", UserWarning)
            warnings.filterwarnings("ignore", _VMAP_LOOPS)
            try:
                output, _ = (trial._vmap if route == "vmap" else trial._loop)(tensors, copies)
                if output.requires_grad:  # under vmap, attention may take a path with no backward
                    torch.autograd.grad(output.sum(), moving, allow_unused=True)
            except Exception:
                return False
        return True

    def _data_sets(self) -> list[Inputs]:
        if not self.stacked:
            return [self.x]
        return [inputs.take(self.x, i) for i in range(len(inputs.leaves(self.x)[0]))]

    def _loop(self, tensors: Mapping[str, Tensor], copies: int) -> Result:
        # One unbind a tensor, where indexing would cost a full-size gradient a copy. Buffers get
        # version counters of their own, or one copy's update would spoil another's backward.
        parts = {
            name: tensor.unbind() if tensor.requires_grad else [part.data for part in tensor]
            for name, tensor in tensors.items()
        }
        data, results = self._data_sets(), []
        for i in range(copies):
            own = {name: part[i % len(part)] for name, part in parts.items()} | self.constants
            results.append(self.working.alone(own, data[i % len(data)], training=self.training))
        outputs, replaced = zip(*results, strict=True)
        return torch.stack(outputs), {
            name: torch.stack([each.get(name, parts[name][i]) for i, each in enumerate(replaced)])
            for name in self.layout.stateful
            if any(name in each for each in replaced)
        }

    def _vmap(self, tensors: Mapping[str, Tensor], copies: int) -> Result:
        shared = {name: tensor[0] for name, tensor in tensors.items() if len(tensor) == 1}
        own = {name: tensor for name, tensor in tensors.items() if len(tensor) > 1}
        run = torch.vmap(
            lambda own, parts: self.working(
                self.constants | shared | own, inputs.rebuilt(self.x, parts), training=self.training
            ),
            in_dims=(0, 0 if self.stacked else None),
            randomness="different",
        )
        return run(own, inputs.leaves(inputs.cycle(self.x, copies) if self.stacked else self.x))
