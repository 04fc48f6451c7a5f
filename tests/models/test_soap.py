import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pbnn_core as pb
from pbnn_core.models.training.soap import MEAN_DECAY, SQUARE_DECAY, Soap, SoapOptimizer


@pytest.fixture(scope="module")
def rates():
    """Those of a fit of 9 steps with ``lr=3e-3``."""

    def spy(optimizer):
        found.append(optimizer.rates[0] * optimizer.factor.item())
        return call(optimizer)

    found, call, x = [], SoapOptimizer.step, torch.linspace(-1, 1, 20)[:, None]
    model = pb.PartialBayes(pb.mlp(1, 2, 1), prior=pb.GaussianPrior(1.0)).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SoapOptimizer, "step", spy)
        pb.fit(model, x, x, steps=9, lr=3e-3)
    return found


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.sampled_from([1, 4, 400]), st.integers(0, 99))
def test_soap_is_torchs_adam_in_the_axes_that_it_found(rates, rows, columns, seed):
    gradients = torch.randn(9, 2, rows, columns, generator=torch.manual_seed(seed)).double()
    soap = Soap(gradients[0])
    for side, covariance in soap.covariances.items():
        vectors = gradients.movedim(side + 1, 2)
        covariance += (vectors @ vectors.mT).sum(0)
    soap.find_axes()
    left, right = soap.axes[1], soap.axes.get(2, torch.eye(columns).double())
    variances = left.mT @ soap.covariances[1] @ left
    off_diagonal = variances - variances.diagonal(dim1=1, dim2=2).diag_embed()
    assert off_diagonal.abs().max() <= 2e-4 * variances.max()

    ours, turned = torch.zeros_like(gradients[0]), torch.zeros_like(gradients[0])
    adam = torch.optim.Adam([turned], 3e-3, betas=(MEAN_DECAY, SQUARE_DECAY), eps=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 9)
    for gradient, rate in zip(gradients, rates, strict=True):
        ours -= rate * soap.direction(gradient)
        turned.grad = left.mT @ gradient @ right
        adam.step()
        schedule.step()
    torch.testing.assert_close(ours, left @ turned @ right.mT, rtol=0, atol=3e-6)


def test_new_axes_keep_the_mean_gradient():
    soap, expected = Soap(torch.zeros(2, 3, 4)), torch.zeros(2, 3, 4)
    for gradient in torch.randn(5, 2, 3, 4, generator=torch.manual_seed(0)):
        soap.direction(gradient)
        soap.find_axes()
        expected.lerp_(gradient, 1 - MEAN_DECAY)
    torch.testing.assert_close(soap.axes[1] @ soap.mean @ soap.axes[2].mT, expected)
