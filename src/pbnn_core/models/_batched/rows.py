"""Finding out whether a network's input may be split by row, and what a row costs."""

import contextlib
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pbnn_core import _random
from pbnn_core.models._batched import inputs, precision, stacked_mlp
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.template import WorkingCopy

# Of the trial of a split.
_ACTIVATIONS, _FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS, _PARTS = 2**21, 16, 256, 4096, 8
_PERTURBATION, _SHIFT = 0.01, 30
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class Layer(NamedTuple):
    name: str
    kind: type[nn.Module]
    has_bias: bool
    shape: torch.Size  # of what passes between it and the outside


class Probe:
    """It runs a copy of the network that is then thrown away, in eval mode.

    ``x`` has so many ``rows``, and one copy makes ``width`` activations and so many ``outputs``
    for each. An input that the network takes only as a whole counts as a single row. If it
    ``trusts`` the past, an earlier input of the same kind can show that the rows are independent.
    """

    def __init__(
        self, network: BatchedNetwork, layout: Layout, x: Inputs, *, trusts: bool = False
    ) -> None:
        self._network, self._layout, self._x, self.is_random = network, layout, x, False
        parts = inputs.leaves(x)
        self._kind, self._trusts = tuple((part.ndim, part.dtype) for part in parts), trusts
        rows, *others = {len(p) if p.ndim and not inputs.is_sparse(p) else 0 for p in parts}
        self._is_whole = bool(others) or not rows or network.independent_rows is False
        if self._is_whole and network.independent_rows:
            raise ValueError(
                "with independent_rows=True, all tensors of x must be dense, with as many rows; "
                f"got shapes {inputs.shapes(x)}"
            )
        self._is_mlp = network.is_mlp and isinstance(x, Tensor) and not self._is_whole
        self.rows = rows
        if self._is_mlp:
            self.width, self.outputs = stacked_mlp.numbers_per_row(network.template.module, x)
            return
        with contextlib.suppress(Exception):  # a fault of the network's own comes again below
            if not self._is_whole and len(self._measure(min(rows, 2))) == min(rows, 2):
                return
        self.rows, self._is_whole = 1, True
        self._measure(1)

    def _first(self, rows: int) -> Inputs:
        return self._x if self._is_whole else inputs.take(self._x, slice(rows))

    def _measure(self, rows: int) -> Tensor:
        seen: list[tuple[int, torch.dtype]] = []

        def note(module: nn.Module, arguments: Any, result: Any) -> None:
            parts = [part for part in inputs.leaves(result) if isinstance(part, Tensor)]
            seen.extend((part.numel(), part.dtype) for part in parts)

        self._working = WorkingCopy(self._network.template)
        for module in self._working.module.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(note)
        output = self._run(self._means(), self._first(rows))
        self.outputs = max(output.numel() // rows, 1)
        self.width = max(sum(size for size, _ in seen) // rows, self.outputs)
        device = self._layout.loc.device
        dtypes = {*self._layout.floats, precision.autocast_dtype(device), *(d for _, d in seen)}
        if device.type == "cuda" and torch.float32 in dtypes:  # which may compute with 10 bits
            dtypes.add(torch.float16)
        self._rounding = max(torch.finfo(d).eps for d in dtypes if d and d.is_floating_point)
        return output

    @property
    def is_independent(self) -> bool:
        """Whether each row's output comes from that row alone. Rows that meet only beyond those
        of the trial, or by less than the rounding errors allow for, go unseen."""
        return self.fewest_rows > 0

    @functools.cached_property
    def fewest_rows(self) -> int:
        """In a part of ``x``: 1; or 2, for a network that fails on a single row, as after
        ``squeeze()``; or 0 if there can be no parts."""
        if self._is_whole or self._is_mlp or self.rows == 1 or self._layout.loc.is_meta:
            return int(not self._is_whole)
        if self._trusts and self._kind in self._network.fewest_rows:
            return self._network.fewest_rows[self._kind]
        is_said = self._network.independent_rows
        affordable = min(_ACTIVATIONS // self.width, max(self.rows // 8, _USUAL_ROWS), _MOST_ROWS)
        count = 2 if is_said else min(self.rows, max(affordable, _FEWEST_ROWS))
        try:
            weights, whole = self._perturbed(self._first(count))
        except Exception:
            return 2 if is_said else 0
        finite = whole.double().nan_to_num(0, 0, 0)  # a mask may set some outputs to -inf
        spread = (finite.amax(0) - finite.amin(0)).max()
        allowed = float(self._rounding**0.5 / 4 * spread + self._rounding**0.7 * finite.abs().max())

        def agrees(rows: Tensor, places: Any = slice(None)) -> bool:
            """Whether those in some ``places``, of ``rows`` that run together, are as before."""
            with contextlib.suppress(Exception):
                output = self._run(weights, inputs.take(self._x, rows.to(whole.device)))
                got, expected = output[places].double(), whole[rows[places]].double()
                is_close = torch.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True)
                return output.shape == (len(rows), *whole.shape[1:]) and is_close
            return False

        order = torch.randperm(count, generator=_random.generator(0), device="cpu")
        if self.is_random:  # a row has the same noise only in the same place, so replace the others
            halves = order.tensor_split(2)
            trials = (agrees(kept[0].repeat(count).put(kept, kept), kept) for kept in halves)
        else:
            parts = *order.tensor_split(min(_PARTS, count // 2)), order[[0, 0]]
            trials = (agrees(part) for part in parts)
        if not is_said and not (len(whole) == count and all(trials)):
            return 0
        fewest = 1 if agrees(order[:1], slice(0 if self.is_random else 1)) else 2
        if count >= _FEWEST_ROWS:
            self._network.fewest_rows[self._kind] = fewest
        return fewest

    def slices(self, size: int, rows: int | None = None) -> list[slice]:
        """Parts of about ``size`` rows that cover them all, or those of another such input."""
        rows = rows or self.rows
        starts = range(0, rows - self.fewest_rows + 1, max(size, self.fewest_rows))
        return [*map(slice, starts, [*starts[1:], rows])]

    def split(self, size: int) -> list[Inputs]:
        """Parts of about ``size`` rows, or the whole if they would give another answer."""
        if size >= self.rows or not self.is_independent:
            return [self._x]
        return [inputs.take(self._x, rows) for rows in self.slices(size)]

    def ends(self) -> tuple[Layer | None, Layer | None]:
        """The layer that takes all of ``x``, at most rearranged; and the layer whose result
        reaches the output linearly."""
        x = self._first(2).to(self._layout.floats[0]) if self._is_mlp else self._first(2)
        calls: list[tuple[str, nn.Module, Any]] = []
        self._working = WorkingCopy(self._network.template)
        for name, layer in self._working.module.named_modules():
            if isinstance(layer, _LAYERS):
                layer.register_forward_pre_hook(lambda *call, n=name: calls.append((n, *call)))
        (weights, output), first, last = self._perturbed(x), None, None
        if calls and len(parts := inputs.leaves(x)) == 1 and not inputs.is_sparse(parts[0]):
            name, layer, arguments = calls[0]
            given = next(iter(arguments), None)
            if isinstance(given, Tensor) and torch.equal(_sorted(given), _sorted(parts[0])):
                first = self._described(name, layer, given)
        if calls and not isinstance(calls[-1][1], nn.RNNBase):
            (name, layer, _), slopes = calls[-1], []
            for shift in (_SHIFT, -2 * _SHIFT):
                with layer.register_forward_hook(lambda *call, by=shift: call[2] + by):
                    slopes.append((self._run(weights, x) - output.double()) / shift)
            if slopes[0].any() and (slopes[0] - slopes[1]).norm() < 0.02 * slopes[0].norm():
                last = self._described(name, layer, output)
        del self._working
        return first, last

    def _described(self, name: str, layer: nn.Module, values: Tensor) -> Layer:
        has_bias = any(each.startswith(f"{name}.bias".lstrip(".")) for each in self._layout.shapes)
        return Layer(name, type(layer), has_bias, values.shape)

    @torch.no_grad()
    def _means(self) -> Tensor:
        """The first member's, ``[P]``."""
        layout, (own, places) = self._layout, self._layout.places(0)
        if layout.train_points:
            return layout.loc.detach()[0]
        return layout.means_of_points(0).index_copy(0, places, layout.bayesian_means()[own])

    def _perturbed(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Weights that are moved wherever any member's can move, since a branch that mixes rows
        may have a gate that is shut so far; and the output at them."""
        layout, weights = self._layout, self._means()
        noise = torch.empty_like(weights if layout.train_points else layout.loc)
        noise.uniform_(-_PERTURBATION, _PERTURBATION, generator=_random.generator(0, noise.device))
        if layout.train_points:
            weights = noise.add_(weights)
        else:
            weights.index_add_(0, layout.index % len(weights), noise)
        if (output := self._run(weights, x)).isnan().any():  # a weight may have left its range
            output = self._run(weights := self._means(), x)
        return weights, output

    @torch.no_grad()
    def _run(self, weights: Tensor, x: Inputs) -> Tensor:
        layout, streams = self._layout, _random.global_generators(weights.device)
        tensors = layout.of_member(0, weights) | layout.converted(self._network.template.sparse)
        with _random.TURN, _random.seeded(0, weights.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch.utils.checkpoint")  # of no gradient
            before = [stream.get_state() for stream in streams]
            output, _ = self._working.alone(tensors, x, training=False)
            self.is_random |= not all(map(torch.equal, before, (s.get_state() for s in streams)))
        return output


def _sorted(values: Tensor) -> Tensor:
    return values.detach().double().flatten().sort().values
