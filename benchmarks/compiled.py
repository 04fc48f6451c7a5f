"""Whether ``torch.compile`` pays: a step of ten GELU networks, with and without it, by width."""

import math
import sys
import time
from typing import Any

import torch

import pbnn_core as pb
from benchmarks.record import one_core, record

STEPS = {16: 400, 64: 200, 256: 40, 1024: 6}


def by_autograd(model: pb.PartialBayes, *batch: Any, **options: Any) -> Any:
    """Without it `fit` would differentiate these networks by hand."""
    return model.loss_terms(*batch, **options)


def fitted(width: int, steps: int, objective: Any) -> tuple[float, float]:
    """The seconds, and the last loss."""
    x = torch.linspace(-1, 1, 128 * 8).view(8, 128).T
    model = pb.PartialBayes(
        lambda: pb.mlp(8, width, width, 1), inference="mean_field", members=10, seed=0
    )
    options = {"steps": steps, "lr": 1e-3, "objective": objective, "seed": 0, "progress": False}
    began = time.perf_counter()  # the compiler runs in other processes
    loss = pb.fit(model, x, x[:, :1].sin(), **options).loss[-1].mean().item()
    return time.perf_counter() - began, loss


def main() -> int:
    one_core()
    torch.compiler.config.force_disable_caches = True
    fitted(16, 2, by_autograd)
    rows = []
    for width, steps in STEPS.items():
        torch.compiler.reset()
        compiled = torch.compile(pb.PartialBayes.loss_terms)
        start = fitted(width, 2, compiled)[0]
        turns = [[fitted(width, steps, how) for how in (by_autograd, compiled)] for _ in range(3)]
        (plain, loss), (fast, other) = (min(side) for side in zip(*turns, strict=True))
        if not math.isclose(loss, other, rel_tol=0.01):
            sys.exit(f"error: at width {width} the compiled loss is {other}, not {loss}")
        pays = plain > 1.05 * fast
        rows.append(
            {
                "Width": f"{width:,}",
                "A step": f"{1000 * plain / steps:.1f} ms",
                "Speed-up, compiled": f"{plain / fast:.2f}",
                "Compiling": f"{start:.0f} s",
                "Pays after": f"{round(start * steps / (plain - fast), -2):,.0f} steps"
                if pays
                else "never",
            }
        )
    return record("compiled", rows)


if __name__ == "__main__":
    sys.exit(main())
