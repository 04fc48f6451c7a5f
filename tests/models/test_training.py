import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import pbnn_core as pb
from pbnn_core.models import _fused_mlp as fused_mlp
from pbnn_core.models.training.step import Step
from tests.models.plain import by_autograd

X = torch.linspace(-2, 2, 22)[:, None]
Y = X.sin()


def build(activation="rbf", **options):
    options = {"fraction": [0, 0.3, 1], "inference": "mean_field", "seed": 0} | options
    return pb.PartialBayes(lambda: pb.mlp(1, 6, 5, 1, activation=activation), **options)


def same(first, second, **tolerance):
    assert_close(first.state_dict(), second.state_dict(), **(tolerance or {"atol": 0, "rtol": 0}))


class Ignoring(pb.GaussianLikelihood):
    ignore_index = 2


@given(
    hidden=st.lists(st.integers(1, 5), max_size=3),
    activation=st.sampled_from(["rbf", "relu", "tanh", "gelu"]),
    fractions=st.lists(st.sampled_from([0, 0.4, 1]), min_size=1, max_size=5),
    outputs=st.integers(1, 2),
    samples=st.sampled_from([1, 4, 7]),
    block=st.sampled_from([1, 300, 2**17]),
    noise=st.sampled_from(["learned", "for each output", "given", "with ignored targets"]),
    weighted=st.booleans(),
    penalty=st.sampled_from(["sampled", "closed", "laplace", "mixture"]),
    decay=st.sampled_from([0, 0.8]),
    centre=st.sampled_from(["zero", "start"]),
)
def test_the_cache_blocked_objective_equals_autograd(
    hidden, activation, fractions, outputs, samples, block, noise, weighted, penalty, decay, centre
):
    likelihood = {
        "learned": pb.GaussianLikelihood(),
        "for each output": pb.GaussianLikelihood(outputs=outputs),
        "given": pb.GaussianLikelihood(0.3),
        "with ignored targets": Ignoring(),
    }[noise]
    family = {
        "sampled": {"kl": "sampled"},
        "closed": {},
        "laplace": {"inference": "laplace", "likelihood": pb.GaussianLikelihood(0.3)},
        "mixture": {"prior": pb.ScaleMixturePrior()},
    }[penalty]
    usual = {"likelihood": likelihood, "prior": pb.GaussianPrior(0.7), "inference": "mean_field"}
    fast = pb.PartialBayes(
        lambda: pb.mlp(2, *hidden, outputs, activation=activation),
        fraction=fractions,
        initial_std=0.2,
        weight_decay=decay,
        prior_center=centre,
        seed=0,
        **usual | family,
    ).double()
    plain = copy.deepcopy(fast)
    x, y = torch.randn(15, 2), torch.randn(15, outputs)
    y[::4, 0] = Ignoring.ignore_index
    weights = torch.rand(len(fractions), 15) if weighted else None
    options = {"steps": 4, "samples": samples, "batch_size": 9, "weights": weights, "seed": 1}
    options["condition"] = False
    assert fused_mlp.serves(fast, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_mlp, "_BLOCK", block)
        one = pb.fit(fast, x, y, **options)
    other = pb.fit(plain, x, y, objective=by_autograd, **options)
    assert_close(one.terms, other.terms)
    assert_close(one.state["adam"], other.state["adam"])  # Adam's steps hide a gradient's scale
    same(fast, plain, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("activation", ["rbf", "relu", "tanh", "gelu"])
@pytest.mark.parametrize("rows", [30, 300])  # NumPy's products, and torch's
def test_it_does_in_float32_too_where_other_kernels_run(activation, rows):
    fast = pb.PartialBayes(
        lambda: pb.mlp(40, 30, 30, 2, activation=activation), members=2, inference="mean_field"
    )
    plain, x, y = copy.deepcopy(fast), torch.randn(2, rows, 40), torch.randn(2, rows, 2)
    options = {"steps": 1, "samples": 3, "per_member": True, "seed": 1}
    one = pb.fit(fast, x, y, **options)
    other = pb.fit(plain, x, y, objective=by_autograd, **options)
    assert_close(one.terms, other.terms, rtol=1e-5, atol=0)
    assert_close(one.state["adam"], other.state["adam"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", ["rbf", "gelu"])
def test_members_do_not_affect_one_another(activation):
    first, second = build(activation), build(activation)
    weights = torch.ones(3, 22)
    pb.fit(first, X, Y, steps=30, samples=2, weights=weights, seed=0)
    weights[1] = 5 * torch.rand(22)
    pb.fit(second, X, Y, steps=30, samples=2, weights=weights, seed=0)
    same(first[[0, 2]], second[[0, 2]])
    assert first.likelihood.std[1] != second.likelihood.std[1]


def test_a_member_starts_the_same_in_any_ensemble():
    same(build(fraction=0.3, members=5)[:2], build(fraction=0.3, members=2))


def test_a_point_has_no_std_no_noise_and_no_optimiser_state_for_them():
    model = build(likelihood=pb.GaussianLikelihood(1.0))
    expected = 3 * 53 + 16 + 53
    state = pb.fit(model, X, Y, steps=1).state["adam"]
    assert sum(p.numel() for p in model.parameters()) == expected
    assert sum(s["exp_avg"].numel() for s in state.values()) == expected
    used, reference = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    model(X, samples=2, generator=used)
    torch.randn(2, 16 + 53, generator=reference)
    assert torch.equal(used.get_state(), reference.get_state())


def with_dropout(inference="mean_field"):
    def network():
        return nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    return pb.PartialBayes(network, fraction=0.5, members=2, inference=inference, seed=0)


def tensors():
    return {"x": X, "y": Y, "batch_size": 5}


def loader():
    return {"x": DataLoader(TensorDataset(X, Y), batch_size=5, shuffle=True)}


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
@pytest.mark.parametrize("data", [tensors, loader])
@pytest.mark.parametrize("make", [build, with_dropout])
@pytest.mark.parametrize("stop", [7, 10])
def test_a_resumed_run_equals_an_unbroken_one_and_spares_the_global_generator(
    make, data, stop, inference
):
    before = torch.get_rng_state()
    whole, first, second = (make(inference=inference) for _ in range(3))
    options = {"samples": 2, "schedule": lambda step: 0.9**step, **data()}
    expected = pb.fit(whole, steps=20, seed=3, **options)
    file = io.BytesIO()
    torch.save((pb.fit(first, steps=stop, seed=3, **options).state, first.state_dict()), file)
    file.seek(0)
    state, weights = torch.load(file, weights_only=True)
    second.load_state_dict(weights)
    rest = pb.fit(second, steps=20 - stop, state=state, **options)
    same(whole, second)
    assert torch.equal(rest.loss, expected.loss[stop:])
    whole.predict(X, seed=0).sample(3, seed=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_sampler_that_a_callback_paused_goes_on_as_one_and_spares_the_global_generator():
    before = torch.get_rng_state()
    whole, first, second = (build(fraction=None, inference="auto") for _ in range(3))
    expected = pb.fit(whole, X, Y, steps=20, seed=3)
    paused = pb.fit(first, X, Y, steps=20, seed=3, callback=lambda *_: True, callback_every=[7])
    assert paused.state["method"] == "sampling"
    second.load_state_dict(first.state_dict())
    rest = pb.fit(second, X, Y, steps=13, state=paused.state)
    same(whole, second)
    assert torch.equal(rest.loss, expected.loss[7:])
    assert torch.equal(torch.get_rng_state(), before)


def test_batches_cover_every_row_equally_and_carry_their_weights():
    seen = []

    def objective(model, x, y, *, weights, **options):
        assert_close(weights[0], y[:, 0].abs())
        seen.append(x)
        return model.loss_terms(x, y, **options)

    pb.fit(build(), X, Y, steps=22, batch_size=5, weights=Y[:, 0].abs(), objective=objective)
    assert torch.stack(seen).unique(return_counts=True)[1].tolist() == [5] * 22


def test_a_loader_over_a_subset_counts_only_the_subset():
    subset = DataLoader(TensorDataset(X, Y), batch_size=10, sampler=SubsetRandomSampler(range(10)))
    expected = pb.fit(build(fraction=0), X[:10], Y[:10], steps=3)
    assert_close(pb.fit(build(fraction=0), subset, steps=3).nll, expected.nll)


def test_a_loss_that_overflows_names_its_step_and_restores_the_model():
    model, expected = build(), build()
    pb.fit(expected, X, Y, steps=50, seed=0)
    with pytest.raises(FloatingPointError, match=r"not finite at step 121;.* before step 50"):
        pb.fit(model, X, Y, steps=300, seed=0, schedule=lambda step: 1e30 if step == 120 else 1)
    same(model, expected)


class NoWaiting(TorchDispatchMode):
    """Fails on what a CUDA graph cannot capture: reading a value, or a tensor off the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = [a for a in args if isinstance(a, torch.Tensor)]
        assert all(t.is_meta or t.ndim == 0 for t in given), f"{function} got a CPU tensor"
        self.calls.append((function, [t.shape for t in given]))
        return function(*args, **(kwargs or {}))  # reading a meta tensor raises


@pytest.mark.parametrize(
    "make",
    [
        build,
        with_dropout,
        lambda: build(kl="sampled", weight_decay=1.0, prior_center="start"),
        lambda: build(train_points=False, likelihood=pb.GaussianLikelihood(0.5)),
        lambda: build(prior=pb.ScaleMixturePrior(), likelihood=pb.StudentTLikelihood()),
        lambda: build(prior=torch.distributions.Laplace(0, 1), likelihood=pb.BernoulliLikelihood()),
        lambda: pb.PartialBayes(nn.Linear(1, 1, bias=False), fraction=1),
    ],
)
def test_a_step_stays_on_its_device_and_repeats_the_same_calls(make):
    optimizer = torch.optim.Adam((model := make().to("meta")).parameters())
    step = Step(model, pb.PartialBayes.loss_terms, optimizer, 0, dataset_size=100, samples=3)
    batch = (X.to("meta"), Y.to("meta"), torch.ones(len(step.model), 22, device="meta"))
    step(batch)
    traces = [NoWaiting(), NoWaiting()]
    for trace in traces:
        with trace:
            assert step(batch)["nll"].is_meta
    assert traces[0].calls == traces[1].calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:5]}, "y must have 22 rows"),
        ({"y": Y.expand(-1, 2)}, r"y must have shape \(22, 1\)"),
        ({"y": None}, "y must consist of tensors"),
        ({"y": Y / (X > -2)}, "y must be finite, but row 0"),
        ({"x": X.log()}, "x must be finite"),
        ({"x": X[:, 0]}, r"x must have shape \[N, 1\]"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"steps": 0}, "steps must be an integer"),
        ({"lr": float("nan")}, "lr must be"),
        ({"samples": 1.5}, "samples must be"),
        ({"batch_size": -1}, "batch_size must be"),
        ({"weights": torch.ones(2, 22)}, r"weights must have shape \(3, 22\)"),
        ({"weights": -torch.ones(22)}, "not negative"),
        ({"schedule": "linear"}, "'constant', 'cosine'"),
        ({"state": {}}, "History.state"),
        ({"objective": lambda *a, **k: torch.zeros(())}, "must return a dict"),
        (loader(), "leave out y"),
    ],
)
@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_bad_arguments_are_named_and_change_nothing(change, message, inference):
    model = build(inference=inference)
    with pytest.raises((ValueError, TypeError), match=message):
        pb.fit(model, **({"x": X, "y": Y} | change))
    same(model, build(inference=inference))
