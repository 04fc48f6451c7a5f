"""A VAE's training step by gradient estimator: beside Pyro's, and beside each one's bare formula.

All take turns, ten steps at a time on the same batches, so that a busy machine slows them alike.
It stops with an error if one of ours trains to a clearly worse ELBO than its peer.
"""

import functools
import math
import sys
import time
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Bernoulli, OneHotCategorical
from torch.nn import functional

import pbnn_core as pb
from benchmarks import bare_estimators as bare
from benchmarks.record import headline, judged, one_core, record
from pbnn_core import estimators

TURNS, TARGETS = 30, {"Double CV": 1.10, "RODEO": 3.0}
#: The side of an image, the hidden widths, the shape of a code, the rows of a batch, and the turns.
SIZES = {
    "Small, bits": (8, [64, 64], (32,), 50, 21),
    "Small, classes": (8, [64, 64], (8, 4), 50, 21),
    "Large, bits": (28, [200, 200], (200,), 100, 7),
    "Large, classes": (28, [200, 200], (30, 10), 100, 7),
}
Step = Callable[[Tensor], object]


def ours(vae: pb.BinaryVAE, estimator: estimators.Estimator) -> Step:
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        (-vae.elbo(batch, estimator).mean()).backward()
        optimizer.step()

    return step


def in_pyro(vae: pb.BinaryVAE, baseline: bool) -> Step:
    """REINFORCE with two vectorised particles, Rao-Blackwellised over the batch."""
    options = {"baseline": {"use_decaying_avg_baseline": True}} if baseline else {}

    def model(batch: Tensor) -> None:
        pyro.module(f"vae, baseline {baseline}", vae)
        with pyro.plate("rows", len(batch)):
            bits = pyro.sample("bits", dist.Bernoulli(logits=torch.zeros(200)).to_event(1))
            pyro.sample("pixels", dist.Bernoulli(logits=vae.decoder(bits)).to_event(1), obs=batch)

    def guide(batch: Tensor) -> None:
        with pyro.plate("rows", len(batch)):
            q = dist.Bernoulli(logits=vae.encoder(batch)).to_event(1)
            pyro.sample("bits", q, infer=options)

    kind = pyro.infer.TraceGraph_ELBO if baseline else pyro.infer.Trace_ELBO
    elbo = kind(2, max_plate_nesting=1, vectorize_particles=True)
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        elbo.loss_and_grads(model, guide, batch)
        optimizer.step()

    return step


METHODS: dict[str, Callable[[pb.BinaryVAE], Step]] = {
    "RLOO": lambda vae: ours(vae, estimators.RLOO()),
    "DisARM": lambda vae: ours(vae, estimators.DisARM()),
    "Double CV": lambda vae: ours(vae, estimators.DoubleCV()),
    "RODEO": lambda vae: ours(vae, estimators.RODEO()),
    "RELAX": lambda vae: ours(vae, estimators.RELAX()),
    "Pyro, `Trace_ELBO`": lambda vae: in_pyro(vae, baseline=False),
    "Pyro, `TraceGraph_ELBO` with a baseline": lambda vae: in_pyro(vae, baseline=True),
}


def in_turns(steps: dict[str, Step], images: Tensor, rows: int, turns: int) -> dict[str, Tensor]:
    """The seconds of a step, in each turn."""
    seconds = {name: torch.zeros(turns) for name in steps}
    for turn in range(turns):
        batches = images[torch.randint(len(images), (10, rows))].bernoulli()
        for name, step in steps.items():
            began = time.process_time()
            for batch in batches:
                step(batch)
            seconds[name][turn] = (time.process_time() - began) / len(batches)
    return seconds


def beside_pyro(images: Tensor, held_out: Tensor) -> int:
    models = {name: pb.BinaryVAE(784, seed=0) for name in METHODS}
    steps = {name: make(models[name]) for name, make in METHODS.items()}
    seconds = in_turns(steps, images, 100, TURNS)
    with torch.no_grad():
        judge, test = estimators.Reinforce(8), held_out.bernoulli()
        elbo = {name: model.elbo(test, judge).mean().item() for name, model in models.items()}
    best_peer, rows = max(value for name, value in elbo.items() if "Pyro" in name), []
    over_rloo = {name: (times / seconds["RLOO"]).median().item() for name, times in seconds.items()}
    for name, times in seconds.items():
        if "Pyro" not in name and elbo[name] < 1.05 * best_peer:
            sys.exit(f"error: {name} reached an ELBO of {elbo[name]:.0f}; Pyro {best_peer:.0f}")
        over = judged(over_rloo[name], ".2f", most=TARGETS.get(name, float("inf")))
        row = {"": name, "A step": f"{1000 * times.median():.1f} ms"}
        rows.append(row | {"Over RLOO's": over, "ELBO": f"{elbo[name]:.0f}"})
    headline("A step of a binary VAE, with RLOO", "Pyro", over_rloo["Pyro, `Trace_ELBO`"])
    return record("estimators", rows, "pyro-ppl")


def pairs(width: int) -> dict[str, tuple[estimators.Estimator, bare.Formula]]:
    """Ours and the bare formula, for so many logits a row."""
    return {
        "REINFORCE": (estimators.Reinforce(2, baseline="moving"), bare.Reinforce()),
        "RLOO": (estimators.RLOO(), bare.rloo),
        "DisARM": (estimators.DisARM(), bare.disarm),
        "ARMS": (estimators.ARMS(3), bare.arms),
        "Double CV": (estimators.DoubleCV(), bare.DoubleCV()),
        "RODEO": (estimators.RODEO(), bare.RODEO()),
        "RELAX": (estimators.RELAX(), bare.RELAX(width)),
        "Straight-through": (estimators.StraightThrough(), bare.straight_through),
        "ReinMax": (estimators.ReinMax(), bare.reinmax),
        "Gumbel-Softmax": (estimators.GumbelSoftmax(), bare.gumbel_softmax),
        "Gumbel-Softmax, hard": (
            estimators.GumbelSoftmax(hard=True),
            functools.partial(bare.gumbel_softmax, hard=True),
        ),
    }


class Autoencoder:
    """With a code of this shape: bits, or variables by classes."""

    def __init__(self, features: int, hidden: list[int], shape: tuple[int, ...]) -> None:
        self.vae = pb.BinaryVAE(features, latents=math.prod(shape), hidden=hidden, seed=0)
        self.optimizer = torch.optim.Adam(self.vae.parameters(), fused=True)
        self.shape, self.kind = shape, Bernoulli if len(shape) == 1 else OneHotCategorical

    def objective(self, batch: Tensor) -> tuple[bare.Function, Tensor]:
        """The integrand of the ELBO, and the logits."""
        logits = self.vae.encoder(batch)
        if self.kind is Bernoulli:
            return lambda x: self.vae.log_ratio(x, batch, logits), logits
        logits = logits.unflatten(-1, self.shape)
        over_prior = logits.detach().log_softmax(-1) + math.log(self.shape[1])

        def f(x: Tensor) -> Tensor:
            output = self.vae.decoder(x.flatten(-2))
            losses = functional.binary_cross_entropy_with_logits(
                output, batch.expand_as(output), reduction="none"
            )
            return -losses.sum(-1) - bare.dot(x, over_prior)

        return f, logits

    def elbo(self, batch: Tensor, estimator: estimators.Estimator) -> Tensor:
        f, logits = self.objective(batch)
        return estimator(f, self.kind(logits=logits, validate_args=False)).mean()

    def step(self, method: estimators.Estimator | bare.Formula, batch: Tensor) -> None:
        self.optimizer.zero_grad()
        if isinstance(method, estimators.Estimator):
            (-self.elbo(batch, method)).backward()
        else:
            method(*self.objective(batch))
        self.optimizer.step()


def over_bare(name: str, size: str, images: Tensor, held_out: Tensor) -> float:
    """Our time over the bare formula's."""
    side, hidden, shape, rows, turns = SIZES[size]
    images, held_out = (
        functional.adaptive_avg_pool2d(part.view(-1, 28, 28), side).flatten(1)
        for part in (images, held_out)
    )
    methods = dict(zip(("ours", "bare"), pairs(math.prod(shape))[name], strict=True))
    models = {who: Autoencoder(side**2, hidden, shape) for who in methods}
    steps = {who: functools.partial(models[who].step, methods[who]) for who in methods}
    seconds, test = in_turns(steps, images, rows, turns), held_out.bernoulli()
    with torch.no_grad():
        elbo = {who: model.elbo(test, estimators.Reinforce()) for who, model in models.items()}
    if not elbo["ours"] > 1.1 * elbo["bare"]:
        sys.exit(f"error: on {size}, {name} reached these ELBOs: {elbo}")
    return (seconds["ours"] / seconds["bare"]).median().item()


def beside_bare(images: Tensor, held_out: Tensor) -> int:
    ratios: dict[str, dict[str, float]] = {name: {} for name in pairs(1)}
    for size in SIZES:
        for name in ratios:
            if "bits" in size or name not in ("DisARM", "ARMS"):
                ratios[name][size] = over_bare(name, size, images, held_out)
    for size in ("Large", "Small"):
        task = f"A step of a {size.lower()} categorical VAE, with Gumbel-Softmax"
        headline(task, "torch's own", 1 / ratios["Gumbel-Softmax"][f"{size}, classes"])
    rows = [
        {"": name} | {size: judged(ratio, ".2f", most=1.2) for size, ratio in row.items()}
        for name, row in ratios.items()
    ]
    return record("bare_estimators", rows)


def main() -> int:
    one_core()
    torch.set_flush_denormal(True)
    pyro.set_rng_seed(0)
    pyro.enable_validation(False)  # torch's too
    images = torch.tensor(pb.datasets.load("mnist_5k")[0]).flatten(1) / 255
    parts = images[torch.randperm(len(images))].split([len(images) - 500, 500])
    return beside_pyro(*parts) | beside_bare(*parts)


if __name__ == "__main__":
    sys.exit(main())
