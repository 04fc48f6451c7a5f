"""The hand-differentiated force gives the draws that autograd gives."""

import pytest
import torch

import pbnn_core as pb
from pbnn_core.models.posteriors.log_posterior import LogPosterior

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
