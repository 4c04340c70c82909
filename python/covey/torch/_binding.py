from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch import _batches
from covey.torch._guard import Arriving, Gradient
from covey.torch._tensors import describe_all, plain_name
from torch import Tensor, nn

_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()


def entry_of(parameter: Tensor) -> Entry | None:
    return _entries.get(id(parameter))


def _weakly(method: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """Autograd's nodes hide their hooks from the garbage collector, so a hook must not hold what holds the node."""
    reference = weakref.WeakMethod(method)

    def call(*_: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return call


class Entry:
    """One parameter, and its two places in the arena."""

    def __init__(self, binding: Binding, index: int, name: str, parameter: Tensor) -> None:
        self.binding, self.index, self.name, self.parameter = binding, index, name, parameter
        self.layout = (parameter.dtype, parameter.shape, parameter.stride())
        self.slot = self.view(gradient=True)
        self.guard = Gradient.over(self.slot, _weakly(binding.reveal))
        self.version = -1
        self.finite_at = -1  # The version of the slot that is known to be finite.
        self.is_placeholder = False
        self.accumulator: Any = None
        self.hooks: list[Any] = []
        parameter.data = self.view(gradient=False)
        self.address = parameter.data_ptr()

    def view(self, *, gradient: bool) -> Tensor:
        dtype, shape, strides = self.layout
        with torch.inference_mode(False):
            memory = self.binding.engine.arena_bytes(self.index, gradient)
            flat = torch.frombuffer(memory, dtype=dtype) if memory.size else torch.empty(0, dtype=dtype)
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

    def return_to_arena(self) -> None:
        """After something has replaced the parameter's memory."""
        parameter, (dtype, shape, _) = self.parameter, self.layout
        if (parameter.dtype, parameter.shape, parameter.device.type) != (dtype, shape, "cpu"):
            raise _core.Error(
                f"{self.name} was {dtype} {list(shape)} at distribute() and is now {parameter.dtype} "
                f"{list(parameter.shape)} on {parameter.device}; convert the model first"
            )
        parameter.data = self.view(gradient=False).copy_(parameter.detach())


class Binding:
    """Ties a module's tensors to an engine's arena, and tells the engine what happens to their gradients."""

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        trained: Collection[Tensor],
        options: _core.TrainingOptions,
        *,
        has_local_batch_norm: bool,
        overlap_forward: bool,
    ) -> None:
        self.group, self.overlap_forward = group, overlap_forward
        # A parameter that another optimizer trains stays with it.
        named = [
            (plain_name(name), parameter)
            for name, parameter in model.named_parameters()
            if parameter in trained or (parameter.is_floating_point() and not entry_of(parameter))
        ]
        for name, parameter in named:
            Arriving.end(parameter)
            if overlap_forward and type(parameter) is not nn.Parameter:
                raise _core.Error(f"overlap_forward needs plain parameters, and {name} is a {type(parameter).__name__}")
        self.buffer_places = [
            (plain_name(f"{path}.{name}".lstrip(".")), module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        parameters = describe_all(named)
        _refuse_aliases(named)
        buffers = describe_all((full, getattr(module, name)) for full, module, name in self.buffer_places)
        self.engine = _core.engine(group._core, parameters, buffers, options, has_local_batch_norm, overlap_forward)
        self.entries: list[Entry] = []
        self.in_pass = False
        self.has_new_gradients = self.warns_of_assignment = False
        for index, (name, parameter) in enumerate(named):
            if earlier := entry_of(parameter):
                earlier.binding.release(earlier)
            self.entries.append(Entry(self, index, name, parameter))
            _entries[id(parameter)] = self.entries[-1]
        self.by_index = list(self.entries)
        self.notice_changes()
        self.has_new_gradients = False  # Any that came before distribute() may be read by one rank alone.
        self.warns_of_assignment = group.rank == 0 and group.size > 1

    def release(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.engine.gradient_dropped(entry.index)
        for hook in entry.hooks:
            hook.remove()

    def hook(self, entry: Entry) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            node = entry.accumulator = torch.autograd.graph.get_gradient_edge(entry.parameter).node
        entry.hooks = [
            node.register_prehook(_weakly(self.begin_pass)),
            node.register_hook(_weakly(self.on_gradient, entry.index)),
        ]

    def begin_pass(self) -> None:
        """Before a backward pass changes any gradient, since a new batch may rescale those that are there."""
        if self.in_pass:
            return
        self.wait_for_weights()
        self.notice_gradients()
        self.engine.set_batch(*_batches.current())
        self.in_pass = True
        torch.autograd.Variable._execution_engine.queue_callback(self.end_pass)

    def on_gradient(self, index: int) -> None:
        entry = self.by_index[index]
        if entry.take_gradient():
            self.has_new_gradients = True
            self.engine.gradient_ready(index, entry.finite_at == entry.version)

    def end_pass(self) -> None:
        """Other workers may have used what this one did not, and code that clips must find those gradients too."""
        self.in_pass = False
        for entry in self.entries if self.group.size > 1 else []:
            if entry.parameter.grad is None and entry.parameter.requires_grad:
                entry.parameter.grad = entry.slot.zero_()
                entry.take_gradient()
                entry.is_placeholder = True

    def reveal(self) -> None:
        if self.has_new_gradients and not self.in_pass:
            self.reduce_gradients()

    def reduce_gradients(self) -> None:
        self.notice_gradients()
        self.has_new_gradients = False
        self.engine.reduce_gradients()
        self.show_gradients()

    def show_gradients(self) -> None:
        for entry in self.entries:
            entry.parameter.grad = entry.guard if self.engine.has_gradient(entry.index) else None
            entry.is_placeholder = False

    def clear_gradients(self, parameters: Collection[Tensor], *, set_to_none: bool) -> None:
        self.in_pass = self.has_new_gradients = False
        for parameter in parameters:
            entry = entry_of(parameter)
            if entry and entry.binding is self:
                self.engine.gradient_dropped(entry.index)
            if set_to_none or (entry and entry.is_placeholder):
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def notice_gradients(self) -> None:
        """Catches up with gradients that were cleared, edited or assigned outside a backward pass."""
        for entry in self.entries:
            gradient = entry.parameter.grad
            if gradient is not None and gradient is not entry.guard and not self.engine.has_gradient(entry.index):
                self.notice_assignment()
            if gradient is None:
                entry.is_placeholder = False
                self.engine.gradient_dropped(entry.index)
            elif entry.take_gradient() or not (entry.is_placeholder or self.engine.has_gradient(entry.index)):
                self.engine.gradient_changed(entry.index)

    def notice_assignment(self) -> None:
        if self.has_new_gradients or self.engine.gradients_are_reduced():
            return
        self.has_new_gradients = True
        self.engine.set_batch(*_batches.current())
        if self.warns_of_assignment:
            self.warns_of_assignment = False
            _core.log(
                "a gradient that is assigned to .grad stays this worker's own until step(); "
                "to clip or read the global one, call optimizer.reduce_gradients() first"
            )

    def notice_changes(self) -> None:
        self.in_pass = False
        self.wait_for_weights()
        for entry in self.entries:
            if entry.parameter.data_ptr() != entry.address:
                entry.return_to_arena()
        self.watch_unfrozen()
        self.notice_gradients()
        buffers = [getattr(module, name) for _, module, name in self.buffer_places]
        self.engine.move_buffers([(buffer.data_ptr(), buffer.nbytes) for buffer in buffers])

    def watch_unfrozen(self) -> None:
        for entry in self.entries:
            if entry.accumulator is None and entry.parameter.requires_grad:
                self.hook(entry)

    def after_step(self) -> None:
        self.has_new_gradients = False
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])
        for entry in self.entries:
            if entry.is_placeholder:
                entry.parameter.grad, entry.is_placeholder = None, False
            if self.overlap_forward:
                Arriving.begin(entry.parameter, partial(self.engine.wait_for_weights, entry.index))

    def wait_for_weights(self) -> None:
        for entry in self.entries if self.overlap_forward else []:
            Arriving.end(entry.parameter)


def _refuse_aliases(named: list[tuple[str, nn.Parameter]]) -> None:
    first_names: dict[int, str] = {}
    for name, parameter in named:
        if parameter.numel() and (first := first_names.setdefault(parameter.data_ptr(), name)) != name:
            raise _core.Error(f"{first} and {name} are two parameters over the same memory; assign one to both places")
