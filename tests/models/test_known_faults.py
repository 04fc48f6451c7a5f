"""Faults that users have reported in other Bayesian network libraries, one test each."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb

X = torch.linspace(-1, 1, 100)[:, None]


def small(**options):
    return pb.PartialBayes(lambda: pb.mlp(1, 8, 1), **({"fraction": 0.5} | options))


def gradients_are_finite(model, x, y):
    model.loss(x, y, dataset_size=len(x)).backward()
    return all(p.grad.isfinite().all() for p in model.parameters())


def test_01_the_kl_is_summed_over_weights_not_averaged():
    model = pb.PartialBayes(nn.Linear(40, 40), fraction=1)
    q = model.posterior().values()
    expected = sum(kl_divergence(Normal(*pair), Normal(0, 1)).sum() for pair in q)
    x = torch.zeros(1, 40)
    assert_close(model.loss_terms(x, x, dataset_size=1)["kl"][0], expected, atol=0, rtol=1e-4)


def test_02_batch_losses_weighted_by_size_add_up_to_the_whole():
    def loss(x):
        return model.loss(x, x, dataset_size=100, generator=torch.Generator().manual_seed(0))

    model = small()
    assert_close(sum(len(x) / 100 * loss(x) for x in X.split(32)), loss(X))
    with pytest.raises(ValueError, match="dataset_size must be an integer of at least 100"):
        model.loss(X, X, dataset_size=4)


def test_03_the_likelihood_is_a_density_with_a_scale():
    output, y = torch.randn(1, 1, 5, 1), torch.randn(5)
    scaled = pb.GaussianLikelihood(500.0).log_prob(1000 * output, 1000 * y)
    assert_close(scaled, pb.GaussianLikelihood(0.5).log_prob(output, y) - torch.tensor(1e3).log())


def test_04_the_defaults_fit_a_sine():
    x = torch.linspace(0, 10, 1000)[:, None]
    model = pb.PartialBayes(lambda: pb.mlp(1, 32, 32, 1))
    pb.fit(model, x, x.sin())
    assert (model.predict(x).mean - x.sin()).square().mean().sqrt() < 0.1


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_05_intervals_include_the_noise_and_cover(inference):
    x, new = torch.randn(1000, 1), torch.randn(4000, 1)
    model = small(inference=inference)
    pb.fit(model, x, x + torch.randn(1000, 1), steps=300)
    pred, truth = model.predict(new, samples=20), new + torch.randn(4000, 1)
    lower, upper = pred.interval(0.95)
    assert 0.93 < ((lower < truth) & (truth < upper)).float().mean() < 0.97
    assert pred.epistemic_std.mean() < 0.3 and abs(pred.aleatoric_std.mean() - 1) < 0.1


def test_06_a_mixture_prior_keeps_its_gradient_far_in_the_tail():
    w = torch.tensor([1.0, 1e5], requires_grad=True)
    pb.ScaleMixturePrior(0.1, 0.002).log_prob(w).sum().backward()
    assert_close(w.grad, -100 * w.detach())


@pytest.mark.parametrize("std", [90.0, 1e-30])
def test_07_extreme_stds_stay_finite_and_an_overflow_names_its_step(std):
    assert gradients_are_finite(small(initial_std=std, kl="sampled"), X, X)
    with pytest.raises(FloatingPointError, match="at step 0"):
        pb.fit(small(initial_std=std, inference="mean_field"), X, 1e30 * X)


def test_08_zero_variance_has_a_finite_gradient():
    assert gradients_are_finite(small(fraction=0.05), 0 * X, X)


def test_09_each_tensor_has_one_owner_after_a_move():
    model = pb.PartialBayes(
        nn.Linear(1, 1), fraction=0.5, likelihood=pb.GaussianLikelihood(0.1), inference="mean_field"
    )
    pb.fit(model.double(), X, torch.full((100,), 5.0), steps=400, lr=0.1, schedule="cosine")
    model.requires_grad_(False)
    assert_close(
        model(X, use_means=True), torch.full((1, 1, 100, 1), 5.0).double(), atol=0.02, rtol=0
    )


def test_10_no_bias_makes_no_stray_tensor():
    model = pb.PartialBayes(nn.Sequential(nn.Linear(1, 2, bias=False)), fraction=1)
    output = model.to("meta", torch.float64)(X, samples=2)
    assert output.is_meta and output.dtype == torch.float64


def test_11_means_are_a_mode_of_their_own_and_eval_still_samples():
    model = small().eval()
    assert torch.equal(model(X, use_means=True), model(X, use_means=True))
    assert not torch.equal(model(X), model(X))


def test_12_a_bidirectional_lstm_keeps_its_output():
    lstm, x = nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True), torch.randn(5, 2, 3)
    model = pb.PartialBayes(lstm, fraction=1, members=2, output=0)
    assert_close(model(x, use_means=True)[0, 1], lstm(x)[0])


def test_13_a_kernel_need_not_be_square():
    conv, x = nn.Conv2d(1, 2, (1, 3)), torch.randn(2, 1, 4, 4)
    assert_close(pb.PartialBayes(conv, fraction=1, members=2)(x, use_means=True)[0, 1], conv(x))


def test_14_batch_norm_is_bayesian_too_and_prediction_spares_its_statistics():
    model = pb.PartialBayes(nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)), fraction=1)
    before, x = copy.deepcopy(model.state_dict()), torch.randn(3, 1, 2, 2)
    assert model.posterior()["1.weight"][1].all()
    assert torch.equal(model.predict(x, seed=0).mean, model.predict(x, seed=0).mean)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_15_the_sampled_and_closed_kl_agree():
    def kl(**options):
        terms = small(seed=0, **options).loss_terms(X[:1], X[:1], dataset_size=1, samples=100_000)
        return terms["kl"]

    assert_close(kl(kl="sampled"), kl(kl="closed"), atol=0.03, rtol=0)
    assert_close(kl(prior=pb.ScaleMixturePrior(1.0, 1.0)), kl(), atol=0.03, rtol=0)


def test_16_the_history_keeps_likelihood_and_kl_apart():
    likelihood = pb.GaussianLikelihood(1.0)
    line = nn.Linear(1, 1, bias=False)
    model = pb.PartialBayes(
        line, fraction=1, likelihood=likelihood, initial_std=0.3, inference="mean_field"
    )
    slope = Normal(*(part.item() for part in model.posterior()["weight"]))
    kl = kl_divergence(slope, Normal(0.0, 1.0))
    nll = (-Normal(slope.mean * X, 1.0).log_prob(X) + slope.variance * X**2 / 2).sum()
    history = pb.fit(model, X, X, steps=1, samples=20_000, seed=0)
    assert_close(history.kl[0, 0], kl)
    assert_close(history.nll[0, 0], nll, atol=0.25, rtol=0)
    assert_close(history.loss[0, 0], nll + kl, atol=0.25, rtol=0)
    assert kl > 0.5  # so that a total without it fails


def test_17_a_binary_classifiers_loss_is_not_negative():
    model = small(likelihood=pb.BernoulliLikelihood(), inference="mean_field")
    history = pb.fit(model, X, X > 0, steps=200, lr=0.05)
    assert history.nll.min() >= 0 and history.kl.min() >= 0


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
@pytest.mark.parametrize("activation", ["gelu", "tanh"])
def test_18_a_flat_target_is_not_broadcast(activation, inference):
    def nll(y):
        model = pb.PartialBayes(
            lambda: pb.mlp(1, 8, 1, activation=activation), inference=inference, seed=0
        )
        return pb.fit(model, X, y, steps=3, seed=0).nll

    assert torch.equal(nll(X), nll(X[:, 0]))
    with pytest.raises(ValueError, match="y must have shape"):
        small().loss(X, X.T, dataset_size=100)


def test_19_outputs_may_be_images():
    model, x = pb.PartialBayes(nn.Conv2d(1, 1, 3, padding=1), members=2), torch.randn(4, 1, 5, 6)
    pb.fit(model, x, x, steps=2)
    pred = model.predict(x, samples=3)
    assert pred.interval(0.9)[0].shape == x.shape and pred.log_prob(x).shape == (4,)


def test_20_a_mask_follows_the_model_to_its_device():
    model = pb.PartialBayes(nn.Linear(1, 2), select={"bias": torch.tensor([True, False]).numpy()})
    assert all(buffer.is_meta for buffer in model.to("meta").buffers()) and model(X).is_meta


@pytest.mark.parametrize("other_fraction", [0.5, 0.2])
def test_21_the_mask_travels_in_the_state_dict(other_fraction):
    saved, other = small(seed=0), small(seed=1, fraction=other_fraction)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other.predict(X, seed=0).std, saved.predict(X, seed=0).std)


def test_22_a_saved_model_predicts_the_same_in_a_new_process(tmp_path):
    model = small()
    pb.fit(model, X, X, steps=20)
    torch.save((model.state_dict(), X, model.predict(X, seed=0).std), tmp_path / "model.pt")
    program = (
        "import torch, pbnn_core as pb; torch.set_num_threads(1)\n"
        "state, x, std = torch.load('model.pt', weights_only=True)\n"
        "model = pb.PartialBayes(pb.mlp(1, 8, 1)); model.load_state_dict(state)\n"
        "assert torch.equal(model.predict(x, seed=0).std, std)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_23_two_models_share_nothing():
    network, likelihood = pb.mlp(1, 8, 1), pb.GaussianLikelihood()
    first, second = (pb.PartialBayes(network, likelihood=likelihood) for _ in range(2))
    before = copy.deepcopy(second.state_dict())
    pb.fit(first, X, X, steps=5)
    pb.fit(second[0], X, X, steps=5)
    assert_close(second.state_dict(), before, atol=0, rtol=0)
    assert list(first.posterior()) == [name for name, _ in network.named_parameters()]


def test_24_one_row_is_enough():
    model = small(likelihood=pb.GaussianLikelihood(0.1))
    pb.fit(model, X[:1], torch.tensor([2.0]), steps=200, batch_size=32)
    assert model.predict(X[:1]).mean.item() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("inference", ["mean_field", "auto"])
def test_25_default_predictions_have_a_spread(inference):
    model = pb.PartialBayes(lambda: pb.mlp(1, 16, 1), inference=inference)
    pb.fit(model, X, X + 0.3 * torch.randn(100, 1))
    assert model.predict(X).epistemic_std.min() > 0.005
