"""A regressor's doubt about its location: from the Laplace posterior, and from unfamiliar cells.

Outputs here are ``[samples, members, N, ...]``, and end with one variance a target.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pbnn_core import _random
from pbnn_core.models.partial_bayes import PartialBayes
from pbnn_core.tabular import _calibration, _networks
from pbnn_core.tabular._blocks import Run
from pbnn_core.tabular._noise import moved, scale_disagreement
from pbnn_core.tabular._targets import Scale

_LOG_DOUBT = 4  # the most variance of a logged target's location; its exponential must stay sane


class Ensemble:
    """Three ways to run the networks, and for each the way to treat unfamiliar rows.

    ``deviations`` are draws of the Laplace posterior, or None if it is not to be used.
    """

    def __init__(
        self,
        model: PartialBayes,
        run: Run,
        deviations: Tensor | None,
        learned: dict[str, Any],
        calibration: dict[str, Any],
    ) -> None:
        like = model.weight_layout.loc
        self.model, self.run, self.deviations, self.seed = model, run, deviations, learned["seed"]
        self.noise, self.scale = _calibration.noise(calibration), Scale.of(learned, like)
        self.spread, self.targets = calibration["spread"], len(learned["unit"])
        self.share = like.new_tensor(calibration["doubt"])
        self.most = (_LOG_DOUBT / self.scale.unit**2).masked_fill(~self.scale.logged, math.inf)

    def without_doubt(self, x: Tensor) -> Tensor:
        return pad(scale_disagreement(self.run(x), self.spread), (0, self.targets))

    def with_doubt(self, x: Tensor) -> Tensor:
        output = self.without_doubt(x)
        if self.deviations is not None:
            doubt = self.share * _networks.variances(self.model, x, self.noise.slopes_of_means)
            output[..., -self.targets :] = doubt.minimum(self.most)
        return output

    def drawn(self, x: Tensor) -> Tensor:
        if self.deviations is None:
            return self.without_doubt(x)
        changes = _networks.changes(self.model, x, self.noise.slopes_of_means, self.deviations)
        return moved(self.without_doubt(x), self.share.sqrt() * changes)

    def averaged(self, plausible: Tensor, *unused: Any) -> Tensor:
        output = plausible.mean(0)
        means = self.noise.distribution(output).mean
        return moved(output, means.clamp(self.scale.bottom, self.scale.top) - means)

    def widened(self, plausible: Tensor, ordinary: Callable[[], Tensor], novelty: Tensor) -> Tensor:
        """A new value may act like any of the known ones, or like none: so their spread counts
        twice. The noise is added too, so that even an idle column widens the prediction."""
        output, usual = self.averaged(plausible), self.noise.distribution(ordinary().flatten(0, 1))
        gaps = usual.mean - self.noise.distribution(output).mean.mean(0)
        added = (2 * gaps.square() + usual.variance).mean((0, 1))
        own, doubt = output.tensor_split([-self.targets], -1)
        doubt = doubt + added * novelty.amax(1, keepdim=True).clamp_max(1)
        return torch.cat([own, doubt.minimum(self.most)], -1)

    def widened_draws(self, *arguments: Any) -> Tensor:
        output, doubt = self.widened(*arguments).tensor_split([-self.targets], -1)
        shape, generator = (*doubt.shape[:2], 1, self.targets), _random.generator(self.seed)
        steps = torch.randn(shape, generator=generator).to(doubt)
        return pad(moved(output, steps * doubt.sqrt()), (0, self.targets))
