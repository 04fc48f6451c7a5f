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
    model = new_model(seed)
    before = parameters_to_vector(model.parameters()).detach().clone()
    fast_training(model, "Double CV", seed)[0](TURN)
    moved = (parameters_to_vector(model.parameters()) - before).norm().item()
    return {"moved": moved, "process": os.getpid()}

(row,) = pb.runs.sweep(one_turn, {}, jobs=2).itertuples()
assert row.moved > 0 and row.process != os.getpid()
print(LOW)
"""


def up_to_the_fast_step(profile):
    """The chapter's code, with the data and the network of `quick`, and the step of `profile`."""
    (chapter,) = (c for c in all_chapters(ROOT) if c.name.startswith("12_"))
    cells = [cell.source for cell in notebooks.code_cells(notebooks.source(chapter))]
    (last,) = (i for i, cell in enumerate(cells) if "def fast_training" in cell)
    small, large = "profile, device = 'quick', 'cpu'", f"run = pb.runs.start({profile!r}, 'cpu')"
    return "\n".join([cells[0], small, *cells[1:last], large, cells[last]])


def test_with_no_compiler_a_worker_trains_in_float32(tmp_path):
    script = tmp_path / "chapter.py"
    script.write_text(up_to_the_fast_step("full") + IN_A_WORKER, encoding="utf-8")
    bare = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, script], env=os.environ | bare, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split()[-1] == "torch.float32"
    assert "torch.compile does not work here" in result.stderr


@pytest.mark.parametrize(
    ("profile", "refused", "chosen"),
    [
        ("full", None, torch.bfloat16),
        ("full", torch.bfloat16, torch.float32),
        ("paper", None, torch.float32),
    ],
)
def test_it_takes_the_first_format_that_compiles(profile, refused, chosen, monkeypatch):
    def backend(graph, inputs):
        if inputs[0].dtype == refused:  # as Inductor does on a GPU before Ampere
            raise torch._dynamo.exc.SkipFrame("BF16 is not supported")
        return graph

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **how: real(f, backend=backend, **how))
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)  # it would outlast the test
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    exec(up_to_the_fast_step(profile), chapter := {})
    assert chapter["LOW"] == chosen
    assert os.environ["TORCHDYNAMO_DISABLE"] == "0"
