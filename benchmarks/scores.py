"""The kernel score estimators, against plain versions that build the M x M x d differences.

Each fits float32 samples and gives the score at them, on one thread; the two sides take turns.
It stops with an error if they disagree.
"""

import multiprocessing
import statistics
import sys
import time

import torch
from torch import Tensor

from benchmarks.record import headline, judged, one_core, peak_bytes, record
from pbnn_core import scores

STEPS = 11


def geometry(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    r = x[:, None] - x[None]
    sigma = 2 * torch.pdist(x).median()
    r = r / sigma
    return r, r.square().sum(-1), sigma


def plain_ssge(x: Tensor) -> Tensor:
    r, t, sigma = geometry(x)
    k = (-t / 2).exp()
    g = (k[..., None] * r).sum(1)
    w, u = torch.linalg.eigh(k.double())
    keep = w.cumsum(0) > 0.01 * w.sum()
    w, u = w[keep].float(), u[:, keep].float()
    return -k @ (u / w**2) @ (u.T @ g) / sigma


def plain_stein(x: Tensor) -> Tensor:
    r, t, sigma = geometry(x)
    k = (-t / 2).exp()
    return -torch.linalg.solve(k + 0.1 * torch.eye(len(x)), (k[..., None] * r).sum(1)) / sigma


def plain_nu(x: Tensor) -> Tensor:
    r, t, sigma = geometry(x)
    first, second, third = (factor * (1 + t) ** -n for factor, n in [(1, 1.5), (3, 2.5), (15, 3.5)])
    zeta = (((x.shape[1] + 2) * second - t * third)[..., None] * r).mean(1)

    def field(a: float, c: Tensor) -> Tensor:
        return a * zeta + first @ c - ((second * (r * c).sum(-1))[..., None] * r).sum(1)

    a, c = [0.0, -1.2], [torch.zeros_like(x)] * 2
    for n in range(2, STEPS + 1):
        u = (n - 1) * (2 * n - 3) * (2 * n + 1) / ((n + 1) * (2 * n + 3) * (2 * n - 1))
        w = 4 * (2 * n + 1) * n / ((n + 1) * (2 * n + 3))
        c = [c[1], c[1] + u * (c[1] - c[0]) - w * field(a[1], c[1]) / len(x)]
        a = [a[1], a[1] + u * (a[1] - a[0]) - w]
    return field(a[1], c[1]) / sigma


CASES = {  # ours, the plain version, and the speed-up to reach
    "SSGE": (scores.SSGE(), plain_ssge, 5),
    "Stein": (scores.Stein(), plain_stein, 15),
    "ν-method": (scores.NuMethod(steps=STEPS), plain_nu, 15),
}


def extra_megabytes(name: str) -> float:
    one_core()
    x = torch.randn(2000, 100)
    CASES[name][0].fit(x[:50]).at_samples()
    before = peak_bytes()
    CASES[name][0].fit(x)(x)
    return (peak_bytes() - before) / 1e6


def seconds(name: str, *shape: int) -> tuple[float, float]:
    """Our median time, and the plain version's."""
    (estimator, plain, _), x, times = CASES[name], torch.randn(shape), []
    for _ in range(9):
        began, ours = time.process_time(), estimator.fit(x).at_samples()
        middle, theirs = time.process_time(), plain(x)
        times.append((middle - began, time.process_time() - middle))
    if (ours - theirs).norm() > 0.01 * theirs.norm():
        sys.exit(f"error: {name} and its plain version disagree")
    fast, slow = (statistics.median(side) for side in zip(*times, strict=True))
    return fast, slow


def main() -> int:
    one_core()
    torch.manual_seed(0)
    # First, and each in a new process: a peak is inherited, and never falls.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = {name: pool.apply(extra_megabytes, [name]) for name in CASES}
    rows = []
    for name, (_, _, target) in CASES.items():
        (tiny, plain_tiny), (fast, slow) = seconds(name, 100, 2), seconds(name, 500, 64)
        row = {"": name, "Small": f"{1000 * tiny:.1f} ms", "Speed-up": f"{plain_tiny / tiny:.1f}"}
        row["Large"] = f"{1000 * fast:.0f} ms"
        row["Speed-up, large"] = judged(slow / fast, ".1f", least=target)
        rows.append(row | {"Extra MB": judged(memory[name], ".0f", most=300)})
        if name == "SSGE":
            for size, ratio in {"100 × 2": plain_tiny / tiny, "500 × 64": slow / fast}.items():
                headline(f"The spectral score of {size} samples", "a plain version", ratio)
    return record("scores", rows)


if __name__ == "__main__":
    sys.exit(main())
