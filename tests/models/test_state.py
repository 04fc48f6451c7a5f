from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb

FORMATS = Path(__file__).parents[1] / "formats"


def build(width=3, members=2, **options):
    def network():
        return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))

    return pb.PartialBayes(network, fraction=0.4, members=members, **options)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_a_state_dict_of_version_1_opens_whole_and_resumes(inference):
    saved = torch.load(FORMATS / "partial_bayes_v1.pt", weights_only=True)
    model = build(prior_center="start", inference=inference)
    model.load_state_dict(saved["model"])
    for key, value in saved["model"].items():
        assert_close(model.state_dict()[key], value)
    assert_close(model.predict(saved["x"], use_means=True).std, saved["std"])
    assert (
        pb.fit(model, saved["x"], saved["x"][:, 0], steps=2, state=saved["fit"]).state["step"] == 7
    )


#: What was inferred: the network's outputs, the targets, and the options of fit that led to it.
X = torch.linspace(-3, 5, 48).view(24, 2).sin() * torch.tensor([1, 20])
INFERRED = {
    "sampled": (1, 100 + 10 * X[:, 0], {}),
    "held_out": (1, 100 + 10 * X[:, 0], {"lr": 0.03}),
    "skewed": (1, (4 * X[:, 0]).exp(), {"lr": 0.03}),
    "classes": (3, (1.5 * X[:, 0] + 1.5).long(), {"lr": 0.03}),
}


def default(case, seed=None):
    return pb.PartialBayes(lambda: pb.mlp(2, 2, INFERRED[case][0]), members=2, seed=seed)


def predictions(model):
    pred = model.predict(X, seed=0)
    return pred.mean, pred.std


@pytest.mark.parametrize("case", INFERRED)
def test_a_state_dict_of_version_3_opens_whole_and_resumes(case):
    saved = torch.load(FORMATS / f"partial_bayes_{case}_v3.pt", weights_only=True)
    assert (saved["model"]["format_version"], saved["fit"]["version"]) == (3, 2)
    model, (_, y, options) = default(case), INFERRED[case]
    model.load_state_dict(saved["model"])
    assert_close(model.state_dict(), saved["model"])
    assert_close(predictions(model), saved["predictions"], rtol=1e-4, atol=1e-5)
    history = pb.fit(model, X, y, steps=2, state=saved["fit"], **options)
    assert history.state["step"] == saved["fit"]["step"] + 2


@pytest.mark.parametrize("case", INFERRED)
def test_a_bayesian_part_of_version_2_opens(case):
    saved = torch.load(FORMATS / "bayesian_part_v2.pt", weights_only=True)[case]
    assert saved["part"]["bayesian_format_version"] == 2
    model = default(case)
    model.load_bayesian_state_dict(saved["part"])
    assert_close(predictions(model), saved["predictions"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
@pytest.mark.parametrize("train_points", [True, False])
def test_a_round_trip_is_exact_inside_another_module(train_points, inference):
    options = {"train_points": train_points, "prior_center": "start", "inference": inference}
    model, other = build(**options), build(**options)
    x = torch.randn(8, 2)
    pb.fit(model, x, x[:, 0], steps=10)
    nn.ModuleDict({"inner": other}).load_state_dict(nn.ModuleDict({"inner": model}).state_dict())
    assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(other.predict(x, seed=0).std, model.predict(x, seed=0).std)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: nn.Linear(2, 1).state_dict(), "not the state of a PartialBayes"),
        (lambda: build(width=4).state_dict(), r"mean.0.weight must have shape \(2, 3, 2\)"),
        (lambda: build(members=3).state_dict(), "members first"),
        (lambda: build(prior_center="start").state_dict(), "Unexpected key.*center"),
        (
            lambda: build(likelihood=pb.GaussianLikelihood(1)).state_dict(),
            "Missing key.*likelihood",
        ),
        (lambda: build().state_dict() | {"format_version": torch.tensor(99)}, "upgrade"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    model = build(seed=0)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state())
    assert_close(model.state_dict(), build(seed=0).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("prefix", ["", "inner."])
def test_without_strict_what_fits_is_loaded_and_the_rest_is_listed(prefix):
    model, source = build(seed=0), build(seed=1).state_dict()
    given = {key: source[key] for key in ("mean.0.bias", "buffer.1.running_var")}
    expected = build(seed=0).state_dict() | given
    holder = nn.ModuleDict({"inner": model}) if prefix else model
    state = {prefix + key: value for key, value in (given | {"mean.other": torch.ones(1)}).items()}
    result = holder.load_state_dict(state, strict=False)
    assert sorted(result.missing_keys) == sorted(prefix + key for key in source.keys() - given)
    assert result.unexpected_keys == [f"{prefix}mean.other"]
    assert_close(model.state_dict(), expected, atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="Missing key|not the state"):
        holder.load_state_dict(state)


def test_other_masks_are_not_loaded_under_an_old_covariance():
    model = build(inference="laplace", seed=0)
    with pytest.raises(RuntimeError, match="other masks"):
        model.load_state_dict(build(seed=1).state_dict(), strict=False)
