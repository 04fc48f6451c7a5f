"""The prior of an estimator's networks, which knows what each encoded input is."""

import numpy as np
import torch
from torch import Tensor

from pbnn_core.models._batched.layout import Layout
from pbnn_core.models.priors import SparseInputs
from pbnn_core.tabular import _encoding
from pbnn_core.tabular._columns import Column

_DETAILS = "ramp", "spike"
_ON_DETAILS = 3  # times the strong lasso, since a smooth function needs none of them
# These two were chosen on gap splits of eight tables, none of them among the book's.
_BEND = 30
_WIDTHS = (3, 0.0003)  # of the first member's prior variance, and of the last one's


class TablePrior(SparseInputs):
    def __init__(self, std: float, columns: list[Column]) -> None:
        super().__init__(std)
        self.is_detail = [role in _DETAILS for role in _encoding.roles(columns)]
        self.spans = list(_encoding.with_distances(columns))

    def lassos(self, inputs: int) -> list[list[float]]:
        weak, strong = super().lassos(inputs)
        return [weak, np.where(self.is_detail, _ON_DETAILS * np.array(strong), strong).tolist()]

    def widths(self, layout: Layout) -> Tensor:
        """Rows like the training rows cannot say how wide the prior should be, so the members share
        out a range of widths, and their mixture pays little for a wrong one.

        Each of ``spans`` numbers a column's inputs: its value, its ramps, and its distance from the
        training values. That distance is 0 in every training row, so its weights keep their prior,
        which alone says what may happen in a gap. We take it from the ramps: where the column's
        effect bends among the data, it may bend between them.
        """
        widths = torch.ones_like(layout.loc)
        first_layer = layout.split(widths)["0.weight"]
        squares = layout.split(layout.loc.detach())["0.weight"].square().mean(1, keepdim=True)
        for value, *ramps, distance in self.spans:
            variance = _BEND * squares[..., ramps].sum(-1) + squares[..., value] + 1e-8
            first_layer[..., distance] = variance / self.std**2
        factors = torch.tensor(np.geomspace(*_WIDTHS, layout.members)).to(widths)
        return layout.gather(widths * factors[:, None])
