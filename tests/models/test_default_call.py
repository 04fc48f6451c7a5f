"""What `PartialBayes` and `fit` infer when they are told nothing."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pbnn_core as pb
from pbnn_core import metrics
from pbnn_core.models import batches
from pbnn_core.models.inferring import calibration, held_out
from pbnn_core.models.likelihoods import SkewedLikelihood, with_member_axis
from pbnn_core.models.training import early_stopping, plan

#: Options of fit that lead a small problem to each method.
METHODS = {"sampling": {"steps": 600}, "held out": {"steps": 300, "batch_size": 64}}
each_method = pytest.mark.parametrize("method", METHODS)


def problem(rows, noise=0.3, seed=0):
    """Three inputs in odd units, one of them idle."""
    u = torch.randn(rows, 4, generator=torch.manual_seed(seed))
    x = u[:, :3] * torch.tensor([100, 0.001, 1]) + torch.tensor([2000, 0, -5])
    return x, (u[:, 0] + u[:, 1].mul(1.5).sin() + noise * u[:, 3])[:, None]


def fitted(x, y=None, method="sampling", outputs=1, model=(), network=None, **options):
    model = pb.PartialBayes(network or (lambda: pb.mlp(3, 12, outputs)), seed=0, **dict(model))
    pb.fit(model, x, y, seed=0, progress=False, **METHODS.get(method, {}) | options)
    return model


X, Y = problem(200)
NEW_X, NEW_Y = problem(1000, seed=1)
BEST = stats.norm(0, 0.3).entropy()


def assert_honest(model, x=NEW_X, y=NEW_Y, best=BEST, slack=0.25):
    pred = model.predict(x, seed=0)
    assert -metrics.log_likelihood(pred, y) < best + slack
    assert 0.82 < metrics.coverage(pred, y, 0.9) < 0.96


@each_method
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (-3e12, 1e12), (0, 1e-9)])
def test_data_in_their_own_units_get_honest_intervals(method, members, shift, scale):
    model = fitted(X, shift + scale * Y, method, model={"members": members})
    assert model.inferred["method"] == method
    assert_honest(model, y=shift + scale * NEW_Y, best=BEST + np.log(scale))
    assert model.likelihood.std.mean() / scale == pytest.approx(0.3, rel=0.35)
    error = model(NEW_X, 4).mean((0, 1)) - shift - scale * NEW_Y
    assert error.abs().mean() / scale < 0.4


@each_method
def test_pure_noise_is_not_learned_however_long_it_trains(method):
    y, new = torch.randn(2, 1000, 1, generator=torch.manual_seed(2))
    model = fitted(X[:100], y[:100], method, steps=1500)
    assert_honest(model, y=new, best=stats.norm.entropy(), slack=0.1)


@each_method
def test_the_band_widens_away_from_the_data(method):
    x = torch.linspace(-1, 1, 100)[:, None]
    y = (3 * x).sin() + 0.1 * torch.randn(100, 1, generator=torch.manual_seed(0))
    model = fitted(x, y, method, network=lambda: pb.mlp(1, 16, 16, 1))
    near, far = model.predict(torch.tensor([[0.0], [4.0]]), seed=0).epistemic_std
    assert far > 5 * near


@each_method
def test_prices_get_a_logarithmic_scale(method):
    model = fitted(X, 1e5 * Y.exp(), method)
    assert "logarithmic" in model.summary()
    assert_honest(model, y=1e5 * NEW_Y.exp(), best=BEST + np.log(1e5) + NEW_Y.mean().item())
    ratios = model(NEW_X, 4).mean((0, 1)) / (1e5 * NEW_Y.exp())
    assert ratios.median().item() == pytest.approx(1, abs=0.15)


def test_the_skewed_noise_agrees_with_scipy_and_with_its_own_draws():
    likelihood = with_member_axis(SkewedLikelihood(), 1).double().requires_grad_(False)
    output, y = torch.full((1, 1, 1, 1), 2.0).double(), torch.tensor([-1.0, 0, 3, 40]).double()
    ours, scale = likelihood.distribution(output), 0.5**0.5
    theirs = stats.johnsonsu(-np.arcsinh(2) / scale, 1 / scale)
    with torch.no_grad():
        np.testing.assert_allclose(ours.log_prob(y).flatten(), theirs.logpdf(y))
        np.testing.assert_allclose(ours.cdf(y).flatten(), theirs.cdf(y))
        np.testing.assert_allclose([ours.mean.item(), ours.variance.item()], theirs.stats())
    torch.manual_seed(0)
    assert stats.kstest(ours.sample((4000,)).flatten(), theirs.cdf).pvalue > 1e-3
    estimate = pb.Likelihood.fisher(likelihood, output.expand(1, 1, 20, 1)).mean()
    assert likelihood.fisher(output).item() == pytest.approx(estimate.item(), rel=0.05)


@each_method
def test_several_outputs_each_get_their_units_and_noise(method):
    other = problem(200, noise=0.9)[1]
    model = fitted(X, torch.cat([Y, -1000 * other], 1), method, outputs=2)
    assert_close(model.likelihood.std, torch.tensor([[0.3, 900]]), rtol=0.35, atol=0)


@each_method
@pytest.mark.parametrize(
    ("targets", "outputs", "kind"),
    [
        (lambda y: (y[:, 0] > -0.7).long() + (y[:, 0] > 0.7), 3, pb.CategoricalLikelihood),
        (lambda y: y > 0, 1, pb.BernoulliLikelihood),
    ],
)
def test_classes_are_recognised_and_calibrated(method, targets, outputs, kind):
    model = fitted(X, targets(Y), method, outputs)
    assert type(model.likelihood) is kind
    pred = model.predict(NEW_X, seed=0)
    assert metrics.accuracy(pred, targets(NEW_Y)) > 0.78
    assert metrics.calibration_error(pred, targets(NEW_Y)) < 0.07


def test_whole_numbers_for_one_output_are_not_classes():
    assert type(fitted(X, Y.round().long(), steps=5).likelihood) is pb.GaussianLikelihood


@each_method
@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (pb.GaussianLikelihood(300.0), 1),
        (pb.StudentTLikelihood(df=10), 1),
        (pb.HeteroscedasticLikelihood(), 2),
    ],
)
def test_a_given_likelihood_is_kept_and_gets_the_targets_units(method, likelihood, outputs):
    model = fitted(X, 1000 * Y + 5e4, method, outputs, {"likelihood": likelihood})
    assert type(model.likelihood) is type(likelihood)
    assert_honest(model, y=1000 * NEW_Y + 5e4, best=BEST + np.log(1000), slack=0.3)


@pytest.mark.parametrize("options", [{}, {"steps": 3}])
def test_with_a_prior_and_a_noise_a_linear_model_has_the_textbook_posterior(options):
    x, y = X.double()[:30], 50 * Y.double()[:30]
    given = {"prior": pb.GaussianPrior(20.0), "likelihood": pb.GaussianLikelihood(10.0)}
    model = fitted(x, y, None, network=nn.Linear(3, 1).double(), model=given, **options)
    features, new = (nn.functional.pad(each, (0, 1), value=1) for each in (x, NEW_X.double()))
    covariance = torch.linalg.inv(features.T @ features / 100 + torch.eye(4) / 400)
    pred = model.predict(NEW_X)
    assert_close(pred.mean, new @ covariance @ features.T @ y / 100, rtol=1e-6, atol=1e-6)
    assert_close(pred.epistemic_std[:, 0], ((new @ covariance) * new).sum(1).sqrt())


def test_the_sampler_finds_a_linear_models_posterior():
    x = torch.randn(40, 3, generator=torch.manual_seed(0)) @ torch.ones(3, 3).triu()
    given = {"prior": pb.GaussianPrior(0.5), "likelihood": pb.GaussianLikelihood(0.5)}
    network = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Identity())
    model = fitted(x, Y[:40], network=network, model=given, steps=4000)
    covariance = torch.linalg.inv(x.T @ x / 0.25 + torch.eye(3) / 0.25)
    mean, std = (each.flatten() for each in model.posterior()["0.weight"])
    assert model.inferred["method"] == "sampling"
    assert ((mean - covariance @ x.T @ Y[:40, 0] / 0.25).abs() < 0.25 * std).all()
    assert_close(std, covariance.diag().sqrt(), rtol=0.15, atol=0)


def test_what_is_given_is_respected():
    model = pb.PartialBayes(pb.mlp(3, 12, 1), fraction=0.2, prior=pb.GaussianPrior(0.7))
    before, counts = model.weight_layout.loc.detach().clone(), model.bayesian_counts
    assert len(pb.fit(model, X, Y, steps=237, lr=1e-9).loss) == 237
    assert (model.bayesian_counts, model.prior.std) == (counts, 0.7)
    assert_close(model.weight_layout.loc.detach(), before)


@pytest.mark.parametrize("inference", ["laplace", "mcmc"])
def test_the_named_families_infer_the_noise_and_the_prior(inference):
    with warnings.catch_warnings(action="error"):
        model = fitted(X[:150], 50 * Y[:150], None, model={"inference": inference})
    assert_honest(model, y=50 * NEW_Y, best=BEST + np.log(50), slack=0.35)


def test_condition_infers_a_linear_models_unbiased_noise():
    x = torch.randn(30, 9, generator=torch.manual_seed(0)).double()
    y, line = 10 * x.sum(1, keepdim=True) + Y[:30], nn.Linear(9, 1).double()
    features = nn.functional.pad(x, (0, 1), value=1)
    solution = torch.linalg.lstsq(features, y).solution
    line.load_state_dict({"weight": solution[:9].T, "bias": solution[9]})
    model = pb.PartialBayes(line)
    model.condition(x, y)
    expected = (features @ solution - y).norm() / (30 - 10) ** 0.5
    assert model.likelihood.std.item() == pytest.approx(expected.item(), rel=0.02)
    assert_close(model.predict(x).mean, line(x).detach())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"kl": "sampled"}, {}),
        ({"prior": pb.ScaleMixturePrior()}, {}),
        ({}, {"objective": pb.PartialBayes.loss_terms, "steps": 500}),
    ],
)
def test_a_variational_call_stays_mean_field_and_gets_its_noise(model, options):
    made = fitted(X, 100 * Y, None, model=model | {"members": 3}, **options)
    assert "mean-field" in made.summary()
    assert_honest(made, y=100 * NEW_Y, best=BEST + np.log(100), slack=0.4)


def test_size_chooses_the_method_once(monkeypatch):
    monkeypatch.setattr(plan, "SAMPLED_ROWS", 100)
    small, large = fitted(X[:100], Y[:100], steps=5), fitted(X, Y, steps=5)
    pb.fit(small, X, Y, steps=5), pb.fit(large, X[:50], Y[:50], steps=5)
    assert [each.inferred["method"] for each in (small, large)] == ["sampling", "held out"]


@each_method
def test_a_second_fit_in_other_units_is_right_too(method):
    model = fitted(X, Y, method)
    pb.fit(model, X, 1e4 * Y + 1e5, seed=0, **METHODS[method])
    assert_honest(model, y=1e4 * NEW_Y + 1e5, best=BEST + np.log(1e4))


def test_a_trained_network_is_not_rescaled_or_spoiled():
    x, new = ((each - X.mean(0)) / X.std(0) + 1 for each in (X, NEW_X))
    torch.manual_seed(0)
    network = pb.mlp(3, 12, 1)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        (network(x) - Y).square().mean().backward()
        optimizer.step()
    model = fitted(x, Y, None, network=network)
    assert "Standardised: nothing" in model.summary()
    assert_honest(model, x=new, slack=0.35)


class Positive(nn.Sequential):
    def forward(self, x):
        return super().forward(x).exp()


@pytest.mark.parametrize(
    ("network", "scaled"),
    [(Positive(nn.Linear(3, 1)), "inputs"), (nn.Linear(3, 1, bias=False), "inputs and targets")],
)
def test_units_leave_a_network_the_functions_that_it_had(network, scaled):
    model = fitted(X, Y.exp() + 3, network=network, steps=20)
    assert f"Standardised: {scaled}\n" in model.summary()
    at_zero = model(torch.zeros(1, 3), 5)
    assert (at_zero >= 0).all() if isinstance(network, Positive) else not at_zero.any()


@each_method
def test_a_member_knows_nothing_of_rows_that_it_gives_no_weight(method):
    weights = torch.stack([torch.arange(200) < 150, torch.ones(200, dtype=torch.bool)])
    spoiled = torch.where(weights[0, :, None], Y, 1e4 * Y)
    models = [fitted(X, y, method, model={"members": 2}, weights=weights) for y in (Y, spoiled)]
    clean, other = (model[0].predict(NEW_X, seed=0) for model in models)
    assert_close(other.mean, clean.mean, rtol=0, atol=0.05)
    assert_close(other.std, clean.std, rtol=0.05, atol=0)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*problem(1000, seed=2), strict=True)

    def __len__(self):
        return 1000


@pytest.mark.parametrize("fits_in_memory", [True, False])
@pytest.mark.parametrize("dataset", [TensorDataset(*problem(1000, seed=2)), Stream()])
def test_a_loader_does_as_well(dataset, fits_in_memory, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_NUMBERS", 10**6 * fits_in_memory)
    loader = DataLoader(dataset, 25, shuffle=isinstance(dataset, TensorDataset))
    model = fitted(loader, steps=600)
    assert model.inferred["method"] == ("sampling" if fits_in_memory else "held out")
    assert_honest(model)


@pytest.mark.parametrize("size", [1, 7, 64])
def test_no_batch_of_a_loader_holds_a_held_out_row(size):
    model, numbers = pb.PartialBayes(pb.mlp(3, 1)), torch.arange(200.0)
    loader = DataLoader(TensorDataset(X, numbers), size, shuffle=True)
    rest, held = batches.LoaderBatches(model, loader).split(25)
    held = {int(row) for _, y, _ in held for row in y}
    stream = rest.start_at(0, seed=0)
    seen = {int(row) for _ in range(400) for row in next(stream)[1]}
    assert len(held) == 25 and seen == set(range(200)) - held and rest.size == 175


def test_folds_follow_the_rows_and_keep_their_copies_together():
    x, y = problem(800)
    fold, order = held_out.folds(x, y, None, 8)[0], torch.randperm(800)
    assert fold.bincount().tolist() == [100] * 8
    assert_close(held_out.folds(x[order], y[order], None, 8)[0], fold[order])
    assert_close(held_out.folds(x.repeat(2, 1), y.repeat(2, 1), None, 8)[0], fold.repeat(2))
    assert (held_out.folds(x[:400], y[:400], None, 8)[0] == fold[:400]).float().mean() > 0.8


def test_a_large_data_set_holds_out_a_few_thousand_rows():
    assert (held_out.folds(*problem(100_000), None, 1)[0] == 0).sum() == pytest.approx(4000, abs=9)


@each_method
def test_a_callback_can_predict(method):
    errors = []

    def look(step, model):
        errors.append(metrics.rmse(model.predict(NEW_X, seed=0), NEW_Y))

    watched = fitted(X, Y, method, callback=look, callback_every=[1, 300])
    assert errors[1] < 0.5 < errors[0]
    assert_close(watched.state_dict(), fitted(X, Y, method).state_dict())


@each_method
@pytest.mark.parametrize("y", [1e5 * Y.exp(), Y[:, 0] > 0])
def test_all_that_was_inferred_is_saved(method, y):
    model, file = fitted(X, y, method, model={"members": 2}, steps=30), io.BytesIO()
    torch.save([model.state_dict(), model.bayesian_state_dict()], file)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state, load in zip(states, ("load_state_dict", "load_bayesian_state_dict"), strict=True):
        again = pb.PartialBayes(lambda: pb.mlp(3, 12, 1), members=2)
        getattr(again, load)(state)
        assert_close(again.predict(NEW_X, seed=0).std, model.predict(NEW_X, seed=0).std)
        assert again.inferred == model.inferred and again.prior.std == model.prior.std


@each_method
def test_the_exact_posterior_is_that_of_the_inferred_model(method):
    model = fitted(X, 1000 * Y, method)
    exact = pb.HMCReference(model, X, 1000 * Y, draws=30, warmup=30, step_size=1e-3, seed=0)
    assert metrics.rmse(exact.predict(NEW_X), 1000 * NEW_Y) < 400


@pytest.mark.parametrize("fitted_before", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "options", "error", "message"),
    [
        (X, Y[:50], {}, ValueError, "y must have 200 rows"),
        (X, Y.log(), {}, ValueError, "y must be finite"),
        (X, Y.double() + 1e9, {}, ValueError, "varies too little"),
        (X, 1e30 * Y, {}, FloatingPointError, "too large or too small"),
        (X, Y, {"lr": 1e30}, FloatingPointError, "lower lr"),
        (X, Y, {"weights": torch.zeros(200)}, ValueError, "above 0 in some row"),
        (X, Y, {"groups": [1] * 200}, ValueError, "at least two groups"),
        (X, Y, {"callback": lambda step, model: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(fitted_before, x, y, options, error, message):
    model = fitted(X, Y, steps=20) if fitted_before else pb.PartialBayes(pb.mlp(3, 12, 1))
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        pb.fit(model, x, y, steps=20, **options)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.summary() == before.summary()
    assert_close(model.predict(X, seed=0).std, before.predict(X, seed=0).std, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scores", "lengths"),
    [
        ([lambda t: np.log2(t) / 20, lambda t: np.log2(t) / 20 - 1], [800, 100]),
        ([lambda t: np.log2(t) / 1000, lambda t: -1], [100, 100]),
        ([lambda t: 1, lambda t: np.log2(t) / 5 - 0.8], [100, 800]),
    ],
    ids=["a slow gain goes on", "a negligible one stops", "a late starter may overtake"],
)
def test_a_run_stops_when_its_pace_promises_no_gain(scores, lengths, monkeypatch):
    """A run's held-out score is a given function of its steps."""
    seen, look = [0, 0], early_stopping.EarlyStopping._look

    def scripted(self, run, done):
        seen[number := self.runs.index(run)] = done
        score = torch.tensor([scores[number](done)], dtype=torch.float64)
        monkeypatch.setattr(calibration.Calibration, "score", lambda *_: score)
        look(self, run, done)

    monkeypatch.setattr(early_stopping.EarlyStopping, "_look", scripted)
    fitted(X, Y, "held out", model={"members": 1}, steps=800, stop_early=True)
    assert seen == lengths
