"""A gradient that makes Python code wait before it is used. Autograd's C++ is not affected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_map_only

from torch import Tensor

_TENSOR: Any = Tensor
_PROPERTIES = "shape dtype device layout ndim itemsize nbytes requires_grad grad_fn grad"
_PROPERTIES += " is_sparse is_cuda is_cpu is_meta is_nested is_leaf"
ABOUT_A_TENSOR = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(_TENSOR.grad.__set__, _TENSOR.requires_grad.__set__, Tensor.requires_grad_),
    *(
        Tensor.size,
        Tensor.dim,
        Tensor.numel,
        Tensor.element_size,
        Tensor.is_floating_point,
        Tensor.__len__,
        Tensor.__hash__,
    ),
}
# What zero_grad(set_to_none=False) does.
_CLEARING = {Tensor.detach_, Tensor.zero_}


class Gradient(Tensor):
    """A parameter's `.grad`. It holds this worker's own gradient, and turns into the global one on first use."""

    slot: Tensor
    reveal: Callable[[], None]

    @staticmethod
    def over(slot: Tensor, reveal: Callable[[], None]) -> Gradient:
        guard = Tensor._make_subclass(Gradient, slot)
        guard.slot, guard.reveal = slot, reveal
        return guard

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(guard: Gradient) -> Tensor:
            if function not in ABOUT_A_TENSOR and function not in _CLEARING:
                guard.reveal()
            return guard.slot

        args, kwargs = tree_map_only(Gradient, plain, (args, kwargs or {}))
        if function == _TENSOR.data.__set__:  # It would point the slot away from the arena.
            args[0].copy_(args[1].detach())
            return None
        return function(*args, **kwargs)
