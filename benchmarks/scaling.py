"""Time and memory at ten times the usual size, beside the growth that the algorithm needs.

Memory is the peak of what torch allocates during one call, from its profiler. A growth counts as
met up to one and a half times the algorithm's, since the larger work no longer fits in the cache.
"""

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import pbnn_core as pb
from benchmarks.record import judged, one_core, record
from pbnn_core import estimators, scores

Work = Callable[[], object]


def training(rows: int = 128, members: int = 10, width: int = 64, draws: int = 1) -> Work:
    x = torch.randn(rows, 8)
    model = pb.PartialBayes(
        lambda: pb.mlp(8, width, width, 1), inference="mean_field", members=members, seed=0
    )
    return partial(pb.fit, model, x, x[:, :1], steps=10, samples=draws, progress=False)


def prediction(rows: int = 2000) -> Work:
    x, model = torch.randn(rows, 8), pb.PartialBayes(lambda: pb.mlp(8, 64, 64, 1), members=10)
    return lambda: model.predict(x, 10).std


def gradient(kind: type[estimators.Estimator], bits: int = 200, samples: int = 2) -> Work:
    logits, estimator = torch.randn(100, bits, requires_grad=True), kind(samples)
    coins = torch.distributions.Bernoulli(logits=logits, validate_args=False)
    return lambda: estimator(lambda x: (x - 0.4).square().sum(-1), coins).sum().backward()


def score(estimator: scores.ScoreEstimator, samples: int = 200, d: int = 16) -> Work:
    x = torch.randn(samples, d)
    return lambda: estimator.fit(x).at_samples()


NU = scores.NuMethod(steps=11)  # by default the steps grow too, as the root of the samples
CASES = [  # the name, the work, its larger setting, and the powers of ten for time and memory
    ("`fit`: 1,280 rows", training, {"rows": 1280}, 1, 1),
    ("`fit`: 100 members", training, {"members": 100}, 1, 1),
    ("`fit`: 48,000 weights", training, {"width": 214}, 1, 1),
    ("`fit`: 10 draws", training, {"draws": 10}, 1, 1),
    ("`predict`: 20,000 rows", prediction, {"rows": 20_000}, 1, 1),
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
    while len(times) < 3 or sum(times) < 0.5:
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    return min(times), max(itertools.accumulate(changes))


def main() -> int:
    one_core()
    torch.manual_seed(0)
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
