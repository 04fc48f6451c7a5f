"""The two saved forms of a model: all of it, and what training has changed.

The book's "Saved formats" has both. A state has the lowest version of its format that holds it.
"""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.layout import Dense, Layout
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.inferring import choices

State = dict[str, Tensor]
_VERSIONS = {"format_version": 4, "bayesian_format_version": 3}
_COPIED = 2**24  # the most numbers that are written out where a view of fewer would do
_KINDS = ("mean", "std", "mask", "center", "buffer", "posterior")
_CAUSES = "It has another base network, number of members, likelihood, inference or train_points"


@torch.no_grad()
def state(model: Ensemble) -> State:
    """Without the likelihood, which saves and loads its own."""
    layout, posterior = model.weight_layout, model.current_posterior()
    inferred = choices.export(model)
    dense = layout.dense() | {"std": layout.scatter(posterior.std().double())}
    dense["posterior"] = posterior.state()
    version = 3 + _is_probit(model) if inferred else 2 if dense["posterior"] else 1
    tensors = {f"{kind}.{name}": t.detach() for kind in _KINDS for name, t in dense[kind].items()}
    if sum(tensor.numel() for tensor in tensors.values()) <= _COPIED:  # as safetensors needs
        tensors = {
            key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()
        }
    return {"format_version": torch.tensor(version)} | tensors | inferred


def _is_probit(model: Ensemble) -> bool:
    return model.inferred.get("family") in choices.PROBIT


def load_state(model: Ensemble, given: State) -> Collection[str]:
    """What is not ``given`` stays. Gives the keys that a whole state has."""
    layout = model.weight_layout
    if "format_version" in given:
        _adopt(model, given, "format_version")
    own = state(model)
    new = {key: given.get(key, like).to(like) for key, like in own.items()}
    _check(new, own, by_weight=("posterior.",))
    dense = {kind: part(new, f"{kind}.") for kind in _KINDS}
    absent = part(own, "posterior.").keys() - part(given, "posterior.").keys()
    for name, mask in dense["mask"].items():
        if name not in layout.trainable and mask.any():
            raise ValueError(f"mask.{name} marks weights that are frozen in this model")
        if absent and not mask.equal(own[f"mask.{name}"]):
            raise ValueError(f"it has other masks, and so must have posterior.{min(absent)} too")
    layout.pack(dense | {"units": layout.units})
    stds = layout.gather(layout.join(dense["std"]))
    model.weight_posterior.restore(layout.counts, stds, dense["posterior"])
    if not absent:
        model.weight_posterior.settle(layout)
    elif not all(new[key].equal(own[key]) for key in own if key.startswith(("mean.", "buffer."))):
        cast(Any, model.weight_posterior).found_at = []  # which no weights match
    return own.keys()


@torch.no_grad()
def bayesian_state(model: Ensemble, starting_buffers: Mapping[str, int]) -> State:
    layout = model.weight_layout
    dense = layout.dense(as_given=True)
    changed = {
        name: buffer
        for name, buffer in dense["buffer"].items()
        if any(inputs.checksum(own) != starting_buffers[name] for own in buffer)
    }
    masks = [dense["mask"][name].reshape(layout.members, -1) for name in layout.trainable]
    places = torch.cat(masks, 1).nonzero()[:, 1]
    found = _learned(model) | {f"buffer.{name}": buffer for name, buffer in changed.items()}
    found["places"] = places.int() if layout.size < 2**31 else places
    found["base"] = _digest(layout, dense, changed)
    return {key: tensor.detach().clone() for key, tensor in found.items()}


def _learned(model: Ensemble) -> State:
    layout, posterior = model.weight_layout, model.current_posterior()
    found = {
        "bayesian_format_version": torch.tensor(2 + _is_probit(model) if model.inferred else 1)
    }
    found |= {"counts": torch.tensor(layout.counts), "mean": layout.loc}
    found |= {f"posterior.{name}": tensor for name, tensor in posterior.state().items()}
    found |= {"std": posterior.std().double()} | choices.export(model)
    return found | model.likelihood.state_dict(prefix="likelihood.")


@torch.no_grad()
def load_bayesian_state(model: Ensemble, given: Mapping[str, Tensor]) -> None:
    layout = model.weight_layout
    if not isinstance(given, Mapping) or "bayesian_format_version" not in given:
        raise ValueError("it does not come from bayesian_state_dict")
    _adopt(model, given, "bayesian_format_version")
    given = {key: tensor.to(layout.loc.device) for key, tensor in given.items()}
    dense, buffers = layout.dense(as_given=True), part(given, "buffer.")
    own = _learned(model) | {"places": layout.index, "base": torch.empty(32)}
    own |= {f"buffer.{name}": buffer for name, buffer in dense["buffer"].items() if name in buffers}
    _check(given, own, ("posterior.", "places", "std", *["mean"] * (not layout.train_points)))
    dense["mask"] |= _masks(layout, given["places"], given["counts"].tolist())
    if not torch.equal(_digest(layout, dense, buffers), given["base"].cpu()):
        raise ValueError(
            "it was saved from another base network: the weights that are not in it, the buffers "
            "or the prior's centre differ. A layer that is newly made, such as a classifier's "
            "head, needs the same torch.manual_seed as before"
        )
    dense["buffer"] |= {name: new.to(dense["buffer"][name]) for name, new in buffers.items()}
    layout.pack(dense)
    layout.loc.copy_(given["mean"])
    model.weight_posterior.restore(layout.counts, given["std"], part(given, "posterior."))
    model.weight_posterior.settle(layout)
    model.likelihood.load_state_dict(part(given, "likelihood."))


@contextlib.contextmanager
def refusing(model: Ensemble, kind: type[Exception]) -> Iterator[None]:
    """A state that is refused changes nothing."""
    try:
        with model.undone_on_error():
            yield
    except ValueError as error:
        raise kind(f"cannot load this state: {error}") from None


def part(tensors: Mapping[str, Tensor], prefix: str) -> State:
    return {k.removeprefix(prefix): tensor for k, tensor in tensors.items() if k.startswith(prefix)}


def _adopt(model: Ensemble, given: Mapping[str, Tensor], key: str) -> None:
    if (version := int(given[key])) > _VERSIONS[key]:
        raise ValueError(
            f"it has format version {version} and this release reads up to {_VERSIONS[key]}; "
            "upgrade pbnn_core"
        )
    choices.restore(model, given)


def _check(given: Mapping[str, Tensor], own: State, by_weight: tuple[str, ...]) -> None:
    """The tensors ``by_weight`` follow the masks, so the posterior checks them."""
    if odd := sorted(given.keys() ^ own.keys()):
        raise ValueError(f"only one of it and this model has {', '.join(odd)}. {_CAUSES}")
    for key, like in own.items():
        if given[key].shape != like.shape and not key.startswith((*by_weight, "inferred")):
            shapes = f"{tuple(like.shape)}, members first; got {tuple(given[key].shape)}"
            raise ValueError(f"{key} must have shape {shapes}. {_CAUSES}")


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
