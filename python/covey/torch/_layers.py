"""Replacements for the `forward` of linear and batch-norm layers.

They are bound methods named `forward` that look their layer's state up elsewhere. So a copied or pickled model is a
plain one, which needs no Covey.
"""

from __future__ import annotations

import types
import weakref
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

import torch
from covey import _core
from covey.torch import _batch_norm, _linear
from covey.torch._binding import Binding
from torch import Tensor, nn

_synchronised: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Binding]] = weakref.WeakKeyDictionary()


class _Linear:
    def forward(self: Any, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only a branch of exactly this form
            if _linear.can_write_to_arena(input, self.weight):
                return _linear.apply(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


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
    binding = _synchronised[layer]() if layer in _synchronised else None
    return _batch_norm.train(layer, input, binding) if binding else _BatchNorm.forward(layer, input)


def split_batch_norms(model: nn.Module, *, synchronise: bool) -> tuple[list[nn.Module], bool]:
    """The layers to synchronise, and whether any others remain."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    chosen = {name: layer for name, layer in layers.items() if synchronise or isinstance(layer, nn.SyncBatchNorm)}
    for name, layer in chosen.items():
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise _core.Error(f"{name} cannot be synchronised: {type(layer).__name__} has a forward() of its own")
    return list(chosen.values()), len(chosen) < len(layers)


def install(model: nn.Module, batch_norms: list[nn.Module], binding: Binding) -> None:
    for layer in batch_norms if binding.group.size > 1 else []:
        _synchronised[layer] = weakref.ref(binding)
        layer.forward = types.MethodType(_Norm.forward, layer)
    for layer in model.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer) and layer.weight.nbytes >= _linear.MIN_BYTES:
            layer.forward = types.MethodType(_Linear.forward, layer)  # type: ignore[method-assign]
