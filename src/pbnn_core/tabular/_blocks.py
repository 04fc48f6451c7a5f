"""Running an estimator's networks on any number of rows, unfamiliar ones included."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbnn_core.tabular import _encoding

#: From inputs to outputs ``[samples, members, N, C]``.
Run = Callable[[Tensor], Tensor]
#: Gives the outputs for rows with novel cells, from: their outputs with each stand-in in place of
#: the cells that have no usable value, ``[stand-ins, samples, members, N, C]``; a function that
#: gives the same with stand-ins for far values too; and the cells' novelty.
Widen = Callable[[Tensor, Callable[[], Tensor], Tensor], Tensor]

_OUTPUTS = 2**15  # of one network in a block
_ROWS_A_RUN = 512  # so that the activations stay in the cache
_KEPT_BLOCKS = 4


def in_parts(run: Run, x: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([run(part) for part in x.split(_ROWS_A_RUN)], 2)


class Blocks:
    """Calling it yields the outputs for ``cells``, block after block. A few blocks are kept."""

    def __init__(
        self,
        cells: np.ndarray,
        novelty: np.ndarray,
        learned: dict[str, Any],
        like: Tensor,
        run: Run,
        widen: Widen,
    ) -> None:
        self.cells, self.novelty, self.columns = cells, novelty, learned["columns"]
        self.like, self.run, self.widen = like, run, widen
        size = max(_OUTPUTS // max(learned["outputs"], 8), 1)
        self.rows = [slice(start, start + size) for start in range(0, len(cells), size)]
        self.kept: list[Tensor] = []

    def __call__(self) -> Iterator[Tensor]:
        if len(self.rows) <= _KEPT_BLOCKS and not self.kept:
            self.kept = list(map(self._block, self.rows))
        return iter(self.kept or map(self._block, self.rows))

    def _outputs(self, cells: np.ndarray) -> Tensor:
        x = torch.from_numpy(_encoding.encode(cells, self.columns))
        return in_parts(self.run, x.to(self.like))

    def _block(self, rows: slice) -> Tensor:
        output = self._outputs(self.cells[rows])
        novel = np.flatnonzero(self.novelty[rows].any(1))
        if not len(novel) or "stand_ins" not in self.columns[0]:  # files before version 3 have none
            return output
        cells, novelty = self.cells[rows][novel], self.novelty[rows][novel]
        stand_ins = np.transpose([spec["stand_ins"] for spec in self.columns])

        def replacing(chosen: np.ndarray) -> Tensor:
            if not chosen.any():
                return output[None, :, :, novel]
            versions = np.where(chosen, stand_ins[:, None], cells)
            found = self._outputs(versions.reshape(-1, cells.shape[1]))
            return found.unflatten(2, (len(stand_ins), -1)).movedim(2, 0)

        is_text = np.array([spec["kind"] == "text" for spec in self.columns])
        unusable = (novelty > 0) & (is_text | np.isnan(cells))
        plausible = replacing(unusable)
        output[:, :, novel] = self.widen(
            plausible,
            lambda: plausible if (unusable == (novelty > 0)).all() else replacing(novelty > 0),
            output.new_tensor(novelty),
        )
        return output
