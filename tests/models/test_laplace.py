"""The Laplace posterior against closed forms, and against a plain dense Jacobian."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Laplace, MultivariateNormal, Normal, Poisson
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from pbnn_core.models._batched import jacobian
from pbnn_core.models.inferring import importance
from pbnn_core.models.posteriors import laplace
from tests.models.plain import by_autograd

NOISE, PRIOR = 0.5, 0.8


def build(network, **options):
    usual = {"likelihood": pb.GaussianLikelihood(NOISE), "prior": pb.GaussianPrior(PRIOR)}
    return pb.PartialBayes(network, inference="laplace", **usual | {"seed": 0} | options)


def masks(model):
    parts = [t.flatten(1) for key, t in model.state_dict().items() if key.startswith("mask.")]
    return torch.cat(parts, 1)


def covariance(model, member=0):
    root = model.weight_posterior.roots()[member]
    return root @ root.T


def dense_jacobian(network, x):
    """``[N, C, P]``, one backward pass for each row and output."""
    parameters = list(network.parameters())
    rows = [
        torch.cat([g.flatten() for g in torch.autograd.grad(out, parameters, retain_graph=True)])
        for out in network(x).flatten()
    ]
    return torch.stack(rows).view(len(x), -1, len(rows[0]))


def test_a_linear_model_is_trained_to_its_exact_posterior(float64):
    x, new = torch.randn(30, 3) + 1, torch.randn(5, 3)
    y = x.sum(1) + NOISE * torch.randn(30)
    model = build(nn.Linear(3, 1), fraction=1)
    history = pb.fit(model, x, y, steps=600, lr=0.1, schedule="cosine")
    design, at = (torch.cat([part, torch.ones(len(part), 1)], 1) for part in (x, new))
    exact = torch.linalg.inv(design.T @ design / NOISE**2 + torch.eye(4) / PRIOR**2)
    mean, function_covariance = at @ exact @ design.T @ y / NOISE**2, at @ exact @ at.T
    target = Normal(mean, (function_covariance.diag() + NOISE**2).sqrt())
    pred, close = model.predict(new, samples=1), {"atol": 1e-4, "rtol": 0}
    assert list(history.terms) == ["nll", "prior"]
    assert_close(covariance(model), exact)
    assert_close(pred.epistemic_std[:, 0], function_covariance.diag().sqrt())
    assert_close((pred.mean[:, 0], pred.std[:, 0]), (target.mean, target.stddev), **close)
    assert_close(pred.log_prob(y[:5]), target.log_prob(y[:5]), atol=1e-3, rtol=1e-4)
    assert_close(pred.interval(0.9)[1][:, 0], target.icdf(torch.tensor(0.95)), **close)
    draws = model.predict(new, 4000).sample(4000, noise=False), model(new, 4000)[:, 0]
    for each in draws:
        assert_close(
            each[..., 0].T.cov(),
            function_covariance,
            atol=0.1 * function_covariance.max().item(),
            rtol=0,
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def convolutional():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 2))


NETWORKS = {
    "mlp": (lambda: pb.mlp(3, 4, 2, activation="rbf"), (3,)),
    "cnn": (convolutional, (1, 4, 4)),
    "lstm": (Recurrent, (4, 2)),
}


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_agrees_with_a_dense_jacobian(name, classes, float64, monkeypatch):
    monkeypatch.setitem(jacobian._NUMBERS, "cpu", 500)  # several chunks
    network, x = NETWORKS[name][0](), torch.randn(7, *NETWORKS[name][1])
    y, weights = torch.randint(2, (7,)) if classes else torch.randn(7, 2), torch.rand(3, 7)
    options = {"likelihood": pb.CategoricalLikelihood()} if classes else {}
    model = build(network, fraction=[0.3, 0, 0.6], **options)
    model.condition(x, y, weights=weights, batch_size=4)
    J, output = dense_jacobian(network.eval(), x), network(x).detach()
    p = output.softmax(1)
    fisher = p.diag_embed() - p[:, :, None] * p[:, None] if classes else torch.eye(2) / NOISE**2
    for member in (0, 2):
        mask = masks(model)[member]
        subset, variance = J[..., mask], PRIOR**2 * len(mask) / mask.sum()
        curvature = (weights[member, :, None, None] * subset.mT @ fisher @ subset).sum(0)
        exact = torch.linalg.inv(curvature + torch.eye(len(curvature)) / variance)
        assert_close(covariance(model, member), exact)
    drawn = model.draw_weights(5, generator=torch.Generator().manual_seed(0))[:, 2]
    change = (drawn - model.draw_weights(use_means=True)[:, 2]).detach()
    linear = model(x, 5, generator=torch.Generator().manual_seed(0))[:, 2]
    assert_close(linear, output + torch.einsum("ncp,sp->snc", J, change))
    if not classes:
        joint = MultivariateNormal(output, subset @ exact @ subset.mT + NOISE**2 * torch.eye(2))
        assert_close(model[2].predict(x, chunk_size=3).log_prob(y), joint.log_prob(y))


class Counts(pb.Likelihood):
    def distribution(self, output):
        return Poisson(output.exp(), validate_args=False)


@pytest.mark.parametrize(
    "likelihood",
    [
        pb.GaussianLikelihood(outputs=2),
        pb.StudentTLikelihood(0.7),
        pb.HeteroscedasticLikelihood(),
        pb.BernoulliLikelihood(),
        pb.CategoricalLikelihood(),
        pb.PoissonLikelihood(),
        pb.NegativeBinomialLikelihood(0.5),
        Counts(),
    ],
)
def test_the_fisher_information_is_the_covariance_of_the_score(likelihood, float64):
    output = torch.tensor([0.3, -0.4]).expand(1, 1, 100_000, 2).clone().requires_grad_()
    y = likelihood.distribution(output).sample()[0, 0]
    (score,) = torch.autograd.grad(likelihood.log_prob(output, y).sum(), output)
    assert_close(
        likelihood.fisher(output[:, :, :1])[0, 0, 0], score[0, 0].T.cov(), atol=0.02, rtol=0.03
    )


def test_batches_a_loader_and_own_data_give_the_same_posterior(float64):
    x, y = torch.randn(2, 9, 3), torch.randn(2, 9, 2)
    model = build(NETWORKS["mlp"][0], fraction=0.5, members=2)
    model.condition(x, y, per_member=True, batch_size=2)
    for m in range(2):
        for data in ((x[m], y[m]), [DataLoader(TensorDataset(x[m], y[m]), 4, shuffle=True)]):
            (alone := model[m]).condition(*data)
            assert_close(covariance(alone), covariance(model, m))


@pytest.mark.parametrize("select", ["random", "importance"])
def test_a_rescaled_subset_is_unbiased_for_the_whole_tangent_kernel(select, float64):
    network, x = pb.mlp(1, 4, 1, weight_std=1.0), torch.tensor([[-2.0], [0.5], [1.0]])
    model = build(
        network, fraction=0.3, members=1500, select=select, likelihood=pb.GaussianLikelihood(1e6)
    )
    model.condition(x, x, seed=0)  # with so much noise, the posterior is the prior
    J = dense_jacobian(network, x)[:, 0]
    assert set(masks(model).sum(1).tolist()) == {4}
    assert_close(
        model.predict(x).epistemic_std[:, 0] ** 2, PRIOR**2 * (J * J).sum(1), atol=0, rtol=0.06
    )
    chosen = torch.stack([masks(model).double().mean(0), J.norm(dim=0)])
    assert (torch.corrcoef(chosen)[0, 1] > 0.97) == (select == "importance")


@pytest.mark.parametrize("rescale", [True, False])
def test_subsets_underestimate_the_variance(rescale, float64):
    network, x, new = nn.Linear(6, 1, bias=False), torch.randn(4, 6), torch.randn(20, 6)
    subsets = [[i in subset for i in range(6)] for subset in itertools.combinations(range(6), 3)]
    select = {"weight": torch.tensor(subsets)[:, None]}
    parts = build(network, select=select, members=len(subsets), rescale_prior=rescale)
    whole = build(network, fraction=1)
    for model in (parts, whole):
        model.condition(x, torch.zeros(4))
    each = torch.stack([parts[i].predict(new).epistemic_std for i in range(len(subsets))]) ** 2
    bound = whole.predict(new).epistemic_std ** 2
    assert (each.mean(0) < bound).all() and (each < bound).all() != rescale


@given(st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=8), st.data())
def test_inclusion_probabilities_are_those_of_the_samples(shares, data):
    count, shares = (
        data.draw(st.integers(0, len(shares))),
        torch.tensor(shares, dtype=torch.float64),
    )
    chances, generator = (
        importance.inclusion_probabilities(shares, count),
        torch.Generator().manual_seed(0),
    )
    drawn = torch.stack(
        [importance.systematic_sample(chances, count, generator) for _ in range(400)]
    )
    assert (drawn.sum(1) == count).all() and abs(chances.sum() - count) < 1e-9
    assert_close(drawn.double().mean(0), chances, atol=0.1, rtol=0)
    ratios = (chances / shares)[chances < 1 - 1e-9]
    assert_close(ratios, ratios.flip(0))


@pytest.mark.parametrize(
    ("options", "rescaled"),
    [
        ({"fraction": 0.5}, True),
        ({"fraction": 0.5, "rescale_prior": False}, False),
        ({"select": "last_layer"}, False),
        ({"select": "magnitude", "fraction": 0.5, "train_points": False}, False),
        ({"select": "biases", "rescale_prior": True, "train_points": False}, True),
        (
            {
                "select": "importance",
                "fraction": 0.5,
                "rescale_prior": False,
                "train_points": False,
            },
            False,
        ),
        (
            {"select": pb.LearnedMask(torch.ones(9, 1), torch.ones(9), steps=2), "fraction": 0.5},
            False,
        ),
    ],
)
def test_only_a_random_rule_rescales_unless_asked(options, rescaled):
    model = build(pb.mlp(1, 3, 1), likelihood=pb.GaussianLikelihood(1e4), **options)
    pb.fit(model, torch.ones(2, 1), torch.ones(2), steps=2)
    stds = torch.cat([std.flatten() for _, std in model.posterior().values()])
    stds = stds[stds > 0]
    assert_close(stds, torch.full_like(stds, PRIOR * (10 / len(stds)) ** (rescaled / 2)))


def test_the_tuned_prior_maximises_a_linear_models_marginal_likelihood(float64):
    x = torch.randn(12, 8)
    y = x @ (2 * torch.randn(8)) + NOISE * torch.randn(12)
    stds = torch.logspace(-1, 1, 2000)
    covariances = stds[:, None, None] ** 2 * (x @ x.T) + NOISE**2 * torch.eye(12)
    best = stds[MultivariateNormal(torch.zeros(12), covariances).log_prob(y).argmax()]
    network = nn.Linear(8, 1, bias=False)
    network.weight.data[0] = torch.linalg.solve(
        x.T @ x + NOISE**2 / best**2 * torch.eye(8), x.T @ y
    )
    model = build(network, fraction=1)
    assert_close(model.condition(x, y, tune_prior=True)["prior_std"][0], best, atol=0, rtol=0.003)
    exact = torch.linalg.inv(x.T @ x / NOISE**2 + torch.eye(8) / best**2)
    assert_close(covariance(model), exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 3.0, "prior_center": "start"}])
def test_training_puts_a_prior_on_every_weight_on_both_paths(options, float64):
    fast, x = build(NETWORKS["mlp"][0], fraction=0.4, members=2, **options), torch.randn(5, 3)
    plain = copy.deepcopy(fast)
    history = pb.fit(fast, x, x[:, :2], steps=4, samples=3)
    assert_close(
        history.terms,
        pb.fit(plain, x, x[:, :2], steps=4, objective=by_autograd).terms,
    )
    assert_close(fast.state_dict(), plain.state_dict())
    means, terms = fast.draw_weights(use_means=True), fast.loss_terms(x, x[:, :2], dataset_size=5)
    if options:
        means = (means - fast.weight_layout.center)[0]
        assert_close(terms["decay"], 1.5 * (means * ~masks(fast)).square().sum(1))
    log_prior = Normal(0.0, PRIOR).log_prob(means) * (masks(fast) if options else 1)
    assert_close(terms["prior"], -log_prior.sum(-1).flatten())


def test_a_subset_that_is_too_large_is_refused_with_one_that_fits(monkeypatch):
    monkeypatch.setattr(laplace, "_memory", lambda device: 2 * 10**9)
    network = nn.Linear(300, 100)
    with pytest.raises(
        MemoryError, match=r"30,100 Bayesian weights in 2 members need 50.7 GB"
    ) as caught:
        build(network, fraction=1, members=2)
    fraction = float(str(caught.value).rpartition("=")[2])
    build(network, fraction=fraction, members=2)
    with pytest.raises(MemoryError):
        build(network, fraction=1.1 * fraction, members=2)


def test_a_huge_curvature_still_gives_a_posterior():
    x = torch.ones(50, 6) * torch.rand(6) * 1e7
    model = build(nn.Linear(6, 1), fraction=1, likelihood=pb.GaussianLikelihood(1e-4))
    model.condition(x, torch.zeros(50))
    assert 0 < model.posterior()["weight"][1].min() <= model.posterior()["weight"][1].max() <= PRIOR


def test_prediction_works_in_inference_mode_and_outlives_training():
    model, x = build(convolutional, fraction=0.3, members=2), torch.randn(4, 1, 4, 4)
    pb.fit(model, x, torch.zeros(4, 2), steps=2)
    with torch.inference_mode():
        now, later = model.predict(x, seed=0), model.predict(x, seed=0)
        expected = now.std, now.sample(3, seed=0)
    pb.fit(model, x, torch.ones(4, 2), steps=20)
    assert_close((later.std, later.sample(3, seed=0)), expected)


class Unsampled(Laplace):
    def rsample(self, sample_shape=()):
        raise NotImplementedError


class Kinked(pb.Likelihood):
    def distribution(self, output):
        return Unsampled(output, 1.0)


def test_what_cannot_work_is_refused_before_any_training():
    def mean_field(**options):
        return pb.PartialBayes(line, fraction=1, inference="mean_field", **options)

    line, x = nn.Linear(1, 1), torch.ones(4, 1)
    dropping = DataLoader(TensorDataset(x, x), 3, drop_last=True)
    for attempt, message in [
        (lambda: build(line, fraction=1, prior=pb.ScaleMixturePrior()), "needs a GaussianPrior"),
        (lambda: build(line, fraction=1, kl="sampled"), "have no KL"),
        (lambda: mean_field(rescale_prior=True), "rescale_prior needs"),
        (lambda: mean_field(select="importance"), "'importance' needs"),
        (lambda: mean_field().condition(x, x), "condition needs"),
        (lambda: build(line, fraction=1).predict(x), "no posterior yet"),
        (lambda: build(line, fraction=1).condition(x, x, draws=3), "no option draws"),
        (lambda: pb.fit(build(line, fraction=1), dropping, steps=10**9), "drop_last"),
        (lambda: pb.fit(build(line, fraction=1, likelihood=Kinked()), x, x, steps=10**9), "Fisher"),
    ]:
        with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
            attempt()


@pytest.mark.parametrize("last", [torch.nn.Identity(), torch.nn.LogSoftmax(1)])
def test_a_head_of_many_classes_has_the_curvature_of_a_pass_for_each(monkeypatch, last, float64):
    torch.manual_seed(0)
    network = torch.nn.Sequential(*pb.mlp(3, 4, 20), last).eval()
    x, y = torch.randn(30, 3), torch.arange(30) % 21
    options = {"within": ["2.weight", "2.bias"], "count": 60, "members": 2, "inference": "laplace"}
    likelihood, prior = pb.CategoricalLikelihood(ignore_index=20), pb.GaussianPrior(2.0)
    model = pb.PartialBayes(network, likelihood=likelihood, prior=prior, seed=0, **options)
    roots = []
    for many in (20, 21):
        monkeypatch.setattr("pbnn_core.models.posteriors.curvature._MANY_CLASSES", many)
        model.condition(x, y, weights=torch.linspace(0, 2, 60).view(2, 30), progress=False)
        roots.append(model.weight_posterior.deviations)
    torch.testing.assert_close(*roots, rtol=1e-9, atol=1e-12)
