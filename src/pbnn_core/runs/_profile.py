"""A chapter's three parameters: profile, device and seed."""

import functools
import gc
import os
import re
import subprocess
import warnings
from dataclasses import dataclass
from typing import TypeVar

import torch

from pbnn_core import _checks

T = TypeVar("T")
_REMEDY = (
    "With NVIDIA driver 580 or later and a Turing card or newer, take torch from "
    "https://download.pytorch.org/whl/cu130; with driver 525 to 579, or a Maxwell, Pascal or Volta "
    "card, from https://download.pytorch.org/whl/cu126. Give the address to make as TORCH_INDEX=."
)


@dataclass(frozen=True)
class Run:
    """How large a chapter's experiments are, where they run and from which seed.

    Example:
        >>> Run("paper", torch.device("cpu"), seed=0).size(quick=10, full=600)
        600
    """

    profile: str
    device: torch.device
    seed: int

    @property
    def gives_verdicts(self) -> bool:
        """False in ``quick``, whose runs are too small to support a finding."""
        return self.profile != "quick"

    def size(self, *, quick: T, full: T, paper: T | None = None) -> T:
        """The value for this profile. ``paper`` falls back on ``full``."""
        if self.profile == "quick":
            return quick
        return paper if self.profile == "paper" and paper is not None else full


@functools.cache
def _freeze_libraries() -> None:
    """They are no garbage, and searching them takes time. Only once, or a notebook that is run
    again would keep its earlier models for good."""
    gc.freeze()


def start(profile: str, device: str = "auto", seed: int = 0) -> Run:
    """Check a chapter's parameters and set this process up for them.

    It seeds torch's global generator and takes one CPU thread, which suits small networks and
    makes results independent of the core count; :func:`sweep` uses the other cores. ``quick``
    also computes in float64, so that its printed digits agree between processors.

    Example:
        >>> start("full", "cpu").size(quick=10, full=600)
        600
    """
    _checks.one_of("profile", profile, ("quick", "full", "paper"))
    run = Run(profile, device_named(device), _checks.count("seed", seed, minimum=0))
    if run.device.index is not None:  # so that "cuda", and its generator, mean this one
        torch.cuda.set_device(run.device)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64 if profile == "quick" else torch.float32)
    _freeze_libraries()
    return run


def device_named(name: str) -> torch.device:
    """The device called ``name``. ``auto`` is the GPU if torch can use it, and else the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}")
    device = torch.device("cuda" if name == "auto" else name)
    if device.type == "cpu":
        return device
    try:
        _check_gpu(device)
    except (AssertionError, RuntimeError) as error:  # the first, from a build without CUDA
        card = _card(device.index or 0)
        problem = f"torch {torch.__version__} cannot use the {card} ({error}). {_REMEDY}"
        if name != "auto":
            absent = f"is not here: torch sees {torch.cuda.device_count()} CUDA devices"
            raise ValueError(problem if card else f"device {name} {absent}") from None
        if card:
            warnings.warn(f"using the CPU, since {problem}", stacklevel=3)
        return torch.device("cpu")
    return device


def _check_gpu(device: torch.device) -> None:
    """It runs no kernel, which would hold the card's memory in a process that may not need it."""
    major, minor = torch.cuda.get_device_capability(device)  # this starts CUDA, or says why not
    # A binary (sm_) serves later cards of its generation, and PTX (compute_) all later cards.
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    usable = [int(code) for kind, code in built if kind == "compute" or int(code) // 10 == major]
    if built and not any(code <= 10 * major + minor for code in usable):
        raise RuntimeError(f"it has no kernels for compute capability {major}.{minor}")


def _card(index: int) -> str:
    """An NVIDIA card and its driver, as nvidia-smi names them; empty if there is none to use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return ""
    query = f"nvidia-smi --id={index} --query-gpu=name,driver_version --format=csv,noheader".split()
    try:
        answer = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return ""
    return answer.strip().replace(", ", " with driver ")
