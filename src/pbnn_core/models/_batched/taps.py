"""Reading the inputs and results of a network's linear and convolutional layers.

A row's gradient in one of their weights is an entry of the layer's input times an entry of the
gradient at its result. So one backward pass for all rows gives each row's gradient.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pbnn_core import _random
from pbnn_core.models._batched import inputs, precision, units
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.template import WorkingCopy

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRIAL_ROWS, _TRIAL_WEIGHTS = 3, 16


class Call(NamedTuple):
    #: The layer's tapped parameters, as the layout names them.
    names: list[str]
    layer: Any
    given: Tensor
    result: Tensor


class Taps:
    """One member at its means, in eval mode, with taps on the layers of some parameters."""

    def __init__(
        self, network: BatchedNetwork, layout: Layout, member: int, names: Collection[str]
    ) -> None:
        self.shapes, self.working = layout.shapes, WorkingCopy(network.template)
        self.tensors = layout.of_member(member, layout.means().detach()[member])
        self.tensors |= layout.converted(network.template.sparse)
        self.units = {name: values[[member % len(values)]] for name, values in layout.units.items()}
        self._dtype = layout.floats[0] if network.is_mlp else None
        for path, layer in self.working.module.named_modules():
            own = [
                n for n in (f"{path}.weight".lstrip("."), f"{path}.bias".lstrip(".")) if n in names
            ]
            if own and isinstance(layer, _LAYERS):
                layer.register_forward_hook(functools.partial(self._note, own), prepend=True)

    def __call__(self, x: Inputs) -> tuple[Tensor, list[Call]]:
        """The output ``[N, ...]``, and the calls of the tapped layers."""
        part, *others = inputs.leaves(x)
        part = part.to(dtype=self._dtype)
        if "input_scale" in self.units:
            part, _ = units.standard_inputs(self.units, part, 1, False)
        self._calls: list[Call] = []
        output, _ = self.working.run(self.tensors, inputs.rebuilt(x, [part, *others]), False)
        calls, self._calls = self._calls, []
        return units.own_outputs(self.units, output[None, None])[0, 0], calls

    def _note(self, names: list[str], layer: nn.Module, given: Any, result: Tensor) -> Tensor:
        self._calls.append(Call(names, layer, given[0], result.requires_grad_()))
        return result.clone()  # which the next layer may overwrite

    def gradients(
        self, calls: list[Call], slopes: tuple[Tensor, ...], places: dict[str, Tensor], rows: int
    ) -> Tensor:
        """``[rows, weights]``, in the ``places`` of each flattened parameter, from the gradients
        at the calls' results."""
        dtype = precision.widened(slopes[0].dtype)
        found = {name: own.new_zeros(rows, len(own), dtype=dtype) for name, own in places.items()}
        for call, slope in zip(calls, slopes, strict=True):
            for name in found.keys() & call.names:
                outputs, *factor = torch.unravel_index(places[name], self.shapes[name])
                terms = _by_position(call, slope, rows).index_select(1, outputs).to(dtype)
                if factor:
                    terms *= _factors(call, outputs, factor, self.shapes[name], rows)
                found[name] = found[name] + terms.sum(2)
        return torch.cat([*found.values()], 1)


def _by_position(call: Call, values: Tensor, rows: int) -> Tensor:
    """``[rows, channels, positions]``, where a position is a token or a pixel."""
    if isinstance(call.layer, nn.Linear):
        return values.reshape(rows, -1, values.shape[-1]).mT
    return values.reshape(rows, values.shape[1], -1)


def _factors(
    call: Call, outputs: Tensor, index: list[Tensor], shape: torch.Size, rows: int
) -> Tensor:
    """The input that each weight multiplies, ``[rows, weights, positions]``."""
    layer, (channels, *offsets) = call.layer, index
    if isinstance(layer, nn.Linear):
        return _by_position(call, call.given, rows).index_select(1, channels)
    spans = [step * (size - 1) + 1 for step, size in zip(layer.dilation, shape[2:], strict=True)]
    if isinstance(layer.padding, str):
        sides = [
            ((span - 1) // 2, span // 2) if layer.padding == "same" else (0, 0) for span in spans
        ]
    else:
        sides = [(each, each) for each in layer.padding]
    mode = layer.padding_mode.replace("zeros", "constant")
    padded = nn.functional.pad(call.given, sum(reversed(sides), ()), mode)
    windows = torch.arange(padded[0].numel(), device=padded.device).view_as(padded[:1])  # of places
    for axis, (span, stride) in enumerate(zip(spans, layer.stride, strict=True)):
        windows = windows.unfold(2 + axis, span, stride)
    windows = windows.movedim([*range(-len(spans), 0)], [*range(2, 2 + len(spans))])
    channels = channels + outputs // (shape[0] // layer.groups) * shape[1]
    offsets = [offset * step for offset, step in zip(offsets, layer.dilation, strict=True)]
    places = windows[0, channels, *offsets].flatten().expand(rows, -1)
    return padded.reshape(rows, -1).gather(1, places).view(rows, len(outputs), -1)


@torch.inference_mode(False)
@torch.enable_grad()
def usable(
    network: BatchedNetwork, layout: Layout, x: Inputs, names: list[str]
) -> tuple[list[str], int]:
    """Those parameters whose gradients by taps equal autograd's, on a few independent rows. They do
    not if a weight is used outside its layer, or if a layer's first axis is not the rows.

    It also counts the products that the layers take for a row.
    """
    x = inputs.apply(lambda part: part[torch.arange(_TRIAL_ROWS) % len(part)].detach(), x)
    taps, found, products = Taps(network, layout, 0, names), [], 0
    taps.tensors |= {name: taps.tensors[name].data.requires_grad_() for name in names}
    with contextlib.suppress(Exception), _random.TURN, _random.seeded(0, layout.loc.device):
        output, calls = taps(x)
        products = sum(c.result.numel() * layout.shapes[c.names[0]][1:].numel() for c in calls)
        direction = torch.randn_like(output)
        direction[1:] = 0
        names = [name for name in names if any(name in call.names for call in calls)]
        wanted = [call.result for call in calls] + [taps.tensors[name] for name in names]
        slopes = torch.autograd.grad(output, wanted, direction, materialize_grads=True)
        for name, exact in zip(names, slopes[len(calls) :], strict=True):
            places = torch.randint(exact.numel(), (_TRIAL_WEIGHTS,), device=exact.device)
            with contextlib.suppress(RuntimeError):
                got = taps.gradients(calls, slopes[: len(calls)], {name: places}, _TRIAL_ROWS)
                error = (got[0] - exact.flatten()[places]).norm() + got[1:].norm()
                found += [name] * bool(error <= 0.03 * got.norm() + 1e-6 * direction.norm())
    return found, products // _TRIAL_ROWS


@torch.no_grad()
def last_layer(network: BatchedNetwork, layout: Layout, x: Inputs) -> list[str]:
    """The parameters of the linear layer whose result is the output, or its log-softmax; if there
    is such a layer, and it serves nothing else."""
    taps = Taps(network, layout, 0, layout.trainable)
    taps.units = {name: values for name, values in taps.units.items() if name.startswith("input")}
    with contextlib.suppress(RuntimeError, IndexError), _random.TURN, _random.seeded(0):
        output, calls = taps(x)
        names, layer, _, result = calls[-1]
        uses = Counter([*network.template.names.values(), *(n for c in calls for n in c.names)])
        is_alone = len(names) == len([*layer.parameters()]) and {uses[n] for n in names} == {2}
        forms = [result, result.log_softmax(-1)][: 1 + (result.shape[-1] > 1)]
        is_output = any(output.flatten().equal(form.flatten()) for form in forms)
        is_output &= result.shape[-1] in (1, output.shape[-1])
        return names if isinstance(layer, nn.Linear) and is_alone and is_output else []
    return []
