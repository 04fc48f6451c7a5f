"""The same for all weights of a classifier's last layer, whose input is then the features psi.

Every class's weights have one covariance, so it is as large as the layer's input squared, however
many classes there are. The network is linear in these weights, and nothing is differentiated.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pbnn_core.models._batched import inputs
from pbnn_core.models._batched.inputs import Inputs
from pbnn_core.models._batched.jacobian import Jacobian
from pbnn_core.models.batches import Batches
from pbnn_core.models.ensemble import Ensemble
from pbnn_core.models.posteriors.probit import Probit


class LastLayer(Probit):
    """A member's rows of ``deviations`` hold the entries of a root R, ``[k, k]``, then zeros."""

    saved_as = "shared_root"
    #: Which of the k features each weight multiplies. A bias has the last one, which is 1.
    feature: Tensor

    def __init__(self, counts: Sequence[int], std: Tensor) -> None:
        super().__init__(counts, std)
        self.register_buffer("feature", torch.zeros_like(std, dtype=torch.int32))

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"feature": self.feature}

    def check(self, model: Ensemble, data: Batches | None = None) -> None:
        """It also takes the layer's shape from the model, whose masks cover that layer."""
        places = Jacobian(model.batched_network, model.weight_layout).places[0]
        classes, width = model.weight_layout.shapes[next(iter(places))]
        own = torch.arange(self.counts[0]).to(self.feature)
        self.feature = (own % width).where(own < classes * width, width).repeat(model.members)

    def scales(self) -> list[Tensor]:
        return [self.inclusion.new_ones(int(self.feature.max()) + 1)] * len(self.counts)

    def roots(self) -> list[Tensor]:
        k = int(self.feature.max()) + 1
        return [rows.view(-1)[: k * k].view(k, k) for rows in self.deviations.split(self.counts)]

    def _order(self) -> Tensor:
        """A member's weights, as the entries of a matrix ``[k, classes]``."""
        return self.feature[: self.counts[0]].argsort(stable=True)

    def draw(self, mean: Tensor, samples: int, generator: torch.Generator | None) -> Tensor:
        if not self.is_ready:
            return mean.expand(samples, -1)
        roots = torch.stack(self.roots())
        noise = mean.new_empty(samples, len(mean)).normal_(generator=generator)
        matrices = roots @ noise.view(samples, *roots.shape[:2], -1)
        return mean + matrices.flatten(2)[..., self._order().argsort()].flatten(1)

    def std(self) -> Tensor:
        if not self.is_ready:
            return 0 * self.inclusion
        return torch.stack(self.roots()).norm(dim=2)[self.member, self.feature]

    def features(
        self, jacobian: Jacobian, x: Inputs, is_binary: bool = False
    ) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
        for rows in jacobian.slices(x):
            some, outputs, features = x if rows == slice(None) else inputs.take(x, rows), [], []
            for taps in jacobian.taps:
                output, (call,) = taps(some)
                psi = call.given.flatten(0, -2).to(self.inclusion)
                psi = torch.nn.functional.pad(psi, (0, len(call.names) - 1), value=1)
                outputs.append(output)
                features.append(psi * taps.units.get("unit", 1) * 0.5 ** (is_binary / 2))
            yield rows, torch.stack(outputs)[None], features

    def logits(
        self, jacobian: Jacobian, x: Inputs, deviations: Tensor, per_member: bool = False
    ) -> Iterator[Tensor]:
        if per_member:
            raise ValueError(
                "per_member is not for a posterior of the last layer; use model[m](x[m])"
            )
        by_member = deviations.view(len(deviations), len(self.counts), -1)[..., self._order()]
        for _, output, features in self.features(jacobian, x):
            psi = torch.stack(features)
            change = psi @ by_member.unflatten(2, (psi.shape[2], -1))
            yield output + change.view(len(change), *output.shape[1:]).to(output)
