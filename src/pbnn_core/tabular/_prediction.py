"""From a table's cells to a predictive distribution, which is wider for rows unlike its own.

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
from torch.autograd.functional import jvp
from torch.nn.functional import pad

from pbnn_core import _random
from pbnn_core.models._batched import jacobian
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.likelihoods import CategoricalLikelihood
from pbnn_core.models.posteriors import linearised
from pbnn_core.models.predictive import DRAWS, Marginalised, Predictive
from pbnn_core.tabular import _columns, _encoding
from pbnn_core.tabular._mixture import calibrated, moved, scale_disagreement
from pbnn_core.tabular._targets import TargetNoise

Network = Callable[[Tensor], Tensor]

_ROWS_A_RUN = 256  # so that activations stay in the cache, and a Jacobian needs no new pages
_MANY_CLASSES = 20  # from here on, a pass a draw is cheaper than a pass a class
_HALF_TRUSTED = 3  # the novelty at which class probabilities are half a guess
# These were chosen on gap splits of 16 tables, none of them a gap split of the book's.
GAP_FACTOR = 4
_GAP_DEPTHS = (0.05, 0.3)  # stds from all training values, between which a gap comes into force
_GAP_SHARES = (1, 0.01)  # of its variance, for the first member and for the last
_MOST_LOG_VARIANCE = 4  # of the location of g, since its exponential must stay sane


@torch.no_grad()
def outputs(model: Ensemble, x: Tensor, samples: int, seed: int) -> Tensor:
    """For a Laplace posterior there is one sample, at the modes."""
    if model.inference == "laplace":
        return model.outputs(x, model.weight_layout.loc[None], training=False)
    return torch.cat(list(model.predict(x, samples, seed=seed).blocks()), 2)


class Prediction:
    """A fitted model on some rows. ``laplace`` says whether to use that posterior, if it has it."""

    block = 2**15  # outputs of one network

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
        chunks = jacobian.Jacobian(self.model.batched_network, layout)(x, directions=directions)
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
        self, function: Callable[..., Tensor], cells: np.ndarray, novelty: np.ndarray
    ) -> Callable[[], Iterator[Tensor]]:
        """``function`` gets some rows' cells; which of them are *unknown*, that is new categories
        or blanks; and their novelty."""
        is_text = np.array([spec["kind"] == "text" for spec in self.learned["columns"]])
        is_unknown = (novelty > 0) & (is_text | np.isnan(cells))
        size = max(self.block // max(self.learned["outputs"], 8), 1)
        return lambda: (
            function(cells[rows], is_unknown[rows], novelty[rows])
            for rows in gen_batches(len(cells), size)
        )


class Classes(Prediction):
    block = 2**13  # each has an output for every draw

    def predictive(self, cells: np.ndarray, novelty: np.ndarray) -> Predictive:
        return Predictive(self.blocks(self.hedged, cells, novelty), CategoricalLikelihood())

    def logits(self, x: Tensor) -> Tensor:
        logits = self.outputs(x)
        if self.laplace:
            by = self.by_draw if logits.shape[-1] >= _MANY_CLASSES else self.by_class
            logits = logits.add(by(x), alpha=math.sqrt(self.calibration["doubt"]))
        return logits.div_(self.calibration["temperature"])

    def by_class(self, x: Tensor) -> Tensor:
        """The changes of the linearised logits. Only their differences matter."""
        each = torch.eye(self.learned["outputs"]).to(x)
        return pad(self.changes(x, lambda _: each[1:] - each[0]), (1, 0))

    @torch.inference_mode(False)
    def by_draw(self, x: Tensor) -> Tensor:
        """The same, as the logits' derivatives along the deviations."""
        layout, pairs = self.model.weight_layout.detached(), (self.samples + 1) // 2
        at = functools.partial(self.model.batched_network, layout, x=x.clone(), training=False)
        modes = layout.bayesian_means().repeat(pairs, 1)
        half: Any = jvp(at, modes, self.deviations[:pairs].clone())[1]
        return torch.cat([half, -half])[: self.samples]

    def hedged(self, cells: np.ndarray, is_unknown: np.ndarray, novelty: np.ndarray) -> Tensor:
        """An unknown cell is averaged over its stand-ins, and a far one mixes in the base rates.
        Scaling the logits would not do: they grow without bound."""
        logits = self.run(self.logits, cells)
        if len(rows := np.flatnonzero(novelty.any(1))):
            each = self.with_stand_ins(self.logits, cells[rows], is_unknown[rows])
            far = logits.new_tensor((novelty * ~is_unknown)[rows]).norm(dim=1, keepdim=True)
            trust = 1 / (1 + (far / _HALF_TRUSTED) ** 2)
            base_rates = logits.new_tensor(self.learned["base_rates"])
            probs = base_rates.lerp(each.softmax(-1).mean(0), trust)
            logits[:, :, rows] = probs.clamp_min(1e-300).log()
        return logits


class Numbers(Prediction):
    """Its outputs end with the variance v of each target's location, since a few draws with little
    noise would give a row of spikes. Only joint draws move the locations instead."""

    def __init__(self, model: Any, learned: dict[str, Any], *arguments: Any, gaps: bool) -> None:
        super().__init__(model, learned, *arguments)
        self.noise, self.targets = calibrated(self.calibration), len(learned["unit"])
        self.scale = TargetNoise(calibrated(self.calibration, learned["flat"]), learned, self.like)
        self.share = self.like.new_tensor(self.calibration["doubt"])  # lambda
        self.most = _MOST_LOG_VARIANCE / self.scale.unit**2
        shares = self.like.new_tensor(np.geomspace(*_GAP_SHARES, model.members))
        self.gap_factors = gaps * learned["gap_factor"] * (shares / shares.mean())[:, None, None]

    def predictive(self, cells: np.ndarray, novelty: np.ndarray) -> Predictive:
        blocks = functools.partial(self.blocks, cells=cells, novelty=novelty)
        marginal = Predictive(blocks(self.marginal), self.scale)
        pred = _InUnits(blocks(self.drawn), self.scale, marginal)
        pred.modes = Predictive(blocks(functools.partial(self.located, self.plain)), self.scale)
        return pred

    def marginal(self, cells: np.ndarray, is_unknown: np.ndarray, novelty: np.ndarray) -> Tensor:
        output = self.located(self.with_variance, cells, is_unknown, novelty)
        own, v = output.tensor_split([-self.targets], -1)
        return torch.cat(
            [own, (v + self.widening(self.with_variance, own, cells, novelty)).minimum(self.most)],
            -1,
        )

    def drawn(self, cells: np.ndarray, is_unknown: np.ndarray, novelty: np.ndarray) -> Tensor:
        modes = self.located(self.plain, cells, is_unknown, novelty)
        v = self.widening(self.plain, modes, cells, novelty)
        output = self.located(self.with_changes, cells, is_unknown, novelty)
        generator = _random.generator(self.learned["seed"])
        steps = torch.randn(*output.shape[:2], 1, self.targets, generator=generator).to(v)
        return moved(output, steps * v.minimum(self.most).sqrt())

    def plain(self, x: Tensor) -> Tensor:
        output = scale_disagreement(self.outputs(x), self.calibration["spread"])
        return pad(output, (0, self.targets))

    def with_variance(self, x: Tensor) -> Tensor:
        output = self.plain(x)
        if self.laplace:  # :eq:`table-doubt`
            v = self.model.weight_posterior.variances(self.model, x, self.noise.slopes_of_means)
            output[..., -self.targets :] = self.share * v
        return output

    def with_changes(self, x: Tensor) -> Tensor:
        if not self.laplace:
            return self.plain(x)
        return moved(self.plain(x), self.share.sqrt() * self.changes(x, self.noise.slopes_of_means))

    def located(
        self, network: Network, cells: np.ndarray, is_unknown: np.ndarray, novelty: np.ndarray
    ) -> Tensor:
        """An unknown cell is averaged over its stand-ins, and a far one is kept within bounds."""
        output = self.run(network, cells)
        if len(rows := np.flatnonzero(novelty.any(1))):
            own = self.with_stand_ins(network, cells[rows], is_unknown[rows]).mean(0)
            means = self.noise.distribution(own).mean
            output[:, :, rows] = moved(own, means.clamp(self.scale.bottom, self.scale.top) - means)
        return output

    def widening(
        self, network: Network, output: Tensor, cells: np.ndarray, novelty: np.ndarray
    ) -> Tensor:
        """What v gains from cells that no training row had, by trying stand-ins in their place."""
        means = self.noise.distribution(output).mean
        v = torch.zeros_like(means)
        if len(rows := np.flatnonzero(novelty.any(1))):
            # A new value may act like any of the known ones, or like none: so their spread counts
            # twice. The noise is added too, so that even an idle column widens the prediction.
            each = self.with_stand_ins(network, cells[rows], novelty[rows] > 0)
            usual = self.noise.distribution(each.flatten(0, 1))
            added = 2 * (usual.mean - means[:, :, rows].mean(0)).square() + usual.variance
            v[:, :, rows] = added.mean(DRAWS) * v.new_tensor(
                novelty[rows].max(1)[:, None].clip(0, 1)
            )

        distances = zip(cells.T, self.learned["columns"], strict=True)
        depth = np.interp([_columns.distance(*each) for each in distances], _GAP_DEPTHS, (0, 1)).T
        if self.gap_factors.any() and len(
            rows := np.flatnonzero(depth.any(1))
        ):  # :eq:`gap-variance`
            each = self.with_stand_ins(self.plain, cells[rows], depth[rows] > 0)
            effect = self.noise.distribution(each.flatten(1, 2)).mean.mean(1).std(0, correction=0)
            disagreement = means[:, :, rows].std(DRAWS, correction=0)
            deepest = v.new_tensor(depth[rows].max(1)[:, None])
            v[:, :, rows] += self.gap_factors * deepest * effect * disagreement
        return v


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
