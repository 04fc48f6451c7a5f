"""The paper's 126 networks, and a single one, against Pyro, torchbnn and NumPyro.

All start from the same weights and masks, and train the same objective with Adam. It stops with an
error if a peer's final objective is more than 5% from ours.
"""

import sys
import time
from typing import Any

import pyro
import torch
from torch import Tensor

import pbnn_core as pb
from benchmarks import peers
from benchmarks.record import headline, judged, one_core, record

FRACTIONS, STEPS = [0, 1] + [0.1] * 10 + [0.25] * 6 + [0.5] * 3, 600


def ours(names: Any, fractions: list[float], samples: int) -> tuple[list[Tensor], Tensor, float]:
    """All networks in one batch. Gives the work, as the peers take it; the losses; the seconds."""
    data = [pb.datasets.toy(name, reading=peers.SETTINGS.reading, seed=0) for name in names]
    x, y = (torch.stack(p).repeat_interleave(len(fractions), 0) for p in zip(*data, strict=True))
    began = time.process_time()
    model = pb.PartialBayes(
        lambda: pb.mlp(1, 40, 40, 1, activation="rbf", weight_std=1.0),
        fraction=fractions * len(names),
        prior=pb.GaussianPrior(peers.PRIOR_STD),
        likelihood=pb.GaussianLikelihood(peers.NOISE_STD),
        inference="mean_field",
        seed=0,
    )
    state = model.state_dict()
    options = {"steps": STEPS, "samples": samples, "lr": peers.LR, "progress": False}
    losses = pb.fit(model, x, y, per_member=True, seed=0, **options).loss.T
    seconds = time.process_time() - began
    starts = [
        torch.cat([t.flatten(1) for key, t in state.items() if key.startswith(kind)], 1)
        for kind in ("mean.", "mask.")
    ]
    return [*starts, x[..., 0], y[..., 0]], losses, seconds


def products(copies: int) -> float:
    """The three 40 x 40 x 40 products of each draw and step, in the cache, by the faster BLAS."""
    a, b, out = torch.randn(3, 32, 40, 40)
    arrays, times = [part.numpy() for part in (a, b, out)], []
    for call in (lambda: torch.bmm(a, b, out=out), lambda: peers.np.matmul(*arrays)):
        began = time.process_time()
        for _ in range(2000):
            call()
        times.append(time.process_time() - began)
    return min(times) / (2000 * 32) * 3 * copies * STEPS


def against(name: str, work: list[Tensor], losses: Tensor, samples: int) -> tuple[float, float]:
    """The peer's seconds in all, and those spent compiling."""
    began = time.process_time()
    theirs, compiling = (peers.IN_PYTORCH | peers.IN_JAX)[name](*work, steps=STEPS, samples=samples)
    seconds, ratio = time.process_time() - began, theirs[:, -50:].mean() / losses[:, -50:].mean()
    print(f"{name}: {seconds:.1f} s, final objective {ratio:.3f} of ours", file=sys.stderr)
    if abs(ratio - 1) > 0.05:
        sys.exit(f"error: {name} reached another objective, so the times cannot be compared")
    return seconds, compiling


def table(samples: int) -> dict[str, str]:
    work, losses, seconds = ours(pb.datasets.TOY_NAMES, FRACTIONS, samples)
    cells, count = {"126 networks: `pbnn_core`": f"{seconds:.1f} s"}, len(FRACTIONS)

    def compare(label: str, times: dict[str, float], own: float, least: float) -> None:
        cells.update({name: f"{value:.{1 + (value < 1)}f} s" for name, value in times.items()})
        ratio = min(times.values()) / own
        cells[f"**{label}**"] = f"**{judged(ratio, '.1f', least=least)}**"

    # The nearest rival runs right after us, since the machine's speed drifts.
    jax = {name: against(name, work, losses, samples) for name in peers.IN_JAX}
    compare("Speed-up with compilation", {n: t[0] for n, t in jax.items()}, seconds, 2)
    warm = {f"{name}, compiled already": total - lost for name, (total, lost) in jax.items()}
    compare("Speed-up without", warm, seconds, 1)
    task = f"Training the paper's 126 networks, {samples} draw{'s' * (samples > 1)} a step"
    headline(task, "NumPyro, compiled already", min(warm.values()) / seconds)

    # These train one network after another, so one function's time stands for each of the six.
    first = [part[:count] for part in work], losses[:count], samples
    times = {name: 6 * against(name, *first)[0] for name in peers.IN_PYTORCH}
    compare("Speed-up over the faster", times, seconds, 10)
    apart = sum(ours([name], FRACTIONS, samples)[2] for name in pb.datasets.TOY_NAMES)
    cells["`pbnn_core`, one function at a time"] = f"{apart:.1f} s"
    floor = products(6 * (1 + (count - 1) * samples))
    cells["The matrix products alone"] = f"{floor:.1f} s; we take {seconds / floor:.1f} times that"

    works, curves, thrice = zip(*(ours(["f3"], [0.1], samples) for _ in range(3)), strict=True)
    work = [torch.cat(parts) for parts in zip(*works, strict=True)]
    losses, seconds = torch.cat(curves), sum(thrice)
    cells["One 10% network: `pbnn_core`"] = f"{seconds / 3:.2f} s"
    times = {f"{n}, one": against(n, work, losses, samples)[0] / 3 for n in peers.IN_PYTORCH}
    compare("Speed-up for one", times, seconds / 3, 2)
    if samples == 1:
        peer = min(times, key=times.__getitem__)
        headline(
            "Training one small network", peer.removesuffix(", one"), 3 * times[peer] / seconds
        )
    return cells


def main() -> int:
    one_core()
    pyro.set_rng_seed(0)
    torch.optim.Adam([torch.zeros(1)])  # a one-off import inside torch; nobody pays for it
    ours(["f1"], [0.1], 1)  # nor for our own imports
    one, ten = table(1), table(10)
    rows = [{"": label, "1 draw a step": one[label], "10 draws": ten[label]} for label in one]
    return record("ensemble", rows, "pyro-ppl", "torchbnn", "numpyro", "jax")


if __name__ == "__main__":
    sys.exit(main())
