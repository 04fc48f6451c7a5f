"""From a table's cells to a predictive distribution, which is wider for unfamiliar rows.

Outputs are ``[samples, members, N, ...]``.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor
from torch.nn.functional import pad

from pbnn_core import _random
from pbnn_core.models._batched import jacobian
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import CategoricalLikelihood
from pbnn_core.models.posteriors import Laplace, linearised
from pbnn_core.models.predictive import DRAWS, Marginalised, Predictive
from pbnn_core.tabular import _encoding
from pbnn_core.tabular._mixture import calibrated, moved, scale_disagreement
from pbnn_core.tabular._targets import TargetNoise

Network = Callable[[Tensor], Tensor]

_BLOCK = 2**15  # outputs of one network
_ROWS_A_RUN = 256  # so that activations stay in the cache, and a Jacobian needs no new pages
_HALF_TRUSTED = 3  # the novelty at which class probabilities are half a guess
_MOST_LOG_VARIANCE = 4  # of a logged target's location, since its exponential must stay sane


@torch.no_grad()
def outputs(model: Ensemble, x: Tensor, samples: int, seed: int) -> Tensor:
    """For a Laplace posterior there is one sample, at the modes."""
    if isinstance(model.weight_posterior, Laplace):
        return model.outputs(x, model.weight_layout.loc[None], training=False)
    return torch.cat(list(model.predict(x, samples, seed=seed).blocks()), 2)


class Prediction:
    """A fitted model on some rows. ``laplace`` says whether to use that posterior, if it has it."""

    def __init__(self, model: Any, learned: dict[str, Any], samples: int, laplace: bool) -> None:
        self.model, self.learned, self.like = model, learned, model.weight_layout.loc
        self.samples = max(samples, 32) if learned["inference"] == "mcmc" else samples
        self.laplace = laplace and learned["inference"] == "laplace" and any(model.bayesian_counts)
        self.calibration = learned["laplace" if self.laplace else "calibration"]

    def outputs(self, x: Tensor) -> Tensor:
        return outputs(self.model, x, self.samples, self.learned["seed"])

    @functools.cached_property
    def deviations(self) -> Tensor:
        """Draws ``[samples, K]`` of the Laplace posterior less its mean, in opposite pairs."""
        zero = torch.zeros_like(self.model.weight_layout.bayesian_means())
        generator = _random.generator(_random.derive(self.learned["seed"], "predict"), zero.device)
        half = self.model.weight_posterior.draw(zero, (self.samples + 1) // 2, generator)
        return torch.cat([half, -half])[: self.samples]

    def changes(self, x: Tensor, directions: jacobian.Directions) -> Tensor:
        """Of the linearised outputs along D directions, at each of the deviations."""
        layout = self.model.weight_layout
        chunks = jacobian.by_chunk(self.model.batched_network, layout, x, directions=directions)
        return torch.cat([linearised.change(layout, J, self.deviations) for *_, J in chunks], 2)

    def run(self, network: Network, cells: np.ndarray) -> Tensor:
        x = torch.from_numpy(_encoding.encode(cells, self.learned["columns"])).to(self.like)
        return torch.cat([network(part) for part in x.split(_ROWS_A_RUN)], 2)

    def with_stand_ins(self, network: Network, cells: np.ndarray, replaced: np.ndarray) -> Tensor:
        """The outputs with each stand-in in the ``replaced`` cells: ``[stand-ins, ...]``."""
        stand_ins = np.transpose([spec["stand_ins"] for spec in self.learned["columns"]])
        versions = np.where(replaced, stand_ins[:, None], cells) if replaced.any() else cells[None]
        output = self.run(network, np.concatenate(versions))
        return output.unflatten(2, (len(versions), -1)).movedim(2, 0)

    def blocks(
        self, cells: np.ndarray, novelty: np.ndarray, network: Network, widen: Callable[..., Tensor]
    ) -> Iterator[Tensor]:
        """``widen`` gives the outputs for rows with novel cells. It gets their outputs with
        stand-ins for blanks and new categories; a function that gives the same with stand-ins for
        far values too; and the cells' novelty."""
        is_text = np.array([spec["kind"] == "text" for spec in self.learned["columns"]])
        for rows in gen_batches(len(cells), max(_BLOCK // max(self.learned["outputs"], 8), 1)):
            output = self.run(network, cells[rows])
            if len(novel := np.flatnonzero(novelty[rows].any(1))):
                values, degree = cells[rows][novel], novelty[rows][novel]
                replacing = functools.partial(self.with_stand_ins, network, values)
                plausible = replacing((degree > 0) & (is_text | np.isnan(values)))
                ordinary = functools.partial(replacing, degree > 0)
                output[:, :, novel] = widen(plausible, ordinary, output.new_tensor(degree))
            yield output


class Classes(Prediction):
    def predictive(self, cells: np.ndarray, novelty: np.ndarray) -> Predictive:
        blocks = functools.partial(self.blocks, cells, novelty, self.logits, self.widened)
        return Predictive(blocks, CategoricalLikelihood())

    def logits(self, x: Tensor) -> Tensor:
        logits = self.outputs(x)
        if self.laplace:  # only the logits' differences matter
            each = torch.eye(logits.shape[-1]).to(logits)
            found = self.changes(x, lambda _: each[1:] - each[0])
            logits = logits + math.sqrt(self.calibration["doubt"]) * pad(found, (1, 0))
        return logits / self.calibration["temperature"]

    def widened(self, plausible: Tensor, ordinary: Any, novelty: Tensor) -> Tensor:
        """Mixes in equal chances. Scaling the logits would not do: they grow without bound."""
        probs = plausible.softmax(-1).mean(0)
        trust = 1 / (1 + novelty.square().sum(1, keepdim=True) / _HALF_TRUSTED**2)
        return (trust * probs + (1 - trust) / probs.shape[-1]).clamp_min(1e-300).log()


class Numbers(Prediction):
    """Its outputs end with the variance v of each target's location, since a few draws with little
    noise would give a row of spikes. Only joint draws move the locations instead."""

    def __init__(self, model: Any, learned: dict[str, Any], *arguments: Any) -> None:
        super().__init__(model, learned, *arguments)
        self.noise, self.targets = calibrated(self.calibration), len(learned["unit"])
        self.scale = TargetNoise(calibrated(self.calibration, learned["flat"]), learned, self.like)
        self.share = self.like.new_tensor(self.calibration["doubt"])  # lambda
        self.most = (_MOST_LOG_VARIANCE / self.scale.unit**2).where(self.scale.logged, math.inf)

    def predictive(self, cells: np.ndarray, novelty: np.ndarray) -> Predictive:
        def blocks(network: Network, widen: Callable[..., Tensor]) -> Any:
            return functools.partial(self.blocks, cells, novelty, network, widen)

        marginal = Predictive(blocks(self.with_variance, self.widened), self.scale)
        pred = _InUnits(blocks(self.drawn, self.widened_draws), self.scale, marginal)
        pred.modes = Predictive(blocks(self.without_variance, self.averaged), self.scale)
        return pred

    def without_variance(self, x: Tensor) -> Tensor:
        output = scale_disagreement(self.outputs(x), self.calibration["spread"])
        return pad(output, (0, self.targets))

    def with_variance(self, x: Tensor) -> Tensor:
        output = self.without_variance(x)
        if self.laplace:  # :eq:`table-doubt`
            v = self.model.weight_posterior.variances(self.model, x, self.noise.slopes_of_means)
            output[..., -self.targets :] = (self.share * v).minimum(self.most)
        return output

    def drawn(self, x: Tensor) -> Tensor:
        if not self.laplace:
            return self.without_variance(x)
        changes = self.changes(x, self.noise.slopes_of_means)
        return moved(self.without_variance(x), self.share.sqrt() * changes)

    def averaged(self, plausible: Tensor, *unused: Any) -> Tensor:
        output = plausible.mean(0)
        means = self.noise.distribution(output).mean
        return moved(output, means.clamp(self.scale.bottom, self.scale.top) - means)

    def widened(self, plausible: Tensor, ordinary: Callable[[], Tensor], novelty: Tensor) -> Tensor:
        """A new value may act like any of the known ones, or like none: so their spread counts
        twice. The noise is added too, so that even an idle column widens the prediction."""
        output, usual = self.averaged(plausible), self.noise.distribution(ordinary().flatten(0, 1))
        gaps = usual.mean - self.noise.distribution(output).mean.mean(0)
        added = (2 * gaps.square() + usual.variance).mean(DRAWS)
        own, v = output.tensor_split([-self.targets], -1)
        v = v + added * novelty.amax(1, keepdim=True).clamp_max(1)
        return torch.cat([own, v.minimum(self.most)], -1)

    def widened_draws(self, *arguments: Any) -> Tensor:
        own, v = self.widened(*arguments).tensor_split([-self.targets], -1)
        generator = _random.generator(self.learned["seed"])
        steps = torch.randn(*v.shape[:2], 1, self.targets, generator=generator).to(v)
        return pad(moved(own, steps * v.sqrt()), (0, self.targets))


class _InUnits(Marginalised):
    """The mean does not depend on v, so it comes from the far cheaper ``modes``."""

    likelihood: TargetNoise
    modes: Predictive

    @property
    def mean(self) -> Tensor:
        return self.modes.mean

    def quantile(self, levels: float | Iterable[float]) -> Tensor:
        z = Predictive(self.marginal.blocks, self.likelihood.noise).quantile(levels)
        return self.likelihood.restored(z)
