import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_configure(config):
    if config.getoption("nbval", False):  # its kernels then show the digests of named sweeps
        from tools import store

        os.environ.update(store.hook())


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):  # an nbval notebook
        collector.skip_compare += ("stderr", "application/papermill.record/image/png")


def pytest_collection_finish():
    gc.freeze()  # or each of the tests' collections of garbage would search all the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """As they do in a new process; torch.compile turns that off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
