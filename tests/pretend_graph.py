"""Streams, generators and graphs of the pretend CUDA device.

A pretend graph records tensor operations, backward pass included, and leaves no effect of them.
A replay repeats them on the same memory, and runs none of the Python that made them.
"""

import contextlib

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Generator(torch.Generator):
    """One that is on the pretend device."""

    device = torch.device("cuda:0")


class Runtime:
    """What CUDA and torch keep for a process."""

    def __init__(self):
        self.generator, self.in_capture_mode = Generator(), set()
        self.sync_debug_mode, self.on_side_stream = 0, False
        self.capture, self.captures = None, 0

    @property
    def is_watching(self):
        """Whether a wait for the device would have any consequence."""
        return bool(self.sync_debug_mode or self.capture)

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    @contextlib.contextmanager
    def stream(self, stream):
        former, self.on_side_stream = self.on_side_stream, True
        try:
            yield
        finally:
            self.on_side_stream = former

    @contextlib.contextmanager
    def graph(self, graph, stream, capture_error_mode):
        """Like ``torch.cuda.graph``, it stays on its stream if the capture cannot be ended."""
        self.on_side_stream, former = True, self.on_side_stream
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
            self.on_side_stream = former

    def wait(self):
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.synchronize()

    def synchronize(self, device=None):
        """The debug mode does not see this wait."""
        if self.capture:
            self.capture.is_spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def check_optimizer(self, optimizer, args, kwargs):
        if self.capture and not all(g.get("capturable", True) for g in optimizer.param_groups):
            raise RuntimeError("Attempting CUDA graph capture of step(), but capturable is False")

    @contextlib.contextmanager
    def drawing(self, generator):
        """A random operation on the device. Given no generator, it leaves the CPU's alone."""
        source = generator or self.generator
        if self.capture and source not in self.in_capture_mode:
            raise RuntimeError("Attempt to increase offset for a generator not in capture mode")
        if source in self.in_capture_mode and not self.capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        if generator is not None:
            yield
            return
        of_cpu = torch.get_rng_state()
        torch.set_rng_state(source.get_state())
        try:
            yield
        finally:
            source.set_state(torch.get_rng_state())
            torch.set_rng_state(of_cpu)


class Graph(TorchDispatchMode):
    """Stands for ``torch.cuda.CUDAGraph``."""

    def __init__(self, runtime):
        super().__init__()
        self.runtime, self.generators, self.is_spoilt = runtime, [runtime.generator], False
        self.operations, self.contents = [], {}

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not self.runtime.on_side_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.streams = [generator.get_state() for generator in self.generators]
        self.runtime.in_capture_mode.update(self.generators)
        self.runtime.capture = self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in tensors((args, kwargs)):
            if tensor.untyped_storage() not in self.contents:
                self.contents[tensor.untyped_storage()] = memory(tensor.untyped_storage()).clone()
        result = function(*args, **kwargs)
        for tensor in tensors(result):
            self.contents.setdefault(tensor.untyped_storage(), None)
        only_a_view = function.is_view or torch.Tag.inplace_view in function.tags
        if function.namespace == "aten" and not only_a_view:
            # Aliases keep the addresses, whatever Python later does to the tensors.
            self.operations.append(
                (function, *tree_map_only(Tensor, alias, (args, kwargs, result)))
            )
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        self.runtime.capture = None
        with torch._C.DisableTorchFunction():
            for storage, content in self.contents.items():  # results are NaN until a replay
                memory(storage).fill_(255) if content is None else memory(storage).copy_(content)
        for generator, stream in zip(self.generators, self.streams, strict=True):
            generator.set_state(stream)
        if self.is_spoilt:  # the generators stay in capture mode, as in torch 2.6
            raise RuntimeError("CUDA error: operation failed due to a previous error")
        self.runtime.in_capture_mode.difference_update(self.generators)
        self.runtime.captures += 1

    @torch.no_grad()
    def replay(self):
        registered = {generator._cdata: generator for generator in self.generators}
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, results in self.operations:
                address = getattr(kwargs.get("generator"), "_cdata", None)
                is_random = torch.Tag.nondeterministic_seeded in function.tags
                drawing = self.runtime.drawing(registered.get(address))
                with drawing if is_random else contextlib.nullcontext():
                    fresh = function(*args, **kwargs)
                for fixed, value in zip(tensors(results), tensors(fresh), strict=True):
                    if fixed.data_ptr() != value.data_ptr():
                        fixed.copy_(value)


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def alias(tensor):
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


def memory(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)
