import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core.models import predictive
from pbnn_core.models._batched import chunks


@given(
    st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=8),
    st.floats(1e-3, 1e2),
    st.floats(1e-4, 1 - 1e-4),
    st.sampled_from([None, 3, 4, 10]),
)
def test_quantiles_are_the_mixtures_own(centres, scale, level, df):
    likelihood = pb.StudentTLikelihood(scale, df=df) if df else pb.GaussianLikelihood(scale)
    oracle = stats.t(df, centres, scale) if df else stats.norm(centres, scale)
    pred = pb.Predictive(torch.tensor(centres, dtype=torch.float64).view(-1, 1, 1), likelihood)
    point = pred.quantile(level)
    assert oracle.cdf(point.item()).mean() == pytest.approx(level, abs=1e-6)
    assert pred.cdf(point).item() == pytest.approx(level, abs=1e-6)
    assert pred.log_prob(point).exp().item() == pytest.approx(oracle.pdf(point.item()).mean())
    assert pred.std.item() ** 2 == pytest.approx(np.var(centres) + oracle.var().mean())


def test_chunks_row_order_and_later_training_change_nothing(monkeypatch):
    model = pb.PartialBayes(
        lambda: pb.mlp(2, 8, 4),
        fraction=0.5,
        members=3,
        likelihood=pb.HeteroscedasticLikelihood(),
        initial_std=0.3,
    ).double()
    x, y, order = torch.randn(23, 2).double(), torch.randn(23, 2).double(), torch.randperm(23)

    def summary(pred, y):
        functions = pred.sample(4, noise=False, seed=0).transpose(0, 1)
        return [pred.mean, pred.std, *pred.interval(0.8), pred.log_prob(y), functions]

    whole = model.predict(x, samples=7, seed=0)
    monkeypatch.setattr(chunks, "_OUTPUTS", 1)
    monkeypatch.setitem(chunks._ACTIVATIONS, "cpu", 1000)
    shuffled = x[order]
    lazy = model.predict(shuffled, samples=7, chunk_size=5, seed=0)
    pb.fit(model, x, y, steps=3)
    shuffled.zero_()
    assert_close(summary(lazy, y[order]), [part[order] for part in summary(whole, y)])
    assert [block.shape[2] for block in lazy.blocks()] == [5, 5, 5, 5, 3]
    for wrong in (y[:-1], y[:1], torch.cat([y, y])):
        with pytest.raises(ValueError, match="y must have"):
            lazy.log_prob(wrong)


def test_samples_are_joint_over_rows_and_carry_their_members_noise():
    likelihood = pb.GaussianLikelihood()
    likelihood.log_scale.data = torch.tensor([[0.1], [3.0]]).log()
    pred = pb.Predictive(
        torch.tensor([0.0, 100.0]).view(1, 2, 1, 1).expand(1, 2, 4000, 1), likelihood
    )
    functions, targets = pred.sample(6, noise=False, seed=0), pred.sample(6, seed=0)
    assert sorted(functions.mean((1, 2)).tolist()) == [0] * 3 + [100] * 3
    expected = torch.where(functions[:, 0] > 0, 3.0, 0.1)
    assert_close((targets - functions).std(1), expected, atol=0, rtol=0.05)


def test_classes_have_probabilities_and_an_entropy_in_two_parts():
    probs = torch.tensor([[0.9, 0.1], [0.3, 0.7]])
    many = pb.Predictive(probs.log().view(1, 2, 1, 2), pb.CategoricalLikelihood())
    two = pb.Predictive(probs[:, 1].logit().view(1, 2, 1), pb.BernoulliLikelihood())
    assert_close(many.mean, torch.tensor([[0.6, 0.4]]))
    for pred in (many, two):
        assert pred.log_prob(torch.tensor([1])).exp().item() == pytest.approx(0.4)
        assert pred.entropy.item() == pytest.approx(stats.entropy([0.6, 0.4]))
        information = stats.entropy([0.6, 0.4]) - stats.entropy(probs.T).mean()
        assert pred.epistemic_entropy.item() == pytest.approx(information, abs=1e-6)
        with pytest.raises(TypeError, match="continuous likelihood"):
            pred.interval(0.9)
        for wrong in (2, -1, 0.5):
            with pytest.raises(ValueError, match="y must lie in"):
                pred.log_prob(torch.tensor([wrong]))


def test_input_dependent_noise_is_learned():
    x = torch.rand(2000, 1) * 2
    model = pb.PartialBayes(lambda: pb.mlp(1, 16, 2), likelihood=pb.HeteroscedasticLikelihood())
    pb.fit(model, x, (0.1 + x) * torch.randn(2000, 1), steps=400, schedule="cosine")
    new = torch.tensor([[0.2], [1.8]])
    assert_close(model.predict(new).aleatoric_std, new + 0.1, atol=0, rtol=0.15)


@pytest.mark.parametrize("coverage", [0, 1, 90, float("nan")])
def test_a_coverage_outside_0_to_1_is_refused(coverage):
    with pytest.raises(ValueError, match="coverage must lie strictly between"):
        pb.Predictive(torch.zeros(1, 1, 1), pb.GaussianLikelihood(1.0)).interval(coverage)


def test_blocks_are_computed_once_if_they_are_small_and_must_be_alike(monkeypatch):
    calls = []

    def blocks():
        calls.append(torch.is_grad_enabled())
        yield from torch.ones(2, 1, 6, 3).split(4, 2)

    for kept, expected in [(36, [False]), (35, [False, False])]:
        monkeypatch.setattr(predictive, "_KEPT", kept)
        calls.clear()
        pred = pb.Predictive(blocks, pb.GaussianLikelihood(1.0))
        assert pred.mean.shape == pred.quantile(0.5).shape == (6, 3) and calls == expected
    ragged = pb.Predictive(lambda: torch.ones(2, 1, 6, 3).split(2, 3), pred.likelihood)
    with pytest.raises(ValueError, match=r"shape \(2,\) in one batch and \(1,\) in another"):
        ragged.sample(1)


def test_a_marginalised_prediction_takes_only_its_joint_draws_from_the_outputs():
    class WithVariance(pb.GaussianLikelihood):
        def moments(self, output):
            return output, output + 16, output + 9

    marginal = pb.Predictive(torch.zeros(1, 1, 2).double(), WithVariance(5.0))
    draws, noise = torch.ones(3, 1, 2), pb.GaussianLikelihood(3.0)
    pred = predictive.Marginalised(lambda: [draws], noise, marginal, torch.float32)
    assert_close((pred.epistemic_std, pred.std), (torch.full((2,), 4.0), torch.full((2,), 5.0)))
    assert_close(pred.quantile(0.9), marginal.quantile(0.9).float())
    assert pb.metrics.coverage(pred, torch.tensor([-8.0, 9.0])) == 0.5
    assert_close(pred.sample(3, noise=False), draws[:, 0])
