"""What every family of posteriors must do; and the contributors' guide's two examples."""

import re

import pytest
import torch
from torch.distributions import Laplace, MultivariateNormal, kl_divergence
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core.models.posteriors import FAMILIES
from pbnn_core.models.posteriors.conditioned import Conditioned
from tools.options import ROOT

GUIDE = {}
exec(
    "".join(
        re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.S)
    ),
    GUIDE,
)
TRAINED = [family for family in FAMILIES.values() if not issubclass(family, Conditioned)]
each_family = pytest.mark.parametrize("family", [*TRAINED, GUIDE["RankOne"]])
X = torch.linspace(0, 2, 20)[:, None]


def stirred(family, fraction=(0.3, 0, 1), seed=0, **options):
    options |= {"fraction": list(fraction), "inference": family, "seed": seed}
    model = pb.PartialBayes(lambda: pb.mlp(1, 2, 1), initial_std=0.3, **options)
    for parameter in model.weight_posterior.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@each_family
def test_draws_have_the_stated_marginals_and_the_kl_of_their_covariance(family, float64):
    model = stirred(family, kl="sampled", prior=pb.GaussianPrior(0.7))
    draws = model.draw_weights(200_000).detach()
    mean, std = (
        torch.cat([part[i].flatten(1) for part in model.posterior().values()], 1) for i in (0, 1)
    )
    assert_close((draws.mean(0), draws.std(0)), (mean, std), atol=0.005, rtol=0)
    exact = torch.zeros(3)
    for member in (0, 2):
        bayesian = draws[:, member, std[member] > 0]
        prior = MultivariateNormal(0 * bayesian[0], 0.49 * torch.eye(bayesian.shape[1]))
        exact[member] = kl_divergence(MultivariateNormal(bayesian.mean(0), bayesian.T.cov()), prior)
    excess = model.penalties(draws)["kl"] - exact  # a Gaussian has the most entropy
    is_gaussian = family in (FAMILIES["mean_field"], GUIDE["RankOne"])
    assert excess.min() > -0.03 and (excess.max() < 0.03 or not is_gaussian)
    assert torch.corrcoef(draws.sum(2)[:, [0, 2]].T)[0, 1].abs() < 0.01


@each_family
def test_a_state_loads_into_a_model_with_other_masks(family, tmp_path):
    model, other = stirred(family), stirred(family, fraction=(1, 0.5, 0), seed=1)
    parameters = list(other.parameters())
    torch.save(model.state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_close(other.predict(X, seed=0).std, model.predict(X, seed=0).std, rtol=0, atol=0)
    assert all(a is b for a, b in zip(parameters, other.parameters(), strict=True))


@each_family
def test_chosen_members_keep_their_own_posteriors(family):
    model = stirred(family)
    chosen, draws = model[[2, 0, 2]], model.draw_weights(4)
    for name, (mean, std) in model.posterior().items():
        assert_close(chosen.posterior()[name], (mean[[2, 0, 2]], std[[2, 0, 2]]))
    assert_close(
        chosen.penalties(draws[:, [2, 0, 2]])["kl"], model.penalties(draws)["kl"][[2, 0, 2]]
    )


@each_family
def test_a_prediction_does_not_depend_on_how_its_draws_are_grouped(family):
    model = stirred(family)
    posterior, mean = model.weight_posterior, model.weight_layout.bayesian_means()
    first, second = (torch.cat([*posterior.draws_in_groups(mean, 7, size, 0)]) for size in (3, 7))
    assert_close(first, second, rtol=0, atol=0)


@each_family
def test_it_works_with_fixed_points_any_prior_and_a_learned_mask(family):
    options = {"train_points": False, "prior": Laplace(0, 1), "prior_center": "start"}
    model = stirred(family, select=pb.LearnedMask(X, X, steps=2), **options)
    loss = pb.fit(model, X, X, steps=100, samples=4).loss[:, 2]
    assert loss[-10:].mean() < loss[:10].mean()


def test_the_guides_family_finds_a_correlation_that_mean_field_cannot(float64):
    x = X.double()
    y, design = 1 + x + 0.5 * torch.randn_like(x), torch.cat([x, torch.ones_like(x)], 1)
    covariance = torch.linalg.inv(design.T @ design / 0.25 + torch.eye(2))
    options = {"fraction": 1, "likelihood": pb.GaussianLikelihood(0.5), "initial_std": 0.1}
    model = pb.PartialBayes(pb.mlp(1, 1), inference=GUIDE["RankOne"], **options)
    pb.fit(model, x, y, steps=800, samples=50, lr=0.03, schedule="cosine", seed=0)
    draws = model.draw_weights(100_000)[:, 0]
    assert covariance[0, 1] < -0.8 * covariance.diag().prod().sqrt()
    assert_close(draws.T.cov(), covariance, rtol=0.1, atol=0)
    assert_close(draws.mean(0), (covariance @ design.T @ y / 0.25)[:, 0], rtol=0, atol=0.02)


def test_the_guides_likelihood_learns_each_members_own_scale():
    x, scales = torch.zeros(3, 500, 1), torch.tensor([0.3, 1.0, 2.0])
    y = scales[:, None, None] * Laplace(0, 1).sample((3, 500, 3))
    options = {"fraction": 0, "members": 3, "likelihood": GUIDE["LaplaceNoise"]()}
    model = pb.PartialBayes(lambda: pb.mlp(1, 3), inference="mean_field", **options)
    pb.fit(model, x, y, per_member=True, steps=300, lr=0.1, schedule="cosine")
    most_likely = (y - y.median(1, keepdim=True).values).abs().mean((1, 2))
    assert_close(model.likelihood.log_scale.exp(), most_likely, rtol=0.01, atol=0)
    assert abs(pb.metrics.coverage(model[2].predict(x[2]), y[2]) - 0.9) < 0.03


def test_what_is_no_family_or_no_draw_is_refused():
    class Scalar(pb.Posterior):
        def __init__(self, counts, std):
            super().__init__(counts, std)
            self.width = torch.nn.Parameter(torch.ones(()))

    for inference, message in [
        ("gibbs", "must be one of 'auto', 'mean_field'"),
        (Scalar, "Scalar.width"),
    ]:
        with pytest.raises(ValueError, match=message):
            pb.PartialBayes(pb.mlp(1, 1), fraction=1, inference=inference)
    with pytest.raises(ValueError, match=r"draws must have shape \[samples, 3, 7\]"):
        stirred("mean_field").outputs(X, torch.zeros(3, 7))
