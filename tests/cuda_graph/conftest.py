import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from pbnn_core import _cuda_graph
from tests.pretend_gpu import pretend_gpu


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.fixture
def against_eager(gpu, monkeypatch):
    """Runs ``work(device)`` with graphs on and off, asserts that its tensors and the random
    streams agree, and gives the number of replays and the warnings."""
    monkeypatch.setattr(_cuda_graph, "FEWEST_CALLS", 10)
    _cuda_graph._warn_once.cache_clear()
    graphed = _cuda_graph._Graphed

    def run(work, switch):
        monkeypatch.setenv("PBNN_CUDA_GRAPHS", switch)
        place = pretend_gpu() if gpu == "pretend" else contextlib.nullcontext(torch.device("cuda"))
        spy = mock.patch.object(graphed, "_replay", autospec=True, side_effect=graphed._replay)
        with place as device, spy as replay, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.manual_seed(0)
            results = work(device), torch.rand(3), torch.rand(3, device=device)
            results = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
        return results, replay.call_count, [str(warning.message) for warning in caught]

    def compare(work, *, exact=True):
        expected, *quiet = run(work, "0")
        assert quiet == [0, []]
        results, replays, messages = run(work, "1")
        tolerance = 1e-3 if gpu == "real" else 0 if exact else 1e-5
        assert_close(results, expected, atol=tolerance, rtol=tolerance)
        return replays, messages

    return compare
