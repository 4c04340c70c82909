"""Replacements for the `forward` of linear, embedding and batch-norm layers.

They are bound methods named `forward` that look their layer's state up elsewhere. So a copied or pickled model is a
plain one, which needs no Covey.
"""

import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

import torch
from covey import _core
from covey.torch import _batch_norm, _linear, _split
from covey.torch._binding import Binding
from covey.torch._entry import entry_of
from covey.torch._tensors import plain_name
from torch import Tensor, nn

Layer = Any  # It is an `nn.Linear`, an `nn.Embedding` or Hugging Face's `Conv1D`.
_MIN_BYTES = 128 << 10  # Below this, Python's overhead is more than any gain.

_synchronised: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[Binding], str]] = weakref.WeakKeyDictionary()


class _Linear:
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips only a branch of exactly this form.
            if _split.runs(self.weight, embedding=False):
                return _split.apply(input, self.weight, self.bias)
            if _linear.is_plain_pass(input, self.weight) and input.shape[-1:] == self.weight.shape[1:]:
                return _linear.apply(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


class _Conv1D:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if _linear.is_plain_pass(x, self.weight) and x.shape[-1:] == self.weight.shape[:1]:
                return _linear.apply_transposed(x, self.weight, self.bias)
        return nn.functional.linear(x, self.weight.T, self.bias)


class _Embedding:
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if _split.runs(self.weight, embedding=True) and not input.is_floating_point():
                return _split.apply(input, self.weight, None, embedding=True)
            if _linear.is_plain_pass(input, self.weight):
                return _linear.look_up(self, input)
        return nn.functional.embedding(input, self.weight, self.padding_idx, sparse=self.sparse)


class _Norm:
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.training:
                return _train_batch_norm(self, input)  # type: ignore[no-any-return]
        tracked = self.running_mean is not None
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, not tracked, 0.0, self.eps
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _train_batch_norm(layer: _BatchNorm, input: Tensor) -> Tensor:
    binding = _synchronised[layer][0]() if layer in _synchronised else None
    return (
        _batch_norm.train(layer, input, binding, _synchronised[layer][1])
        if binding
        else _BatchNorm.forward(layer, input)
    )


def split_batch_norms(model: nn.Module, *, synchronise: bool) -> tuple[Mapping[str, nn.Module], bool]:
    """Returns the batch norms to synchronise, and whether the model has any others."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    chosen = {name: layer for name, layer in layers.items() if synchronise or isinstance(layer, nn.SyncBatchNorm)}
    for name, layer in chosen.items():
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise _core.Error(f"{name} cannot be synchronised: {type(layer).__name__} has a forward() of its own")
    return chosen, len(chosen) < len(layers)


def _replacement_for(layer: nn.Module) -> Any:
    if type(layer) is nn.Embedding:
        return None if layer.max_norm is not None or layer.scale_grad_by_freq else _Embedding.forward
    if (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return _Conv1D.forward
    return _Linear.forward if type(layer) is nn.Linear else None


def columns_of(layer: Layer) -> int:
    """Returns how many elements of the layer's input make one row."""
    return 1 if isinstance(layer, nn.Embedding) else max(1, layer.weight.shape[isinstance(layer, nn.Linear)])


def find_layers(model: nn.Module) -> dict[str, Layer]:
    """Finds the linear and embedding layers that have their library's own `forward` and a weight of their own."""
    layers: dict[str, Layer] = {}
    for name, layer in model.named_modules():
        if not (replacement := _replacement_for(layer)):
            continue
        known = type(layer).forward, replacement
        untouched = getattr(layer.forward, "__func__", None) in known
        if untouched and isinstance(layer._parameters.get("weight"), nn.Parameter):
            layers[plain_name(name)] = layer
    return layers


def install(layers: Iterable[Layer], batch_norms: Mapping[str, nn.Module], binding: Binding) -> None:
    for name, norm in batch_norms.items() if (binding.group.size > 1 or binding.recovery) else []:
        _synchronised[norm] = weakref.ref(binding), plain_name(name)
        norm.forward = types.MethodType(_Norm.forward, norm)
    for layer in [] if binding.engine.is_on_gpu() else layers:
        entry = entry_of(layer.weight)
        if not entry or entry.binding is not binding:
            continue
        is_laid_out = binding.split_layers.is_split(entry.index) or binding.whole_layers.sends_factors(entry.index)
        if is_laid_out or layer.weight.nbytes >= _MIN_BYTES:
            layer.forward = types.MethodType(_replacement_for(layer), layer)
            entry.has_covey_forward = True
