"""Finding out whether a network's input may be split by row, and what a row costs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pbnn_core import _random
from pbnn_core.models._batched import inputs, precision, stacked_mlp
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.template import WorkingCopy

_ACTIVATIONS, _FEWEST_ROWS, _MOST_ROWS = 2**24, 16, 4096  # of the trial of a split
_PARTS = 8
_SHAKE, _SHIFT = 0.01, 30
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class Layer(NamedTuple):
    name: str
    kind: type[nn.Module]
    has_bias: bool
    #: Of what passes between it and the outside.
    shape: torch.Size


class Ends(NamedTuple):
    #: The layer that takes all of ``x``, at most rearranged.
    first: Layer | None
    #: The layer whose result reaches the output linearly.
    last: Layer | None


class Probe:
    """It runs a copy of the network that is then thrown away, in eval mode.

    An input that the network takes only as a whole counts as a single row.
    """

    #: The rows of ``x``, and the activations and the outputs that one copy makes for each.
    rows: int
    width: int
    outputs: int

    def __init__(self, network: BatchedNetwork, layout: Layout, x: Inputs) -> None:
        self._network, self._layout, self._x = network, layout, x
        self._says = network.independent_rows
        self._rounding, self.is_random = 0.0, False
        rows = None if self._says is False else inputs.rows(x)
        if self._says and not rows:
            raise ValueError(
                "with independent_rows=True, all tensors of x must be dense, with as many rows; "
                f"got shapes {inputs.shapes(x)}"
            )
        self.rows, self._is_whole = rows or 1, not rows
        self._is_mlp = network.is_mlp and isinstance(x, Tensor) and not self._is_whole
        if self._is_mlp:
            self.width, self.outputs = stacked_mlp.numbers_per_row(network.template.module, x)
        elif self._is_whole or not self._measure_some_rows():
            vars(self).pop("_working", None)  # it may have kept something of those rows
            self.rows, self._is_whole = 1, True
            self._measure(x, 1)

    def _measure_some_rows(self) -> bool:
        count = min(self.rows, 2)
        try:
            return len(self._measure(inputs.take(self._x, slice(count)), count)) == count
        except Exception:  # if the fault is the network's, the whole input meets it too
            return False

    def _measure(self, x: Inputs, rows: int) -> Tensor:
        device = self._layout.loc.device
        seen: list[tuple[int, torch.dtype]] = []

        def note(module: nn.Module, arguments: Any, result: Any) -> None:
            parts = [part for part in tree_leaves(result) if isinstance(part, Tensor)]
            seen.extend((part.numel(), part.dtype) for part in parts)

        for module in self._working.module.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(note)
        output = self._run(x)
        self.outputs = max(output.numel() // rows, 1)
        self.width = max(sum(size for size, _ in seen) // rows, self.outputs)
        dtypes = {*self._layout.floats, precision.autocast_dtype(device), *(d for _, d in seen)}
        if device.type == "cuda" and torch.float32 in dtypes:  # which may compute with 10 bits
            dtypes.add(torch.float16)
        self._rounding = max(torch.finfo(d).eps for d in dtypes if d and d.is_floating_point)
        return output

    @property
    def runs_on_parts(self) -> bool:
        """Whether the network takes some of the rows at all, be its answers what they may."""
        return not self._is_whole

    @functools.cached_property
    def is_independent(self) -> bool:
        """Whether each row's output comes from that row alone. Rows that meet only beyond those
        of the trial, or by less than the rounding errors allow for, go unseen."""
        if self._is_whole:
            return False
        if self._is_mlp or self._says or self.rows == 1 or self._layout.loc.is_meta:
            return True
        count = min(self.rows, max(_ACTIVATIONS // self.width, _FEWEST_ROWS), _MOST_ROWS)
        try:
            whole = self._run(inputs.take(self._x, slice(count)))
            if whole.isnan().any():  # a weight may have been shaken out of its range
                self._weights = self._means()
                whole = self._run(inputs.take(self._x, slice(count)))
            trials = self._trials(count)
            return len(whole) == count and all(self._agree(whole, *trial) for trial in trials)
        except Exception:
            return False

    def _trials(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        """Rows to run together, and the places among them whose outputs should be as before."""
        order = torch.randperm(count, generator=_random.generator(0), device="cpu")
        if self.is_random:  # a row has the same noise only in the same place
            for kept in order.tensor_split(2):
                yield torch.full_like(order, int(kept[0])).index_copy(0, kept, kept), kept
            return
        for part in (*order.tensor_split(min(_PARTS, count // 2)), order[[0, 0]]):
            yield part, torch.arange(len(part), device="cpu")

    def _agree(self, whole: Tensor, rows: Tensor, places: Tensor) -> bool:
        output = self._run(inputs.take(self._x, rows.to(whole.device)))
        if output.shape != (len(rows), *whole.shape[1:]):
            return False
        got, expected = output[places].double(), whole[rows[places]].double()
        finite = whole.double().nan_to_num(0, 0, 0)  # a mask may set some outputs to -inf
        spread = (finite.amax(0) - finite.amin(0)).max()
        allowed = self._rounding**0.5 / 4 * spread + self._rounding**0.7 * finite.abs().max()
        return torch.allclose(got, expected, rtol=0, atol=float(allowed), equal_nan=True)

    @functools.cached_property
    def fewest_rows(self) -> int:
        """Of a part: 2 for a network that cannot take a single row, as after ``squeeze()``."""
        if self._is_mlp or self.rows == 1 or not self.is_independent:
            return 1
        try:
            one, two = (self._run(inputs.take(self._x, slice(count))) for count in (1, 2))
            first = torch.zeros(1, dtype=torch.long, device="cpu")
            is_same = self.is_random or one.is_meta or self._agree(two, first, first)
            return 1 if one.shape == two[:1].shape and is_same else 2
        except Exception:
            return 2

    def settled(self) -> Self:
        """With its findings made, and without its copy of the weights."""
        _ = self.is_independent, self.fewest_rows
        vars(self).pop("_weights", None)
        return self

    def slices(self, size: int) -> list[slice]:
        """Parts of about ``size`` rows that cover them all."""
        size = max(size, self.fewest_rows)
        starts = range(0, self.rows - self.fewest_rows + 1, size)
        return [*map(slice, starts, [*starts[1:], self.rows])]

    def split(self, size: int) -> list[Inputs]:
        """Parts of about ``size`` rows, or the whole if they would give another answer."""
        if size >= self.rows or not self.is_independent:
            return [self._x]
        return [inputs.take(self._x, rows) for rows in self.slices(size)]

    def ends(self) -> Ends:
        """Of the layers with weights, in the order in which they run."""
        x = self._x if self._is_whole else inputs.take(self._x, slice(2))
        x = x.to(self._layout.floats[0]) if self._is_mlp else x
        calls: list[tuple[str, nn.Module, Any]] = []
        vars(self).pop("_working", None)
        for name, layer in self._working.module.named_modules():
            if isinstance(layer, _LAYERS):
                layer.register_forward_pre_hook(lambda *call, n=name: calls.append((n, *call)))
        output, first, last = self._run(x).double(), None, None
        if calls and len(parts := inputs.leaves(x)) == 1 and not inputs.is_sparse(parts[0]):
            name, layer, arguments = calls[0]
            given = next(iter(arguments), None)
            if isinstance(given, Tensor) and torch.equal(_sorted(given), _sorted(parts[0])):
                first = self._described(name, layer, given)
        if calls and not isinstance(calls[-1][1], nn.RNNBase):
            name, layer, _ = calls[-1]
            changes = []
            for shift in (_SHIFT, -2 * _SHIFT):
                with layer.register_forward_hook(lambda *call, by=shift: call[2] + by):
                    changes.append((self._run(x) - output) / shift)
            if changes[0].any() and (changes[0] - changes[1]).norm() < 0.02 * changes[0].norm():
                last = self._described(name, layer, output)
        del self._working
        return Ends(first, last)

    def _described(self, name: str, layer: nn.Module, values: Tensor) -> Layer:
        has_bias = any(each.startswith(f"{name}.bias".lstrip(".")) for each in self._layout.shapes)
        return Layer(name, type(layer), has_bias, values.shape)

    @functools.cached_property
    def _working(self) -> WorkingCopy:
        return WorkingCopy(self._network.template)

    def _means(self) -> Tensor:
        """The first member's, ``[P]``."""
        layout = self._layout
        own, places = layout.places(0)
        row = layout.means_of_points(0).detach()
        return row.index_copy(0, places, layout.bayesian_means().detach()[own])

    @functools.cached_property
    def _weights(self) -> Tensor:
        """Shaken wherever any member's can move, since a branch that mixes rows may have a gate
        that is shut so far."""
        layout, row = self._layout, self._means()
        shake = torch.empty_like(row if layout.train_points else layout.loc)
        shake.uniform_(-_SHAKE, _SHAKE, generator=_random.generator(0, row.device))
        if layout.train_points:
            return row.add_(shake)
        return row.index_add_(0, layout.index % len(row), shake)

    @torch.no_grad()
    def _run(self, x: Inputs) -> Tensor:
        layout, device = self._layout, self._layout.loc.device
        tensors = layout.of_member(0, self._weights) | self._network.constants(layout)
        with _random.TURN, _random.seeded(0, device):
            before = [stream.get_state() for stream in _random.global_generators(device)]
            output, _ = self._working.alone(tensors, x, training=False)
            after = [stream.get_state() for stream in _random.global_generators(device)]
        self.is_random |= not all(map(torch.equal, before, after))
        return output


def _sorted(values: Tensor) -> Tensor:
    return values.detach().double().flatten().sort().values
