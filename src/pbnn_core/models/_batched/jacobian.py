"""The Jacobian of the outputs in the Bayesian weights, a few rows at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pbnn_core.models._batched import inputs, stacked_mlp, taps
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.rows import Probe

_NUMBERS = {"cpu": 2**22, "cuda": 2**26}  # in one chunk's weights, activations or Jacobian
_FEWEST_ROWS = 32  # in a chunk that needs no copies, whatever they cost
_STACKED_WEIGHTS = 5000  # beyond these, taps are the faster for a single member
_TELLING_ROWS = 16  # if so many were independent, so are the rows of later batches

#: From outputs ``[1, members, rows, ...]`` to D tensors that broadcast against them.
Directions = Callable[[Tensor], Iterable[Tensor]]


def each_output(output: Tensor) -> Iterator[Tensor]:
    for entry in range(size := output.shape[3:].numel()):
        yield (torch.arange(size, device=output.device) == entry).view(output.shape[3:])


class Jacobian:
    """At the means that the weights have now. What it finds out on one input serves the next."""

    def __init__(self, network: BatchedNetwork, layout: Layout) -> None:
        with torch.inference_mode(False):
            self.network, self.layout = network, layout.detached()
        self._probe: Probe | None = None
        self._has_taps: bool | None = None
        self._keeps_graph = False

    def __call__(
        self, x: Inputs, *, per_member: bool = False, directions: Directions | Tensor = each_output
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some rows; their outputs, ``[1, members, rows, ...]``; and ``[rows, D, K]``, the gradient
        of a row's outputs along each direction in each Bayesian weight, for its member.

        A tensor of ``directions``, ``[members or 1, N, ...]``, has one for each row. The results
        are differentiable in an ``x`` that requires it.
        """
        self._keeps_graph = inputs.need_gradient(x)
        return self._chunks(x, per_member, directions)

    def probe(self, x: Inputs) -> Probe:
        """Batch after batch of the same kind gets the same one."""
        last, lengths = self._probe, {part.shape[:1] for part in inputs.leaves(x)}
        if not (last and last.rows >= _TELLING_ROWS and len(lengths) == 1 and last.is_independent):
            self._probe = last = Probe(self.network, self.layout, x, trusts=True)
        return last

    def slices(self, x: Inputs, numbers: int = 0) -> list[slice]:
        """Of rows that need no copies of the network, and so many more ``numbers`` each."""
        probe, rows = self.probe(x), len(inputs.leaves(x)[0])
        room = _NUMBERS.get(self.layout.loc.device.type, 2**22)
        size = max(min(max(4 * room // probe.width, _FEWEST_ROWS), room // max(numbers, 1)), 1)
        return (
            [slice(None)] if rows <= size or not probe.is_independent else probe.slices(size, rows)
        )

    @functools.cached_property
    def places(self) -> list[dict[str, Tensor]]:
        """Of each member's Bayesian weights, in the flattened parameters that hold any."""
        layout, found = self.layout, []
        starts = layout.index.new_tensor([0, *layout.sizes]).cumsum(0)
        for _, own in map(layout.places, range(layout.members)):
            parts = own.split(torch.searchsorted(own, starts).diff().tolist())
            named = zip(layout.packed, parts, starts, strict=False)
            found.append({name: part - start for name, part, start in named if len(part)})
        return found

    @functools.cached_property
    def taps(self) -> list[taps.Taps]:
        return [taps.Taps(self.network, self.layout, *each) for each in enumerate(self.places)]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _chunks(
        self, x: Inputs, per_member: bool, directions: Directions | Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        def along(rows: slice) -> Directions:
            return (
                (lambda _: [directions[:, rows]]) if isinstance(directions, Tensor) else directions
            )

        layout, x = self.layout, inputs.apply(self._kept, x)
        first = inputs.take(x, 0) if per_member else x
        probe, room = self.probe(first), _NUMBERS.get(layout.loc.device.type, 2**22)
        if not probe.is_independent:
            yield from self._together(
                inputs.apply(torch.clone, x), per_member, along(slice(None)), room
            )
            return
        x = inputs.apply(lambda part: part.transpose(0, 1) if per_member else part[:, None], x)
        gradients = (probe.outputs if directions is each_output else 1) * len(layout.index)
        route, width = self._by_layer, probe.width
        if not self._is_plain(first) or layout.members == 1 and layout.size > _STACKED_WEIGHTS:
            route = self._by_taps if self._takes_taps(first) else self._apart
            width = max(width, sum(layout.sizes))
        size, count = (
            max(room // max(layout.members * width, gradients), 1),
            len(inputs.leaves(x)[0]),
        )
        slices = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        for rows in self.slices(first, gradients) if route == self._by_taps else slices:
            with self._differentiable_twice():
                output, found = route(inputs.apply(torch.clone, inputs.take(x, rows)), along(rows))
            yield rows, self._kept(output), self._kept(found)

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor if self._keeps_graph else tensor.detach()

    def _differentiable_twice(self) -> contextlib.AbstractContextManager[object]:
        return sdpa_kernel(SDPBackend.MATH) if self._keeps_graph else contextlib.nullcontext()

    def _slopes(self, output: Tensor, direction: Tensor, at: list[Tensor]) -> tuple[Tensor, ...]:
        direction, graph = direction.to(output).expand_as(output), self._keeps_graph
        return torch.autograd.grad(output, at, direction, True, graph, materialize_grads=True)

    def _is_plain(self, x: Inputs) -> bool:
        """Whether it runs as stacked products, in which each weight acts once on a row."""
        if not self.network.is_stacked_mlp(x) or self.layout.is_large:
            return False
        places = sum(len([*layer.parameters()]) for layer in self.network.template.module)
        return places == len(self.layout.shapes)

    def _takes_taps(self, x: Inputs) -> bool:
        if self._has_taps is None:
            names = sorted({name for own in self.places for name in own})
            self._has_taps = (
                all(self.places) and taps.usable(self.network, self.layout, x, names)[0] == names
            )
        return self._has_taps

    # The next three routes take x as [rows, members or 1, ...].

    def _by_layer(self, x: Tensor, directions: Directions) -> tuple[Tensor, Tensor]:
        """As by taps, but for all members of a plain multilayer network at once."""
        layout, trace = self.layout, stacked_mlp.Trace()
        weights, stacked = layout.bayesian_means()[None].clone().requires_grad_(), x.shape[1] > 1
        output = self.network.run(
            layout, weights, x.movedim(1, 0).squeeze(0), False, stacked, trace
        )
        # For each of a member's weights: the row of its input in `given`, and its output in `sums`.
        given: list[Tensor] = []
        sums: list[Tensor] = []
        sources, sinks = [], []
        for name in layout.packed:
            layer, _, kind = name.rpartition(".")
            before, after = trace[layer]
            before = self._kept(before) if kind == "weight" else torch.ones_like(after[:, :1])
            source, sink = _numbered(before, given), _numbered(after, sums)
            sources.append(source.repeat(len(sink)))
            sinks.append(sink.repeat_interleave(len(source)))
        member, place = layout.index // sum(layout.sizes), layout.index % sum(layout.sizes)
        factors = torch.cat(given, 1)[member, torch.cat(sources)[place]].to(weights.dtype)
        sink, gradients = torch.cat(sinks)[place], []
        for direction in directions(self._kept(output)):
            slopes = torch.cat(self._slopes(output, direction, sums), 1)
            gradients.append(slopes[member, sink] * factors)
        return output, torch.stack(gradients).permute(2, 0, 1)

    def _by_taps(self, x: Inputs, directions: Directions) -> tuple[Tensor, Tensor]:
        sets = inputs.leaves(x)[0].shape[1]
        runs = [tap(inputs.take(x, (slice(None), m % sets))) for m, tap in enumerate(self.taps)]
        output, gradients = torch.stack([own for own, _ in runs])[None], []
        for direction in directions(self._kept(output)):
            by_member = zip(
                self.taps, runs, direction.expand_as(output)[0], self.places, strict=True
            )
            parts = []
            for tap, (own, calls), towards, places in by_member:
                slopes = self._slopes(own, towards, [call.result for call in calls])
                with torch.set_grad_enabled(self._keeps_graph):
                    parts.append(tap.gradients(calls, slopes, places, len(own)))
            gradients.append(torch.cat(parts, 1))
        return output, torch.stack(gradients, 1).to(self.layout.loc.dtype)

    def _apart(self, x: Inputs, directions: Directions) -> tuple[Tensor, Tensor]:
        """Each row runs in a copy of the network of its own, which serves any layer."""
        layout, rows = self.layout, len(inputs.leaves(x)[0])
        weights = layout.bayesian_means().repeat(rows, 1).requires_grad_()
        repeats = self._probe.fewest_rows if self._probe else 1

        def by_copy(part: Tensor) -> Tensor:
            shape = (rows, layout.members, repeats, *part.shape[2:])
            return part[:, :, None].expand(shape).flatten(0, 1)

        output = self.network.run(layout, weights, inputs.apply(by_copy, x), False, True)
        output = output[:, :, :1].transpose(0, 2)
        found = [self._in_weights(output, each, weights) for each in directions(self._kept(output))]
        return output, torch.stack(found, 1)

    def _together(
        self, x: Inputs, per_member: bool, directions: Directions, room: int
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Rows that interact need a backward pass for each direction of each row."""
        weights = self.layout.bayesian_means()[None].clone().requires_grad_()
        with self._differentiable_twice():
            output = self.network.run(self.layout, weights, x, False, per_member)
        every = [each.expand_as(output) for each in directions(self._kept(output))]
        chunk = max(room // max(len(every) * weights.numel(), 1), 1)
        for rows in torch.arange(output.shape[2]).split(chunk):
            pairs = ((output[:, :, row], each[:, :, row]) for row in rows for each in every)
            found = torch.cat([self._in_weights(*pair, weights) for pair in pairs])
            some = slice(int(rows[0]), int(rows[-1]) + 1)
            yield some, self._kept(output)[:, :, some], found.unflatten(0, (len(rows), -1))

    def _in_weights(self, output: Tensor, direction: Tensor, weights: Tensor) -> Tensor:
        if self._keeps_graph:
            return self._slopes(output, direction, [weights])[0]
        return gradient((output * direction).sum(), weights)


def _numbered(tensor: Tensor, others: list[Tensor]) -> Tensor:
    """Its rows among those of ``others``, which it joins unless it is the last of them."""
    if not others or others[-1] is not tensor:
        others.append(tensor)
    end = sum(each.shape[1] for each in others)
    return torch.arange(end - tensor.shape[1], end, device=tensor.device)


def gradient(total: Tensor, leaf: Tensor) -> Tensor:
    """Not by ``autograd.grad``, which reentrant checkpointing refuses. So no tensor but ``leaf``
    should require a gradient."""
    leaf.grad = None
    if total.requires_grad:
        total.backward(retain_graph=True)
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
