"""The Jacobian of the outputs in the Bayesian weights, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from pbnn_core.models._batched import inputs, stacked_mlp
from pbnn_core.models._batched.forward import BatchedNetwork
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.layout import Layout
from pbnn_core.models._batched.rows import Probe

_NUMBERS = {"cpu": 2**22, "cuda": 2**26}  # in one chunk's weights, activations or Jacobian

#: From outputs ``[1, members, rows, ...]`` to D tensors that broadcast against them.
Directions = Callable[[Tensor], Iterable[Tensor]]


def each_output(output: Tensor) -> Iterator[Tensor]:
    for entry in range(size := output.shape[3:].numel()):
        yield (torch.arange(size, device=output.device) == entry).view(output.shape[3:])


@torch.inference_mode(False)
@torch.enable_grad()
def by_chunk(
    network: BatchedNetwork,
    layout: Layout,
    x: Inputs,
    *,
    per_member: bool = False,
    directions: Directions | Tensor = each_output,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows; the outputs at the means, ``[1, members, rows, ...]``; and ``[rows, D, K]``, the
    gradient of a row's outputs along each direction in each Bayesian weight, for its member.

    A tensor of ``directions``, ``[members or 1, N, ...]``, has one for each row.

    Each row runs in a copy of the network of its own, so one backward pass gives all rows'
    gradients along one direction. That needs only first derivatives, which every layer has.
    Rows that interact run together, and then need a backward pass for each direction of each row.
    """
    layout, x = layout.detached(), inputs.apply(lambda part: part.detach().clone(), x)
    first = inputs.take(x, 0) if per_member else x
    room = _NUMBERS.get(layout.loc.device.type, 2**22)
    probe = Probe(network, layout, first)

    def along(rows: slice) -> Directions:
        return (lambda _: [directions[:, rows]]) if isinstance(directions, Tensor) else directions

    if not probe.is_independent:
        yield from _together(network, layout, x, per_member, along(slice(None)), room)
        return
    is_plain = _is_plain(network, layout, first)
    x = inputs.apply(lambda part: part.transpose(0, 1) if per_member else part[:, None], x)
    row = layout.members * max(probe.width, 0 if is_plain else sum(layout.sizes))
    count = probe.outputs if directions is each_output else 1
    chunk = max(room // max(row, count * len(layout.index)), 1)
    for start in range(0, probe.rows, chunk):
        rows = slice(start, min(start + chunk, probe.rows))
        given = network, layout, inputs.take(x, rows), along(rows)
        yield rows, *(_by_layer(*given) if is_plain else _apart(*given, probe.fewest_rows))


def _is_plain(network: BatchedNetwork, layout: Layout, x: Inputs) -> bool:
    """Whether it runs as stacked products, in which each weight acts once on a row."""
    if not network.is_stacked_mlp(x) or layout.is_large:
        return False
    return sum(len([*layer.parameters()]) for layer in network.template.module) == len(
        layout.shapes
    )


def _by_layer(
    network: BatchedNetwork, layout: Layout, x: Tensor, directions: Directions
) -> tuple[Tensor, Tensor]:
    """A weight's gradient is its input times the gradient at its output, so no row needs a copy."""
    trace: stacked_mlp.Trace = {}
    weights, stacked = layout.bayesian_means()[None].clone().requires_grad_(), x.shape[1] > 1
    output = network.run(layout, weights, x.movedim(1, 0).squeeze(0), False, stacked, trace)
    # For each of a member's weights: the row of its input in `given`, and of its output in `sums`.
    given: list[Tensor] = []
    sums: list[Tensor] = []
    sources, sinks = [], []
    for name in layout.packed:
        layer, _, kind = name.rpartition(".")
        before, after = trace[layer]
        before = before.detach() if kind == "weight" else torch.ones_like(after[:, :1])
        source, sink = _numbered(before, given), _numbered(after, sums)
        sources.append(source.repeat(len(sink)))
        sinks.append(sink.repeat_interleave(len(source)))
    member, place = layout.index // sum(layout.sizes), layout.index % sum(layout.sizes)
    factors = torch.cat(given, 1)[member, torch.cat(sources)[place]].to(weights.dtype)
    sink, gradients = torch.cat(sinks)[place], []
    for direction in directions(output.detach()):
        slopes = torch.autograd.grad((output * direction).sum(), sums, retain_graph=True)
        gradients.append(torch.cat(slopes, 1)[member, sink] * factors)
    return output.detach(), torch.stack(gradients).permute(2, 0, 1)


def _numbered(tensor: Tensor, others: list[Tensor]) -> Tensor:
    """Its rows among those of ``others``, which it joins unless it is the last of them."""
    if not others or others[-1] is not tensor:
        others.append(tensor)
    end = sum(each.shape[1] for each in others)
    return torch.arange(end - tensor.shape[1], end, device=tensor.device)


def _apart(
    network: BatchedNetwork, layout: Layout, x: Inputs, directions: Directions, repeats: int
) -> tuple[Tensor, Tensor]:
    """``x`` is ``[rows, members or 1, ...]``. A copy sees its row ``repeats`` times."""
    rows = len(inputs.leaves(x)[0])
    weights = layout.bayesian_means().repeat(rows, 1).requires_grad_()

    def by_copy(part: Tensor) -> Tensor:
        shape = (rows, layout.members, repeats, *part.shape[2:])
        return part[:, :, None].expand(shape).flatten(0, 1)

    output = network.run(layout, weights, inputs.apply(by_copy, x), training=False, stacked=True)
    output = output[:, :, :1].transpose(0, 2)
    totals = (_along(output, direction).sum() for direction in directions(output.detach()))
    return output.detach(), torch.stack([gradient(total, weights) for total in totals], 1)


def _together(
    network: BatchedNetwork,
    layout: Layout,
    x: Inputs,
    per_member: bool,
    directions: Directions,
    room: int,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    weights = layout.bayesian_means()[None].clone().requires_grad_()
    output = network.run(layout, weights, x, training=False, stacked=per_member)
    totals = torch.stack([_along(output, each) for each in directions(output.detach())], 1)
    count, size = totals.shape
    chunk = max(room // max(size * weights.numel(), 1), 1)
    for start in range(0, count, chunk):
        rows = slice(start, min(start + chunk, count))
        gradients = torch.cat([gradient(total, weights) for total in totals[rows].flatten()])
        yield rows, output.detach()[:, :, rows], gradients.unflatten(0, (-1, size))


def _along(output: Tensor, direction: Tensor) -> Tensor:
    """For each row, summed over the members."""
    return (output * direction).reshape(*output.shape[1:3], -1).sum((0, 2))


def gradient(total: Tensor, leaf: Tensor) -> Tensor:
    """Not by ``autograd.grad``, which reentrant checkpointing refuses. So no tensor but ``leaf``
    should require a gradient."""
    leaf.grad = None
    if total.requires_grad:
        total.backward(retain_graph=True)
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
