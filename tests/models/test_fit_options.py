"""A data set for each member, and callbacks."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import _checkpoint
from tests.models.plain import by_autograd

pytestmark = pytest.mark.usefixtures("float64")


class Recurrent(nn.Module):  # vmap cannot batch it
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def forward(self, a, b):
        return self.layers(a * b)


class Doubled(pb.GaussianLikelihood):  # it knows of one set of targets only
    def log_prob(self, output, y):
        assert y.ndim == 2
        return super().log_prob(output, 2 * y)


def tanh():
    return pb.mlp(3, 4, 2, activation="tanh")


CASES = {
    "hand-differentiated": (tanh, {}),
    "stacked": (lambda: pb.mlp(3, 4, 2), {}),
    "vmap": (Named, {}),
    "loop": (Recurrent, {}),
    "classes": (tanh, {"likelihood": pb.CategoricalLikelihood()}),
    "own log_prob": (tanh, {"likelihood": Doubled()}),
}


#: One search sets these for all members, and stops when it is near enough.
CALIBRATED = {"likelihood.log_scale", "units.unit"}


def learned(model):
    """Without the record of the training, which is one for all members."""
    return {key: tensor for key, tensor in model.state_dict().items() if key != "inferred"}


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("case", CASES)
def test_members_with_their_own_data_train_as_they_would_alone(case, batch_size, inference):
    def inputs(x):
        return {"a": x, "b": x.cos()} if case == "vmap" else x

    network, options = CASES[case]
    model = pb.PartialBayes(network, fraction=0, members=3, inference=inference, **options)
    alone = [model[member] for member in range(3)]
    x, weights = torch.randn(3, 10, 3), torch.rand(3, 10)
    y = torch.randint(2, (3, 10)) if case == "classes" else torch.randn(3, 10, 2)
    how = {"steps": 6, "samples": 2, "batch_size": batch_size, "seed": 0}
    together = pb.fit(model, inputs(x), y, weights=weights, per_member=True, **how)
    for m, single in enumerate(alone):
        history = pb.fit(single, inputs(x[m]), y[m], weights=weights[m], **how)
        assert_close(together.loss[:, m], history.loss[:, 0])
        ours, theirs = learned(model[m]), learned(single)
        for key in ours.keys() & CALIBRATED if inference == "auto" else ():
            assert_close(ours.pop(key), theirs.pop(key), atol=0.02, rtol=0)
        assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("members", [1, 5])
def test_the_fast_path_with_own_data_equals_autograd(members, monkeypatch):
    monkeypatch.setattr("pbnn_core.models._fused_mlp._BLOCK", 130)  # several blocks
    fast = pb.PartialBayes(
        tanh, fraction=0.4, members=members, inference="mean_field", initial_std=0.3
    )
    plain, x, y = copy.deepcopy(fast), torch.randn(members, 10, 3), torch.randn(members, 10, 2)
    how = {"steps": 5, "samples": 4, "per_member": True, "seed": 0}
    expected = pb.fit(plain, x, y, objective=by_autograd, **how)
    assert_close(pb.fit(fast, x, y, **how).terms, expected.terms)
    assert_close(fast.state_dict(), plain.state_dict())


def test_rows_with_no_weight_pad_a_shorter_data_set():
    model = pb.PartialBayes(tanh, fraction=0, members=2, inference="mean_field")
    short, x, y = model[1], torch.randn(2, 10, 3), torch.randn(2, 10, 2)
    weights = torch.arange(10) < torch.tensor([[10], [6]])
    padded = pb.fit(model, x, y, weights=weights, per_member=True, steps=5)
    assert_close(padded.loss[:, 1:], pb.fit(short, x[1, :6], y[1, :6], steps=5).loss)


@pytest.mark.parametrize("lr", [None, 0.01], ids=["sampling", "held out"])
def test_what_is_in_rows_with_no_weight_changes_nothing_that_is_inferred(lr):
    def results(shift):
        model, moved = pb.PartialBayes(tanh, members=2, seed=0), shift * ~weights[..., None]
        how = {"weights": weights, "per_member": True, "steps": 5, "lr": lr, "seed": 0}
        history = pb.fit(model, x + moved, y + moved, **how)
        return history.terms, model.predict(x[0], seed=0).std

    x, y = torch.randn(2, 10, 3), torch.randn(2, 10, 2)
    weights = torch.arange(10) < torch.tensor([[10], [6]])
    assert_close(results(5), results(0))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.ones(10, 3), torch.ones(10, 2), r"x must have shape \[2, N, ...\]"),
        (torch.ones(2, 10, 3), torch.ones(10, 2), r"y must have shape \[2, N, ...\]"),
        (torch.ones(2, 10, 3), torch.ones(2, 9, 2), r"10 rows, as x has; got \(2, 9, 2\)"),
        (torch.ones(2, 1, 3), torch.tensor([[[0, 0]], [[0, torch.nan]]]), "y must be finite"),
        (torch.utils.data.DataLoader([1]), None, "leave out .* per_member"),
    ],
)
def test_data_that_are_not_per_member_are_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        pb.fit(pb.PartialBayes(tanh, members=2), x, y, per_member=True)


def trained(**options):
    model = pb.PartialBayes(
        lambda: nn.Sequential(tanh(), nn.Dropout(0.2)), fraction=0.3, inference="mean_field", seed=0
    )
    x = torch.linspace(-1, 1, 30).view(10, 3)
    options = {"steps": 130, "batch_size": 4, "seed": 0} | options
    return model, pb.fit(model, x, x[:, :2], **options)


@pytest.mark.parametrize(("every", "steps"), [(60, [60, 120, 130]), ([70, 3, 3, 999], [3, 70])])
def test_a_callback_sees_the_model_at_its_steps_and_changes_nothing(every, steps):
    seen = {}

    def look(step, model):
        seen[step] = copy.deepcopy(model.eval().state_dict())
        model.predict(torch.randn(1, 3))

    assert_close(trained(callback=look, callback_every=every)[1].terms, trained()[1].terms)
    assert list(seen) == steps
    assert_close(seen[steps[0]], trained(steps=steps[0])[0].state_dict())


@pytest.mark.parametrize(("method", "lr"), [("sampling", None), ("held out", 0.01)])
def test_a_callback_can_predict_and_changes_nothing_that_is_inferred(method, lr):
    def results(**options):
        model = pb.PartialBayes(tanh, seed=0)
        history = pb.fit(model, x, x[:, :2], steps=25, lr=lr, seed=0, **options)
        assert history.state["method"] == method
        return history.terms, model.state_dict()

    def look(step, model):
        seen[step] = model.eval().predict(torch.randn(1, 3)).std

    x, seen = torch.randn(20, 3), {}
    assert_close(results(callback=look, callback_every=12), results())
    assert list(seen) == [12, 24, 25] and all((std > 0).all() for std in seen.values())


def test_a_true_result_stops_a_fit_that_can_then_go_on():
    model, history = trained(callback=lambda step, model: step >= 60, callback_every=30)
    assert len(history.loss) == history.state["step"] == 60
    x, steps = torch.linspace(-1, 1, 30).view(10, 3), []
    options = {"callback": lambda step, model: steps.append(step), "callback_every": 50}
    pb.fit(model, x, x[:, :2], steps=70, batch_size=4, state=history.state, **options)
    assert_close(model.state_dict(), trained()[0].state_dict())
    assert steps == [100, 130]


def test_a_sweep_never_resumes_past_calls_of_a_callback(tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "SECONDS", 0)
    with _checkpoint.kept_in(tmp_path), pytest.raises(ZeroDivisionError):
        trained(callback=lambda step, model: 0 / (step - 120), callback_every=60)
    with _checkpoint.kept_in(tmp_path):
        assert len(trained(callback=lambda step, model: True, callback_every=60)[1].loss) == 60


@pytest.mark.parametrize("bad", [{"callback": 3}, {"callback_every": 0}, {"callback_every": [0.5]}])
def test_a_bad_callback_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="callback"):
        trained(**{"callback": print} | bad)


def test_a_cosine_that_a_callback_paused_goes_on_as_one():
    model, history = trained(schedule="cosine", callback=lambda *_: True, callback_every=[60])
    x = torch.linspace(-1, 1, 30).view(10, 3)
    pb.fit(model, x, x[:, :2], steps=70, batch_size=4, schedule="cosine", state=history.state)
    assert_close(model.state_dict(), trained(schedule="cosine")[0].state_dict())
