"""An estimator's file: safetensors, with the model's state_dict and the rest as JSON metadata."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from pbnn_core._files import write_atomically
from pbnn_core.tabular._encoding import STAND_INS
from pbnn_core.tabular._targets import EXTREME

_FORMAT, _VERSIONS = "pbnn_core estimator", ["1", "2", "3", "4", "5", "6"]
_PLACES = "places of "


def write(path: str | os.PathLike[str], description: Any, state: dict[str, Tensor]) -> None:
    tensors = dict(part for name, tensor in state.items() for part in _packed(name, tensor))
    text = json.dumps(
        description | {"shapes": {n: t.shape for n, t in state.items()}}, default=_plain
    )
    metadata = {"format": _FORMAT, "version": _VERSIONS[-1], "description": text}
    metadata["sha256"] = _checksum(text, tensors)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description, as the present version has it, and the state."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} holds tensors, but is not a saved pbnn_core estimator")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file ({error})") from None
    if (version := metadata.get("version")) not in _VERSIONS:
        raise ValueError(
            f"{path} has format version {version} and this release reads up to {_VERSIONS[-1]}; "
            "upgrade pbnn_core"
        )
    if metadata.get("sha256") != _checksum(metadata.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    description = json.loads(metadata["description"])
    if int(version) < 5:
        _migrate(description["settings"], description["learned"])
    if shapes := description.get("shapes"):  # from version 6 on
        tensors = {name: _unpacked(name, shape, tensors) for name, shape in shapes.items()}
    return description, tensors


def _migrate(settings: dict[str, Any], learned: dict[str, Any]) -> None:
    """Fill in what older files lack. The oldest are mean-field, and take no log of a target."""
    learned.setdefault("inference", settings.setdefault("inference", "mean_field"))
    learned.setdefault("labels", [])
    for spec in learned["columns"]:
        if spec["kind"] == "text":
            commonest = np.arange(STAND_INS) % max(len(spec["categories"]), 1)
            spec |= {"rare": [], "identifier": False, "stand_ins": commonest} | spec
            continue
        centre, scale = spec["centre"], spec["scale"]
        spec.setdefault("stand_ins", centre + scale * np.linspace(-1.5, 1.5, STAND_INS))
        if scale:
            spec.setdefault("range", [centre - 5 * scale, centre + 5 * scale])
    if "classes" in learned:  # their shares were not kept
        learned["base_rates"] = np.full(learned["outputs"], 1 / learned["outputs"])
        return
    zeros = [0] * len(learned["unit"])
    plain = dict.fromkeys(("logged", "offset", "bottom", "top"), zeros)
    learned |= plain | {"signed": [True] * len(zeros), "counts": False} | learned
    for name in learned.keys() & {"calibration", "laplace"}:
        learned[name] = {"least": learned["least"], "doubt": zeros} | learned[name]
    learned |= {"correlation": np.eye(len(zeros)), "gap_factor": 0, "edge": [EXTREME] * len(zeros)}

    # Their g was y itself or log(y + offset), which are the two limits of the present one.
    names = "logged", "offset", "centre", "unit", "bottom", "top"
    found = []
    for logged, offset, centre, unit, bottom, top in zip(*map(learned.pop, names), strict=True):
        if logged:
            bend = offset / EXTREME
            found.append((-offset, bend, centre + np.log(2 / bend), unit, bottom, top))
        else:
            found.append((centre, unit * EXTREME, 0, 1 / EXTREME, -EXTREME, EXTREME))
    learned.update(zip(("origin", "bend", *names[2:]), zip(*found, strict=True), strict=True))


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"cannot save {value!r}: settings and labels must be numbers or text")


def _packed(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """In single precision where that loses nothing. Where many entries are 0, as in a triangular
    root or a mask, it keeps the others, and a bit for each place."""
    tensor = tensor.cpu().contiguous().clone()
    if tensor.dtype == torch.float64 and (tensor.float() == tensor).all():
        tensor = tensor.float()
    if (is_kept := tensor != 0).sum() < 0.75 * tensor.numel():
        yield _PLACES + name, torch.from_numpy(np.packbits(is_kept.numpy()))
        tensor = tensor[is_kept]
    yield name, tensor


def _unpacked(name: str, shape: list[int], tensors: dict[str, Tensor]) -> Tensor:
    if (places := tensors.get(_PLACES + name)) is None:
        return tensors[name]
    is_kept = torch.from_numpy(np.unpackbits(places.numpy())[: math.prod(shape)]).bool()
    return tensors[name].new_zeros(len(is_kept)).masked_scatter(is_kept, tensors[name]).view(shape)
