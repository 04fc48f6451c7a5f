import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import samplers

pytestmark = pytest.mark.usefixtures("float64")
NOISE = pb.GaussianLikelihood(0.5)


def linear(**options):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    model = pb.PartialBayes(lambda: pb.mlp(3, 1), likelihood=NOISE, seed=0, **options)
    return model, x, x.sum(1, keepdim=True)


@pytest.mark.parametrize("over", ["marked", "all"])
@pytest.mark.parametrize("centre", ["zero", "start"])
def test_a_linear_model_gets_each_members_exact_posterior(over, centre):
    model, x, y = linear(fraction=[0.25, 0.75], prior=pb.GaussianPrior(0.3), prior_center=centre)
    before = model.state_dict()
    options = {"chains": 16, "draws": 200, "warmup": 100, "steps": 5, "seed": 0}
    pred = pb.HMCReference(model, x, y, over=over, **options).predict(x)
    (weight, weight_std), (bias, bias_std) = model.posterior().values()
    features, means, variances = torch.cat([x, torch.ones(8, 1)], 1), [], []
    stds = torch.cat([weight_std[:, 0], bias_std], 1)
    for start, std in zip(torch.cat([weight[:, 0], bias], 1), stds, strict=True):
        free = (std > 0) | (over == "all")
        fixed, part = features @ (start if centre == "start" else start * ~free), features[:, free]
        covariance = (part.T @ part / 0.25 + torch.eye(part.shape[1]) / 0.09).inverse()
        means.append(fixed + part @ covariance @ part.T @ (y[:, 0] - fixed) / 0.25)
        variances.append((part @ covariance @ part.T).diag())
    means, variances = torch.stack(means), torch.stack(variances)
    assert_close(pred.mean[:, 0], means.mean(0), atol=0.03, rtol=0)
    spread = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    assert_close(pred.epistemic_std[:, 0], spread, atol=0, rtol=0.06)
    assert_close(model.state_dict(), before)


def test_a_small_network_agrees_with_nuts():
    x, new = torch.linspace(-2, 2, 8)[:, None], torch.tensor([[-3.0], [0.0], [1.0], [4.0]])
    y = x.sin()

    def network(w, x):
        hidden = (x * w[..., None, :3] + w[..., None, 3:6]).tanh()
        return (hidden * w[..., None, 6:9]).sum(-1) + w[..., 9:]

    def potential(point):
        return ((network(point["w"], x) - y[:, 0]) / 0.5).square().sum() / 2 + (
            point["w"].square().sum() / 2
        )

    pyro.set_rng_seed(0)
    kernel = NUTS(potential_fn=potential, max_tree_depth=4)
    nuts = MCMC(kernel, 600, 100, {"w": torch.randn(10)}, disable_progbar=True)
    nuts.run()
    theirs = network(nuts.get_samples()["w"], new)

    model = pb.PartialBayes(lambda: pb.mlp(1, 3, 1, activation="tanh"), likelihood=NOISE, seed=0)
    ours = pb.HMCReference(model, x, y, over="all", chains=16, draws=200, warmup=150, seed=0)
    pred, error = ours.predict(new), samplers.effective_sample_size(theirs[:, None]).rsqrt()
    assert ours.mixing(new)["r_hat"].max() < 1.05
    assert ((pred.mean[:, 0] - theirs.mean(0)).abs() < 4 * error * theirs.std(0)).all()
    assert_close(pred.epistemic_std[:, 0], theirs.std(0), atol=0, rtol=0.15)


def test_mixing_is_judged_on_predictions_and_sees_chains_that_have_not_moved():
    model, x, y = linear(fraction=1, members=4)
    stuck = pb.HMCReference(model, x, y, over="all", draws=50, warmup=0, step_size=1e-4, seed=0)
    mixing = stuck.mixing(x)
    assert mixing["r_hat"].shape == (8, 1) and mixing["r_hat"].min() > 2
    assert mixing["effective_sample_size"].max() < 50


def test_a_list_of_lengths_is_tried_until_the_chains_mix():
    model, x, y = linear(fraction=1)
    options = {"warmup": 100, "steps": 5, "seed": 0}
    assert not pb.HMCReference(model, x, y, draws=4, **options).has_mixed(x)
    exact = pb.HMCReference(model, x, y, draws=[4, 300, 10**6], watch=x[:3], **options)
    assert len(exact.chains.draws) == 300 and exact.has_mixed(x[:3])


def test_bad_input_is_named():
    model, x, y = linear(fraction=[0, 0.5])
    with pytest.raises(ValueError, match="each member needs a Bayesian weight"):
        pb.HMCReference(model, x, y)
    with pytest.raises(ValueError, match="y must have"):
        pb.HMCReference(model[1], x, y[:3])
    with pytest.raises(ValueError, match="over must be"):
        pb.HMCReference(model, x, y, over="some")
