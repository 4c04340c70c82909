"""Runs a call of `forward_backward` or `forward` wherever the plan says."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey.torch import _batches
from covey.torch._binding import Binding
from covey.torch._entry import Entry
from covey.torch._layers import Layer
from covey.torch._linear import PutOff
from covey.torch._pipeline import batches, outline, thread_state
from covey.torch._pipeline.batches import Batch, Result
from covey.torch._pipeline.blocks import Blocks
from covey.torch._pipeline.coupling import find_batch_norm
from covey.torch._pipeline.driver import Driver, Job
from covey.torch._pipeline.holder import Holder
from covey.torch._pipeline.messages import Post
from covey.torch._pipeline.placeholders import Forms
from covey.torch._pipeline.rehearsal import Rehearsal
from covey.torch._pipeline.stage import Setting, backward
from torch import Tensor, nn

Function = Callable[..., Any]
_WATCHED_PASSES = 3


def _is_compiled(model: nn.Module) -> bool:
    """torch.compile(model) leaves no mark on the model. Only its wrapper, which the loop holds, refers to it."""
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in model.modules()) or any(
        type(holder) is dict and holder.get("_orig_mod") is model for holder in gc.get_referrers(model)
    )


class Passes:
    def __init__(self, model: nn.Module, binding: Binding, layers: list[Layer], *, needs_every_worker: bool) -> None:
        """With `needs_every_worker`, as under synchronised batch norm, a worker runs even a share of no rows."""
        self._model, self._binding, self._layers = model, binding, layers
        self._needs_every_worker = needs_every_worker
        self._blocks: Blocks | None = None
        self._outline = outline.Outline()
        self._forms = Forms()
        self._forwards = itertools.count(1)
        self._passes = 0
        self._samples_in_a_row = 1.0
        self._without_counts: set[object] = set()  # The code of functions whose means are over rows.
        self._told_of: set[str] = set()
        self.is_rehearsing = False
        self.obstacle = ""  # Why an adapter's function cannot run in a pipeline.

    def plan_for_memory(self, trained: list[bool]) -> None:
        """Collective, before the weights are loaded."""
        self._blocks = Blocks(self._model, self._binding)
        self._outline = outline.by_sizes(self._model, self._blocks)
        self._binding.pipeline.plan_for_memory(self._outline.for_core(trained))
        self._binding.follow_plan()

    def forward_backward(
        self, function: Function, arguments: tuple[Any, ...], trained: Callable[[], list[bool]]
    ) -> float:
        binding, batch = self._binding, Batch.of(arguments)
        if not torch.is_grad_enabled():
            raise _core.Error("forward_backward() needs gradients, and they are off; to do without, call forward()")
        binding.wait_for_weights()
        binding.notice_gradients()
        try:
            if binding.pipeline.stages() or binding.pipeline.awaits_rehearsal():
                reports = binding.engine.weigh_pass(_core.PassReport(1, 0, batch.rows))
                rows = [int(report.rows) for report in reports]
                if not reports:
                    return math.nan
                if binding.pipeline.awaits_rehearsal() and any(rows) and all(report.samples for report in reports):
                    self._rehearse(function, batch, rows, trained())
                if stages := binding.pipeline.stages():
                    return self._train_in_stages(stages, function, batch, rows)
            return self._train_on_own_share(function, batch)
        except _core.PeerError:
            if not binding.recovery:
                raise
            return math.nan  # The step will be redone.
        finally:
            binding.in_pass, binding.has_had_pass = False, True
            binding.engine.end_weighed_pass()

    def forward(self, function: Function, arguments: tuple[Any, ...]) -> Any:
        binding, batch = self._binding, Batch.of(arguments)
        with torch.no_grad():
            # After a loss, an elastic job's workers go on alone if each has all the weights.
            with contextlib.suppress(*[_core.PeerError] if binding.recovery else []):
                if stages := binding.pipeline.stages():
                    rows = Group(binding.pipeline.group()).all_gather(batch.rows).tolist()
                    with self._stage(stages, function, batch, rows, scale=None) as stage:
                        stage.run()
                    return batches.combine([result for _, result in sorted(stage.results.items())])
            if batch.rows == 0 and not self.must_run_empty_shares():
                return None
            value = function(*arguments)
            return batches.combine([Result.of(value, batch.rows)] if batch.rows else [])

    def must_run_empty_shares(self) -> bool:
        split_layers = self._binding.split_layers
        return self._needs_every_worker or any(split_layers.is_split(entry.index) for entry in self._binding.entries)

    @contextlib.contextmanager
    def _timed(self, rows: int) -> Iterator[None]:
        pipeline = self._binding.pipeline
        began = time.perf_counter() - pipeline.seconds_waited()
        yield
        pipeline.count_call(rows, time.perf_counter() - pipeline.seconds_waited() - began)

    @contextlib.contextmanager
    def _weighing_only_own_gradients(self, has_other_weights: bool) -> Iterator[None]:
        """Another optimizer weighs the gradients that it gets from these passes by this worker's rows."""
        others = [other for held in self._binding.group._bindings if (other := held()) and other is not self._binding]
        passes = [other.passes for other in others]
        yield
        for other, before in zip(others, passes, strict=True):
            other.is_misweighted |= has_other_weights and other.steps_with_others and other.passes != before

    def _train_on_own_share(self, function: Function, batch: Batch) -> float:
        binding, must_run = self._binding, self.must_run_empty_shares()
        with self._timed(batch.rows):
            loss, count = None, 0.0
            if batch.rows or must_run:
                loss, count = batches.loss_and_count(function(*batch.form), batch.rows)
            mean = loss.item() if loss is not None and count else 0
            reports = binding.engine.weigh_pass(_core.PassReport(count, mean, batch.rows))
            binding.engine.set_loss(mean)
            if loss is not None and (count or must_run):
                with self._weighing_only_own_gradients(count != batch.rows):
                    backward([(loss, torch.ones_like(loss))], binding.device, keeps_graph=False)
            elif binding.steps_with_others and any(report.samples for report in reports):
                binding.open_pass()  # The loop may clip the other workers' gradients.
                binding.has_new_gradients = True
                binding.end_pass()
        return _core.mean_loss(reports)

    def _rehearse(self, function: Function, batch: Batch, rows: list[int], trained: list[bool]) -> None:
        binding = self._binding
        if binding.pipeline.declines(self._find_obstacle(function)):
            return
        # All stages must scale by the same guess, and a worker that has just joined has learned nothing yet.
        self._passes, self._samples_in_a_row, self._without_counts = 0, 1.0, set()
        self._blocks = Blocks(self._model, binding)
        rehearsal, self.is_rehearsing = Rehearsal(binding, self._blocks, self._forms, self._layers), True
        try:
            self._outline = rehearsal.plan(function, batch, rows, trained)
        finally:
            self.is_rehearsing = False
        binding.follow_plan()

    def _find_obstacle(self, function: Function) -> str:
        if not thread_state.CAN_READ_HOOKS:
            return f"that needs PyTorch 2.8 or later, and a worker has {torch.__version__}"
        if self._needs_every_worker:
            return "synchronised batch norm needs every worker to run every layer"
        if _is_compiled(self._model) or hasattr(function, "_torchdynamo_orig_callable"):
            return "the model runs under torch.compile"
        if self._binding.recovery and _batches.current()[1] == 0:
            return "with --min a pipeline redoes the steps that it loses, which needs a Loader"
        return self.obstacle

    @contextlib.contextmanager
    def _stage(
        self, stages: _core.Stages, function: Function, batch: Batch, rows: list[int], *, scale: float | None
    ) -> Iterator[Driver | Holder]:
        """`scale` is the factor on each sample's loss, or None for no backward pass."""
        binding, blocks, rank = self._binding, self._blocks, self._binding.pipeline.group().rank
        assert blocks
        if not self._outline.couples_rows and (norm := find_batch_norm(blocks)):
            raise _core.Error(
                f"{norm}, and the job has a pipeline; "
                "call train() before the first forward_backward(), or use strategy allreduce"
            )
        layout, own = outline.Layout(blocks, self._outline, stages, rank), stages.pipeline_of(rank)
        counts = stages.parts_of_shares(rows, rank)
        parts = {other: count for other, count in enumerate(counts) if stages.pipeline_of(other) == own}
        forwards = 0 if scale is not None else next(self._forwards)
        seed = hash((torch.initial_seed(), binding.engine.steps(), binding.pipeline.calls(), forwards, rank))
        post = Post(binding.pipeline.open_mailbox(), binding.device)
        setting = Setting(rank, len(rows), stages, layout, blocks, post, binding.device, PutOff(), scale is not None)
        # A worker that has no other stage to wait for gains nothing by putting weight gradients off.
        binding.put_off = setting.put_off if len(layout.ranks) > 1 else None
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(has_fast_path and len(layout.ranks) == 1)  # It makes nested tensors.
        try:
            with thread_state.own_random_numbers(binding.device, seed), binding.staged.in_pass():
                if rank == layout.driver:
                    yield Driver(
                        setting, Job(function, batch, parts, scale or 0, seed, self._forms, self._on_stray_call)
                    )
                else:
                    yield Holder(setting, batch.split(parts[rank]))
        finally:
            binding.put_off = None
            torch.backends.mha.set_fastpath_enabled(has_fast_path)

    def _on_stray_call(self, block: nn.Module, reason: str) -> None:
        assert self._blocks
        name = self._blocks.names[block]
        self._binding.pipeline.refuse_if_too_large(f'run "{name}" on the driver, as it would have to since {reason}')
        if reason and reason not in self._told_of:
            self._told_of.add(reason)
            _core.log(f'the driver fetches the weights of "{name}" and runs it itself, which is slow, since {reason}')

    def _train_in_stages(self, stages: _core.Stages, function: Function, batch: Batch, rows: list[int]) -> float:
        binding, engine = self._binding, self._binding.engine
        # The number of samples is known only at the end, so the passes divide by a guess that is corrected afterwards.
        code = getattr(function, "__code__", None)
        is_exact = code in self._without_counts
        guess = (1 if is_exact else self._samples_in_a_row) * max(1, sum(rows))
        binding.open_pass()
        adds = any(engine.has_gradient(entry.index) for entry in binding.entries)
        earlier = {} if is_exact else self._set_gradients_aside()
        engine.hold_gradients(True)
        correction = 1.0
        try:
            with (
                self._timed(batch.rows),
                self._weighing_only_own_gradients(True),
                self._stage(stages, function, batch, rows, scale=len(rows) / guess) as stage,
            ):
                stage.run()
            loss, samples, counts = (math.fsum(column) for column in zip(*stage.totals.values(), strict=True))
            if counts:
                self._without_counts.discard(code)
            elif code and samples:
                self._without_counts.add(code)
            if counts and is_exact and adds:
                raise _core.Error("the function returned a count, and earlier it did not; return one always or never")
            if samples:
                correction, self._samples_in_a_row = guess / samples, samples / sum(rows)
        finally:
            self._finish_gradients(correction, earlier)
            engine.hold_gradients(False)
        engine.count_in(batch.rows)
        engine.set_loss(mean := loss / samples if samples else math.nan)
        binding.end_staged_pass()
        return mean

    def _set_gradients_aside(self) -> dict[Entry, Tensor]:
        """Returns the gradients of earlier passes, which the correction of this one's must leave alone."""
        earlier = {}
        for entry in self._binding.entries:
            if self._binding.engine.has_gradient(entry.index):
                self._binding.whole_layers.fold(entry.index)
                earlier[entry] = entry.slot.clone()
                entry.slot.zero_()
                entry.show_slot(is_placeholder=False)
        return earlier

    def _finish_gradients(self, correction: float, earlier: dict[Entry, Tensor]) -> None:
        binding, is_off = self._binding, abs(correction - 1) > 1e-14
        # A driver that is alone may have kept factors. The first steps show whether the loop reads the gradients.
        self._passes += 1
        folds = is_off or bool(earlier) or binding.staged.is_read or self._passes <= _WATCHED_PASSES
        for entry in binding.entries:
            if folds and binding.engine.has_gradient(entry.index):
                binding.whole_layers.fold(entry.index)
                if entry.gradient is None:
                    entry.show_slot(is_placeholder=False)
            if entry.gradient is None:
                continue
            if is_off:
                entry.slot.mul_(correction)
            if entry in earlier:
                entry.slot.add_(earlier[entry])
            binding.on_gradient(entry.index)
