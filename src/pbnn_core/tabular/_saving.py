"""An estimator as one safetensors file: the model's state_dict, and the rest as JSON metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pbnn_core._files import write_atomically

_FORMAT, _VERSION = "pbnn_core estimator", 4


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"cannot save {value!r}: settings and labels must be numbers or text")


def _packed(tensor: Tensor) -> Tensor:
    """In single precision where that loses nothing."""
    tensor = tensor.cpu().contiguous().clone()
    is_single = tensor.dtype == torch.float64 and (tensor.float() == tensor).all()
    return tensor.float() if is_single else tensor


def save(estimator: Any, learned: dict[str, Any], path: str | os.PathLike[str]) -> None:
    settings = estimator.get_params()
    if not isinstance(settings["random_state"], Integral):
        settings["random_state"] = None  # the seed that it gave is among what was learned
    description = {
        "task": "classification" if hasattr(estimator, "classes_") else "regression",
        "settings": settings | {"device": "cpu"},
        "learned": learned,
        "names": getattr(estimator, "feature_names_in_", None),
        "table": getattr(estimator, "table_conventions_", None),
    }
    text = json.dumps(description, default=_plain)
    tensors = {name: _packed(tensor) for name, tensor in estimator.model_.state_dict().items()}
    metadata = {"format": _FORMAT, "version": str(_VERSION), "description": text}
    metadata["sha256"] = _checksum(text, tensors)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(path: str | os.PathLike[str]) -> Any:
    """The :class:`PBNNRegressor` or :class:`PBNNClassifier` that was saved in ``path``, on the CPU.

    The file holds no pickle, so loading it runs no code from it.

    Raises:
        ValueError: The file is cut off, damaged, of another kind, or from a newer release.

    Example:
        >>> import tempfile, pbnn_core as pb
        >>> X, y = pb.datasets.load("yacht")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pb.PBNNRegressor(steps=5).fit(X, y).save(f"{folder}/yacht.safetensors")
        ...     load(f"{folder}/yacht.safetensors").predict(X).shape
        (308,)
    """
    from pbnn_core.tabular import PBNNClassifier, PBNNRegressor

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(
                    f"{path} is a safetensors file, but not a saved pbnn_core estimator"
                )
            if metadata.get("version") not in [str(n + 1) for n in range(_VERSION)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')} and this release reads "
                    f"up to {_VERSION}; upgrade pbnn_core"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file ({error})") from None
    if metadata.get("sha256") != _checksum(metadata.get("description", ""), tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")

    description = json.loads(metadata["description"])
    settings, learned = description["settings"], description["learned"]
    kind = PBNNClassifier if description["task"] == "classification" else PBNNRegressor
    settings.setdefault("inference", "mean_field")  # the only one before version 3
    estimator = kind(**(settings | {"hidden": tuple(settings["hidden"])}))
    estimator.restore(learned, tensors)
    if description["names"] is not None:
        estimator.feature_names_in_ = np.array(description["names"], dtype=object)
    if description.get("table"):  # version 1 has none
        estimator.table_conventions_ = description["table"]
    return estimator
