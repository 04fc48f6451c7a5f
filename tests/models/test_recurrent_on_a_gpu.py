"""A recurrent network in eval mode can be differentiated, which cuDNN refuses."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pbnn_core as pb
from pbnn_core import _cuda_graph
from tests.pretend_gpu import pretend_gpu

X, Y = torch.linspace(-1, 1, 30).view(10, 3, 1), torch.linspace(-1, 1, 10)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 2, 2, batch_first=True, dropout=0.5), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "real":
        yield torch.device("cuda")
        return
    with pretend_gpu() as device:
        yield device


def test_the_gradient_in_eval_mode_is_the_cpus_with_no_dropout(device):
    def gradient(place):
        model = pb.PartialBayes(Recurrent, fraction=0, members=2, seed=0).to(place).eval()
        model.loss(X, Y, dataset_size=10).backward()
        return model.weight_layout.loc.grad.cpu()

    assert_close(gradient(device), gradient("cpu"))
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("error:.*CUDA graph")
@pytest.mark.parametrize(
    "use",
    [
        lambda network: pb.fit(
            pb.PartialBayes(network.eval(), inference="mean_field"), X, Y, steps=5
        ),
        lambda network: pb.fit(pb.PartialBayes(network.eval()), X, Y, steps=5),
        lambda network: pb.fit(pb.PartialBayes(network.eval()), X, Y, steps=5, lr=0.01),
        lambda network: pb.PartialBayes(network, select=pb.LearnedMask(X, Y, steps=1, samples=2)),
        lambda network: pb.HMCReference(
            pb.PartialBayes(network), X, Y, chains=1, draws=5, warmup=0, steps=1
        ),
    ],
    ids=["mean field", "sampling", "held out", "LearnedMask", "HMCReference"],
)
def test_each_use_of_eval_mode_works(device, use, monkeypatch):
    monkeypatch.setattr(_cuda_graph, "FEWEST_CALLS", 1)
    use(Recurrent().to(device))
