"""The hand-differentiated force gives the draws that autograd gives."""

import pytest
import torch

import pbnn_core as pb
from pbnn_core.models.posteriors.log_posterior import LogPosterior
from pbnn_core.models.training import by_hand, langevin

SHORT = {"chains": 2, "draws": 4, "warmup": 0, "steps": 5, "step_size": 0.01, "seed": 0}


@pytest.mark.filterwarnings("ignore:the chains have not mixed")
@pytest.mark.parametrize("sampler", ["marked", "all", "mcmc"])
@pytest.mark.parametrize(("std", "centre"), [(0.7, "zero"), (None, "start")])
def test_the_draws_are_those_of_autograd(monkeypatch, sampler, std, centre):
    torch.manual_seed(0)
    x, y = torch.randn(9, 2).double(), torch.randn(9, 2).double()
    model = pb.PartialBayes(
        lambda: pb.mlp(2, 4, 3, 2, activation="tanh").double(),
        fraction=[0.2, 0.6],
        prior=pb.GaussianPrior(0.6),
        prior_center=centre,
        likelihood=pb.GaussianLikelihood(std),
        inference="mcmc" if sampler == "mcmc" else "mean_field",
        seed=0,
    )
    pb.fit(model, x, y, steps=10, condition=False, seed=0)

    def draws(**options):
        if sampler != "mcmc":
            return pb.HMCReference(model, x, y, over=sampler, **SHORT, **options).chains.draws
        model.condition(x, y, **SHORT, **options)
        return model.weight_posterior.deviations.T.clone()

    made, make = [], LogPosterior.force
    monkeypatch.setattr(
        LogPosterior, "force", lambda *a, **k: made.append(make(*a, **k)) or made[-1]
    )
    fast = draws()
    assert made[0] is not None and not torch.equal(fast[0], fast[-1])
    torch.testing.assert_close(fast, draws(force=None), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("is_by_hand", [True, False])
@pytest.mark.parametrize("is_said", [True, False])
@pytest.mark.parametrize("per_member", [True, False])
def test_langevins_force_is_the_slope_of_its_log_posterior(
    monkeypatch, float64, is_by_hand, is_said, per_member
):
    def check(move):
        position = move.position.clone().requires_grad_()
        normals, scales, *noise = position.split(move.sizes, 1)
        x, y, counts = move.batch
        weights = normals * move.prior_stds(scales)
        output = move.copies.outputs(x, weights[None], per_member=per_member)[0]
        std = 0.7 if is_said else (move.noise_starts[0] + noise[0]).exp()[:, None]
        log_likelihood = torch.distributions.Normal(output, std).log_prob(y).sum(2) * counts
        log_posterior = log_likelihood.sum() - position.square().sum() / 2
        with torch.no_grad():
            blocks, terms = force(move)
        expected = torch.autograd.grad(log_posterior, position)[0]
        torch.testing.assert_close(move.matrices.join(blocks), expected)
        torch.testing.assert_close(-move.chains * sum(terms.values()).sum(), log_posterior)
        seen.append(move.fused is not None)
        return blocks, terms

    seen, force = [], langevin.Move.force
    monkeypatch.setattr(langevin.Move, "force", torch.enable_grad()(check))
    if not is_by_hand:
        monkeypatch.setattr(by_hand, "serves", lambda model, data: False)
    said = {"prior": pb.GaussianPrior(0.6), "likelihood": pb.GaussianLikelihood(0.7)}
    model = pb.PartialBayes(lambda: pb.mlp(3, 4, 2), members=2, seed=0, **said if is_said else {})
    shape = (2, 9) if per_member else (9,)
    x, y = 5 + 20 * torch.randn(*shape, 3), 100 + 30 * torch.randn(*shape, 2)
    weights = torch.rand(2, 9) * (torch.arange(9) != torch.tensor([[0], [1]]))
    pb.fit(model, x, y, weights=weights, per_member=per_member, steps=6, seed=0)
    assert seen == [is_by_hand] * 6
