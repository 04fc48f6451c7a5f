"""The default call on the small problems that chose none of its settings, beside tuned rivals."""

import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd

import pbnn_core as pb
from benchmarks import small_rivals
from benchmarks.record import judged, one_core, record
from benchmarks.small_problems import REPORTED, Problem

TRAINING_SETS = 10
VARIED_SETS = 1  # of those, that are fitted again, for longer and in other units


def ours(problem: Problem, seed: int, scale: float = 1, **options: Any) -> dict[str, float]:
    x, y, new, truth = problem.split(seed)
    has_classes = y.dtype.kind == "i"
    outputs = max(y.max(), truth.max()) + 1 if has_classes else 1
    y, truth = (y, truth) if has_classes else (scale * y, scale * truth)
    began = time.process_time()
    model = pb.PartialBayes(lambda: pb.mlp(x.shape[1], 40, 40, outputs), seed=seed)
    pb.fit(model, x, y, seed=seed, progress=False, **options)
    seconds, pred = time.process_time() - began, model.predict(new, seed=seed)
    return {
        "nll": -pb.metrics.log_likelihood(pred, truth) - (0 if has_classes else np.log(scale)),
        "coverage": np.nan if has_classes else pb.metrics.coverage(pred, truth, 0.9),
        "r_hat": float(model.diagnostics.get("r_hat", np.nan)),
        "seconds": seconds,
    }


def rival(problem: Problem) -> np.ndarray:
    """Its NLL on each training set. For classes, it is the one of two that is better on average."""
    splits = [problem.split(seed) for seed in range(TRAINING_SETS)]
    if splits[0][1].dtype.kind != "i":
        return np.array([-small_rivals.gaussian_process(*split).mean() for split in splits])
    both = np.array([-small_rivals.classifier(*split).mean(1) for split in splits])
    return both[:, both.mean(0).argmin()]


def main() -> int:
    one_core()
    warnings.simplefilter("ignore")
    rows, leads, covered = [], [], []
    for problem in REPORTED:
        runs = pd.DataFrame([ours(problem, seed) for seed in range(TRAINING_SETS)])
        theirs, usual = rival(problem), runs["nll"][:VARIED_SETS].mean()
        lead, coverage = theirs - runs["nll"], runs["coverage"].mean()
        longer = [ours(problem, seed, steps=12_000)["nll"] for seed in range(VARIED_SETS)]
        scaled = [ours(problem, seed, scale=1000)["nll"] for seed in range(VARIED_SETS)]
        judged(lead.mean(), ".2f", least=-0.15 if problem.rows > 50 else -np.inf)
        leads.append(lead.mean())
        covered += [] if np.isnan(coverage) else [0.85 <= coverage <= 0.95]
        most = 10 if problem.rows <= 500 else np.inf
        rows.append(
            {
                "Problem": problem.name,
                "Rows": f"{problem.rows:,}",
                "NLL": f"{runs['nll'].mean():.2f}",
                "Lead over the rival": pb.report.mean_and_error(lead),
                "90% intervals cover": "" if np.isnan(coverage) else f"{coverage:.0%}",
                "NLL, 4 × the steps": f"{np.mean(longer) - usual:+.2f}",
                "NLL, 1,000 × y": "" if np.isnan(coverage) else f"{np.mean(scaled) - usual:+.2f}",
                "R-hat": f"{runs['r_hat'].median():.2f}",
                "Time": judged(runs["seconds"].mean(), ".1f", most=most) + " s",
            }
        )
        print(*rows[-1].values(), sep=", ", file=sys.stderr)
    judged(np.mean(covered), ".2f", least=0.9)
    rows.append(
        {"Problem": "Mean", "Lead over the rival": judged(np.mean(leads), ".2f", least=0.05)}
    )
    return record("default_call", rows, "scikit-learn")


if __name__ == "__main__":
    sys.exit(main())
