"""Time and memory at ten times the usual size, beside the growth that the algorithm needs.

Memory is the peak of what torch allocates during one call, plus that of Python and NumPy. A growth
counts as met up to one and a half times the algorithm's, since the larger work no longer fits in
the cache.
"""

import itertools
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pbnn_core as pb
from benchmarks.record import judged, one_core, record
from pbnn_core import estimators, scores

Work = Callable[[], object]
GIVEN = {"prior": pb.GaussianPrior(), "likelihood": pb.GaussianLikelihood(0.5)}
QUIET = {"seed": 0, "progress": False}


def made(members: int = 10, width: int = 64, outputs: int = 1, **options: Any) -> pb.PartialBayes:
    network = partial(pb.mlp, 8, width, width, outputs)
    return pb.PartialBayes(network, members=members, seed=0, **options)


def table(rows: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 8)
    return x, x[:, :1].sin() + 0.3 * torch.randn(rows, 1)


def saving(members: int = 10) -> Work:
    return lambda: made(members).load_state_dict(made(members).state_dict())


def training(rows: int = 128, draws: int = 1, steps: int = 10, **size: int) -> Work:
    model = made(inference="mean_field", **size)
    return partial(pb.fit, model, *table(rows), steps=steps, samples=draws, **QUIET)


def default_call(rows: int = 200, members: int = 4, holds_out: bool = False) -> Work:
    data, lr, count = table(rows), *((0.01, 100) if holds_out else (None, None))
    return lambda: pb.fit(made(members, 32, count=count), *data, steps=20, lr=lr, **QUIET)


def masking(rows: int = 200) -> Work:
    rule = pb.LearnedMask(*table(rows), steps=3, progress=False)
    return partial(made, 2, select=rule, inference="mean_field")


def functional(draws: int = 64) -> Work:
    objective = pb.FunctionalELBO(pb.GaussianProcess(pb.kernels.RBF()), measure=(-3, 3))
    model = made(1, inference="mean_field")
    return partial(pb.fit, model, *table(40), objective=objective, samples=draws, steps=3, **QUIET)


def gaussian_process(rows: int = 100) -> Work:
    return partial(pb.GaussianProcess(pb.kernels.RBF()).fit, *table(rows), steps=2, progress=False)


def laplace(rows: int = 1000, count: int = 100, members: int = 2, classes: int = 0) -> Work:
    (x, y), given = table(rows), {} if classes else GIVEN
    model = made(members, outputs=classes or 1, count=count, inference="laplace", **given)
    return partial(model.condition, x, torch.arange(rows) % classes if classes else y, **QUIET)


def hmc(rows: int = 100, chains: int = 4, count: int = 100) -> Work:
    model = made(1, count=count, inference="mcmc", **GIVEN)
    return partial(model.condition, *table(rows), chains=chains, draws=8, warmup=0, **QUIET)


def prediction(
    rows: int = 1000, draws: int = 10, members: int = 4, count: int = 0, ask: Any = lambda p: p.std
) -> Work:
    """With a ``count``, of a Laplace posterior over so many weights."""
    model = made(members, count=count, inference="laplace", **GIVEN) if count else made(members)
    if count:
        model.condition(*table(100), **QUIET)
    x, _ = table(rows)
    return lambda: ask(model.predict(x, draws))


def gradient(kind: type[estimators.Estimator], bits: int = 200, samples: int = 2) -> Work:
    logits, estimator = torch.randn(100, bits, requires_grad=True), kind(samples)
    coins = torch.distributions.Bernoulli(logits=logits, validate_args=False)
    return lambda: estimator(lambda x: (x - 0.4).square().sum(-1), coins).sum().backward()


def score(estimator: scores.ScoreEstimator, samples: int = 200, d: int = 16) -> Work:
    x = torch.randn(samples, d)
    return lambda: estimator.fit(x).at_samples()


NU = scores.NuMethod(steps=11)  # by default the steps grow too, as the root of the samples
held_out, linearised = (
    partial(default_call, rows=1000, holds_out=True),
    partial(prediction, count=100),
)
intervals = partial(prediction, ask=pb.Predictive.interval)
CASES = [  # the name, the work, its larger setting, and the powers of ten for time and memory
    ("Making, saving and loading: 100 members", saving, {"members": 100}, 1, 1),
    ("Mean-field `fit`: 1,280 rows", training, {"rows": 1280}, 1, 1),
    ("Mean-field `fit`: 100 members", training, {"members": 100}, 1, 1),
    ("Mean-field `fit`: 48,000 weights", training, {"width": 214}, 1, 1),
    ("Mean-field `fit`: 10 draws", training, {"draws": 10}, 1, 1),
    ("Mean-field `fit`: 100 steps", training, {"steps": 100}, 1, 0),
    ("Sampling `fit`: 2,000 rows", default_call, {"rows": 2000}, 1, 1),
    ("Sampling `fit`: 40 members", default_call, {"members": 40}, 1, 1),
    ("Held-out `fit`: 10,000 rows", held_out, {"rows": 10_000}, 1, 1),
    ("Held-out `fit`: 40 members", held_out, {"members": 40}, 1, 1),
    ("Learned mask: 2,000 rows", masking, {"rows": 2000}, 1, 1),
    ("Functional ELBO: 640 draws", functional, {"draws": 640}, 1, 1),
    ("Gaussian process: 1,000 rows", gaussian_process, {"rows": 1000}, 3, 2),
    ("Laplace `condition`: 200,000 rows", partial(laplace, rows=20_000), {"rows": 200_000}, 1, 0),
    ("Laplace `condition`: 1,000 weights", laplace, {"count": 1000}, 2, 2),
    ("Laplace `condition`: 20 members", laplace, {"members": 20}, 1, 1),
    ("Laplace `condition`: 100 classes", partial(laplace, classes=10), {"classes": 100}, 1, 1),
    ("HMC `condition`: 1,000 rows", hmc, {"rows": 1000}, 1, 1),
    ("HMC `condition`: 40 chains", hmc, {"chains": 40}, 1, 1),
    ("HMC `condition`: 1,000 weights", hmc, {"count": 1000}, 2, 2),
    ("`predict`: 10,000 rows", prediction, {"rows": 10_000}, 1, 1),
    ("`predict`: 100 draws", prediction, {"draws": 100}, 1, 1),
    ("`predict`: 40 members", prediction, {"members": 40}, 1, 1),
    ("`interval`: 100 draws", intervals, {"draws": 100}, 1, 1),
    (
        "Laplace `predict`: 100,000 rows",
        partial(linearised, rows=10_000, members=2),
        {"rows": 100_000},
        1,
        1,
    ),
    ("Laplace `predict`: 1,000 weights", linearised, {"count": 1000}, 2, 2),
    ("Double CV: 2,000 bits", partial(gradient, estimators.DoubleCV), {"bits": 2000}, 1, 1),
    ("Double CV: 20 samples", partial(gradient, estimators.DoubleCV), {"samples": 20}, 1, 1),
    ("RODEO: 2,000 bits", partial(gradient, estimators.RODEO), {"bits": 2000}, 1, 1),
    ("RODEO: 20 samples", partial(gradient, estimators.RODEO), {"samples": 20}, 2, 2),
    ("SSGE: 2,000 samples", partial(score, scores.SSGE()), {"samples": 2000}, 3, 2),
    ("ν-method: 2,000 samples", partial(score, NU), {"samples": 2000}, 2, 2),
    ("ν-method: 160 dimensions", partial(score, NU), {"d": 160}, 1, 1),
]


def cost(work: Work) -> tuple[float, float]:
    """The least seconds of several calls, and the peak in bytes."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.2:
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        work()
        _, of_python = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    return min(times), max(itertools.accumulate(changes)) + of_python


def main() -> int:
    one_core()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "the chains have not mixed")
    rows = []
    for name, make, larger, *powers in CASES:
        usual, large = cost(make()), cost(make(**larger))
        row = {"": name, "Takes": f"{1000 * large[0]:,.0f} ms, {large[1] / 1e6:,.0f} MB"}
        for kind, a, b, power in zip(["Time", "Memory"], usual, large, powers, strict=True):
            row[f"{kind} grows by"] = judged(b / a, ".1f", most=1.5 * 10**power)
        rows.append(row)
    return record("scaling", rows)


if __name__ == "__main__":
    sys.exit(main())
