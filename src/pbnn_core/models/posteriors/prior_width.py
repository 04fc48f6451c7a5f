"""How wide a trained classifier's prior may be, and the temperature that goes with it.

A wider prior tells unfamiliar rows apart better, but familiar rows cannot reward that. So we take
the widest that does them no clear harm. Validation rows are judged by their labels. Without any,
training rows stand in: the network's own probabilities are then the truth, and each row's variance
is what it would be if that row were left out.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pbnn_core import _random

_FEWEST_ROWS, _MOST_ROWS, _LOGITS = 500, 5000, 2**20  # that judge
_VARIANCES = [
    0,
    *(10 ** (half / 2) for half in range(-4, 7)),
]  # of a typical logit, under the prior
_HARM = 0.003  # nats a row, on validation rows
_SHARE = 0.03  # of the network's own entropy, without them
_PULL = 2.0  # on the temperature's logarithm, which matters only if few rows are misjudged


class Rows(NamedTuple):
    f: Tensor  # logits, [n, labels, classes]
    y: Tensor  # [n, labels]
    counts: Tensor  # how much each label counts
    psi: Tensor  # features in units of the prior, [n, k]
    w: Tensor  # each row's weight in the curvature, [n]


class Judges:
    """Of each member's labelled rows, a random sample: those with the smallest random keys."""

    def __init__(self) -> None:
        self._stream = _random.generator(0)
        self._parts: dict[int, list[list[Tensor]]] = defaultdict(list)

    def add(self, member: int, rows: Rows) -> None:
        keys = torch.rand(len(rows.f), generator=self._stream).to(rows.f.device)
        self._parts[member].append([each[rows.counts.any(1)] for each in (keys, *rows)])
        if sum(len(part[0]) for part in self._parts[member]) > 2 * self._most(rows.f):
            self._parts[member] = [self._sample(member)]

    def _most(self, f: Tensor) -> int:
        return min(max(_LOGITS // f.shape[1:].numel(), _FEWEST_ROWS), _MOST_ROWS)

    def _sample(self, member: int) -> list[Tensor]:
        keys, f, *others = map(torch.cat, zip(*self._parts[member], strict=True))
        kept = keys.argsort()[: self._most(f)]
        return [each[kept] for each in (keys, f, *others)]

    def by_member(self) -> list[Rows]:
        return [Rows(*self._sample(member)[1:]) for member in self._parts]


def widest_harmless(
    judges: Judges, spectra: Sequence[Any], *, has_labels: bool
) -> tuple[float, float]:
    """The prior's precision tau, and the temperature. ``spectra`` are the eigenvalues and vectors
    of each member's curvature."""
    members = judges.by_member()
    f, y, counts = map(torch.cat, zip(*(rows[:3] for rows in members), strict=True))
    if not len(f):
        raise ValueError("there is no labelled row of positive weight to tune the posterior on")
    f, counts = (f - f.amax(2, keepdim=True)).double().clamp_min(-1e4), counts.double()  # no -inf
    true = f.gather(2, y[..., None])[..., 0]
    # Labels that are all judged rightly would ask for ever sharper probabilities.
    if not (has_labels := has_labels and bool((true * counts).any())):
        true = (f.softmax(2) * f).sum(2)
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
        logits, pull = (f * softening[..., None], true * softening), _PULL * has_labels
        sharpness.append(_likeliest_sharpness(*logits, counts, pull, sharpness[-1]))
        z, z_true = (each * math.exp(sharpness[-1]) for each in logits)
        losses.append((counts * (z.logsumexp(2) - z_true)).sum(1) / counts.sum(1).mean())
    best = min(losses, key=torch.mean)
    allowed = _HARM if has_labels else _SHARE * float(best.mean())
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
