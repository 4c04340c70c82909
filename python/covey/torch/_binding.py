from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch import _batches, _linear, _parameter, _watched
from covey.torch._entry import Entry, entry_of, weakly
from covey.torch._gradients import Gradients
from covey.torch._habits import Observer, buffer_places
from covey.torch._staged import StagedParameters
from covey.torch._tensors import describe_all, device_of, move_to_arena, plain_name
from torch import Tensor, nn


class Binding(Gradients):
    """Ties a module's tensors to an engine's arena, and tells the engine what happens to their gradients."""

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        trained: Collection[Tensor],
        layers: Mapping[str, nn.Module],
        options: _core.TrainingOptions,
        *,
        steps_with_others: bool,
        has_local_batch_norm: bool,
        overlap_forward: bool,
        fused: bool,
        fills_meta_parameters: bool,
    ) -> None:
        self.group, self.options = group, options
        # A parameter that another optimizer trains stays with it.
        named = [
            (plain_name(name), parameter)
            for name, parameter in model.named_parameters()
            if parameter in trained or (parameter.is_floating_point() and not entry_of(parameter))
        ]
        for _, parameter in named:
            _watched.make_plain(parameter)
        self.buffer_places = buffer_places(model)
        self.buffers = [getattr(module, name) for _, module, name in self.buffer_places]
        buffers = describe_all((full, getattr(module, name)) for full, module, name in self.buffer_places)
        draws = not fills_meta_parameters and any(parameter.is_meta for _, parameter in named)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if draws else 0
        self.device = device_of(named)
        self.gpu = self.device.index if self.device.type == "cuda" else -1
        _core.use_openmp_threads()
        _core.when_gpu_is_full(torch.cuda.empty_cache)
        is_frozen = [not parameter.requires_grad for _, parameter in named]
        mover = move_to_arena(named) if any(is_frozen) and self.gpu < 0 else None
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
            is_frozen=is_frozen,
            mover=mover,
            fills_meta_parameters=fills_meta_parameters,
        )
        self.overlap_forward = self.engine.overlaps_forward()
        for name, parameter in named if self.overlap_forward else []:
            if type(parameter) is not nn.Parameter:
                raise _core.Error(
                    f"overlap_forward needs plain parameters, and {name} is a {type(parameter).__name__}; "
                    "make it an nn.Parameter, or leave overlap_forward off"
                )
        self.recovery = self.engine.recovery()
        # A single GPU has nothing to send during a backward pass, so hooks would only slow it down.
        self.is_unhooked = self.engine.run_ahead()
        steps_with_others |= self.recovery is not None and options.is_synchronous
        self.entries = []
        self.batch = _batches.current()
        self.has_had_pass = False
        self.cleared = set()
        self.with_late_hooks = []
        self.share_of_graphs = (0.0, 0)
        self.steps_with_others = steps_with_others
        self.warns_of_assignment = group.rank == 0 and steps_with_others
        for index, (name, parameter) in enumerate(named):
            if earlier := entry_of(parameter):
                earlier.binding.release(earlier)
            self.entries.append(Entry(self, index, name, parameter))
            if self.entries[-1].take_gradient():  # It predates distribute(), so one rank may read it alone.
                self.engine.gradient_changed(index)
        self.by_index = list(self.entries)
        self.staged = StagedParameters(self.engine, self.entries)
        for entry in [] if self.is_unhooked else self.entries:
            self.hook(entry)
        self.observer = Observer(model, self.entries, group.rank, self.gpu) if steps_with_others else None
        if steps_with_others:
            _parameter.watch_all()
            for entry in self.entries:
                _parameter.wrap_hooks(entry)
        group._bindings = [*(reference for reference in group._bindings if reference()), weakref.ref(self)]
        self.follow_plan()

    def follow_plan(self) -> None:
        self.staged.follow_plan(self.pipeline)
        for entry in self.entries:
            # A new plan multiplies out the factors that were left.
            entry.is_placeholder = entry.is_placeholder and not self.engine.gradient_is_in_arena(entry.index)
            if self.split_layers.is_split(entry.index):
                _watched.watch(entry.parameter, split=(self.split_layers, entry.index))
            elif self.whole_layers.hurries_other_uses(entry.index):
                _watched.watch(entry.parameter, tap=_linear.tap)
            elif isinstance(entry.parameter, _watched.Tapped):
                _watched.watch(entry.parameter, tap=None)

    def release(self, entry: Entry) -> None:
        self.entries.remove(entry)
        entry.forget_gradient()
        self.engine.gradient_dropped(entry.index)
        for hook in entry.hooks:
            hook.remove()

    def hook(self, entry: Entry) -> None:
        """Frozen parameters get hooks too, since the caller may unfreeze them right before a pass."""
        parameter, requires_grad = entry.parameter, entry.parameter.requires_grad
        with torch.inference_mode(False), torch.enable_grad(), _watched.unwatched():
            node = entry.accumulator = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
            parameter.requires_grad_(requires_grad)
        entry.hooks = [
            node.register_prehook(weakly(self.before_gradient, entry.index)),
            node.register_hook(weakly(self.on_gradient, entry.index)),
        ]

    def begin_pass(self) -> None:
        """Runs before a backward pass changes any gradient, since a new batch may rescale the accumulated ones."""
        if not self.in_pass:
            self.open_pass()
            torch.autograd.Variable._execution_engine.queue_callback(self.end_pass)

    def open_pass(self) -> None:
        self.staged.norms = {}
        self.passes += 1
        self.wait_for_weights()
        self.notice_gradients()
        self.declare_batch()
        for entry in self.entries:
            entry.is_uncombined = False
            if entry.is_placeholder:  # Autograd would add to it.
                entry.ask(None)
                entry.parameter.grad, entry.is_placeholder = None, False
        self.cleared = set()
        self.in_pass = self.has_had_pass = True

    def before_gradient(self, index: int, gradients: tuple[Tensor | None]) -> None:
        self.begin_pass()
        if gradients[0] is not None:
            self.whole_layers.note_other_use(index)
            if _linear.has_run_compiled(self.by_index[index]):
                self.engine.note_compiled()

    def wrote(self, entry: Entry) -> None:
        """A layer calls this after it has written its gradient straight into the arena."""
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
        """Accumulates the graphs of `create_graph=True`, since autograd's gradient has that of this pass alone."""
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
        """Sets placeholders, so that clipping also finds gradients held as factors or only by other workers."""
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
        for entry in self.with_late_hooks:
            _parameter.run_late_hooks(entry)

    def end_staged_pass(self) -> None:
        """Collective. Sets placeholders for the gradients that other stages hold, whose norms all workers now learn."""
        self.in_pass, self.has_new_gradients = False, True
        gradients = self.pipeline.share_norms()
        self.staged.norms = {index: one.norm for index, one in enumerate(gradients) if one.norm is not None}
        for entry in self.entries:
            if entry.gradient is None and gradients[entry.index].exists:
                entry.show_slot(is_placeholder=True)
        for entry in self.with_late_hooks:
            entry.awaits_late_hooks = gradients[entry.index].exists
            _parameter.run_late_hooks(entry)

    def forget_gradients(self) -> None:
        """Drops the gradients of a step that will be redone, since they may be partly reduced."""
        self.has_new_gradients = self.has_had_pass = False
        for entry in self.entries:
            entry.forget_gradient()
        self.clear_gradients([entry.parameter for entry in self.entries], set_to_none=True)
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])

    def notice_changes(self) -> None:
        self.in_pass = False
        self.wait_for_weights()
        for entry in self.entries:
            if not entry.is_in_arena():
                entry.return_to_arena()
        self.notice_gradients()
        # If a buffer has been removed, as by prune.remove(), the engine keeps its last tensor.
        self.buffers = [
            last if (buffer := getattr(module, name, None)) is None else buffer
            for (_, module, name), last in zip(self.buffer_places, self.buffers, strict=True)
        ]
        try:
            self.engine.move_buffers([(buffer.data_ptr(), buffer.nbytes) for buffer in self.buffers])
        except _core.Error as error:
            raise _core.Error(
                f"{error}; if the first forward pass sets its shape, as after prepare_qat, run one before distribute()"
            ) from None

    def step(self) -> _core.StepResult:
        self.refuse_misweighted()
        if self.has_new_gradients and self.steps_with_others and any(entry.is_kept() for entry in self.entries):
            self.reduce_gradients()  # The caller may read it when the others have dropped their parts.
        self.declare_empty_share()
        if self.observer and (habits := self.engine.habits()):
            self.observer.before_step(habits)
        try:
            return self.engine.step()
        except _core.Error as error:
            if cure := self.observer and self.observer.cure_for(error):
                raise _core.Error(f"{error}. {cure}") from None
            raise

    def after_step(self, result: _core.StepResult) -> None:
        self.has_new_gradients = self.has_had_pass = False
        if result.planned:
            self.follow_plan()
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])
        self.accept_weights()
        habits = self.engine.habits() if result.committed else None
        uncombined = set(habits.uncombined if habits else ())
        if habits and not uncombined and self.steps_with_others:  # Even a worker that did not read them has them.
            self.show_gradients()
        for entry in self.entries:
            if entry.is_asked:
                entry.ask(None)
            entry.is_uncombined, entry.has_run_eagerly = entry.index in uncombined, False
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


def _describe_layers(layers: Mapping[str, nn.Module], named: list[tuple[str, nn.Parameter]]) -> list[_core.Layer]:
    index = {id(parameter): number for number, (_, parameter) in enumerate(named)}
    described = []
    for name, layer in layers.items():
        if id(layer.weight) in index:
            padding = getattr(layer, "padding_idx", None)
            bias = index.get(id(getattr(layer, "bias", None)))
            weight, is_embedding = index[id(layer.weight)], isinstance(layer, nn.Embedding)
            is_transposed = not isinstance(layer, nn.Linear | nn.Embedding)
            padding = -1 if padding is None else padding
            described.append(_core.layer(name, is_embedding, weight, bias, padding, is_transposed))
    return described
