from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch import _batches, _linear, _parameter, _watched
from covey.torch._entry import Entry, entry_of, take_gradients, weakly
from covey.torch._guard import is_called_by
from covey.torch._habits import Observer, buffer_places
from covey.torch._tensors import describe_all, device_of, plain_name
from torch import Tensor, nn


class Binding:
    """Ties a module's tensors to an engine's arena, and tells the engine what happens to their gradients."""

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        trained: Collection[Tensor],
        layers: Mapping[str, nn.Linear | nn.Embedding],
        options: _core.TrainingOptions,
        *,
        steps_with_others: bool,
        has_local_batch_norm: bool,
        overlap_forward: bool,
        fused: bool,
    ) -> None:
        self.group, self.overlap_forward, self.options = group, overlap_forward, options
        # A parameter that another optimizer trains stays with it.
        named = [
            (plain_name(name), parameter)
            for name, parameter in model.named_parameters()
            if parameter in trained or (parameter.is_floating_point() and not entry_of(parameter))
        ]
        for name, parameter in named:
            _watched.make_plain(parameter)
            if overlap_forward and type(parameter) is not nn.Parameter:
                raise _core.Error(f"overlap_forward needs plain parameters, and {name} is a {type(parameter).__name__}")
        self.buffer_places = buffer_places(model)
        buffers = describe_all((full, getattr(module, name)) for full, module, name in self.buffer_places)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if any(parameter.is_meta for _, parameter in named) else 0
        self.device = device_of(named)
        self.gpu = self.device.index if self.device.type == "cuda" else -1
        _core.when_gpu_is_full(torch.cuda.empty_cache)
        self.engine = _core.engine(
            group._core,
            describe_all(named),
            buffers,
            options,
            has_local_batch_norm,
            overlap_forward,
            _describe_layers(layers, named),
            torch.get_num_threads(),
            seed,
            not fused,
            True,
            0,
            self.gpu,
            self.current_stream(),
            is_frozen=[not parameter.requires_grad for _, parameter in named],
        )
        self.recovery = self.engine.recovery()
        # A lone GPU has nothing to send during a backward pass, and hooks would only slow that.
        self.is_unhooked = self.engine.run_ahead()
        steps_with_others |= self.recovery is not None and options.is_synchronous
        self.entries: list[Entry] = []
        self.batch = _batches.current()
        self.in_pass = self.has_new_gradients = self.has_had_pass = False
        self.after_pass: list[Callable[[], None]] = []
        self.share_of_graphs = (0.0, 0)
        self.steps_with_others = steps_with_others
        self.warns_of_assignment = group.rank == 0 and steps_with_others
        for index, (name, parameter) in enumerate(named):
            if earlier := entry_of(parameter):
                earlier.binding.release(earlier)
            self.entries.append(Entry(self, index, name, parameter))
            if self.entries[-1].take_gradient():  # One from before distribute(), which one rank alone may read.
                self.engine.gradient_changed(index)
        self.by_index = list(self.entries)
        for entry in [] if self.is_unhooked else self.entries:
            self.hook(entry)
        self.observer = Observer(self, model) if steps_with_others else None
        if steps_with_others:
            _parameter.watch_all()
            for entry in self.entries:
                _parameter.wrap_hooks(entry)
        group._bindings = [*(reference for reference in group._bindings if reference()), weakref.ref(self)]
        self.follow_plan()

    # These two are not kept, since each generation of an elastic job has its own.
    @property
    def whole_layers(self) -> _core.WholeLayers:
        return self.engine.whole_layers()

    @property
    def split_layers(self) -> _core.SplitLayers:
        return self.engine.split_layers()

    def current_stream(self) -> int:
        return 0 if self.gpu < 0 else torch._C._cuda_getCurrentRawStream(self.gpu)

    def follow_plan(self) -> None:
        for entry in self.entries:
            if self.split_layers.is_split(entry.index):
                _watched.watch(entry.parameter, split=(self.split_layers, entry.index))
            elif self.whole_layers.hurries_other_uses(entry.index):
                _watched.watch(entry.parameter, tap=_linear.tap)

    def release(self, entry: Entry) -> None:
        self.entries.remove(entry)
        entry.forget_gradient()
        self.engine.gradient_dropped(entry.index)
        for hook in entry.hooks:
            hook.remove()

    def hook(self, entry: Entry) -> None:
        """A frozen parameter too, since the caller may unfreeze it right before a pass."""
        parameter, requires_grad = entry.parameter, entry.parameter.requires_grad
        with torch.inference_mode(False), torch.enable_grad(), _watched.unwatched():
            node = entry.accumulator = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(requires_grad)
        entry.hooks = [
            node.register_prehook(weakly(self.before_gradient, entry.index)),
            node.register_hook(weakly(self.on_gradient, entry.index)),
        ]

    def declare_batch(self) -> None:
        self.batch = _batches.current()  # Kept, since the engine borrows its sampler.
        self.engine.set_batch(*self.batch)

    def begin_pass(self) -> None:
        """Before a backward pass changes any gradient, since a new batch may rescale those that are there."""
        if self.in_pass:
            return
        self.wait_for_weights()
        self.notice_gradients()
        self.declare_batch()
        for entry in self.entries:
            entry.is_uncombined = False
            if entry.is_placeholder:  # Autograd would add to it.
                entry.ask(None)
                entry.parameter.grad, entry.is_placeholder = None, False
        self.in_pass = self.has_had_pass = True
        self.after_pass = []
        torch.autograd.Variable._execution_engine.queue_callback(self.end_pass)

    def before_gradient(self, index: int, gradients: tuple[Tensor | None]) -> None:
        self.begin_pass()
        if gradients[0] is not None:
            self.whole_layers.note_other_use(index)

    def wrote(self, entry: Entry) -> None:
        """A layer has written to the entry's slot."""
        entry.parameter.grad = entry.home.guard
        if self.whole_layers.hurries_other_uses(entry.index):
            self.on_gradient(entry.index)

    def on_gradient(self, index: int, *_: Any) -> None:
        entry = self.by_index[index]
        if torch.is_grad_enabled():
            self.keep_graph(entry)
        if entry.take_gradient():
            self.has_new_gradients = True
            if self.gpu >= 0:
                self.engine.use_stream(self.current_stream())
            self.engine.gradient_ready(index, entry.finite_at == entry.version)

    def keep_graph(self, entry: Entry) -> None:
        """Under `create_graph=True`. The gradient that autograd has made has the graph of this pass alone."""
        if entry.shows_slot() or (gradient := entry.gradient) is None or not gradient.requires_grad:
            return
        home, share = entry.home, (self.engine.pass_weight(), self.batch[1])
        if home.graph is not None and self.steps_with_others and share != self.share_of_graphs:
            raise _core.Error(
                f"backward(create_graph=True) adds to the gradient of {entry.name} from batches of different sizes; "
                "take the penalty of each batch before the next, and then detach_() the gradients"
            )
        home.graph, self.share_of_graphs = gradient.to_dense() + (0 if home.graph is None else home.graph), share

    def end_pass(self) -> None:
        """Code that clips must also find gradients that are kept as factors, and those that only other workers have."""
        self.in_pass = False
        for entry in self.entries:
            if entry.gradient is not None:
                continue
            if self.engine.has_gradient(entry.index):
                entry.show_slot(is_placeholder=True)
            elif self.steps_with_others and entry.parameter.requires_grad:
                if not self.has_new_gradients:  # Then nothing will replace it before it is read.
                    entry.slot.zero_()
                entry.show_slot(is_placeholder=True)
                entry.ask(weakly(self.settle_unused, entry.index))
        for hook in self.after_pass:
            with torch.no_grad():
                hook()
        self.after_pass = []

    def settle_unused(self, index: int) -> None:
        # With two optimizers, workers that have used different parameters would ask in different orders.
        waiting = [other for reference in self.group._bindings if (other := reference()) and other.has_new_gradients]
        if waiting == [self] and not self.in_pass and self.by_index[index].shows_slot():
            self.reduce_gradients()

    def reveal(self, index: int) -> None:
        """Before any use of a gradient's values."""
        entry = self.by_index[index]
        if self.in_pass:
            return
        if not entry.shows_slot():  # It has been cleared, and the caller has kept it.
            self.notice_gradients()
        elif self.has_new_gradients:
            self.reduce_gradients()
        elif entry.is_uncombined:
            if not is_called_by("_apply"):  # That is model.to(), which one worker may call alone.
                self.look_back(entry)
        elif self.engine.has_gradient(index):
            self.whole_layers.fold(index)
            entry.is_placeholder = False

    def clear(self, index: int) -> bool:
        """Zeroes a gradient, which needs no other worker. False if it is no longer the parameter's."""
        entry = self.by_index[index]
        if not entry.shows_slot():
            return False
        entry.home.take_back()
        entry.slot.zero_()
        entry.is_uncombined, entry.home.graph = False, None
        if self.engine.has_gradient(index):
            entry.is_placeholder = False
            self.engine.gradient_changed(index)
        entry.version = entry.slot._version  # A placeholder stays one, since it may yet turn out to be None.
        return True

    def look_back(self, entry: Entry) -> None:
        """After a step, each worker still has its own part of the gradient."""
        if habits := self.engine.habits():
            habits.looks_back = True
        try:
            self.reduce_gradients()
        except _core.MismatchError as error:
            raise _core.Error(
                f"this worker reads the gradient of {entry.name} after step(), and others do not; "
                "read gradients before step(), or on every worker"
            ) from error

    def reduce_gradients(self) -> None:
        self.notice_gradients()
        if self.has_new_gradients or not any(entry.is_uncombined for entry in self.entries):
            self.declare_empty_share()
        self.has_new_gradients = False
        if self.observer and (habits := self.engine.habits()):
            self.observer.before_combining(habits)
        self.engine.reduce_gradients()
        self.show_gradients()

    def declare_empty_share(self) -> None:
        """A worker may skip the passes over a share that has no rows."""
        rows, total, _ = _batches.current()
        if rows == 0 and total > 0 and not self.engine.gradients_are_reduced():
            self.declare_batch()

    def show_gradients(self) -> None:
        for entry in self.entries:
            entry.ask(None)
            entry.is_uncombined = False
            if self.engine.has_gradient(entry.index):
                entry.show_slot(is_placeholder=not self.engine.gradient_is_in_arena(entry.index))
                continue
            entry.parameter.grad, entry.is_placeholder = None, False
            if entry.is_kept():  # As by code that clips, which must then find zeros.
                entry.slot.zero_()
                entry.leave_to_caller()

    def clear_gradients(self, parameters: Collection[Tensor], *, set_to_none: bool) -> None:
        self.in_pass = False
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

    def forget_gradients(self) -> None:
        """Those of a step that will be redone, which may be half combined."""
        self.has_new_gradients = self.has_had_pass = False
        for entry in self.entries:
            entry.forget_gradient()
        self.clear_gradients([entry.parameter for entry in self.entries], set_to_none=True)
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])

    def free_slots(self) -> None:
        """Gradients that were cleared or replaced, and that the caller has kept, get memory of their own."""
        kept = [entry for entry in self.entries if not entry.shows_slot() and entry.is_kept()]
        if not kept:
            return
        # They must be the global ones first, for which all are put back for a moment.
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
            if entry.gradient is None or (entry.is_uncombined and not entry.shows_slot()):
                entry.forget_gradient()
                self.engine.gradient_dropped(entry.index)
            if entry.gradient is not None:
                present.append(entry)
        for entry in present:
            if not entry.shows_slot() and not self.engine.has_gradient(entry.index):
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

    def notice_changes(self) -> None:
        self.in_pass = False
        self.wait_for_weights()
        for entry in self.entries:
            if not entry.is_in_arena():
                entry.return_to_arena()
        self.notice_gradients()
        buffers = [getattr(module, name) for _, module, name in self.buffer_places]
        try:
            self.engine.move_buffers([(buffer.data_ptr(), buffer.nbytes) for buffer in buffers])
        except _core.Error as error:
            raise _core.Error(
                f"{error}; if the first forward pass shapes it, as after prepare_qat, run one before distribute()"
            ) from None

    def step(self) -> _core.StepResult:
        if self.has_new_gradients and self.steps_with_others and any(entry.is_kept() for entry in self.entries):
            self.reduce_gradients()  # The caller may read it when the others have dropped their parts.
        self.declare_empty_share()
        if self.observer and (habits := self.engine.habits()):
            self.observer.before_step(habits)
        try:
            return self.engine.step()
        except _core.Error as error:
            for name in self.observer.renormalised if self.observer else []:
                if f" differ in {name};" in str(error):
                    raise _core.Error(
                        f"{error}. Its layer has max_norm, which changes only the rows that this worker looks up; "
                        "leave that out, and call weight.data.renorm_(2, 0, max_norm) after each step"
                    ) from None
            raise

    def after_step(self, result: _core.StepResult) -> None:
        self.has_new_gradients = self.has_had_pass = False
        if result.planned:
            self.follow_plan()
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])
        self.accept_weights()
        habits = self.engine.habits() if result.committed else None
        uncombined = set(habits.uncombined if habits else ())
        if habits and not uncombined and self.steps_with_others:  # A worker that has not looked has them all too.
            self.show_gradients()
        for entry in self.entries:
            entry.ask(None)
            entry.is_uncombined = entry.index in uncombined
            if not self.engine.has_gradient(entry.index):
                if entry.is_uncombined:
                    entry.show_slot(is_placeholder=True)
                elif entry.is_placeholder:
                    entry.parameter.grad, entry.is_placeholder = None, False
            if self.overlap_forward:
                _watched.watch(entry.parameter, arriving=partial(self.engine.wait_for_weights, entry.index))

    def accept_weights(self) -> None:
        if self.observer:
            self.observer.accept_weights()

    def wait_for_weights(self) -> None:
        if self.overlap_forward:
            self.engine.wait_for_weights()
            for entry in self.entries:
                _watched.wait_for_arrival(entry.parameter)


def _describe_layers(
    layers: Mapping[str, nn.Linear | nn.Embedding], named: list[tuple[str, nn.Parameter]]
) -> list[_core.Layer]:
    index = {id(parameter): number for number, (_, parameter) in enumerate(named)}
    described = []
    for name, layer in layers.items():
        if id(layer.weight) in index:
            padding = getattr(layer, "padding_idx", None)
            bias = index.get(id(getattr(layer, "bias", None)))
            described.append(
                _core.layer(
                    name,
                    isinstance(layer, nn.Embedding),
                    index[id(layer.weight)],
                    bias,
                    -1 if padding is None else padding,
                )
            )
    return described
