"""The checkpoint of a fit, which refuses to go on with another model or other data."""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _random
from pbnn_core._checkpoint import Checkpoint, read
from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models.batches import Batches
from pbnn_core.models.partial_bayes import PartialBayes

_CAUSES = {
    "output": "network",
    "nll": "likelihood",
    "kl": "prior",
    "prior": "prior",
    "decay": "weight_decay",
}
_TOLERANCE = 1e-3  # relative; another processor or GPU gives other last digits
_ROWS = 64
INFERS_NOTHING = "infers nothing"  # in a job


class FitCheckpoint:
    """Settings are compared as they are. A network, a prior or a likelihood can be any code, so
    those are compared by what they compute from the saved weights, on a few saved rows."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        model: PartialBayes,
        data: Batches,
        settings: dict[str, Any],
        *,
        in_sweeps: bool,
    ) -> None:
        self._model, self._data, self._like = model, data, model.weight_layout.loc
        settings = settings | model.made_with | {"fraction": list(model.bayesian_counts)}
        settings["inference"] = type(model.weight_posterior).__name__
        settings["device"] = self._like.device.type
        job = functools.cache(lambda: settings | data.summary() | {"fixed weights": _fixed(model)})
        self._file = Checkpoint(path, job, in_sweeps=in_sweeps)

    def load(self) -> dict[str, Any] | None:
        """Puts the saved weights into the model, which a refusal leaves as it was."""
        if not (saved := self._file.load()):
            return None
        trial = copy.deepcopy(self._model)
        try:
            trial.load_state_dict(saved["model"])
        except RuntimeError:
            raise self._file.refusal(["network or likelihood"]) from None
        if then := saved.get("behaviour"):  # version 1 has none
            x, y = inputs.rebuilt(self._data.some_rows(slice(_ROWS)), inputs.leaves(saved["rows"]))
            now = _behaviour(trial, x, y.to(self._like.device))
            other = [name for name in _CAUSES if not _agree(then.get(name), now.get(name))]
            if "output" in other and "nll" in other:  # the one explains the other
                other.remove("nll")
            if other:
                raise self._file.refusal([_CAUSES[name] for name in other])
        self._model.load_state_dict(saved["model"])
        return saved

    def save_if_due(self, progress: Callable[[], dict[str, Any]]) -> None:
        self._file.save_if_due(lambda: progress() | self._of_model())

    def finish(self, progress: Callable[[], dict[str, Any]] | None) -> None:
        """None says that the model has moved on from its last step, as by calibration."""
        self._file.finish(progress and (lambda: progress() | self._of_model()))

    def _of_model(self) -> dict[str, Any]:
        rows = inputs.apply(lambda part: part.detach().clone(), self._data.some_rows(slice(_ROWS)))
        behaviour = _behaviour(copy.deepcopy(self._model), *rows)
        return {
            "model": self._model.state_dict(),
            "rows": inputs.leaves(rows),
            "behaviour": behaviour,
        }


def infers_nothing(path: str | os.PathLike[str] | None) -> bool:
    """Versions 1 and 2 were written by fits that took the model as it was given."""
    saved = read(Path(path)) if path is not None and Path(path).is_file() else None
    return bool(saved and (saved["checkpoint_version"] < 3 or saved["job"].get(INFERS_NOTHING)))


def _fixed(model: PartialBayes) -> str | None:
    """The size of the weights that training leaves alone, which loading would overwrite."""
    layout = model.weight_layout
    tensors = [*layout.held("frozen").values(), *([] if layout.points is None else [layout.points])]
    size = sum(float(tensor.abs().sum(dtype=torch.float64)) / len(tensor) for tensor in tensors)
    return None if model.starts_at_random else f"{size:.6g}"


def _behaviour(trial: PartialBayes, x: Inputs, y: Tensor) -> dict[str, Tensor]:
    """``trial`` is a copy, since training mode moves the running statistics."""
    with _random.seeded(0, y.device):
        terms = trial.train().loss_terms(x, y, dataset_size=len(y))
        terms["output"] = trial(x, use_means=True).flatten()[:10_000]
    return {name: term.detach().cpu().double() for name, term in terms.items()}


def _agree(then: Tensor | None, now: Tensor | None) -> bool:
    if then is None or now is None or then.shape != now.shape:
        return then is now
    then, now = then.nan_to_num(0, 0, 0), now.nan_to_num(0, 0, 0)
    return bool((then - now).norm() <= _TOLERANCE * then.norm())
