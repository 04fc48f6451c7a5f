"""MiniLM with 5% of its weights Bayesian in four members, beside the plain network.

Each training runs in a process of its own, since a process knows only its highest memory. It stops
with an error if the model's means do not give the plain network's answer, or a loss does not fall.
"""

import io
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import pbnn_core as pb
from benchmarks.record import judged, one_core, peak_bytes, record

NAME, MEMBERS, SAMPLES, ROWS, STEPS = "sentence-transformers/all-MiniLM-L6-v2", 4, 4, 16, 3
RULES = ("random", "magnitude")
SENTENCES = (
    "The film was a delight from its first scene, and the actors never put a foot wrong. ",
    "The film was a bore from its first scene, and not one of the actors seemed to care. ",
)


def problem() -> tuple[torch.nn.Module, Any]:
    """A classifier with a new head, and a batch of up to 64 tokens a row, as it is tokenized."""
    one_core()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    network = kind.from_pretrained(NAME, num_labels=2, use_kernels=False)
    texts = [SENTENCES[row % 2] * (1 + row % 5) for row in range(ROWS)]
    tokenize = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenize(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return network, batch


def wrapped(network: torch.nn.Module, select: str) -> pb.PartialBayes:
    return pb.PartialBayes(
        network,
        select=select,
        fraction=0.05,
        members=MEMBERS,
        train_points=False,
        prior=pb.GaussianPrior(0.1),
        prior_center="start",
        likelihood=pb.CategoricalLikelihood(),
        inference="mean_field",
        output="logits",
        seed=0,
    )


def seconds(call: Callable[[], Any]) -> float:
    began = time.process_time()
    call()
    return time.process_time() - began


@torch.no_grad()
def prediction(select: str) -> tuple[float, float, float]:
    network, batch = problem()
    model, expected = wrapped(network, select), network(**batch).logits.softmax(1)
    turns = [
        (
            seconds(lambda: model.predict(batch, SAMPLES, seed=0).mean),
            seconds(lambda: [network(**batch) for _ in range(MEMBERS * SAMPLES)]),
        )
        for _ in range(2)
    ]
    if not torch.allclose(model.predict(batch, use_means=True).mean, expected, atol=1e-5):
        sys.exit("error: at its means the model does not give the plain network's answer")
    own, plain = (sum(side) / len(turns) for side in zip(*turns, strict=True))
    torch.save(model.bayesian_state_dict(), file := io.BytesIO())
    size = file.tell() / sum(model.bayesian_counts)
    return own, plain, size


def training(select: str | None) -> tuple[int, float]:
    """The peak of the whole process, and the seconds of a step. ``None`` is plain fine-tuning."""
    network, batch = problem()
    batch["labels"] = labels = torch.arange(ROWS) % 2
    with torch.no_grad():
        before = network(**batch).loss
    if select is None:
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-4, fused=True)
        began = time.process_time()
        for _ in range(STEPS):
            optimizer.zero_grad()
            (after := network(**batch).loss).backward()
            optimizer.step()
        result = peak_bytes(), (time.process_time() - began) / STEPS
    else:
        model = wrapped(network, select)
        options = {"steps": STEPS, "lr": 3e-4, "seed": 0, "progress": False}
        repeats = torch.full((ROWS,), 1000)  # on so few rows the prior would hold the means still
        taken = seconds(lambda: pb.fit(model, batch, weights=repeats, **options))
        result = peak_bytes(), taken / STEPS
        after = -model.predict(batch, use_means=True).log_prob(labels).mean()
    if not after < before:
        sys.exit(f"error: with select={select} the loss went from {before:.3f} to {after:.3f}")
    return result


def alone(function: Callable[[Any], Any], argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main() -> int:
    plain, plain_step = alone(training, None)
    columns = {}
    for select in RULES:
        peak, step = alone(training, select)
        own, passes, size = alone(prediction, select)
        columns[f'`select="{select}"`'] = {
            "Prediction": f"{own:.1f} s",
            "A plain pass for each draw": f"{passes:.1f} s",
            "Ratio of times": judged(own / passes, ".2f", most=1.5),
            "Saved, a Bayesian weight": f"{judged(size, '.1f', most=20)} bytes",
            "Peak memory of training": f"{peak / 1e6:,.0f} MB",
            "That of plain fine-tuning": f"{plain / 1e6:,.0f} MB",
            "Ratio of memories": judged(peak / plain, ".2f", most=1.5),
            "A step of all members": f"{step:.1f} s",
            "A plain step": f"{plain_step:.1f} s",
        }
    measures = next(iter(columns.values()))
    rows = [{"Measure": m} | {name: cells[m] for name, cells in columns.items()} for m in measures]
    return record("pretrained", rows, "transformers")


if __name__ == "__main__":
    sys.exit(main())
