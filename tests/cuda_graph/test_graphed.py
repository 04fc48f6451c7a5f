"""A loop of one's own ends where the eager one does, whatever its step gets up to."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import pbnn_core as pb
from pbnn_core import _cuda_graph
from tests import pretend_graph
from tests.pretend_gpu import pretend_gpu

STEPS = 12
pretend_only = pytest.mark.parametrize("gpu", ["pretend"])


def loop(inside=lambda state: 1.0, between=lambda state, number: None, fused=True):
    """``inside`` gives a factor for the loss, and ``between`` runs after each step."""

    def work(device):
        network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2)).to(device)
        optimizer = torch.optim.Adam(network.parameters(), 2**-5, fused=fused)
        state = types.SimpleNamespace(network=network, optimizer=optimizer, weight=1.0, log=[])
        state.on_gpu, state.on_cpu, state.array = (
            torch.ones((), device=device),
            torch.ones(()),
            np.ones(1),
        )

        def update(x):
            optimizer.zero_grad()
            loss = (network(x) - 1).square().mean() * inside(state)
            loss.backward()
            optimizer.step()
            return {"loss": loss.detach()}

        step, seen = pb.runs.graphed(update, device), []
        for number, batch in enumerate(torch.randn(STEPS, 4, 2, device=device)):
            seen.append((step(batch), network[1].weight.grad.clone()))
            between(state, number)
        # The first bias is left out: its gradient is rounding error, which Adam magnifies.
        return seen, network[0].weight.detach(), network[1].running_var, state.weight, state.log

    return work


def late(change):
    """A change after the compared steps."""
    return lambda state, number: change(state) if number == 8 else None


def count(state):
    state.weight += 1
    return 1.0 if state.weight < 10 else 2.0


def halve_rate(state, number):
    state.optimizer.param_groups[0]["lr"] /= 2


def test_the_cpu_and_the_switch_give_the_step_itself(monkeypatch):
    assert pb.runs.graphed(count, "cpu") is count is not pb.runs.graphed(count, "cuda")
    monkeypatch.setenv("PBNN_CUDA_GRAPHS", "0")
    assert pb.runs.graphed(count, "cuda") is count
    monkeypatch.setenv("PBNN_CUDA_GRAPHS", "off")
    with pytest.raises(ValueError, match="PBNN_CUDA_GRAPHS must be one of '0', '1'"):
        pb.runs.graphed(count, "cuda")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"between": halve_rate},
        {"inside": lambda state: state.on_gpu.mul_(0.9).clone()},
        {"inside": lambda state: state.on_gpu, "between": late(lambda s: s.on_gpu.fill_(3))},
    ],
)
def test_replays_equal_calls(against_eager, options):
    assert against_eager(loop(**options)) == (STEPS, [])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inside": count}, "a Python value"),
        ({"inside": lambda state: state.log.append(1) or 1.0}, "a Python value"),
        (
            {"inside": lambda state: setattr(state, "on_gpu", state.on_gpu / 2) or 1.0},
            "a Python value",
        ),
        ({"inside": lambda state, ones=itertools.repeat(1.0): next(ones)}, "state is hidden"),  # noqa: B008
        ({"inside": lambda state: state.on_gpu.item()}, "synchronizing"),
        ({"inside": lambda state: torch.ones(1).to(state.on_gpu)[0]}, "synchronizing"),
        ({"fused": False}, "without fused=True"),
    ],
)
def test_a_step_that_no_graph_can_repeat_is_never_captured(against_eager, options, reason):
    replays, (message,) = against_eager(loop(**options))
    assert replays == 0 and reason in message and "may be wrong" not in message


WEIGHT, settings = 1.0, types.ModuleType("settings")


@pytest.mark.parametrize(
    ("inside", "change"),
    [
        (lambda state: state.weight, lambda state: setattr(state, "weight", 2.0)),
        (lambda state: state.on_gpu, lambda state: setattr(state, "on_gpu", state.on_gpu * 2)),
        (lambda state: state.on_gpu, lambda state: setattr(state.on_gpu, "data", state.on_gpu * 2)),
        (lambda state: state.on_cpu, lambda state: state.on_cpu.fill_(2)),
        (lambda state: float(state.array[0]), lambda state: state.array.fill(2)),
        (lambda state: WEIGHT, lambda state: globals().update(WEIGHT=2.0)),
        (lambda state: settings.beta, lambda state: setattr(settings, "beta", 2.0)),
        (lambda state: 1.0, lambda state: state.network.eval()),
        (lambda state: 1.0, lambda state: state.network[0].requires_grad_(False)),
        (lambda state: 1.0, lambda state: state.network.zero_grad()),
    ],
)
def test_a_late_change_between_calls_is_seen_at_once(against_eager, inside, change):
    def work(device):
        globals().update(WEIGHT=1.0)
        settings.beta = 1.0
        return loop(inside, late(change))(device)

    replays, (message,) = against_eager(work)
    assert replays == 9 and "changed between calls" in message and "may be wrong" not in message


def raise_in_capture(state):
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("planted")
    return 1.0


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        (raise_in_capture, "planted"),
        (lambda state: torch.cuda.synchronize() or 1.0, "not permitted"),
    ],
)
def test_a_failed_capture_leaves_no_trace(against_eager, inside, reason):
    replays, (message,) = against_eager(loop(inside))
    assert replays == 0 and reason in message


@pytest.mark.parametrize(
    "inside",
    [
        lambda state: 1.0 + (random.random() > 1),
        lambda state: torch.rand(()),
        lambda state: 1.0 + torch.cuda.is_current_stream_capturing(),
    ],
)
def test_a_replay_that_differs_from_a_call_never_counts(against_eager, inside):
    replays, (message,) = against_eager(loop(inside))
    assert replays == 2 and "differed" in message and "may be wrong" not in message


@pretend_only
def test_a_generator_made_inside_the_step_gives_the_eager_draws(against_eager):
    against_eager(loop(lambda state: torch.rand((), generator=torch.Generator())))


def skip_the_update(graph, replay):
    graph.operations = [entry for entry in graph.operations if "adam" not in str(entry[0])]
    replay(graph)


def draw_once_more(graph, replay):
    replay(graph)
    torch.rand(1, device="cuda")


def fail_at_the_end(graph, replay):
    replay(graph)
    raise RuntimeError("planted")


@pretend_only
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(skip_the_update, "differed"), (draw_once_more, "differed"), (fail_at_the_end, "planted")],
)
def test_a_faulty_replay_is_undone(against_eager, monkeypatch, fault, reason):
    replay = pretend_graph.Graph.replay
    monkeypatch.setattr(pretend_graph.Graph, "replay", lambda graph: fault(graph, replay))
    replays, (message,) = against_eager(loop())
    assert replays <= 2 and reason in message


def test_a_value_that_no_guard_can_see_is_reported_by_a_later_check(monkeypatch, tmp_path):
    def rewrite(state):
        (tmp_path / "weight").write_text("2")

    monkeypatch.setattr(_cuda_graph, "_CHECK_EVERY", 10)
    (tmp_path / "weight").write_text("1")
    path = str(tmp_path / "weight")
    with (
        pretend_gpu() as device,
        pytest.warns(match="last 3 steps were replayed, and may be wrong"),
    ):
        loop(lambda state: float(np.loadtxt(path)), late(rewrite))(device)


def test_a_step_may_change_its_arguments_or_return_a_graph(against_eager):
    def work(device):
        rows, weight = torch.ones(STEPS, 2, device=device), torch.ones((), device=device)
        weight.requires_grad_()
        double, scale = (pb.runs.graphed(f, device) for f in (lambda x: x.mul_(2), weight.mul))
        for row in rows:
            double(row)
            scale(row.clone()).sum().backward()
        return rows, weight.grad

    replays, messages = against_eager(work)
    assert replays == 2 and "differed" in messages[0] and "detached" in messages[1]


def test_a_number_among_the_arguments_is_not_frozen(against_eager):
    def work(device):
        step = pb.runs.graphed(lambda x, factor: x * factor, device)
        return [step(torch.ones(2, device=device), factor=max(n, 8)) for n in range(STEPS)]

    assert against_eager(work) == (9, [])


def test_a_global_that_is_named_like_an_attribute_is_not_watched(against_eager):
    rebind = late(lambda state: globals().update(weight=object()))
    globals().update(weight=iter([]))
    assert against_eager(loop(lambda state: state.weight, rebind)) == (STEPS, [])


def test_many_loops_with_one_fault_warn_once(against_eager):
    _, messages = against_eager(lambda device: [loop(count)(device) for _ in range(3)])
    assert len(messages) == 1
