"""A pretend CUDA device. Tensors stay on the CPU, and their storage carries a mark.

Marked tensors say that they are on CUDA, and refuse what CUDA tensors refuse: to meet a CPU tensor
or generator in one operation, and to become NumPy arrays. Values are real, so whole chapters run.
It also knows that fused Adam reads a float32 rate, that cuDNN has no backward pass for an RNN in
eval mode, and which operations wait for the device, which the capture of a graph must not.
It does not see inside ``backward`` (the tests on ``meta`` do), nor a kernel that CUDA lacks.

    python -m tests.pretend_gpu book/PART/CHAPTER.py    # runs the quick profile
"""

import contextlib
import functools
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from pbnn_core import _cuda_graph, _random
from tests.pretend_graph import Generator, Graph, Runtime

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
#: These take a CPU tensor beside a CUDA one, or only look at the second's shape or type.
MIXING = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
MIXING |= {"__set__", "__deepcopy__", "grad", "backward", "result_type", "broadcast_tensors"}
#: These read a value from the device: for Python, for the size of a result, or to check for errors.
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
WAITING |= {"equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "bincount"}
WAITING |= {f"linalg_{name}" for name in ("eigh", "eigvalsh", "svd", "cholesky", "solve", "inv")}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
RANDOM = re.compile(
    "rand|normal_?$|uniform|bernoulli|dropout|exponential|multinomial|poisson|_gamma|dirichlet"
    "|attention|lstm|gru|rnn_"
)


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):  # under vmap or grad
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def marked(tensor):
    return getattr(storage(tensor), "on_gpu", False)


def mark(value):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor):
            storage(tensor).on_gpu = True
    return value


def is_device(value):
    return isinstance(value, torch.device) or isinstance(value, str) and value[:3] in ("cpu", "cud")


def waits(name, args, tensors, on_gpu):
    """Copies to and from the device wait too, and so does an index that has to be copied."""
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
        indices = [part for part in parts if isinstance(part, Tensor) and part.ndim]
        masks = name == "__getitem__" and any(index.dtype == torch.bool for index in indices)
        copies = any(isinstance(part, list) for part in parts) or not all(map(marked, indices))
        return on_gpu and (masks or copies)
    if name in FROM_PYTHON and not isinstance(args[name == "new_tensor"], Tensor):
        return on_gpu
    if name in ("to", "cpu", "cuda", "type_as", "copy_", *FROM_PYTHON):
        return marked(tensors[name in ("copy_", "new_tensor")]) != on_gpu
    return on_gpu and name in WAITING


def check_rate(rate):
    if isinstance(rate, Tensor) and marked(rate) and rate.dtype != torch.float32:
        raise RuntimeError(f"fused Adam expected a rate of type Float, but found {rate.dtype}")


def refuse_backward_in_eval_mode(args, results):
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    training = [flag for flag in args if isinstance(flag, bool)][1]
    if torch.backends.cudnn.enabled and not training:
        for result in results:
            if result.requires_grad:
                result.register_hook(refuse)


class PretendGPU(TorchFunctionMode):
    def __init__(self, runtime):
        super().__init__()
        self.runtime = runtime

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if name == "__get__" and marked(args[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = function.__self__.__name__
            return answers[attribute] if attribute in answers else mark(function(*args))
        if name in ("numpy", "__array__") and marked(args[0]):
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if name == "_parse_to" and tensors and marked(tensors[0]):  # module.to(tensor)
            return function(CUDA, tensors[0].dtype)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)

        asked = [torch.device(leaf).type == "cuda" for leaf in leaves if is_device(leaf)]
        args, kwargs = tree_map(lambda leaf: CPU if is_device(leaf) else leaf, (args, kwargs))
        if name in ("cpu", "cuda"):
            function, asked = Tensor.cpu, [name == "cuda"]
        elif name in ("to", "type_as", "new_tensor") and not asked:
            asked = [marked(tensors[0 if name == "new_tensor" else -1])]
        elif name in ("__getitem__", "__setitem__") and marked(args[0]):  # any indices will do
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        places = {marked(t) for t in tensors if t.ndim or marked(t)}
        if len(places) == 2 and not asked and name not in MIXING:
            raise RuntimeError(f"{name} got tensors on two devices")
        on_gpu = asked[0] if asked else True in places
        if name in MIXING and name != "grad":
            on_gpu = name != "broadcast_tensors" and marked(tensors[0]) or places == {True}
        generator = kwargs.get("generator")
        if generator is not None and isinstance(generator, Generator) != bool(on_gpu):
            raise RuntimeError(f"{name} got a generator on another device")
        if self.runtime.is_watching and waits(name, args, tensors, on_gpu):
            self.runtime.wait()
        if name in ("_fused_adam_", "_fused_adamw_"):
            check_rate(kwargs["lr"])

        if on_gpu and RANDOM.search(name):
            with self.runtime.drawing(generator):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if on_gpu and name in RECURRENT:
            refuse_backward_in_eval_mode(args, result)
        if asked and tensors and isinstance(result, Tensor) and marked(result) != on_gpu:
            result = result.clone()  # a move, so the original stays where it is
        return mark(result) if on_gpu else result


class GeneratorOnAnyDevice(type):
    """Stands in for the class ``torch.Generator``, which a CPU build cannot make on CUDA."""

    def __call__(cls, device=CPU):
        return Generator() if torch.device(device).type == "cuda" else torch._C.Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


@contextlib.contextmanager
def pretend_gpu(runtime=None):
    """Gives the device. Pass a ``Runtime`` to count the captures."""
    runtime, group = runtime or Runtime(), Optimizer._group_tensors_by_device_and_dtype

    def generator(seed, device=CPU):
        return (Generator if device.type == "cuda" else torch.Generator)().manual_seed(seed)

    def by_device(lists, with_indices=False):
        groups = group(lists, with_indices)
        return {(lists[0][0].device, dtype): part for (_, dtype), part in groups.items()}

    answers = {
        "device_count": 1,
        "mem_get_info": (2**34, 2**34),
        "current_device": 0,
        "get_device_name": "pretend",
        "get_device_capability": (8, 0),
    }
    answers |= dict.fromkeys(["init", "set_device", "current_stream"])
    cuda = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    cuda |= {
        "default_generators": [runtime.generator],
        "manual_seed_all": runtime.generator.manual_seed,
        "stream": runtime.stream,
        "synchronize": runtime.synchronize,
        "get_sync_debug_mode": lambda: runtime.sync_debug_mode,
        "set_sync_debug_mode": runtime.set_sync_debug_mode,
        "is_current_stream_capturing": lambda: runtime.capture is not None,
        "graph": runtime.graph,
        "CUDAGraph": functools.partial(Graph, runtime),
    }
    _cuda_graph._warn_once.cache_clear()
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(by_device)),
        register_optimizer_step_pre_hook(runtime.check_optimizer),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        mock.patch.object(_random, "generator", generator),
        mock.patch.object(_cuda_graph, "_stream", lambda index: None),
        PretendGPU(runtime),
    ):
        yield CUDA


if __name__ == "__main__":
    warnings.filterwarnings("error", ".* is not replayed as a CUDA graph")
    for path in sys.argv[1:]:
        text = Path(path).read_text(encoding="utf-8")
        text = text.replace('profile = "full"', 'profile = "quick"', 1)
        generator = GeneratorOnAnyDevice("Generator", (), {})
        with pretend_gpu(), mock.patch.object(torch, "Generator", generator):
            code = compile(text.replace('device = "auto"', 'device = "cuda"', 1), path, "exec")
            exec(code, {"__name__": "__main__"})
