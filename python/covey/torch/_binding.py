from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch import _batches, _linear, _watched
from covey.torch._entry import Entry, entry_of, take_gradients, weakly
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
        self.buffer_places = [
            (plain_name(f"{path}.{name}".lstrip(".")), module, name)
            for path, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        buffers = describe_all((full, getattr(module, name)) for full, module, name in self.buffer_places)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if any(parameter.is_meta for _, parameter in named) else 0
        self.device = device_of(named)
        self.gpu = self.device.index if self.device.type == "cuda" else -1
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
        )
        self.recovery = self.engine.recovery()
        # A lone GPU has nothing to send during a backward pass, and hooks would only slow that.
        self.is_unhooked = self.engine.run_ahead()
        steps_with_others |= self.recovery is not None and options.is_synchronous
        self.entries: list[Entry] = []
        self.batch = _batches.current()
        self.in_pass = self.has_new_gradients = self.has_had_pass = False
        self.steps_with_others = steps_with_others
        self.warns_of_assignment = group.rank == 0 and steps_with_others
        for index, (name, parameter) in enumerate(named):
            if earlier := entry_of(parameter):
                earlier.binding.release(earlier)
            self.entries.append(Entry(self, index, name, parameter))
            if self.entries[-1].take_gradient():  # One from before distribute(), which one rank alone may read.
                self.engine.gradient_changed(index)
        self.by_index = list(self.entries)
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
        self.engine.gradient_dropped(entry.index)
        for hook in entry.hooks:
            hook.remove()

    def hook(self, entry: Entry) -> None:
        with torch.inference_mode(False), torch.enable_grad(), _watched.unwatched():
            node = entry.accumulator = torch.autograd.graph.get_gradient_edge(entry.parameter).node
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
            if entry.is_placeholder:  # Autograd would add to it.
                entry.parameter.grad, entry.is_placeholder = None, False
        self.in_pass = self.has_had_pass = True
        torch.autograd.Variable._execution_engine.queue_callback(self.end_pass)

    def before_gradient(self, index: int, gradients: tuple[Tensor | None]) -> None:
        self.begin_pass()
        if gradients[0] is not None:
            self.whole_layers.note_other_use(index)

    def wrote(self, entry: Entry) -> None:
        """A layer has written to the entry's slot."""
        entry.parameter.grad = entry.guard
        if self.whole_layers.hurries_other_uses(entry.index):
            self.on_gradient(entry.index)

    def on_gradient(self, index: int, *_: Any) -> None:
        entry = self.by_index[index]
        if entry.take_gradient():
            self.has_new_gradients = True
            if self.gpu >= 0:
                self.engine.use_stream(self.current_stream())
            self.engine.gradient_ready(index, entry.finite_at == entry.version)

    def end_pass(self) -> None:
        """Code that clips must also find gradients that are kept as factors, and those that only other workers have."""
        self.in_pass = False
        for entry in self.entries:
            expected = self.steps_with_others or self.engine.has_gradient(entry.index)
            if expected and entry.parameter.grad is None and entry.parameter.requires_grad:
                if not self.has_new_gradients:  # Then nothing will replace it before it is read.
                    entry.slot.zero_()
                entry.parameter.grad, entry.version, entry.is_placeholder = entry.guard, entry.slot._version, True

    def reveal(self, index: int) -> None:
        if self.in_pass:
            return
        if self.has_new_gradients:
            self.reduce_gradients()
        elif self.engine.has_gradient(index):
            self.whole_layers.fold(index)
            self.by_index[index].is_placeholder = False

    def reduce_gradients(self) -> None:
        self.notice_gradients()
        self.has_new_gradients = False
        self.engine.reduce_gradients()
        self.show_gradients()

    def show_gradients(self) -> None:
        for entry in self.entries:
            exists = self.engine.has_gradient(entry.index)
            entry.parameter.grad, entry.version = entry.guard if exists else None, entry.slot._version
            entry.is_placeholder = exists and not self.engine.gradient_is_in_arena(entry.index)

    def clear_gradients(self, parameters: Collection[Tensor], *, set_to_none: bool) -> None:
        self.in_pass = self.has_new_gradients = False
        for parameter in parameters:
            entry = entry_of(parameter)
            stands_for_none = False
            if entry and entry.binding is self:
                stands_for_none = entry.is_placeholder and not self.engine.has_gradient(entry.index)
                self.engine.gradient_dropped(entry.index)
            if set_to_none or stands_for_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def forget_gradients(self) -> None:
        """Those of a step that will be redone, which may be half combined."""
        self.clear_gradients([entry.parameter for entry in self.entries], set_to_none=True)
        self.has_had_pass = False
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])

    def notice_gradients(self) -> None:
        """Catches up with gradients that were cleared, edited or assigned outside a backward pass."""
        self.engine.use_stream(self.current_stream())
        if self.is_unhooked:
            self.notice_passes()
            return
        for entry in self.entries:
            gradient = entry.parameter.grad
            if gradient is not None and gradient is not entry.guard and not self.engine.has_gradient(entry.index):
                self.notice_assignment()
            if gradient is None:
                entry.is_placeholder = False
                self.engine.gradient_dropped(entry.index)
            elif entry.take_gradient() or not (entry.is_placeholder or self.engine.has_gradient(entry.index)):
                self.engine.gradient_changed(entry.index)

    def notice_passes(self) -> None:
        if changed := take_gradients(self.entries):
            self.declare_batch()
        for entry in changed:
            self.engine.gradient_ready(entry.index, False)
        for entry in self.entries if len(changed) < len(self.entries) else []:
            if entry.parameter.grad is None:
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
        self.watch_unfrozen()
        self.notice_gradients()
        buffers = [getattr(module, name) for _, module, name in self.buffer_places]
        self.engine.move_buffers([(buffer.data_ptr(), buffer.nbytes) for buffer in buffers])

    def watch_unfrozen(self) -> None:
        for entry in [] if self.is_unhooked else self.entries:
            if entry.accumulator is None and entry.parameter.requires_grad:
                self.hook(entry)

    def after_step(self, result: _core.StepResult) -> None:
        self.has_new_gradients = self.has_had_pass = False
        if result.planned:
            self.follow_plan()
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])
        for entry in self.entries:
            if entry.is_placeholder and not self.engine.has_gradient(entry.index):
                entry.parameter.grad, entry.is_placeholder = None, False
            if self.overlap_forward:
                _watched.watch(entry.parameter, arriving=partial(self.engine.wait_for_weights, entry.index))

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
