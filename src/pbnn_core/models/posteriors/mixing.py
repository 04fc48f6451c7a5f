"""Whether a sampler's chains agree. Their predictions tell, and their weights do not."""

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from pbnn_core import samplers
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.predictive import Predictive

_LARGEST_R_HAT = 1.05
_WATCHED_ROWS = 32


class MixingWarning(UserWarning):
    """The chains have not mixed."""


def of_prediction(pred: Predictive, as_chains: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Of the predicted mean, each ``[rows, posteriors, ...]``. ``as_chains`` turns its draws
    ``[samples, members, ...]`` into ``[draws, chains, posteriors, ...]``. Where the likelihood
    has no mean, the network's outputs stand in."""

    def block(output: Tensor) -> list[Tensor]:
        with contextlib.suppress(NotImplementedError, TypeError):
            mean = pred.likelihood.target_mean(output)
            output = mean if mean.isfinite().all() else output
        draws = as_chains(output)
        measures = samplers.r_hat(draws), samplers.effective_sample_size(draws)
        return [measure.transpose(0, 1) for measure in measures]

    return dict(zip(("r_hat", "effective_sample_size"), pred.map_blocks(block), strict=True))


def of_model(model: Ensemble, data: Batches, chains: int, draws: int) -> dict[str, Tensor]:
    """Each member's worst R-hat and effective sample size of its predictions at some rows."""
    x, _ = data.some_rows(slice(None, None, max(len(data.example[1]) // _WATCHED_ROWS, 1)))
    in_order = model.predict(x, chains * draws, seed=0)
    report = of_prediction(in_order, lambda f: f.unflatten(0, (chains, draws)).transpose(0, 1))
    r_hat = report["r_hat"].transpose(0, 1).flatten(1).nan_to_num(torch.inf).amax(1)
    size = report["effective_sample_size"].transpose(0, 1).flatten(1).nan_to_num(0).amin(1)
    has_weights = r_hat.new_tensor(model.bayesian_counts) > 0
    return {
        "r_hat": torch.where(has_weights, r_hat, 1),
        "effective_sample_size": torch.where(has_weights, size, chains * draws),
    }


def has_mixed(diagnostics: dict[str, Tensor]) -> bool:
    return "r_hat" in diagnostics and bool(diagnostics["r_hat"].max() <= _LARGEST_R_HAT)


def warn_unless_mixed(diagnostics: dict[str, Tensor], advice: str) -> None:
    if diagnostics and not has_mixed(diagnostics):
        warnings.warn(
            "the chains have not mixed: R-hat of the predictions is up to "
            f"{diagnostics['r_hat'].max():.2f}, and should be below {_LARGEST_R_HAT}. {advice}",
            MixingWarning,
            stacklevel=5,
        )
