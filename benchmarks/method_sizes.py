"""Which of the default's two methods serves which number of rows, on the tuning problems."""

import sys
from dataclasses import replace

import pandas as pd

from benchmarks.default_call import ours
from benchmarks.record import one_core, record
from benchmarks.small_problems import TUNING

PROBLEMS = ("idle inputs", "little noise", "prices")
SIZES, TRAINING_SETS = (100, 500, 2500), 2
METHODS = {"Sampling": {}, "Held-out rows": {"schedule": "cosine"}}  # a schedule rules out sampling


def main() -> int:
    one_core()
    rows = []
    for size in SIZES:
        problems = [replace(each, rows=size) for each in TUNING if each.name in PROBLEMS]
        cases = [(problem, seed) for problem in problems for seed in range(TRAINING_SETS)]
        for name, options in METHODS.items():
            means = pd.DataFrame([ours(*case, **options) for case in cases]).mean()
            rows.append(
                {
                    "Rows": f"{size:,}",
                    "Method": name,
                    "NLL": f"{means['nll']:.2f}",
                    "90% intervals cover": f"{means['coverage']:.0%}",
                    "Time": f"{means['seconds']:.1f} s",
                }
            )
    return record("method_sizes", rows)


if __name__ == "__main__":
    sys.exit(main())
