"""The tensor subclass behind `.grad`, which reduces the gradient on its first use. Autograd's C++ is not affected."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

unwatched = torch._C.DisableTorchFunctionSubclass
Question = Callable[[], Any]
_TENSOR: Any = Tensor
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
_PROPERTIES = "shape dtype device layout ndim itemsize nbytes requires_grad grad_fn grad _version"
_PROPERTIES += " is_sparse is_cuda is_cpu is_meta is_nested is_leaf"
ABOUT_A_TENSOR = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(_TENSOR.grad.__set__, _TENSOR.requires_grad.__set__, Tensor.requires_grad_),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point),
    *(Tensor.__len__, Tensor.__hash__),
}
_ABOUT_ITS_GRAPH = {_TENSOR.requires_grad.__get__, _TENSOR.grad_fn.__get__}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16}
# What these return lies in the tensor's memory, and cannot be pointed elsewhere later.
_LENDING = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.untyped_storage, Tensor.storage}


def is_called_by(*names: str) -> bool:
    """Whether a function with one of those names is among the two nearest callers outside Covey."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("covey.", "torch.overrides")):
        frame = frame.f_back
    return any(caller and caller.f_code.co_name in names for caller in (frame, frame and frame.f_back))


class Gradient(Tensor):
    """A parameter's `.grad`, or a view of it. It holds this worker's own gradient, and the global one once used."""

    plain: Tensor
    home: weakref.ref[Home]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and type(args[0]) is Gradient else None
        home = first.home() if first is not None else None
        if first is not None and home:
            if function is Tensor.detach_:
                home.take_back()
                home.graph = None
                return first
            if function == _TENSOR.data.__get__:
                # After a step, `.data` is usually read only to call zero_(), which needs no reduction.
                if not home.is_of_last_step():
                    home.reveal()
                return first if home.graph is None else first.detach()
            if function in ABOUT_A_TENSOR:
                about_graph = home.graph is not None and first is home.guard and function in _ABOUT_ITS_GRAPH
                return function(home.graph if about_graph else first.plain, *args[1:], **kwargs)
            if function in _CONVERSIONS and not kwargs:  # A conversion that changes nothing reads no values.
                probe = first.plain.new_empty(0)
                if function(probe, *args[1:]) is probe:
                    return first
            if function is Tensor.zero_ and first is home.guard and home.clear():
                return first
            if function == _TENSOR.data.__set__:  # It would point the guard away from the arena.
                if args[1] is not first:
                    first.copy_(args[1].detach())
                return None
            if first is home.guard and (answer := home.shortcut(function, args, kwargs)) is not None:
                return answer
        return _call(function, args, kwargs)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    used: list[tuple[Any, Tensor]] = []

    def unwrap(value: Any) -> Any:
        if type(value) is Gradient and (home := value.home()):
            home.reveal()
        if type(value) is not Gradient:  # Revealing may have made it a plain tensor.
            return value
        if not (home := value.home()):
            return value.plain
        if function in _LENDING:
            home.lend()
        has_graph = home.graph is not None and value is home.guard and torch.is_grad_enabled()
        is_differentiable = has_graph and name != "detach" and function not in _LENDING
        used.append((value, home.differentiable() if is_differentiable else home.values_of(value)))
        return used[-1][1]

    def wrap(result: Any) -> Any:
        for guard, values in used if type(result) is Tensor else []:
            if result is values:
                return guard
            if _is_alias(result, values) and not result.requires_grad and (home := guard.home()):
                return home.add_member(home.in_slot(result))
        return result

    target: Any = args[0] if in_place and args else None
    args, kwargs = _map(unwrap, args), {key: _map(unwrap, value) for key, value in kwargs.items()}
    if used and used[0][0] is target and not used[0][1].requires_grad:
        with torch.no_grad():  # The arena is no part of any graph.
            return _map(wrap, function(*args, **kwargs))
    return _map(wrap, function(*args, **kwargs))


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """Unlike PyTorch's tree_map, it leaves no cycle of references behind, which would seem to keep a gradient."""
    return type(value)([_map(change, item) for item in value]) if type(value) in (list, tuple) else change(value)


def _over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


class Home:
    """A gradient's slot in the arena, and all the views of it (its members) that the caller holds."""

    def __init__(
        self, slot: Tensor, reveal: Question, clear: Question, is_of_last_step: Question, shortcut: Callable[..., Any]
    ) -> None:
        self.shortcut = shortcut  # It may answer a call on the guard without revealing the gradient.
        self.slot, self.reveal, self.clear, self.is_of_last_step = slot, reveal, clear, is_of_last_step
        self.graph: Tensor | None = None  # This worker's gradient as `create_graph=True` left it.
        # This copy takes the slot's place while NumPy or a graph may point into it.
        self._copy: torch.UntypedStorage | None = None
        self._has_global_graph = False  # Then `graph` lies in the copy.
        self._members: list[weakref.ref[Gradient]] = []
        self.guard = self.add_member(slot)

    def add_member(self, plain: Tensor) -> Gradient:
        member = Tensor._make_subclass(Gradient, plain)
        member.plain, member.home = plain, weakref.ref(self)
        self._members = [other for other in self._members if other() is not None] + [weakref.ref(member)]
        return member

    def values_of(self, member: Gradient) -> Tensor:
        return member.plain if self._copy is None else _over(self._copy, member.plain)

    def in_slot(self, view: Tensor) -> Tensor:
        if self._copy is None or view.dtype != self.slot.dtype:
            return view if self._copy is None else _over(self.slot.untyped_storage(), view)
        return self.slot.as_strided(view.shape, view.stride(), view.storage_offset())

    def forget(self) -> None:
        self.graph, self._copy, self._has_global_graph = None, None, False

    def differentiable(self) -> Tensor:
        """Returns the global gradient's values with the graph of this worker's part, which the step weights alike."""
        assert self.graph is not None
        if not self._has_global_graph:
            self.graph = self.values_of(self.guard).clone().add_(self.graph - self.graph.detach())
            self._copy, self._has_global_graph = self.graph.untyped_storage(), True
        return self.graph

    def lend(self) -> None:
        if self._copy is None:
            self._copy = self.slot.untyped_storage().clone()

    def take_back(self) -> None:
        if self._copy is not None:
            values, self._copy, self._has_global_graph = self.values_of(self.guard), None, False
            if not torch.equal(values, self.slot):
                self.slot.copy_(values)

    def count_references(self) -> tuple[int, int]:
        return sys.getrefcount(self.guard), self.guard._use_count()  # type: ignore[attr-defined]

    def is_kept(self, is_attached: bool) -> bool:
        """Whether the caller has the guard, or a view of it, other than as a parameter's `.grad`."""
        if len(self._members) > 1 and sum(member() is not None for member in self._members) > 1:
            return True
        return self.count_references() != _UNKEPT[is_attached]

    def move_out(self) -> None:
        """Makes all members plain tensors with memory of their own, so that the slot can be used again."""
        storage = self.slot.untyped_storage().clone() if self._copy is None else self._copy
        for member in [other for reference in self._members if (other := reference()) is not None]:
            values = _over(storage, member.plain)
            vars(member).clear()
            member.__class__ = Tensor  # type: ignore[assignment]
            member.data = values


def _count_own_references() -> tuple[tuple[int, int], ...]:
    """Counts a guard's references before and after it becomes a `.grad`. They vary with Python and PyTorch."""
    with torch.inference_mode(False):
        parameter = nn.Parameter(torch.zeros(1, device="cpu"))
        home = Home(torch.zeros(1, device="cpu"), int, int, int, int)
    alone = home.count_references()
    parameter.grad = home.guard
    return alone, home.count_references()


_UNKEPT = _count_own_references()
