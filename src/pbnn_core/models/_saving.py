"""The saved form of a PartialBayes: ``KIND.NAME`` tensors and a format version."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pbnn_core.models._batched.layout import Dense, Layout
from pbnn_core.models.posteriors import Posterior
from pbnn_core.models.posteriors.conditioned import Conditioned

# Version 2 adds `posterior.NAME`, and 3 what was inferred. A state has the lowest that holds it.
VERSION = 3
_KINDS = ("mean", "std", "mask", "center", "buffer", "posterior")


@torch.no_grad()
def export(layout: Layout, posterior: Posterior, inferred: dict[str, Tensor]) -> dict[str, Tensor]:
    dense = layout.dense()
    dense["std"] = layout.scatter(posterior.std().double())
    dense["posterior"] = {name: tensor.detach() for name, tensor in posterior.state().items()}
    tensors = {f"{kind}.{name}": tensor for kind in _KINDS for name, tensor in dense[kind].items()}
    version = VERSION if inferred else 2 if dense["posterior"] else 1
    return {"format_version": torch.tensor(version)} | tensors | inferred


def mismatch(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    """Why a strict load must fail, if it must."""
    if "format_version" not in state:
        return "it has no format_version, so it is not the state of a PartialBayes"
    if int(state["format_version"]) <= VERSION and state.keys() != own.keys():
        return (
            f"it lacks {sorted(own.keys() - state.keys())} and has the unexpected keys "
            f"{sorted(state.keys() - own.keys())}"
        )
    return None


def load(
    given: Mapping[str, Tensor], own: dict[str, Tensor], layout: Layout, posterior: Posterior
) -> None:
    """``own`` is the receiving model's state, which stays where nothing is ``given``. A
    ``ValueError`` leaves the model as it was."""
    check_version(given.get("format_version", VERSION), VERSION)
    if not any(key.partition(".")[0] in _KINDS for key in given.keys() & own.keys()):
        return
    dense = _checked(own | dict(given), own, layout.trainable, isinstance(posterior, Conditioned))
    absent = sorted(key for key in own.keys() - given.keys() if key.startswith("posterior."))
    if absent and not all(torch.equal(m, own[f"mask.{n}"]) for n, m in dense["mask"].items()):
        raise ValueError(f"it has other masks, and so must have {absent} too")
    layout.pack(dense | {"units": layout.units})
    posterior.restore(layout.counts, layout.gather(layout.join(dense["std"])), dense["posterior"])


def check_version(version: Tensor | int, newest: int) -> None:
    if int(version) > newest:
        raise ValueError(
            f"it has format version {int(version)} and this release reads up to {newest}; "
            "upgrade pbnn_core"
        )


def _checked(
    state: Mapping[str, Tensor], own: dict[str, Tensor], trainable: list[str], conditioned: bool
) -> Dense:
    dense: Dense = {kind: {} for kind in _KINDS}
    count = sum(int(state[key].count_nonzero()) for key in own if key.startswith("mask."))
    for key, like in own.items():
        kind, _, name = key.partition(".")
        shape, first = tuple(like.shape), "members"
        if kind == "posterior":
            others = state[key].shape[1:] if conditioned else shape[1:]  # it may have any draws
            shape, first = (count, *others), "Bayesian weights"
        if state[key].shape != shape:
            raise ValueError(
                f"{key} must have shape {shape}, {first} first; got {tuple(state[key].shape)}"
            )
        if kind in dense:  # the likelihood loads its own
            dense[kind][name] = state[key].to(like)
    for name, mask in dense["mask"].items():
        if name not in trainable and mask.any():
            raise ValueError(f"mask.{name} marks weights that are frozen in this model")
        if not conditioned and not (dense["std"][name][mask] > 0).all():
            raise ValueError(f"std.{name} must be positive wherever mask.{name} is true")
    return dense
