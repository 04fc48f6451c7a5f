"""Chapter 12's fast step suits itself to what this machine can compile."""

import os
import subprocess
import sys

import pytest
import torch

from tools import notebooks
from tools.options import ROOT, all_chapters

IN_A_WORKER = """
def one_turn(seed):
    before = elbos(fresh_model(seed))["training"]
    (row,) = train(rodeo_formula, estimators.RODEO, [TURN], [], TURN, seed)
    return {"gain": row["training"] - before, "process": os.getpid()}

import os

(row,) = pb.runs.sweep(one_turn, {}, jobs=2).itertuples()
assert row.gain > 0 and row.process != os.getpid()
print(fastest(formula_step)[1])
"""


def up_to_the_fast_step():
    """The chapter's code, with the data and the network of `quick`, and the step of `full`."""
    (chapter,) = (c for c in all_chapters(ROOT) if c.name.startswith("12_"))
    cells = [cell.source for cell in notebooks.code_cells(notebooks.source(chapter))]
    steps = [cell for cell in cells if "def fastest" in cell or "def formula_step" in cell]
    small, large = "profile, device = 'quick', 'cpu'", "run = pb.runs.start('full', 'cpu')"
    return "\n".join([cells[0], small, *cells[1:3], large, *steps])


def test_with_no_compiler_a_worker_trains_in_float32(tmp_path):
    script = tmp_path / "chapter.py"
    script.write_text(up_to_the_fast_step() + IN_A_WORKER, encoding="utf-8")
    bare = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, script], env=os.environ | bare, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split()[-1] == "torch.float32"
    assert "torch.compile does not work here" in result.stderr


@pytest.mark.parametrize(
    ("refused", "chosen"), [(None, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_it_takes_the_first_format_that_compiles(refused, chosen, monkeypatch):
    def backend(graph, inputs):
        if inputs[0].dtype == refused:  # as Inductor does on a GPU before Ampere
            raise torch._dynamo.exc.SkipFrame("BF16 is not supported")
        return graph

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: real(f, backend=backend, **how))
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)  # it would outlast the test
    exec(up_to_the_fast_step(), chapter := {})
    assert chapter["fastest"](chapter["formula_step"])[1] == chosen
