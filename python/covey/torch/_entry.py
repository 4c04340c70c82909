from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from covey import _core
from covey.torch._guard import Gradient
from covey.torch._watched import unwatched
from torch import Tensor, nn

if TYPE_CHECKING:
    from covey.torch._binding import Binding

_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()


def entry_of(parameter: Tensor) -> Entry | None:
    return _entries.get(id(parameter))


def weakly(method: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """Autograd's nodes hide their hooks from the garbage collector, so a hook must not hold what holds the node."""
    reference = weakref.WeakMethod(method)

    def call(*given: Any) -> None:
        if alive := reference():
            alive(*arguments, *given)

    return call


class Entry:
    """One parameter, and its two places in the arena."""

    def __init__(self, binding: Binding, index: int, name: str, parameter: Tensor) -> None:
        self.binding, self.index, self.name, self.parameter = binding, index, name, parameter
        self.layout = (parameter.dtype, parameter.shape, parameter.stride())
        self.slot = self.view(gradient=True)
        self.guard = Gradient.over(self.slot, weakly(binding.reveal, index))
        self.version = -1
        self.finite_at = -1  # The version of the slot that is known to be finite.
        self.is_placeholder = False  # Its `.grad` is the guard, but the slot holds no gradient.
        self.accumulator: Any = None
        self.hooks: list[Any] = []
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(self.view(gradient=False), parameter.requires_grad))
        else:
            parameter.data = self.view(gradient=False)
        self.address = parameter.data_ptr()
        _entries[id(parameter)] = self

    def view(self, *, gradient: bool) -> Tensor:
        dtype, shape, strides = self.layout
        with torch.inference_mode(False), torch.device("cpu"):
            engine = self.binding.engine
            if not shape.numel():
                flat = torch.empty(0, dtype=dtype, device=self.binding.device)
            elif engine.is_on_gpu():
                flat = torch.from_dlpack(engine.arena_dlpack(self.index, gradient, self.binding.gpu)).view(dtype)
            else:
                flat = torch.frombuffer(engine.arena_bytes(self.index, gradient), dtype=dtype)
            return flat.as_strided(shape, strides).detach()

    def take_gradient(self) -> bool:
        """Moves a gradient that autograd made into the arena. True if the arena's has changed since the last call."""
        gradient = self.parameter.grad
        if gradient is None:
            return False
        if gradient is not self.guard:
            if gradient.is_sparse:
                self.slot.zero_().add_(gradient.detach())
            elif gradient is not self.slot:
                self.slot.copy_(gradient.detach())
            self.parameter.grad = self.guard
        changed, self.version = self.version != self.slot._version, self.slot._version
        self.is_placeholder = self.is_placeholder and not changed
        return changed

    def will_accumulate(self) -> bool | None:
        """Whether this backward pass adds to `.grad`. None if its caller, or a hook, wants to see the gradient."""
        with unwatched():
            if not self.hooks or self.parameter._backward_hooks or self.parameter._post_accumulate_grad_hooks:
                return None
        try:
            return torch._C._will_engine_execute_node(self.accumulator)
        except RuntimeError:  # Its answer under torch.autograd.grad.
            return None

    def is_in_arena(self) -> bool:
        with unwatched():
            return self.parameter.data_ptr() == self.address

    def return_to_arena(self) -> None:
        """After something has replaced the parameter's memory."""
        parameter, (dtype, shape, _) = self.parameter, self.layout
        if (parameter.dtype, parameter.shape, parameter.device) != (dtype, shape, self.binding.device):
            raise _core.Error(
                f"{self.name} was {dtype} {list(shape)} on {self.binding.device} at distribute() and is now "
                f"{parameter.dtype} {list(parameter.shape)} on {parameter.device}; convert or move the model first"
            )
        values = parameter.detach()  # First, since this gathers a split parameter into the arena.
        parameter.data = self.view(gradient=False).copy_(values)


def take_gradients(entries: list[Entry]) -> list[Entry]:
    """As `Entry.take_gradient`, with one launch for all. Returns those that have changed."""
    slots, gradients = [], []
    for entry in entries:
        gradient = entry.parameter.grad
        if gradient is not None and gradient is not entry.guard and not gradient.is_sparse:
            slots.append(entry.slot)
            gradients.append(gradient)
            entry.parameter.grad, entry.version = entry.guard, -1
    if slots:
        with torch.no_grad():
            torch._foreach_copy_(slots, gradients)
    return [entry for entry in entries if entry.take_gradient()]
