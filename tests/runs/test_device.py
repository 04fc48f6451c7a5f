"""Devices, with a pretend nvidia-smi and pretend answers from torch."""

import pytest
import torch

from pbnn_core.runs._profile import device_named

pytestmark = pytest.mark.filterwarnings("error")

CUDA_12 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def computer(tmp_path, monkeypatch):
    """Sets up one card, or none if it has no ``driver``. CUDA starts if there are ``kernels``."""

    def set_up(cuda, driver=None, capability=None, kernels=None):
        def capability_of(device):
            if not cuda:
                raise AssertionError("Torch not compiled with CUDA enabled")
            if not kernels:
                raise RuntimeError("CUDA unknown error")
            assert not device.index, "Invalid device id"
            return tuple(map(int, capability.split(".")))

        answer = f"echo Card, {driver}" if driver else "exit 2"
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$1" = --id=0 ] && {answer}\n')
        (tmp_path / "nvidia-smi").chmod(0o755)
        answers = {
            "device_count": lambda: int(bool(cuda and driver)),  # it counts unusable cards too
            "get_arch_list": lambda: kernels.split(),
            "get_device_capability": capability_of,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (("13.0", "535.104.05", "8.6"), "Card with driver 535.104.05 .*CUDA unknown error"),
        ((None, "580.65.06", "7.5"), "not compiled with CUDA"),
        (("13.0", "580.65.06", "7.0", CUDA_13), "no kernels for compute capability 7.0"),
        (("12.6", "580.65.06", "12.0", CUDA_12), "no kernels for compute capability 12.0"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(computer, setup, words):
    computer(*setup)
    words += ".*580 or later.*cu130.*525 to 579.*cu126.*TORCH_INDEX"
    with pytest.warns(UserWarning, match=f"using the CPU.*{words}"):
        assert device_named("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match=words):
        device_named("cuda")
    assert device_named("cpu") == torch.device("cpu")


@pytest.mark.parametrize(
    ("capability", "kernels"),
    [("7.5", CUDA_13), ("8.9", CUDA_13), ("13.0", CUDA_13), ("6.1", CUDA_12), ("9.0", "gfx90a")],
)
def test_a_gpu_that_works_is_taken_in_silence(computer, capability, kernels):
    computer("13.0", "580.65.06", capability, kernels)
    assert device_named("auto") == device_named("cuda") == torch.device("cuda")
    with pytest.raises(ValueError, match="cuda:1 is not here: torch sees 1"):
        device_named("cuda:1")


@pytest.mark.parametrize("cuda", [None, "13.0"])
@pytest.mark.parametrize("has_nvidia_smi", [True, False])
def test_with_no_gpu_the_cpu_is_taken_in_silence(computer, tmp_path, cuda, has_nvidia_smi):
    computer(cuda)
    if not has_nvidia_smi:
        (tmp_path / "nvidia-smi").unlink()
    assert device_named("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match="torch sees 0"):
        device_named("cuda")


def test_a_gpu_hidden_on_purpose_is_not_mentioned(computer, monkeypatch):
    computer(None, "580.65.06", "8.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device_named("auto") == torch.device("cpu")
