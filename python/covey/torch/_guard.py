"""Tensor classes that make Python code wait for something before it uses a tensor. Autograd's C++ is not affected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

import torch
from covey import _core
from torch import Tensor, nn

_TENSOR: Any = Tensor
_ABOUT_A_TENSOR = {
    *(getattr(Tensor, name).__get__ for name in "shape dtype device layout ndim is_sparse is_cuda is_leaf".split()),  # noqa: SIM905
    *(_TENSOR.requires_grad.__get__, _TENSOR.grad_fn.__get__, _TENSOR.grad.__get__, _TENSOR.grad.__set__),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__hash__),
}
# What zero_grad(set_to_none=False) does.
_CLEARING = {Tensor.requires_grad_, Tensor.detach_, Tensor.zero_}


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
            if function not in _ABOUT_A_TENSOR and function not in _CLEARING:
                guard.reveal()
            return guard.slot

        args, kwargs = tree_map_only(Gradient, plain, (args, kwargs or {}))
        if function == _TENSOR.data.__set__:  # It would point the slot away from the arena.
            args[0].copy_(args[1].detach())
            return None
        return function(*args, **kwargs)


class Arriving(nn.Parameter):
    """What a parameter is between `step()` and its next use, under `overlap_forward`.

    Hooks on modules would miss weights that a parent reads without calling their module, as attention layers do.
    """

    waits: dict[int, Callable[[], None]] = {}  # noqa: RUF012 - by id, to leave the parameter's own attributes alone

    @staticmethod
    def begin(parameter: Tensor, wait: Callable[[], None]) -> None:
        Arriving.waits[id(parameter)] = wait
        parameter.__class__ = Arriving

    @staticmethod
    def end(parameter: Tensor) -> None:
        if isinstance(parameter, Arriving):
            Arriving.waits.pop(id(parameter))()
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            raise _core.Error("overlap_forward cannot be used with torch.compile")
        if function not in _ABOUT_A_TENSOR:
            for leaf in tree_leaves((args, kwargs)):
                Arriving.end(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        Arriving.end(self)
        return self.__deepcopy__(memo)
