"""What the caller sees of `.grad` outside a backward pass, and what it does to it."""

from collections.abc import Collection
from typing import Any

import torch
from covey import _core
from covey.torch import _batches
from covey.torch._entry import BindingBase, Entry, entry_of, take_gradients
from covey.torch._guard import is_called_by
from covey.torch._habits import Observer
from covey.torch._staged import StagedParameters
from torch import Tensor


class Gradients(BindingBase):
    """The part of a `Binding` that makes each `.grad` the global gradient, and tells the engine of changes to it."""

    entries: list[Entry]
    by_index: list[Entry]  # Unlike `entries`, this includes those that another optimizer has since taken.
    observer: Observer | None
    staged: StagedParameters
    is_unhooked: bool
    warns_of_assignment: bool
    passes = 0
    is_misweighted = False  # Its gradients come from another optimizer's `forward_backward`.
    cleared: set[Entry]  # Their gradients were set to None since the last pass, while others were not.

    def current_stream(self) -> int:
        return 0 if self.gpu < 0 else torch._C._cuda_getCurrentRawStream(self.gpu)

    def declare_batch(self) -> None:
        self.batch = _batches.current()  # Kept, since the engine borrows its sampler.
        self.engine.set_batch(*self.batch)

    def declare_empty_share(self) -> None:
        """A worker may skip the passes over a share that has no rows."""
        rows, total, _ = _batches.current()
        if rows == 0 and total > 0 and not self.engine.gradients_are_reduced():
            self.declare_batch()

    def settle_unused(self, index: int) -> None:
        # With two optimizers, workers that have used different parameters would ask in different orders.
        waiting = [other for reference in self.group._bindings if (other := reference()) and other.has_new_gradients]
        if waiting == [self] and not self.in_pass and self.by_index[index].shows_slot():
            self.reduce_gradients()

    def reveal(self, index: int) -> None:
        """Makes a gradient the global one. It runs before any use of the gradient's values."""
        entry = self.by_index[index]
        if self.in_pass:
            return
        if not entry.shows_slot():  # It has been cleared, and the caller has kept it.
            self.notice_gradients()
        elif self.has_new_gradients:
            self.reduce_gradients(is_a_look=True)
        elif entry.is_uncombined:
            if not is_called_by("_apply"):  # That is model.to(), which one worker may call alone.
                self.look_back(entry)
        elif self.engine.has_gradient(index):
            self.engine.whole_layers().fold(index)
            entry.is_placeholder = False

    def shortcut(self, index: int, function: Any, args: Any, kwargs: Any) -> Any:
        entry = self.by_index[index]
        if not self.has_new_gradients or self.in_pass or not entry.shows_slot():
            return None
        return self.staged.shortcut(entry, function, args, kwargs)

    def is_of_last_step(self, index: int) -> bool:
        return self.by_index[index].is_uncombined

    def clear(self, index: int) -> bool:
        """Zeroes a gradient, which needs no other worker. False if it is no longer the parameter's."""
        entry = self.by_index[index]
        if not entry.shows_slot():
            return False
        entry.home.forget()
        self.staged.norms.pop(index, None)
        self.is_misweighted = False
        # The slot of a parameter that another stage holds has no memory, unless this worker has a gradient for it.
        if self.engine.has_gradient(index) or self.pipeline.holds(index) or not self.pipeline.is_too_large():
            entry.slot.zero_()
        if entry.is_uncombined or self.engine.has_gradient(index):
            entry.is_placeholder = entry.is_uncombined = False
            self.engine.gradient_changed(index)
        entry.version = entry.slot._version  # A placeholder stays one, since it may yet turn out to be None.
        return True

    def look_back(self, entry: Entry) -> None:
        """Reduces gradients that are read after a step, when each worker still holds only its own part."""
        if habits := self.engine.habits():
            habits.looks_back = True
        try:
            self.reduce_gradients()
        except _core.MismatchError as error:
            raise _core.Error(
                f"this worker reads the gradient of {entry.name} after step(), and others do not; "
                "read gradients before step(), or on every worker"
            ) from error

    def refuse_misweighted(self) -> None:
        if self.is_misweighted:
            raise _core.Error(
                "this optimizer has gradients from another optimizer's forward_backward(), which weighs only its own; "
                "train all those parameters with one optimizer, or clear these gradients first"
            )

    def reduce_gradients(self, *, is_a_look: bool = False) -> None:
        self.notice_gradients()
        self.refuse_misweighted()
        if self.has_new_gradients or not any(entry.is_uncombined for entry in self.entries):
            self.declare_empty_share()
        self.has_new_gradients = False
        if self.observer and (habits := self.engine.habits()):
            self.observer.before_combining(habits)
        self.engine.reduce_gradients()
        self.show_gradients()
        # A worker that read a gradient earlier had not cleared these yet, and so has sent its part of them.
        for entry in self.cleared if is_a_look else ():
            entry.parameter.grad = None
        self.cleared = set()

    def show_gradients(self) -> None:
        for entry in self.entries:
            entry.ask(None)
            entry.is_uncombined = False
            if self.engine.has_gradient(entry.index):
                entry.show_slot(is_placeholder=not self.engine.gradient_is_in_arena(entry.index))
                continue
            entry.parameter.grad, entry.is_placeholder = None, False
            if entry.is_kept():  # The caller holds it, perhaps to clip it, and must find zeros.
                entry.slot.zero_()
                entry.leave_to_caller()

    def clear_gradients(self, parameters: Collection[Tensor], *, set_to_none: bool) -> None:
        self.in_pass = self.is_misweighted = False
        own = [entry for parameter in parameters if (entry := entry_of(parameter)) and entry.binding is self]
        for parameter in parameters:
            if set_to_none:
                parameter.grad = None
            elif (gradient := Tensor.grad.__get__(parameter)) is not None:  # type: ignore[union-attr]
                gradient.detach_().zero_()
                del gradient
        self.free_slots()
        for entry in own:
            if entry.is_placeholder and not self.engine.has_gradient(entry.index):
                entry.parameter.grad = None
            entry.forget_gradient()
            self.engine.gradient_dropped(entry.index)
        if self.has_new_gradients:  # Some may be left that the optimizer does not train.
            cleared = set(map(id, own))
            self.has_new_gradients = any(e.gradient is not None for e in self.entries if id(e) not in cleared)

    def free_slots(self) -> None:
        """Gradients that were cleared or replaced, and that the caller has kept, get memory of their own."""
        kept = [entry for entry in self.entries if not entry.shows_slot() and entry.is_kept()]
        if not kept:
            return
        # They must first become the global gradients, so every `.grad` is put back for a moment.
        gone = [(entry, entry.gradient) for entry in self.entries if not entry.shows_slot()]
        for entry, _ in gone:
            if self.engine.has_gradient(entry.index) or entry in kept:
                entry.parameter.grad = entry.home.guard
        for entry in kept:
            if entry.shows_slot():
                self.reveal(entry.index)
        for entry, gradient in gone:
            entry.parameter.grad = gradient
            if entry.is_kept():
                entry.leave_to_caller()

    def notice_gradients(self) -> None:
        """Catches up with gradients that were cleared, edited or assigned outside a backward pass."""
        self.engine.use_stream(self.current_stream())
        self.free_slots()
        if self.is_unhooked:
            self.notice_passes()
            return
        present = []
        for entry in self.entries:  # The cleared ones first, so that the engine hears if all have gone.
            if exists := entry.gradient is not None:
                self.cleared.discard(entry)
                present.append(entry)
            elif self.has_new_gradients and self.engine.has_gradient(entry.index):
                self.cleared.add(entry)
            if not exists or (entry.is_uncombined and not entry.shows_slot()):
                entry.forget_gradient()
                self.engine.gradient_dropped(entry.index)
        self.is_misweighted &= bool(present)
        for entry in present:
            if not self.engine.has_gradient(entry.index) and not entry.shows_slot():
                self.notice_assignment()
            if entry.take_gradient() or not (entry.is_placeholder or self.engine.has_gradient(entry.index)):
                self.engine.gradient_changed(entry.index)

    def notice_passes(self) -> None:
        if changed := take_gradients(self.entries):
            self.declare_batch()
        for entry in changed:
            self.engine.gradient_ready(entry.index, False)
        for entry in self.entries if len(changed) < len(self.entries) else []:
            if entry.gradient is None:
                self.engine.gradient_dropped(entry.index)
            elif not self.engine.has_gradient(entry.index):
                self.engine.gradient_changed(entry.index)

    def notice_assignment(self) -> None:
        if self.has_new_gradients or self.engine.gradients_are_reduced():
            return
        self.has_new_gradients = True
        self.declare_batch()
        if self.warns_of_assignment:
            self.warns_of_assignment = False
            _core.log(
                "a gradient that is assigned to .grad stays this worker's own until step(); "
                "to clip or read the global one, call optimizer.reduce_gradients() first"
            )
