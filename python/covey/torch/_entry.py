from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch._guard import Home, unwatched
from covey.torch._watched import Asked, watch
from torch import Tensor, nn

_entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
_gradient_of: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]


def entry_of(parameter: Tensor) -> Entry | None:
    return _entries.get(id(parameter))


def weakly(method: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Autograd's nodes hide their hooks from the garbage collector, so a hook must not hold what holds the node."""
    reference = weakref.WeakMethod(method)

    def call(*given: Any) -> Any:
        return alive(*arguments, *given) if (alive := reference()) else None

    return call


class BindingBase:
    """What an entry, and the layers and hooks that find one, may use of its `Binding`."""

    group: Group
    engine: _core.Engine
    device: torch.device
    gpu: int
    buffers: list[Tensor]
    steps_with_others: bool
    with_late_hooks: list[Entry]
    in_pass = False
    has_new_gradients = False  # Whether some gradients are this worker's own, and not yet reduced.
    begin_pass: Callable[[], None]
    wrote: Callable[[Entry], None]
    release: Callable[[Entry], None]
    reveal: Callable[[int], None]
    clear: Callable[[int], bool]
    is_of_last_step: Callable[[int], bool]
    shortcut: Callable[[int, Any, Any, Any], Any]
    on_gradient: Callable[[int], None]
    put_off: Any = None  # While a pipeline's stage runs, this takes the factors of its weight gradients.

    # These three are not kept, since each generation of an elastic job has its own.
    @property
    def whole_layers(self) -> _core.WholeLayers:
        return self.engine.whole_layers()

    @property
    def split_layers(self) -> _core.SplitLayers:
        return self.engine.split_layers()

    @property
    def pipeline(self) -> _core.Pipeline:
        pipeline = self.engine.pipeline()
        assert pipeline
        return pipeline


class Entry:
    """One parameter, and the places in the arena of its values and of its gradient (the slot)."""

    def __init__(self, binding: BindingBase, index: int, name: str, parameter: Tensor) -> None:
        self.binding, self.index, self.name, self.parameter = binding, index, name, parameter
        self.layout = (parameter.dtype, parameter.shape, parameter.stride())
        self._home: Home | None = None  # On a GPU it takes memory, so a frozen parameter has none.
        self.version = -1
        self.finite_at = -1  # The version of the slot that is known to be finite.
        self.is_placeholder = False  # Its `.grad` is the guard, but the slot holds no gradient.
        self.is_uncombined = False  # The last step has left each worker with its own part of the gradient.
        self.is_asked = self.awaits_late_hooks = False
        self.has_covey_forward = False  # Whether it is the weight of a layer whose `forward` Covey has replaced.
        self.has_run_eagerly = False  # Whether that `forward` has run outside compiled code since the last step.
        self.accumulator: Any = None
        self.hooks: list[Any] = []
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(self.view(gradient=False), parameter.requires_grad))
        else:
            parameter.data = self.view(gradient=False)
        self.address = parameter.data_ptr()
        self.edits = 0  # This counts in-place changes that the parameter's version counter misses.
        self._aliases: list[tuple[Tensor, int]] = []  # Results of `.data`, each with its last known version.
        _entries[id(parameter)] = self

    @property
    def home(self) -> Home:
        if self._home is None:
            binding = self.binding
            questions = binding.reveal, binding.clear, binding.is_of_last_step, binding.shortcut
            self._home = Home(self.view(gradient=True), *(weakly(question, self.index) for question in questions))
        return self._home

    @property
    def slot(self) -> Tensor:
        return self.home.slot

    @property
    def gradient(self) -> Tensor | None:
        """The parameter's `.grad`, read without any communication."""
        return _gradient_of(self.parameter)

    def shows_slot(self) -> bool:
        return self._home is not None and _gradient_of(self.parameter) is self._home.guard

    def show_slot(self, *, is_placeholder: bool) -> None:
        self.parameter.grad, self.version, self.is_placeholder = self.home.guard, self.slot._version, is_placeholder

    def is_kept(self) -> bool:
        """Whether the caller has kept the gradient that is, or was, in the slot."""
        return self._home is not None and self._home.is_kept(_gradient_of(self.parameter) is self._home.guard)

    def leave_to_caller(self) -> None:
        self.home.move_out()
        self._home = None
        self.version = self.finite_at = -1

    def ask(self, question: Callable[[], None] | None) -> None:
        """Has `question` called before anyone gets the parameter's `.grad`."""
        if (question or self.is_asked) and (type(self.parameter) is nn.Parameter or isinstance(self.parameter, Asked)):
            watch(self.parameter, asked=question)
            self.is_asked = question is not None

    def forget_gradient(self) -> None:
        self.is_placeholder = self.is_uncombined = False
        if self.is_asked:
            self.ask(None)
        if self._home is not None:
            self._home.forget()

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
        gradient = _gradient_of(self.parameter)
        if gradient is None:
            return False
        home = self._home or self.home
        home.take_back()
        if gradient is not home.guard:
            if gradient.is_sparse:
                home.slot.zero_().add_(gradient.detach())
            elif gradient is not home.slot:
                home.slot.copy_(gradient.detach())
            self.parameter.grad = home.guard
        changed, self.version = self.version != home.slot._version, home.slot._version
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

    def watch_alias(self, data: Tensor) -> None:
        """Each result of `.data` has a version counter of its own."""
        self.count_edits()
        if not data.is_inference():
            self._aliases.append((data, data._version))

    def count_edits(self) -> int:
        if self._aliases:
            self.edits += sum(alias._version != version for alias, version in self._aliases)
            references = [weakref.ref(alias) for alias, _ in self._aliases]
            self._aliases = []
            self._aliases = [(alias, alias._version) for held in references if (alias := held()) is not None]
        return self.edits

    def is_in_arena(self) -> bool:
        with unwatched():
            return self.parameter.data_ptr() == self.address

    def return_to_arena(self) -> None:
        """Moves the parameter back into the arena after something has replaced its `.data`."""
        parameter, (dtype, shape, _) = self.parameter, self.layout
        if (parameter.dtype, parameter.shape, parameter.device) != (dtype, shape, self.binding.device):
            raise _core.Error(
                f"{self.name} was {dtype} {list(shape)} on {self.binding.device} at distribute() and is now "
                f"{parameter.dtype} {list(parameter.shape)} on {parameter.device}; convert or move the model first"
            )
        values = parameter.detach()  # First, since this gathers a split parameter into the arena.
        parameter.data = self.view(gradient=False).copy_(values)
        self.edits += 1


def take_gradients(entries: list[Entry]) -> list[Entry]:
    """As `Entry.take_gradient`, with one launch for all. Returns those that have changed."""
    slots, gradients = [], []
    for entry in entries:
        gradient = entry.gradient
        if gradient is not None and gradient is not entry.home.guard and not gradient.is_sparse:
            slots.append(entry.slot)
            gradients.append(gradient)
            entry.parameter.grad, entry.version = entry.home.guard, -1
    if slots:
        with torch.no_grad():
            torch._foreach_copy_(slots, gradients)
    return [entry for entry in entries if entry.take_gradient()]
