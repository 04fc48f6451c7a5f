"""The saved form of what training has changed, without the network that it started from."""

import hashlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pbnn_core.models import _choices, _saving
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.layout import Dense, Layout
from pbnn_core.models.posteriors.conditioned import Conditioned

if TYPE_CHECKING:
    from pbnn_core.models.partial_bayes import PartialBayes

VERSION = 2  # it adds what was inferred; a state without that has version 1


@torch.no_grad()
def export(model: "PartialBayes") -> dict[str, Tensor]:
    layout = model.weight_layout
    dense = layout.dense(as_given=True)
    changed = {
        name: buffer
        for name, buffer in dense["buffer"].items()
        if any(inputs.checksum(own) != model.starting_buffers[name] for own in buffer)
    }
    masks = [dense["mask"][name].reshape(layout.members, -1) for name in layout.trainable]
    places = torch.cat(masks, 1).nonzero()[:, 1]
    state = {
        "bayesian_format_version": torch.tensor(VERSION if model.inferred else 1),
        "base": _digest(layout, dense, changed),
        "counts": torch.tensor(layout.counts),
        "places": places.int() if layout.size < 2**31 else places,
    }
    state |= _choices.export(model)
    state |= _learned(model) | {f"buffer.{name}": buffer for name, buffer in changed.items()}
    return {key: tensor.detach().clone() for key, tensor in state.items()}


def _learned(model: "PartialBayes") -> dict[str, Tensor]:
    posterior = model.weight_posterior
    state = {"mean": model.weight_layout.loc, "std": posterior.std().double()}
    state |= {f"posterior.{name}": tensor for name, tensor in posterior.state().items()}
    return state | model.likelihood.state_dict(prefix="likelihood.")


@torch.no_grad()
def load(model: "PartialBayes", state: Mapping[str, Tensor]) -> None:
    layout, device = model.weight_layout, model.weight_layout.loc.device
    if not isinstance(state, Mapping) or "bayesian_format_version" not in state:
        raise ValueError("it does not come from bayesian_state_dict")
    _saving.check_version(state["bayesian_format_version"], VERSION)
    _choices.restore(model, state)
    state = {key: tensor for key, tensor in state.items() if key not in _choices.export(model)}
    _check(model, state)
    state = {key: tensor.to(device) for key, tensor in state.items()}
    dense, buffers = layout.dense(as_given=True), _part(state, "buffer.")
    dense["mask"] |= _masks(layout, state["places"], state["counts"].tolist())
    if not torch.equal(_digest(layout, dense, buffers), state["base"].cpu()):
        raise ValueError(
            "it was saved from another base network: the weights that are not in it, the buffers "
            "or the prior's centre differ. A layer that is newly made, such as a classifier's "
            "head, needs the same torch.manual_seed as before"
        )
    dense["buffer"] |= {name: new.to(dense["buffer"][name]) for name, new in buffers.items()}
    layout.pack(dense)
    layout.loc.copy_(state["mean"])
    model.weight_posterior.restore(layout.counts, state["std"], _part(state, "posterior."))
    model.likelihood.load_state_dict(_part(state, "likelihood."))


def _part(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): tensor for k, tensor in state.items() if k.startswith(prefix)}


def _check(model: "PartialBayes", state: Mapping[str, Tensor]) -> None:
    layout, is_conditioned = model.weight_layout, isinstance(model.weight_posterior, Conditioned)
    count = int(state["counts"].sum()) if "counts" in state else 0
    shapes: dict[str, tuple[int, ...]] = {"counts": (layout.members,), "places": (count,)}
    shapes["base"] = (hashlib.sha256().digest_size,)
    for key, own in _learned(model).items():
        is_by_weight = not (key.startswith("likelihood.") or key == "mean" and layout.train_points)
        like = state.get(key, own) if is_conditioned and key.startswith("posterior.") else own
        shapes[key] = (count, *like.shape[1:]) if is_by_weight else tuple(own.shape)
    buffers = {f"buffer.{name}": own.shape for name, own in layout.held("stateful").items()}
    shapes |= {key: tuple(shape) for key, shape in buffers.items() if key in state}
    given = {key: tuple(state[key].shape) for key in state if key != "bayesian_format_version"}
    if other := sorted(k for k in given.keys() | shapes.keys() if given.get(k) != shapes.get(k)):
        raise ValueError(
            "it comes from a model with another base network, number of members, likelihood, "
            f"inference or train_points: {', '.join(other)} do not fit"
        )
    if not is_conditioned and not (state["std"] > 0).all():
        raise ValueError("its stds must be positive")


def _masks(layout: Layout, places: Tensor, counts: list[int]) -> dict[str, Tensor]:
    sizes = [layout.shapes[name].numel() for name in layout.trainable]
    table = torch.zeros(layout.members, sum(sizes), dtype=torch.bool, device=places.device)
    for row, own in zip(table, places.long().split(counts), strict=True):
        if len(own) and (own[0] < 0 or own[-1] >= len(row) or (own.diff() <= 0).any()):
            raise ValueError("it was saved from another base network, or it is damaged")
        row.index_fill_(0, own, True)
    parts = zip(layout.trainable, table.split(sizes, 1), strict=True)
    return {name: part.reshape(layout.members, *layout.shapes[name]) for name, part in parts}


def _digest(layout: Layout, dense: Dense, saved_buffers: Collection[str]) -> Tensor:
    """Of all that the saved form leaves out. It is the same in single and double precision."""
    digest = hashlib.sha256(str(layout.trainable).encode())
    for kind in ("mean", "center", "buffer"):
        for name, tensor in dense[kind].items():
            digest.update(f"{kind}.{name} {tuple(tensor.shape)}".encode())
            if kind == "mean" and layout.train_points and name in layout.trainable:
                continue
            if kind == "buffer" and name in saved_buffers:
                continue
            for member, own in enumerate(tensor):
                own = own.masked_fill(dense["mask"][name][member], 0) if kind == "mean" else own
                digest.update(inputs.checksum(own.float()).to_bytes(4, "little"))
    return torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu")
