"""Replaying a step as a CUDA graph, for as long as that is seen to equal calling it."""

import dis
import functools
import gc
import math
import operator
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap, zip_longest
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from pbnn_core import _checks, _random

Function = TypeVar("Function", bound=Callable[..., Any])
FEWEST_CALLS = 200  # a shorter loop would not earn back its capture and its checks
_WARM_UP, _FIRST_CHECKS, _CHECK_EVERY = 3, 3, 1000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
#: Their code keeps no state between steps, other than in the instances of their classes.
_LIBRARIES = {"pbnn_core", "torch", "numpy", "pandas", "scipy", "sklearn", *sys.stdlib_module_names}


def graphed(step: Function, device: torch.device | str, calls: int | None = None) -> Function:
    """``step``, which on a GPU is recorded once as a CUDA graph and from then on replayed.

    A small network's step spends its time launching kernels, and a replay launches them all at
    once, without running any Python. On the CPU, or with ``PBNN_CUDA_GRAPHS=0`` in the
    environment, this returns ``step`` itself.

    The first replays, and every thousandth, are compared with ``step`` from the same state and
    random streams. Every call also checks the Python values that ``step`` can reach. If anything
    differs or fails, there is one warning, and ``step`` is called as usual from then on. So a step
    is replayed only if it:

    - changes nothing but tensors on the device, in place: no counter, no list of losses;
    - takes whatever varies as tensors on the device, and returns detached tensors or nothing. A
      call with other shapes, such as a short last batch, is not replayed;
    - never waits for the device, as ``item``, ``nonzero``, ``eigh`` and copies from the CPU do;
    - uses Adam or AdamW with ``fused=True``, whose rate a scheduler may change between calls, or
      another optimiser that can be captured, at a fixed rate.

    Args:
        step: One whole update, from ``zero_grad`` to the optimiser's step. It must not read the
            clock or a file, since only the comparisons would notice.
        device: Where its tensors are.
        calls: How often it will be called, if that is known. Under 200 calls are not replayed.

    Example:
        >>> network = torch.nn.Linear(1, 1)
        >>> optimizer = torch.optim.Adam(network.parameters(), 0.1, fused=True)
        >>> def update(x):
        ...     optimizer.zero_grad()
        ...     (network(x) - 2 * x).square().mean().backward()
        ...     optimizer.step()
        >>> step = graphed(update, "cpu")
        >>> for batch in torch.randn(200, 16, 1):
        ...     step(batch)
        >>> round(network.weight.item(), 1)
        2.0
    """
    if not callable(step):
        raise TypeError(f"step must be a function, got {step!r:.60}")
    device = torch.device(device)
    if device.type != "cuda" or (calls is not None and calls < FEWEST_CALLS):
        return step
    switch = os.environ.get("PBNN_CUDA_GRAPHS") or "1"
    _checks.one_of("PBNN_CUDA_GRAPHS", switch, ("0", "1"))
    return cast(Function, _Graphed(step, device)) if switch == "1" else step


def capturable(function: Function) -> Function:
    """Mark an objective or a log-density as free of waits for the device and of Python state."""
    vars(function)["capturable"] = True
    return function


def is_capturable(function: Callable[..., Any]) -> bool:
    return getattr(function, "capturable", False) is True


class _Graphed:
    """Called like ``step``. A checked call is replayed, undone and then made eagerly, so that
    after a fault the run goes on from where an eager one would be."""

    _state: "_State"  # from the second call on

    def __init__(self, step: Callable[..., Any], device: torch.device) -> None:
        self._step, self._device, self._usual_call = step, device, ""
        self._calls, self._unchecked, self._is_eager = 0, 0, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_eager:
            return self._step(*args, **kwargs)
        try:
            is_ready = self._is_ready((args, kwargs))
            is_due = self._calls <= _WARM_UP + _FIRST_CHECKS or self._calls % _CHECK_EVERY == 0
            agrees_with = self._rehearse((args, kwargs)) if is_ready and is_due else None
        except Exception as error:  # that of ending a spoilt capture names no cause
            self._give_up(str(error.__context__ or error).partition("\n")[0].rstrip("."))
            return self._step(*args, **kwargs)
        if is_ready and not is_due:
            result = self._replay((args, kwargs))
            self._unchecked += 1
        else:
            with _side_stream(self._device):
                result = self._step(*args, **kwargs)
        if self._calls > 1:
            self._last_gradients = self._state.gradients()
        if agrees_with:
            if not agrees_with(result):
                self._give_up("a replay differed from a call")
            self._unchecked = 0
        return result

    def _is_ready(self, arguments: Any) -> bool:
        """False in the warm-up, and for a call unlike the first. It raises if no graph will do."""
        if self._calls > 1 and self._state.has_changed(self._last_gradients):
            self._unchecked = 0  # no replay has missed it
            changed = "a Python value, a grad or a CPU tensor (as in Adam without fused=True)"
            raise ValueError(f"{changed} changed between calls")
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        signature = repr((_map(_signature, arguments), torch.is_grad_enabled(), autocast))
        if self._calls and signature != self._usual_call:
            return False
        self._calls, self._usual_call = self._calls + 1, signature
        if self._calls == 2:  # the first call has made the lazy state, such as Adam's
            self._state = _State(self._step, self._device)
        if self._calls == _WARM_UP + 1:
            self._capture(arguments)
        return self._calls > _WARM_UP

    def _capture(self, arguments: Any) -> None:
        state, self._inputs = self._state, _map(Tensor.clone, arguments)
        with state.undone(), state.rates_on_device(), _side_stream(self._device):
            with _capturing(state.generators) as self._graph:
                self._outputs = self._step(*self._inputs[0], **self._inputs[1])
            self._gradients = state.gradients()
        _map(_signature, self._outputs)

    def _replay(self, arguments: Any) -> Any:
        for fixed, given in zip(_tensors(self._inputs), _tensors(arguments), strict=True):
            fixed.copy_(given)
        with self._state.rates_on_device():
            self._graph.replay()
        self._state.set_gradients(self._gradients)
        return _map(Tensor.clone, self._outputs)  # which the next replay overwrites

    def _rehearse(self, arguments: Any) -> Callable[[Any], bool]:
        """Replay twice, to no effect. It gives a test of the eager call, which takes its result."""
        state, replays = self._state, []
        start = _map(Tensor.clone, state.values(arguments))
        for _ in range(2):
            with state.undone():
                end = state.values(arguments, self._replay(arguments), state.gradients())
                replays.append(_map(Tensor.clone, end))
                streams = state.streams()

        def agrees_with(result: Any) -> bool:
            called = state.values(arguments, result, state.gradients())
            if [value.shape for value in called] != [value.shape for value in replays[0]]:
                return False
            ends = zip_longest(called, *replays, start, fillvalue=0)
            return state.streams() == streams and all(starmap(_is_close, ends))

        return agrees_with

    def _give_up(self, reason: str) -> None:
        self._is_eager = True
        vars(self).pop("_graph", None)  # and so its memory
        if self._unchecked:
            reason += f". The last {self._unchecked} steps were replayed, and may be wrong"
            _warn_once.cache_clear()
        _warn_once(getattr(self._step, "__qualname__", type(self._step).__qualname__), reason)


class _State:
    """All that a step can reach, through attributes, items, closures and the globals that the
    user's functions name. A graph freezes the Python values among that."""

    def __init__(self, step: Callable[..., Any], device: torch.device) -> None:
        self._holders: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._found: dict[int, Any] = {}  # they are held, so that no id is reused
        waiting = [step, *_random.global_generators(device)]
        while waiting:
            if id(value := waiting.pop()) not in self._found:
                self._found[id(value)] = value
                waiting += self._watch(value)
        self.generators, self._arrays = self._all(torch.Generator), self._all(Tensor, np.ndarray)
        self._tensors = [tensor for tensor in self._all(Tensor) if tensor.is_cuda]
        self._parameters = [t for t in self._tensors if t.is_leaf and t.requires_grad]
        self._rates = [  # CUDA's kernel reads a float32, whatever the dtype of the parameters
            (group, torch.zeros((), dtype=torch.float32, device=device))
            for optimizer in self._all(torch.optim.Adam, torch.optim.AdamW)
            for group in optimizer.param_groups
            if group["fused"]
        ]
        self._frozen = self._python_values()

    def _watch(self, value: Any) -> list[Any]:
        """Start to watch what ``value`` holds, and give that, to be watched in turn."""
        if isinstance(value, (Iterator, random.Random, np.random.Generator, np.random.RandomState)):
            raise ValueError(f"it holds a {type(value).__name__}, whose state is hidden")
        if isinstance(value, FunctionType):
            self._globals += (named := list(_globals_named(value.__code__, value.__globals__)))
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            return held + [space[name] for space, name in named]
        is_library_class = isinstance(value, type) and _is_library(value.__module__)
        if is_library_class or isinstance(value, (*_PLAIN, Tensor, np.ndarray, ModuleType, Logger)):
            return []
        getattr(value, "__dict__", None)  # Python makes it on demand, which would be a change
        self._holders.append(value)
        return gc.get_referents(value)

    def _all(self, *kinds: type) -> list[Any]:
        return [value for value in self._found.values() if isinstance(value, kinds)]

    def _python_values(self) -> list[Any]:
        with self.rates_on_device():
            held = gc.get_referents(*self._holders) + [s.get(name) for s, name in self._globals]
        return [v if type(v) in _PLAIN else id(v) for v in held] + [*map(_contents, self._arrays)]

    def has_changed(self, gradients: list[Tensor | None]) -> bool:
        are_kept = all(map(operator.is_, self.gradients(), gradients))
        return not are_kept or self._python_values() != self._frozen

    def values(self, *more: Any) -> list[Tensor]:
        return [tensor.detach() for tensor in _tensors((self._tensors, more))]

    def streams(self) -> bytes:
        of_torch = [generator.get_state().numpy() for generator in self.generators]
        return pickle.dumps((of_torch, random.getstate(), np.random.get_state()))

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters]

    def set_gradients(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    @contextmanager
    def undone(self) -> Iterator[None]:
        gradients, streams = self.gradients(), [(g, g.get_state()) for g in self.generators]
        saved = [(tensor, tensor.clone()) for tensor in self.values(gradients)]
        try:
            yield
        finally:
            self.set_gradients(gradients)
            for generator, stream in streams:
                generator.set_state(stream)
            for tensor, value in saved:
                if not torch.equal(tensor, value):  # an expanded constant cannot be written to
                    tensor.data.copy_(value)

    @contextmanager
    def rates_on_device(self) -> Iterator[None]:
        """Inside the block each fused Adam reads its present rate from a tensor, as a graph must.
        Outside it, the optimisers are as schedulers and checkpoints expect them."""
        given = [{key: group[key] for key in ("lr", "capturable")} for group, _ in self._rates]
        try:
            for group, rate in self._rates:
                group.update(lr=rate.fill_(group["lr"]), capturable=True)
            yield
        finally:
            for (group, _), options in zip(self._rates, given, strict=True):
                group.update(options)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """Where torch wants a warm-up and a capture. Work in the block overlaps with none outside."""
    torch.cuda.synchronize(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    with torch.cuda.stream(_stream(index)):
        yield
    torch.cuda.synchronize(device)


@functools.cache  # cuBLAS keeps a workspace for every stream that it has met
def _stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextmanager
def _capturing(generators: list[torch.Generator]) -> Iterator[torch.cuda.CUDAGraph]:
    def new_graph() -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        for generator in generators:
            if generator.device.type == "cuda":
                graph.register_generator_state(generator)
        return graph

    gc.collect()  # to collect an earlier graph during the capture would spoil it
    stream, mode = torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # the step gave its own in the warm-up
        graph = new_graph()
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                torch.cuda.set_sync_debug_mode("error")  # a wait raises before it spoils anything
                yield graph
        except RuntimeError:  # only a capture that succeeds takes generators out of capture mode
            (empty := new_graph()).capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _is_close(called: Tensor, replayed: Tensor, again: Tensor, start: Tensor | int) -> bool:
    """A replay may miss by a thousandth of the step's own change, as its rate is a float32. Some
    kernels add in a random order, and the gap between two replays shows how much that matters."""
    if not called.numel() or not called.is_floating_point():
        return torch.equal(called, replayed)
    change, noise = (gap.abs().nan_to_num(0, 0).max() for gap in (called - start, replayed - again))
    rtol, atol = 4 * torch.finfo(called.dtype).eps, float(change / 1000 + 10 * noise)
    return torch.allclose(replayed, called, rtol, atol, equal_nan=True)


def _signature(tensor: Tensor) -> Any:
    if not tensor.is_cuda or tensor.requires_grad:
        raise ValueError("its arguments and results must be detached tensors on the GPU")
    return tensor.shape, tensor.dtype, tensor.device


def _contents(array: Tensor | np.ndarray) -> Any:
    """Where a tensor on the device lies, or what a small array on the CPU holds."""
    if isinstance(array, Tensor) and not array.is_cpu:
        return array.data_ptr(), array.requires_grad
    return math.prod(array.shape) <= 1000 and repr(array.tolist())


def _map(function: Callable[[Tensor], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {name: _map(function, part) for name, part in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_map(function, part) for part in nest])
    if not isinstance(nest, (Tensor, *_PLAIN)):
        raise TypeError(f"it takes or gives a {type(nest).__name__}")
    return function(nest) if isinstance(nest, Tensor) else nest


def _tensors(nest: Any) -> list[Tensor]:
    _map((found := list[Tensor]()).append, nest)
    return found


def _globals_named(code: CodeType, space: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """It follows the user's modules too, as in ``settings.beta``."""
    spaces = [] if _is_library(space.get("__name__")) else [space]
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for each in spaces:  # which grows
        for name in filter(each.__contains__, loaded if each is space else code.co_names):
            yield each, name
            if isinstance(module := each[name], ModuleType) and not _is_library(module.__name__):
                spaces += [vars(module)] if vars(module) not in spaces else []
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _globals_named(nested, space)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.cache  # Python's own filter forgets whenever the filters change
def _warn_once(name: str, reason: str) -> None:
    problem = f"{name} is not replayed as a CUDA graph, and so is slower: {reason}."
    warnings.warn(f"{problem} PBNN_CUDA_GRAPHS=0 turns graphs off.", stacklevel=1)
