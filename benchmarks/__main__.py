"""Run the benchmarks, each in a process of its own. It fails if one misses a target."""

import argparse
import subprocess
import sys

NAMES = [
    "default_call",
    "method_sizes",
    "optimisation",
    "ensemble",
    "sampling",
    "laplace_torch",
    "trained",
    "compiled",
    "pretrained",
    "estimators",
    "scores",
    "score_accuracy",
    "samplers",
    "scaling",
    "tabular",
    "table_rivals",
    "reading",
]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
names = parser.parse_args().names or NAMES
if unknown := [name for name in names if name not in NAMES]:
    parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
failed = []
for name in names:
    print(f"## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"error: a failure or a missed target in {', '.join(failed)}" if failed else 0)
