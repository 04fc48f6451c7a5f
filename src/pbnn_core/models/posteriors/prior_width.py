"""How wide a trained classifier's prior may be, and the temperature that goes with it.

A wider prior tells unfamiliar rows apart better, but familiar rows cannot reward that. So we take
the widest that does them no clear harm. Validation rows are judged by their labels. Without any,
training rows stand in: the network's own probabilities are then the truth, and each row's variance
is what it would be if that row were left out.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pbnn_core import _random

_ROWS, _LOGITS = 5000, 2**20  # about as many as judge, at most
_VARIANCES = [
    0,
    *(10 ** (half / 2) for half in range(-4, 7)),
]  # of a typical logit, under the prior
_HARM = 0.003  # nats a row, on validation rows
_SHARE = 0.03  # of the network's own entropy, without them
_PULL = 2.0  # on the temperature's logarithm, which matters only if few rows are misjudged


class Judges:
    """A random sample of the rows that it is given."""

    def __init__(self, output: Tensor, rows: int) -> None:
        positions, logits = output.shape[3:-1].numel(), output.shape[3:].numel()
        self._share = min(_ROWS / positions, _LOGITS / logits) / rows
        self._stream, self.has_labels = _random.generator(0), False
        self.rows: dict[int, list[list[Tensor]]] = defaultdict(list)

    def add(
        self, member: int, f: Tensor, y: Tensor | None, counts: Tensor, psi: Tensor, w: Tensor
    ) -> None:
        """``w`` is each row's weight in the curvature. Logits are ``[rows, labels, classes]``."""
        chosen = (torch.rand(len(f), generator=self._stream) < self._share).to(f.device)
        chosen &= counts.any(1)
        f, self.has_labels = f[chosen].double(), y is not None
        f = (f - f.amax(2, keepdim=True)).clamp_min(-1e4)  # a mask may have set some to -inf
        if y is None:
            true = (f.softmax(2) * f).sum(2)
        else:
            true = f.gather(2, y[chosen, :, None].long())[..., 0]
        self.rows[member].append([f, true, counts[chosen].double(), psi[chosen], w[chosen]])


def widest_harmless(judges: Judges, spectra: Sequence[Any]) -> tuple[float, float]:
    """The prior's precision tau, and the temperature. ``spectra`` are the eigenvalues and vectors
    of each member's curvature."""
    members = [list(map(torch.cat, zip(*rows, strict=True))) for rows in judges.rows.values()]
    f, true, counts = (torch.cat([rows[i] for rows in members]) for i in range(3))
    if not len(f):
        raise ValueError("there is no labelled row of positive weight to tune the posterior on")
    typical = float(torch.cat([psi.square().sum(1) for *_, psi, _ in members]).median()) or 1.0
    taus = [typical / max(variance, 1e-9) for variance in _VARIANCES]
    variances = []
    for (*_, psi, w), (values, vectors) in zip(members, spectra, strict=True):
        inverses = 1 / (values.clamp_min(0)[:, None] + values.new_tensor(taus))
        v = (psi @ vectors.to(psi)).square().double() @ inverses
        variances.append(v / (1 - w[:, None] * v).clamp_min(1e-3))
    losses, sharpness = [], [0.0]
    for v in torch.cat(variances).T:
        softening = (1 + math.pi / 4 * v[:, None]).rsqrt()
        logits, pull = (f * softening[..., None], true * softening), _PULL * judges.has_labels
        sharpness.append(_likeliest_sharpness(*logits, counts, pull, sharpness[-1]))
        z, z_true = (each * math.exp(sharpness[-1]) for each in logits)
        losses.append((counts * (z.logsumexp(2) - z_true)).sum(1) / counts.sum(1).mean())
    best = min(losses, key=torch.mean)
    allowed = _HARM if judges.has_labels else _SHARE * float(best.mean())
    harms = [
        (loss - best).mean() + (loss - best).std(correction=0) / len(f) ** 0.5 for loss in losses
    ]
    widest = max(i for i, harm in enumerate(harms) if harm <= allowed)
    return taus[widest], math.exp(-sharpness[widest + 1])


def _likeliest_sharpness(
    z: Tensor, z_true: Tensor, counts: Tensor, pull: float, log: float
) -> float:
    """The logarithm of the factor of the logits with the least loss, by Newton's method."""
    for _ in range(30):
        factor = math.exp(log)
        p = (factor * z).softmax(2)
        mean = (p * z).sum(2)
        slope = factor * (counts * (mean - z_true)).sum() + 2 * pull * log
        bend = factor**2 * (counts * ((p * z.square()).sum(2) - mean.square())).sum() + 2 * pull
        step = float((slope / bend).nan_to_num(0).clamp(-0.5, 0.5))
        log -= step
        if abs(step) < 0.003:
            break
    return log
