"""A module without its tensors, and working copies of it that are given them for one call."""

import copy
import dis
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from pbnn_core.models._batched import hooks, inputs
from pbnn_core.models._batched.inputs import Inputs

Output = str | int | Callable[[Any], Tensor] | None
#: An output, and the module's buffers after the call if it was in training mode.
Result = tuple[Tensor, dict[str, Tensor]]

_DEPTH = 7  # references from a layer that are followed; further on lies the rest of the program


class _Stale:
    """Stands for a tensor that was computed from the original's weights."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> None:
        raise ValueError(
            "the network uses a tensor that was computed from its weights before this call; "
            "compute it in forward, tie the parameters themselves, or detach it"
        )


class Template:
    """``module`` never runs, so it holds nothing that a call leaves behind, such as a cache.
    In place of each tensor it has a NaN, so that a use outside a call cannot pass unseen."""

    def __init__(self, network: nn.Module, output: Output) -> None:
        self.output, self.signature = output, inputs.Signature(network)
        #: Whether the network has turned out to take gradients in its forward pass.
        self.differentiates = False
        tensors = dict(chain(network.named_parameters(), network.named_buffers()))
        #: Sparse buffers cannot be stacked, so all members share them.
        self.sparse = {n: t.detach().clone() for n, t in tensors.items() if inputs.is_sparse(t)}
        self.buffers = [name for name, _ in network.named_buffers() if name not in self.sparse]
        #: For each place that holds a tensor, the first name of that tensor, which may be tied.
        self.names: dict[str, str] = {}
        first = {id(tensor): name for name, tensor in tensors.items()}
        stand_ins: dict[int, Any] = {key: nn.Parameter(torch.tensor(math.nan)) for key in first}
        layers = set(map(id, network.modules()))
        for path, layer in network.named_modules():
            how: Any = {"prefix": path, "recurse": False, "remove_duplicate": False}
            own = chain(layer.named_parameters(**how), layer.named_buffers(**how))
            self.names |= {place: first[id(tensor)] for place, tensor in own}
            for value in _held(layer, layers):
                if isinstance(value, Tensor) and not value.is_leaf and id(value) not in first:
                    blank = value.new_full((), math.nan).expand(value.shape)
                    # The hooks of weight_norm and pruning compute it again in every call.
                    stand_ins[id(value)] = blank if hooks.on_layer(layer) else _Stale()
        self.module: Any = copy.deepcopy(network, stand_ins)
        originals, layers = {*first, *layers}, set(map(id, self.module.modules()))
        for path, layer in self.module.named_modules():
            if not originals.isdisjoint(map(id, _held(layer, layers))):
                raise ValueError(
                    f"a hook or a function of {path or 'the network'} holds the network's own "
                    "layers or weights, and would go on using those in each copy; let a hook use "
                    "its first argument, or write a method or a functools.partial in its place"
                )


def _held(layer: nn.Module, others: set[int]) -> Iterator[Any]:
    """What a layer refers to, short of the ``others``, by their ids. ``deepcopy`` does not look
    inside functions, but this does."""
    found = list(vars(layer).values())
    for _ in range(_DEPTH):
        level, found = {id(value): value for value in found if id(value) not in others}, []
        for value in level.values():
            yield value
            if isinstance(value, FunctionType):
                code = dis.get_instructions(value)
                found += [
                    value.__globals__.get(i.argval) for i in code if i.opname == "LOAD_GLOBAL"
                ]
                found += gc.get_referents(
                    value.__defaults__, value.__kwdefaults__, *value.__closure__ or ()
                )
            elif not isinstance(value, type | ModuleType | Tensor):
                found += gc.get_referents(value)


class WorkingCopy(nn.Module):
    """For one thread at a time."""

    def __init__(self, template: Template) -> None:
        super().__init__()
        self.template, self.module = template, copy.deepcopy(template.module)
        self._training_layers = [layer for layer in self.module.modules() if layer.training]
        self._recurrent = [layer for layer in self.modules() if isinstance(layer, nn.RNNBase)]

    def run(
        self, tensors: Mapping[str, Tensor], x: Inputs, training: bool, then: Any = None
    ) -> Result:
        """``then(output)`` is called while the module still has its tensors."""
        for layer in self._training_layers:  # one handed over in eval mode stays in it
            if layer.training != training:  # setting it is slow
                layer.training = training
        placed = {f"module.{place}": tensors[name] for place, name in self.template.names.items()}
        if torch.jit.is_tracing():  # which functional_call refuses
            return self._holding(placed)(x, then), {}
        output = torch.func.functional_call(self, placed, (x, then), tie_weights=False)
        buffers = {}
        for name in self.template.buffers if training else ():
            before, after = tensors[name], placed[f"module.{name}"]  # which may be a new tensor
            buffers[name] = after if getattr(after, "shape", None) == before.shape else before
        return output, buffers

    def _holding(self, placed: Mapping[str, Tensor]) -> Self:
        other = copy.deepcopy(self, {id(self.template): self.template})
        for place, tensor in placed.items():
            path, _, name = place.rpartition(".")
            delattr(layer := other.get_submodule(path), name)
            setattr(layer, name, tensor)
        return other

    def __call__(self, x: Inputs, then: Any) -> Tensor:
        """On a copy of ``x``, which the network may change."""
        x, cudnn = inputs.apply(torch.clone, x), torch.backends.cudnn
        # cuDNN has no backward pass for an RNN in eval mode, so torch's own kernels run that.
        is_in_eval_mode = not all(layer.training for layer in self._recurrent)
        if avoids_cudnn := is_in_eval_mode and torch.is_grad_enabled() and cudnn.enabled:
            cudnn.enabled = False
        try:
            output = _picked(self.template.signature.call(self.module, x), self.template.output)
        finally:
            if avoids_cudnn:
                cudnn.enabled = True
        return output if then is None else then(output)

    def with_autograd(
        self, tensors: Mapping[str, Tensor], x: Inputs, training: bool, then: Any = None
    ) -> Result:
        """For a network that differentiates in ``x``, even where we want no gradient."""
        is_wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {n: t.clone() if t.is_inference() else t for n, t in tensors.items()}
            x = inputs.apply(lambda part: part.clone().requires_grad_(part.is_floating_point()), x)
            output, buffers = self.run(tensors, x, training, then)
        return output if is_wanted else output.detach(), buffers

    def alone(self, tensors: Mapping[str, Tensor], x: Inputs, training: bool) -> Result:
        """A call outside vmap, with autograd if the network fails without it."""
        if self.template.differentiates:
            return self.with_autograd(tensors, x, training)
        try:
            return self.run(tensors, x, training)
        except RuntimeError:
            result = self.with_autograd(tensors, x, training)
            self.template.differentiates = True
            return result


def _picked(result: Any, output: Output) -> Tensor:
    if output is None and isinstance(result, Mapping) and "logits" in result:
        output = "logits"  # as Hugging Face names them
    if callable(output):
        result = output(result)
    elif isinstance(result, Mapping) and output is not None and output not in result:
        raise ValueError(f"output must be one of {list(result)}, got {output!r}")
    elif isinstance(output, str) and not isinstance(result, Mapping):
        result = getattr(result, output)
    elif output is not None:
        result = result[output]
    if not isinstance(result, Tensor):
        keys = f" with keys {list(result)}" if isinstance(result, Mapping) else ""
        raise TypeError(
            f"the network returned a {type(result).__name__}{keys}; pass output= (a key, a "
            "position or a function) to PartialBayes to pick a tensor from it"
        )
    return torch.atleast_1d(result)  # squeeze() leaves a single row with no axis
