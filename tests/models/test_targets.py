"""Targets of any dtype and shape, with the built-in likelihoods and with a user's own."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pbnn_core as pb
from pbnn_core import metrics


def laplace(network, likelihood, **options):
    return pb.PartialBayes(
        network,
        fraction=1,
        likelihood=likelihood,
        prior=pb.GaussianPrior(1.0),
        inference="laplace",
        **options,
    )


def covariance(model, member=0):
    root = model.weight_posterior.roots()[member]
    return root @ root.T


def hessian_covariance(network, negative_log_likelihood):
    """The inverse Hessian in the weight and bias of one linear layer, under a unit prior."""

    def loss(flat):
        weight, bias = flat.split([network.weight.numel(), network.bias.numel()])
        values = {"weight": weight.view_as(network.weight), "bias": bias}
        forward = lambda x: torch.func.functional_call(network, values, x)  # noqa: E731
        return negative_log_likelihood(forward) + flat.square().sum() / 2

    flat = nn.utils.parameters_to_vector(network.parameters()).detach()
    return torch.autograd.functional.hessian(loss, flat).inverse()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.float32, torch.float64])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_leaves_the_labels_alone(dtype, autocast):
    network, x = nn.Linear(2, 700), torch.randn(5, 2)
    y = torch.tensor([257, 301, 511, 699, 0])
    network = network if autocast else network.bfloat16()
    model = pb.PartialBayes(network, fraction=0, likelihood=pb.CategoricalLikelihood())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(x)[0, 0].float()
        loss = model.loss(x, y.to(dtype), dataset_size=5)
        log_prob = model.predict(x).log_prob(y.to(dtype))
    assert_close(loss, cross_entropy(logits, y, reduction="sum"))
    assert_close(log_prob, -cross_entropy(logits, y, reduction="none"))


def test_half_precision_leaves_real_targets_and_counts_alone():
    outputs = torch.full((1, 1, 1), 6.0, dtype=torch.bfloat16)
    noisy = pb.Predictive(outputs, pb.GaussianLikelihood(0.001))
    assert noisy.cdf(np.array([6.001])).item() == pytest.approx(stats.norm.cdf(1), abs=1e-3)
    counts, oracle = pb.Predictive(outputs, pb.PoissonLikelihood()), stats.poisson(np.exp(6))
    assert counts.log_prob(np.array([401])).item() == pytest.approx(oracle.logpmf(401))
    assert tuple(end.item() for end in counts.interval(0.9)) == oracle.interval(0.9)


class Windows(pb.Likelihood):
    """A row of targets is two ends, which may be infinite, between which the value lies."""

    def distribution(self, output):
        return D.Normal(output, 1.0)

    def log_prob(self, output, y):
        below = torch.special.ndtr(y.clamp(-1e3, 1e3) - output)
        return (below[..., 1] - below[..., 0]).log()


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_log_prob_of_ones_own_gets_the_targets_as_they_were_given(as_loader):
    seen = set()

    class Spy(pb.Likelihood):
        def log_prob(self, output, y):
            seen.add((y.dtype, y.shape[1:], y.flatten()[0].item()))
            return -output.square().sum(-1)

    x, y = torch.randn(6, 1), torch.full((6, 2, 5), 2.0**40 + 1, dtype=torch.float64)
    model = pb.PartialBayes(nn.Linear(1, 1), fraction=1, likelihood=Spy())
    pb.fit(model, *([DataLoader(TensorDataset(x, y), 3)] if as_loader else [x, y]), steps=2)
    model.predict(x).log_prob(y.numpy())
    assert seen == {(torch.float64, (2, 5), 2.0**40 + 1)}


def test_censored_targets_have_the_posterior_of_their_hessian(float64):
    network, x = nn.Linear(2, 1), torch.randn(30, 2)
    y = torch.randn(30, 1).floor() + torch.tensor([0.0, 1.0])
    y[::3, 1] = torch.inf
    exact = hessian_covariance(network, lambda f: -Windows().log_prob(f(x), y).sum())
    model = laplace(network, Windows(), members=2)
    model.condition(x, y, batch_size=7)
    assert_close(covariance(model), exact)
    model.condition(torch.stack([0 * x, x]), torch.stack([y - 1, y]), per_member=True)
    assert_close(covariance(model, 1), exact)
    y[4] = torch.nan
    with pytest.raises(ValueError, match="y must be finite"):
        model.condition(x, y)


class Absolute(pb.Likelihood):
    def distribution(self, output):
        return D.Laplace(output, 1.0)

    def log_prob(self, output, y):
        return -(y - output).abs().sum(-1)


class Unsummed(Absolute):
    def log_prob(self, output, y):
        return -(y - output).abs()


def test_a_log_prob_of_ones_own_that_cannot_be_right_is_refused():
    x = torch.randn(9, 1)
    for likelihood, y, message in [
        (Absolute(), x[:, 0], "mixes up the rows of y"),
        (Unsummed(), x, r"must return a tensor of shape \(1, 1, 1\)"),
        (Absolute(), x, "has no curvature"),
    ]:
        with pytest.raises(ValueError, match=message):
            laplace(nn.Linear(1, 1), likelihood).condition(x, y)


@pytest.mark.parametrize(("ignored", "dtype"), [(-100, torch.int64), (255, torch.uint8)])
def test_pixels_in_torchs_layout_with_some_left_out(ignored, dtype, float64):
    network, x = nn.Conv2d(2, 3, 1), torch.randn(5, 2, 3, 4)
    y = torch.randint(3, (5, 3, 4))
    y[0], y[:, 1, 2] = ignored, ignored

    def loss(forward):
        return cross_entropy(forward(x), y, ignore_index=ignored, reduction="sum")

    model = laplace(network, pb.CategoricalLikelihood(class_axis=1, ignore_index=ignored))
    labels = y.to(dtype)
    assert_close(model.loss_terms(x, labels, dataset_size=5)["nll"][0], loss(network))
    model.condition(x, labels, batch_size=2)
    assert_close(covariance(model), hessian_covariance(network, loss))

    pred, kept = model.predict(x, use_means=True), y != ignored
    assert_close(pred.mean, network(x).softmax(1))
    assert pred.entropy.shape == pred.sample(1)[0].shape == y.shape
    assert metrics.accuracy(pred, labels) == (network(x).argmax(1) == y)[kept].double().mean()
    assert metrics.log_likelihood(pred, labels) == pytest.approx(-loss(network).item() / 4)
    with pytest.raises(ValueError, match="every label"):
        metrics.brier_score(pred, torch.full_like(labels, ignored))


def test_a_missing_binary_label_is_left_out():
    pred = pb.Predictive(torch.full((1, 1, 1, 3), 0.8).logit(), pb.BernoulliLikelihood())
    y = torch.tensor([[1.0, -100.0, 0.0]])
    assert pred.log_prob(y).exp().item() == pytest.approx(0.16)
    assert metrics.accuracy(pred, y) == 0.5


def test_a_wrong_class_axis_or_label_is_named():
    x, y = torch.randn(2, 1, 4, 5), torch.zeros(2, 4, 5, dtype=torch.uint8)
    for options, labels, message in [
        ({}, y, "the last axis.*pass class_axis=1"),
        ({"class_axis": 0}, y[:, 0], "on axis 0, after the rows"),
        ({"class_axis": 1}, y + 156, "got 156.*ignore_index=-100"),  # -100, as a byte
    ]:
        model = pb.PartialBayes(nn.Conv2d(1, 3, 1), likelihood=pb.CategoricalLikelihood(**options))
        with pytest.raises(ValueError, match=message):
            pb.fit(model, x, labels, steps=1)


@pytest.mark.parametrize("inference", ["mean_field", "laplace", "mcmc"])
def test_counts_are_fitted_saved_and_covered(inference):
    x = torch.rand(600, 1) * 2 - 1
    y = stats.nbinom(2, 2 / (2 + np.exp(2 + x[:, 0].numpy()))).rvs(random_state=0)

    def make():
        likelihood = pb.NegativeBinomialLikelihood()
        return pb.PartialBayes(
            lambda: nn.Linear(1, 1), fraction=1, likelihood=likelihood, inference=inference
        )

    model, loaded, y = make(), make(), y.astype(np.uint16)
    pb.fit(model, x, y, steps=200, lr=0.1, schedule="cosine", batch_size=300, condition=False)
    if inference != "mean_field":
        options = {"draws": 100, "warmup": 50, "steps": 3} if inference == "mcmc" else {}
        model.condition(x, y, seed=0, **options)
    loaded.load_state_dict(model.state_dict())
    pred = loaded.predict(x, 20, seed=0)
    assert loaded.likelihood.dispersion.item() == pytest.approx(0.5, rel=0.2)
    assert_close(pred.mean, (2 + x).exp(), rtol=0.15, atol=0)
    assert 0.9 <= metrics.coverage(pred, y) < 0.97
    assert metrics.calibration_error(pred, y) < 0.03
    for wrong in (y - 1.0, y + 0.5):
        with pytest.raises(ValueError, match="y must lie in"):
            pb.fit(model, x, wrong, steps=1)


def test_large_counts_keep_their_digits():
    outputs, y = torch.tensor([[[18.0]]]), np.array([65_660_001])
    for likelihood, oracle in [
        (pb.PoissonLikelihood(), stats.poisson(np.exp(18))),
        (pb.NegativeBinomialLikelihood(1e-6), stats.nbinom(1e6, 1 / (1 + 1e-6 * np.exp(18)))),
    ]:
        assert_close(
            pb.Predictive(outputs, likelihood).log_prob(y).item(),
            *oracle.logpmf(y),
            atol=1e-4,
            rtol=0,
        )


class Scaled(pb.Likelihood):
    def __init__(self, start, reshape):
        super().__init__()
        self.log_scale, self.reshape = nn.Parameter(start), reshape
        self.register_buffer("unit", torch.tensor([1.0, 2.0, 3.0]))

    def distribution(self, output):
        log_scale = self.by_member(self.log_scale, output) if self.reshape else self.log_scale
        return D.Normal(output, log_scale.exp() * self.unit)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 3)])
def test_three_members_with_three_outputs_and_rows_keep_their_own_noise(shape):
    x, y = torch.randn(3, 1), torch.randn(3, 3)
    model = pb.PartialBayes(nn.Linear(1, 3), members=3, likelihood=Scaled(torch.zeros(shape), True))
    model.loss_terms(x, y, dataset_size=3)["nll"][1].backward()
    gradient = model.likelihood.log_scale.grad.view(3, -1)
    assert gradient.shape[1] == torch.Size(shape).numel()
    assert gradient[1].all() and not gradient[::2].any()
    assert model[1].predict(x).aleatoric_std[0].tolist() == [1, 2, 3]

    model = pb.PartialBayes(
        nn.Linear(1, 3), members=3, likelihood=Scaled(torch.zeros(shape), False)
    )
    for attempt in (lambda: pb.fit(model, x, y), lambda: model.loss(x, y, dataset_size=3)):
        with pytest.raises(ValueError, match=r"self.by_member\(self.log_scale, output\)"):
            attempt()


def test_the_fisher_information_of_any_distribution_that_can_be_sampled(float64):
    class Shifted(pb.Likelihood):
        def distribution(self, output):
            return D.TransformedDistribution(
                D.Normal(torch.zeros_like(output), 1.0), D.AffineTransform(output, 0.5)
            )

    class Heavy(pb.Likelihood):
        def distribution(self, output):
            return D.StudentT(4.0, output, 0.7)

    class Narrowed(D.Normal):
        def log_prob(self, value):
            return D.Normal(self.loc, self.scale / 2).log_prob(value)

        def sample(self, sample_shape=()):
            return D.Normal(self.loc, self.scale / 2).sample()

    class Subclassed(pb.Likelihood):
        def distribution(self, output):
            return Narrowed(output, 1.0)

    output = torch.randn(1, 2, 50, 2)
    for own, known in [
        (Shifted(), pb.GaussianLikelihood(0.5)),
        (Subclassed(), pb.GaussianLikelihood(0.5)),
        (Heavy(), pb.StudentTLikelihood(0.7)),
    ]:
        assert_close(own.fisher(output).mean(2), known.fisher(output).mean(2), atol=0.07, rtol=0.02)


def test_a_subclass_inherits_no_shortcut_that_its_own_formulas_could_break():
    class Doubling:
        def log_prob(self, output, y):
            return 2 * super().log_prob(output, y)

    class Doubled(Doubling, pb.GaussianLikelihood):
        pass

    for likelihood, is_plain in [(pb.GaussianLikelihood(), True), (Doubled(), False)]:
        assert likelihood.is_gaussian == likelihood.knows_fisher == is_plain
        assert (likelihood.output_role == "location") == is_plain


def test_one_hot_targets_are_checked_row_by_row():
    class OneHot(pb.Likelihood):
        def distribution(self, output):
            return D.OneHotCategorical(logits=output)

    pred, y = pb.Predictive(torch.zeros(1, 1, 2, 4), OneHot()), torch.eye(4)[:2]
    assert_close(pred.log_prob(y).exp(), torch.full((2,), 0.25))
    with pytest.raises(ValueError, match="y must lie in"):
        pred.log_prob(2 * y)
