"""The fast routes to a Jacobian, against the one that serves any network."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core.models._batched import jacobian, taps
from pbnn_core.models.posteriors import curvature

#: Each is drawn as ``[members or 1, size]``.
UNITS = {
    "none": {},
    "standard": {"input_centre": 3, "input_scale": 3, "centre": 2, "unit": 2},
    "skewed": {"centre": 2, "unit": 2, "bend": 2, "ceiling": 2},
    "std": {"centre": 2, "unit": 2, "is_std": 2},
}


def own_directions(output):
    return [output.sin(), torch.tensor([1.0, -2.0]).to(output), output.flip(-1)]


@pytest.mark.parametrize("directions", [jacobian.each_output, own_directions])
@pytest.mark.parametrize("units", UNITS)
@given(
    hidden=st.lists(st.integers(1, 4), max_size=2),
    activation=st.sampled_from(["gelu", "rbf", "tanh"]),
    fractions=st.sampled_from([[1], [0.4, 0, 1], [0.5, 0.5]]),
    train_points=st.booleans(),
    per_member=st.booleans(),
    shares_units=st.booleans(),
)
def test_both_routes_agree(
    units, directions, hidden, activation, fractions, train_points, per_member, shares_units
):
    torch.manual_seed(0)
    model = pb.PartialBayes(
        lambda: pb.mlp(3, *hidden, 2, activation=activation),
        fraction=fractions,
        train_points=train_points,
        seed=0,
    ).double()
    rows = 1 if shares_units else model.members
    values = {name: 0.5 + torch.rand(rows, size) for name, size in UNITS[units].items()}
    if "ceiling" in values:
        values["ceiling"] += 2  # which only some outputs reach
    if "is_std" in values:
        values["is_std"] = torch.tensor([[0.0, 1.0]])
    model.weight_layout.set_units(values)
    routes = jacobian.Jacobian(model.batched_network, model.weight_layout)
    x = torch.randn(5, model.members if per_member else 1, 3).double()
    assert routes._is_plain(x[:, 0])
    expected = routes._apart(x, directions)
    assert expected[1].any()
    assert_close(routes._by_layer(x, directions), expected)
    if all(model.bayesian_counts):
        assert_close(routes._by_taps(x, directions), expected)


@given(
    axes=st.integers(1, 3),
    kernel=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    how=st.sampled_from([{"stride": 2}, {"padding": "same"}, {"padding": "valid"}, {"padding": 2}]),
    mode=st.sampled_from(["zeros", "reflect", "circular"]),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_taps_give_the_gradients_of_any_convolution(axes, kernel, dilation, groups, how, mode):
    kind = getattr(torch.nn, f"Conv{axes}d")
    layer = kind(2, 4, kernel, dilation=dilation, groups=groups, padding_mode=mode, **how)
    network = torch.nn.Sequential(layer, torch.nn.ReLU(inplace=True), torch.nn.LazyLinear(1))
    network.append(torch.nn.Flatten()).double()(x := torch.randn(3, 2, *[6, 5, 7][:axes]).double())
    model = pb.PartialBayes(network, fraction=0.7, members=2, seed=0)
    routes = jacobian.Jacobian(model.batched_network, model.weight_layout)
    assert routes._takes_taps(x)
    given = x[:, None], lambda output: [output.cos()]
    assert_close(routes._by_taps(*given), routes._apart(*given))


class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.reused, self.turned = (torch.nn.Linear(3, 3) for _ in range(3))
        self.norm = torch.nn.LayerNorm(3)

    def forward(self, x):  # three rows of three tokens, so that no shape gives an axis away
        x = self.reused(self.twice(self.twice(x).tanh())) @ self.reused.weight
        return self.norm(self.turned(x.transpose(0, 1)).transpose(0, 1)).sin().mean(1)


def test_taps_are_kept_from_weights_that_they_would_get_wrong():
    model = pb.PartialBayes(Awkward, seed=0)
    parts = model.batched_network, model.weight_layout, torch.randn(3, 3, 3)
    assert taps.usable(*parts, model.eligible)[0] == ["twice.weight", "twice.bias", "reused.bias"]


def test_the_posterior_and_its_variances_are_those_of_the_general_route(float64, monkeypatch):
    def results():
        model = pb.PartialBayes(
            lambda: pb.mlp(3, 5, 4, 2),
            fraction=[0.3, 0.6],
            inference="laplace",
            likelihood=pb.GaussianLikelihood(0.5),
            prior=pb.GaussianPrior(2.0),
            seed=0,
        )
        model.condition(x, x[:, :2], weights=weights)
        covariances = [root @ root.T for root in model.weight_posterior.roots()]
        return covariances, [model[m].predict(3 * x[:9]).epistemic_std for m in range(2)]

    x, weights = torch.randn(600, 3), torch.rand(2, 600)
    with monkeypatch.context() as patch:
        patch.setattr(jacobian.Jacobian, "_apart", None)
        fast = results()
    monkeypatch.setattr(jacobian.Jacobian, "_is_plain", lambda *_: False)
    monkeypatch.setattr(jacobian.Jacobian, "_takes_taps", lambda *_: False)
    assert_close(fast, results())


def test_a_classifiers_random_direction_has_the_fisher_information():
    probs = torch.tensor([0.1, 0.2, 0.7])
    logits = probs.log().expand(20_000, 3)
    (direction,) = curvature.random_direction(logits, torch.manual_seed(0))
    expected = probs.diag() - probs.outer(probs)
    assert_close(direction.T @ direction / 20_000, expected, atol=0.005, rtol=0)
