"""The members' tensors: packed for training, and named and dense for everything else."""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from pbnn_core.models._batched import hooks, inputs, precision
from pbnn_core.models._batched.inputs import Inputs

Dense = dict[str, dict[str, Tensor]]
"""``{kind: {name: [members, *shape]}}``. Every parameter has a ``mean`` and a ``mask``; trainable
ones may have a ``center`` for the prior; the module's own buffers are ``buffer``; and
``units`` are those of the data, if any were inferred."""
Hooks = Mapping[str, list[Callable[[Tensor], Tensor | None]]]

_LARGE = 2**22  # weights of a member, from which a table for each draw takes too much memory


def _collapse(stacked: Tensor) -> Tensor:
    """One row in place of identical ones."""
    same = stacked.stride(0) == 0 or bool((stacked == stacked[:1]).all())
    return (stacked[:1] if same else stacked).clone()


class Layout(nn.Module):
    """Tensors that training can move lie side by side, one row of length P a member.

    ``index`` lists the K Bayesian places of that ``[members, P]`` table, member by member. ``loc``
    is the whole table of means if the points are trained; otherwise it is the K Bayesian means, and
    the rest is in the buffer ``points``. The table has at least single precision, and ``dtypes``
    says in which the module takes each parameter. ``hooks`` are its parameters' gradient hooks.
    """

    index: Tensor
    points: Tensor | None
    center: Tensor | None

    def __init__(
        self, dense: Dense, trainable: list[str], *, train_points: bool, hooks: Hooks
    ) -> None:
        super().__init__()
        self.trainable, self.train_points, self.hooks = trainable, train_points, hooks
        self._set_dtypes({name: tensor.dtype for name, tensor in dense["mean"].items()})
        self.loc = nn.Parameter(torch.empty(0))
        self.pack(dense)

    def _set_dtypes(self, dtypes: dict[str, torch.dtype]) -> None:
        self.dtypes = dtypes
        #: The dtypes in which the module may take an input; that of its first layer comes first.
        self.floats = tuple(d for d in dict.fromkeys(dtypes.values()) if d.is_floating_point)

    @torch.no_grad()
    def pack(self, dense: Dense) -> None:
        """Copy ``dense`` in. ``loc`` stays the same object, though it may resize."""
        mean = dense["mean"]
        self.shapes = {name: tensor.shape[1:] for name, tensor in mean.items()}
        self.packed = [n for n in self.trainable if self.train_points or dense["mask"][n].any()]
        self.packed = self.packed or self.trainable[-1:]
        self.sizes = [self.shapes[name].numel() for name in self.packed]
        self.members = len(mean[self.packed[0]])

        means, mask = self._join_distinct(mean), self.join(dense["mask"])
        self.counts: list[int] = torch.stack([row.count_nonzero() for row in mask]).tolist()
        for name, _ in list(self.named_buffers(remove_duplicate=False)):
            delattr(self, name)
        self.register_buffer("index", mask.flatten().nonzero().squeeze(1))
        points = None if self.train_points else means
        if points is not None and len(points) > 1:
            common = means.gather(0, mask.byte().argmin(0, keepdim=True))
            points = common if ((means == common) | mask).all() else means
        center = self._join_distinct(dense["center"]) if dense["center"] else None
        if center is not None:
            is_same = points is not None and torch.equal(center, points)
            center = points if is_same else _collapse(center)
        self.register_buffer("center", center)
        self.register_buffer("points", points)
        means = means.expand(self.members, -1)
        self.loc.data = means.contiguous() if self.train_points else means[mask]
        self.loc.grad = None
        self.frozen = [name for name in mean if name not in self.packed]
        self.stateful = list(dense["buffer"])
        for i, name in enumerate(self.frozen):
            self.register_buffer(f"frozen_{i}", _collapse(mean[name]).to(self.dtypes[name]))
        for i, name in enumerate(self.stateful):
            self.register_buffer(f"stateful_{i}", dense["buffer"][name].clone())
        self.set_units(dense.get("units", {}))

    @property
    def units(self) -> dict[str, Tensor]:
        """What ``units.py`` needs to run the networks on data in their own units."""
        return {name: getattr(self, f"units_{name}") for name in self.unit_names}

    def set_units(self, units: Mapping[str, Tensor]) -> None:
        self.unit_names = list(units)
        for name, values in units.items():
            self.register_buffer(f"units_{name}", _collapse(values.to(self.loc)))

    def _join_distinct(self, named: Mapping[str, Tensor]) -> Tensor:
        """The table, or its one row if the members' tensors are views of the same."""
        rows = 1 if all(named[name].stride(0) == 0 for name in self.packed) else self.members
        table = torch.cat([named[name][:rows].reshape(rows, -1) for name in self.packed], 1)
        return table.to(precision.widened(table.dtype))

    def repacked(
        self, dense: Dense, trainable: list[str] | None = None, *, train_points: bool | None = None
    ) -> Self:
        """The layout of other tensors for the same module."""
        other = self._sharing(nn.Parameter(torch.empty(0)))
        other.trainable = trainable or self.trainable
        other.train_points = self.train_points if train_points is None else train_points
        other.pack(dense)
        return other

    def detached(self) -> Self:
        """With no gradient, and with copies of the module's buffers."""
        other = self._sharing(nn.Parameter(self.loc.detach(), requires_grad=False))
        for i, buffer in enumerate(self.held("stateful").values()):
            other.register_buffer(f"stateful_{i}", buffer.clone())
        return other

    def snapshot(self) -> Self:
        """A copy that later training does not change. It shares what is never trained."""
        other = self.detached()
        other.loc = nn.Parameter(self.loc.detach().clone(), requires_grad=False)
        return other

    def _sharing(self, loc: nn.Parameter) -> Self:
        other = copy.copy(self)
        vars(other).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        other.loc = loc
        return other

    @torch.no_grad()
    def dense(self, *, as_given: bool = False) -> Dense:
        """With ``as_given``, fixed points are not overwritten by the Bayesian means."""
        means = self.points if as_given and self.points is not None else self.means().clone()
        named = self.split(means) | self.held("frozen")
        dense = {"mean": {n: named[n].expand(self.members, *s) for n, s in self.shapes.items()}}
        dense["mask"] = self.scatter(torch.ones_like(self.index, dtype=torch.bool))
        dense["center"] = {}
        if self.center is not None:
            center = self.split(self.center.expand(self.members, -1))
            dense["center"] = {n: center.get(n, dense["mean"][n]) for n in self.trainable}
        dense["buffer"] = self.held("stateful")
        dense["units"] = {name: t.expand(self.members, -1) for name, t in self.units.items()}
        return dense

    @property
    def size(self) -> int:
        """How many weights a member has, frozen ones included."""
        return self.size_of(list(self.shapes))

    @property
    def is_large(self) -> bool:
        """Whether copies had better run one at a time. Trained points need a table anyway."""
        return not self.train_points and sum(self.sizes) >= _LARGE

    def converted(self, x: Inputs) -> Inputs:
        """On the module's device, and in dtypes that it takes."""
        return inputs.apply(lambda part: inputs.as_tensor("x", part, self.loc, self.floats), x)

    def size_of(self, names: list[str]) -> int:
        return sum(self.shapes[name].numel() for name in names)

    def means(self) -> Tensor:
        """``[members, P]``"""
        return self.loc if self.train_points else self.table(self.loc[None])[0]

    def means_of_points(self, member: int) -> Tensor:
        """``[P]``, of which the Bayesian places are to be overwritten."""
        return self.loc[member] if self.points is None else self.points[member % len(self.points)]

    def places(self, member: int) -> tuple[slice, Tensor]:
        """A member's part of the K Bayesian weights, and their places in its row."""
        own = slice(sum(self.counts[:member]), sum(self.counts[: member + 1]))
        return own, self.index[own] - member * sum(self.sizes)

    def bayesian_means(self) -> Tensor:
        """``[K]``"""
        return self.gather(self.loc) if self.train_points else self.loc

    def from_center(self, values: Tensor) -> Tensor:
        """``[..., K]`` values of the Bayesian weights, measured from the prior's centre."""
        if self.center is None:
            return values
        return values - self.center.view(-1)[self.index % self.center.numel()]

    def squared_points(self, names: list[str] | None = None) -> Tensor:
        """``[members]``: the squared distance from the prior's centre of the points, or of those
        in some parameters."""
        offset = self.means() if self.center is None else self.means() - self.center
        offset = offset.flatten().index_fill(0, self.index, 0).view(offset.shape)
        if names is not None:
            offset = self.join({n: part * (n in names) for n, part in self.split(offset).items()})
        return offset.square().sum(1)

    def table(self, values: Tensor) -> Tensor:
        """``[samples, members, P]``: the points, with ``[samples, K]`` in the Bayesian places."""
        means = self.loc if self.points is None else self.points.expand(self.members, -1)
        flat = means.reshape(1, -1).expand(len(values), -1)
        return flat.index_copy(1, self.index, values).view(-1, *means.shape)

    def gather(self, table: Tensor) -> Tensor:
        """The Bayesian places ``[..., K]`` of a table ``[..., members, P]``."""
        return table.flatten(-2).index_select(-1, self.index)

    def scatter(self, values: Tensor) -> dict[str, Tensor]:
        """``[K]`` values as ``[members, *shape]`` for every parameter, with zeros on the points."""
        table = values.new_zeros(self.members * sum(self.sizes)).index_copy(0, self.index, values)
        named, zero = self.split(table.view(self.members, -1)), values.new_zeros(())
        return {n: named.get(n, zero.expand(self.members, *s)) for n, s in self.shapes.items()}

    def join(self, named: Mapping[str, Tensor]) -> Tensor:
        """The table ``[members, P]`` of tensors ``[members, *shape]``."""
        return torch.cat([named[name].reshape(self.members, -1) for name in self.packed], 1)

    def split(self, table: Tensor) -> dict[str, Tensor]:
        """Views ``[rows, *shape]`` of a ``[rows, P]`` table."""
        parts = zip(self.packed, table.split(self.sizes, 1), strict=True)
        return {name: part.reshape(len(table), *self.shapes[name]) for name, part in parts}

    def tensors(self, draws: Tensor) -> dict[str, Tensor]:
        """All that the module needs, one row for each of samples x members, or one if shared."""

        def repeat(tensor: Tensor) -> Tensor:
            return tensor.repeat(len(draws), *[1] * (tensor.ndim - 1))

        frozen = {n: t if len(t) == 1 else repeat(t) for n, t in self.held("frozen").items()}
        stateful = {name: repeat(tensor) for name, tensor in self.held("stateful").items()}
        table = self.table(draws) if draws.ndim == 2 else draws
        moving = {n: t.to(self.dtypes[n]) for n, t in self.split(table.flatten(0, 1)).items()}
        return moving | frozen | stateful

    def of_member(self, member: int, row: Tensor) -> dict[str, Tensor]:
        """All that one copy of the module needs, from its ``[P]`` weights."""
        moving = {n: t[0].to(self.dtypes[n]) for n, t in self.split(row[None]).items()}
        frozen = {
            name: tensor[member % len(tensor)] for name, tensor in self.held("frozen").items()
        }
        return moving | frozen | {n: t[member].clone() for n, t in self.held("stateful").items()}

    def keep_buffers(self, tensors: Mapping[str, Tensor]) -> None:
        """Running statistics follow the first draw of each step."""
        for name, buffer in self.held("stateful").items() if tensors else ():
            with torch.no_grad():
                buffer.copy_(tensors[name][: self.members])

    def held(self, group: str) -> dict[str, Tensor]:
        """The ``"frozen"`` parameters, or the module's own buffers, which are ``"stateful"``."""
        return {name: getattr(self, f"{group}_{i}") for i, name in enumerate(getattr(self, group))}

    def attach_gradient_hooks(self) -> None:
        """Before each use, since a copy of a tensor does not have its hooks."""
        if self.hooks and self.loc.requires_grad and self._hook not in hooks.of_tensor(self.loc):
            self.loc.register_hook(self._hook)

    def _hook(self, gradient: Tensor) -> Tensor:
        """The module's hooks see the gradient of each member's means, a parameter at a time."""
        table = gradient.clone() if self.train_points else self.join(self.scatter(gradient))
        for name, rows in self.split(table).items():
            for row, hook in itertools.product(rows, self.hooks.get(name, ())):
                if (changed := hook(row.clone())) is not None:
                    row.copy_(changed)
        return table if self.train_points else self.gather(table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        becomes = {d: fn(self.loc.new_empty(0, dtype=d)).dtype for d in set(self.dtypes.values())}
        self._set_dtypes({name: becomes[dtype] for name, dtype in self.dtypes.items()})
        wide, careful = (
            (self.loc, self.loc.grad, self.points, self.center, *self.units.values()),
            precision.never_to_half(fn),
        )
        return super()._apply(lambda t: careful(t) if any(t is w for w in wide) else fn(t))

    def _save_to_state_dict(self, *args: Any) -> None:
        """The packed layout is never saved: PartialBayes saves the dense form."""

    def _load_from_state_dict(self, *args: Any) -> None:
        """PartialBayes loads the dense form, through ``pack``."""
