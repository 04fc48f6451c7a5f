"""SOAP: Adam, run along the principal axes of a weight matrix's gradients.

Adam gives each weight its own step size. That does not help where inputs are correlated, since
the loss is then a narrow valley that runs along no one weight. SOAP first turns the rows and the
columns of the gradient to the axes of their covariances. It is due to Vyas et al. (arXiv
2409.11321). This version serves all members at once, and the Langevin sampler uses the same axes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.ensemble import Ensemble

MEAN_DECAY, SQUARE_DECAY = 0.9, 0.95
MOST_AXES = 200  # a longer side is not turned, since the cost grows with its square
_RATE, _RATE_WIDTH = 0.03, 64  # a layer with more inputs than that gets a lower rate in proportion
_RIDGE = 1e-4  # of the largest variance


class Soap:
    """The state for a stack of matrices ``[members, rows, columns]``; or for a tensor of any other
    shape, which is not turned. It changes only in place, so that a GPU can replay a step."""

    def __init__(self, like: Tensor) -> None:
        self.mean, self.square = torch.zeros_like(like), torch.zeros_like(like)
        sides = [side for side in (1, 2) if like.ndim == 3 and like.shape[side] <= MOST_AXES]
        self.axes = {s: torch.eye(like.shape[s]).to(like).repeat(len(like), 1, 1) for s in sides}
        self.covariances = {side: torch.zeros_like(axes) for side, axes in self.axes.items()}

    def turned(self, gradient: Tensor, decay: float = SQUARE_DECAY) -> Tensor:
        """The gradient along the axes. It also enters the covariances."""
        for side, covariance in self.covariances.items():
            vectors = gradient.movedim(side, 1)
            covariance.baddbmm_(vectors, vectors.mT, beta=decay)
        return _turned(gradient, self.axes)

    def turned_back(self, move: Tensor) -> Tensor:
        return _turned(move, {side: axes.mT for side, axes in self.axes.items()})

    def direction(self, gradient: Tensor) -> Tensor:
        """Uphill, and without Adam's correction for the averages' start at zero."""
        turned = self.turned(gradient)
        self.mean.lerp_(turned, 1 - MEAN_DECAY)
        self.square.lerp_(turned.square(), 1 - SQUARE_DECAY)
        return self.turned_back(self.mean / (self.square.sqrt() + 1e-8))

    def find_axes(self) -> None:
        """Take the covariances' eigenvectors, and carry the two averages over to them."""
        changes = {}
        for side, covariance in self.covariances.items():
            unit = covariance.double() / (covariance.amax((1, 2), keepdim=True) + 1e-30)
            # An uneven ridge settles the axes along which no gradient has pointed. Rounding
            # errors would choose them otherwise.
            ridge = torch.linspace(_RIDGE, 2 * _RIDGE, unit.shape[1], device=unit.device).diag()
            axes = torch.linalg.eigh(unit.nan_to_num(0, 0, 0) + ridge).eigenvectors.to(covariance)
            changes[side] = self.axes[side].mT @ axes
            self.axes[side].copy_(axes)
        self.mean.copy_(_turned(self.mean, changes))
        self.square.copy_(_turned(self.square, {s: c.square() for s, c in changes.items()}))

    def tensors(self) -> list[Tensor]:
        return [self.mean, self.square, *self.axes.values(), *self.covariances.values()]


def _turned(matrices: Tensor, axes: dict[int, Tensor]) -> Tensor:
    if 1 in axes:
        matrices = axes[1].mT @ matrices
    return matrices @ axes[2] if 2 in axes else matrices


class Matrices:
    """Cuts a table ``[members, size]`` into each layer's matrix, with its bias as one more column,
    and a last block of all other entries. The table starts with the layout's P weights.

    ``indicators`` marks the inputs of a first layer that take two values only. If that layer is
    too wide to be turned, the other inputs, which are the more correlated, get a block first.
    """

    def __init__(self, layout: Layout, size: int, indicators: dict[str, Tensor]) -> None:
        places = torch.arange(size, device=layout.loc.device)
        weights = sum(layout.sizes)
        named = {name: part[0] for name, part in layout.split(places[None, :weights]).items()}
        blocks: list[Tensor] = []
        for name in [name for name, part in named.items() if part.ndim > 1]:
            matrix, bias = named.pop(name).flatten(1), name.replace("weight", "bias")
            if bias in named and named[bias].shape == matrix.shape[:1]:
                matrix = torch.cat([named.pop(bias)[:, None], matrix], 1)
            if name in indicators and matrix.shape[1] > MOST_AXES:
                is_last = torch.nn.functional.pad(indicators[name], (1, 0))[-matrix.shape[1] :]
                order = is_last.byte().argsort(stable=True)
                blocks += matrix[:, order].tensor_split([MOST_AXES], 1)
            else:
                blocks.append(matrix)
        blocks.append(torch.cat([*(part.flatten() for part in named.values()), places[weights:]]))
        self.shapes = [block.shape for block in blocks]
        self._order = torch.cat([block.flatten() for block in blocks])
        self._back = self._order.argsort()

    def split(self, table: Tensor) -> list[Tensor]:
        parts = table.index_select(1, self._order).split([s.numel() for s in self.shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, blocks: list[Tensor]) -> Tensor:
        return torch.cat([block.flatten(1) for block in blocks], 1).index_select(1, self._back)


class SoapOptimizer:
    """For all of a model's parameters. A ``rate`` of None suits each layer's width, and ``factor``
    multiplies it."""

    def __init__(
        self, model: Ensemble, indicators: dict[str, Tensor], rate: float | None, factor: Tensor
    ) -> None:
        layout, self.factor = model.weight_layout, factor
        self.parameters = [p for p in model.parameters() if p.numel() and p.requires_grad]
        self.cuts = [
            Matrices(layout, p.shape[1], indicators) if p is layout.loc and p.ndim == 2 else None
            for p in self.parameters
        ]
        self.soaps = [Soap(block) for block in self._blocks([p.detach() for p in self.parameters])]
        widths = [soap.mean.shape[2] - 1 if soap.mean.ndim == 3 else 1 for soap in self.soaps]
        self.rates = [rate or _RATE * _RATE_WIDTH / max(width, _RATE_WIDTH) for width in widths]

    def _blocks(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        for cut, tensor in zip(self.cuts, tensors, strict=True):
            yield from cut.split(tensor) if cut else [tensor]

    @torch.no_grad()
    def step(self) -> None:
        gradients = self._blocks([0 * p if p.grad is None else p.grad for p in self.parameters])
        blocks = zip(self.soaps, gradients, self.rates, strict=True)
        moves = (soap.direction(block).mul_(rate * self.factor) for soap, block, rate in blocks)
        for parameter, cut in zip(self.parameters, self.cuts, strict=True):
            parameter.sub_(cut.join([next(moves) for _ in cut.shapes]) if cut else next(moves))
