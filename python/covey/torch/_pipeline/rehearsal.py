"""Before the first call's passes, every worker runs the function's forward pass on the same few rows.

That shows the blocks' order, times and sizes, and each worker's speed, so the job has its plan from the first step on.
"""

from __future__ import annotations

import dataclasses
import json
import operator
import statistics
from collections.abc import Callable
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

import torch
from covey import _core
from covey.torch._binding import Binding
from covey.torch._layers import Layer, columns_of
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.batches import Batch, loss_and_count
from covey.torch._pipeline.blocks import Blocks, layers_of
from covey.torch._pipeline.messages import Post, flatten, unpack
from covey.torch._pipeline.outline import Outline
from covey.torch._pipeline.placeholders import Forms
from covey.torch._pipeline.watching import Call, Inspection, Timing
from torch import Tensor, nn

_MOST_ROWS = 64
# A worker whose processor time is rationed shows its true speed only over several of the kernel's periods.
_LEAST_SECONDS = 0.3
_MOST_RUNS = 12


class Rehearsal:
    def __init__(self, binding: Binding, blocks: Blocks, forms: Forms, layers: list[Layer]) -> None:
        self._binding, self._blocks, self._forms, self._layers = binding, blocks, forms, layers

    def plan(self, function: Callable[..., Any], batch: Batch, rows: list[int], trained: list[bool]) -> Outline:
        """Collective. `rows` is by rank."""
        binding, pipeline = self._binding, self._binding.pipeline
        probe = self._share_probe(batch, rows)
        buffers = [buffer.clone() for buffer in binding.buffers]
        try:
            with thread_state.own_random_numbers(binding.device, 0):
                outline, seconds, seconds_of_one = self._measure(function, probe, buffers)
        finally:
            with torch.no_grad():
                for buffer, values in zip(binding.buffers, buffers, strict=True):
                    buffer.copy_(values)
            torch.clear_autocast_cache()
        outline = Outline(**json.loads(pipeline.group().text_of(0, json.dumps(dataclasses.asdict(outline)))))
        rehearsal = outline.for_core(trained)
        rehearsal.rows, rehearsal.row_bytes, rehearsal.rehearsed_rows = sum(rows), probe.row_bytes, probe.rows
        rehearsal.seconds, rehearsal.seconds_of_one = seconds, seconds_of_one
        pipeline.plan(rehearsal)
        return outline

    def _share_probe(self, batch: Batch, rows: list[int]) -> Batch:
        pipeline = self._binding.pipeline
        author, post = rows.index(max(rows)), Post(pipeline.open_mailbox(), self._binding.device)
        if pipeline.group().rank == author:
            probe = batch.part(0, min(max(2, sum(rows) // 4), _MOST_ROWS))
            form, tensors = flatten(probe.leaves)
            for rank in set(range(len(rows))) - {author}:
                post.send(rank, {"form": form}, tensors)
            post.close()
            return probe
        message = post.receive(may_wait=True)
        post.close()
        assert message
        return batch.with_leaves(unpack(message.header["form"], message.tensors.__getitem__), author)

    def _measure(
        self, function: Callable[..., Any], probe: Batch, buffers: list[Tensor]
    ) -> tuple[Outline, float, float]:
        blocks, device = self._blocks, self._binding.device

        def on(rows: int) -> Callable[[], Tensor]:
            torch.clear_autocast_cache()
            arguments = probe.part(0, rows).arguments()
            return lambda: loss_and_count(function(*arguments), rows)[0]

        inspection = Inspection(blocks, self._forms)
        inspection.run(on(probe.rows))
        attributes = {block: blocks.attributes_of(block) for block in blocks.all}
        timed = [*blocks.all, *(layer for block in blocks.all for layer in layers_of(block)), *self._layers]
        timings: list[Timing] = []
        while len(timings) < 2 or (sum(one.seconds for one in timings) < _LEAST_SECONDS and len(timings) < _MOST_RUNS):
            timings.append(Timing(timed, device, on(probe.rows)))
        for block, before in attributes.items():
            now = blocks.attributes_of(block)
            if len(now) != len(before) or any(map(_has_changed, now, before)):
                inspection.obstacles[block] = "keeps state in an attribute"
            if obstacle := blocks.obstacle_of(block):
                inspection.obstacles[block] = obstacle

        outline = _Outliner(blocks, inspection, timings, probe.rows).outline()
        outline.uses = self._uses(timings[-1], probe.rows)
        coupling, seconds_of_one = self._find_coupling(buffers), 0.0
        try:
            if not coupling:
                seconds_of_one = statistics.mean(Timing([], device, on(1)).seconds for _ in timings)
        except (RuntimeError, ValueError, IndexError) as error:
            coupling = f"the function fails on a single row: {error}"
        if coupling:
            outline.couples_rows, outline.obstacle = True, f"the model is not cut into stages, since {coupling}"
        return outline, statistics.mean(one.seconds for one in timings), seconds_of_one

    def _find_coupling(self, buffers: list[Tensor]) -> str:
        if norm := training_batch_norm(self._blocks):
            return f"{norm} is a batch norm in training mode, which needs all of a batch's rows at once"
        for (name, _, _), now, before in zip(self._binding.buffer_places, self._binding.buffers, buffers, strict=True):
            if not torch.equal(now, before):
                return f"each pass changes the buffer {name}, which would then happen for each micro-batch"
        return ""

    def _uses(self, timing: Timing, rows: int) -> list[tuple[float, float, float]]:
        uses = [(0.0, 0.0, 0.0)] * len(self._binding.by_index)
        for module in sorted(timing.entered, key=timing.entered.__getitem__):  # A layer comes after its block.
            for index in self._blocks.parameters_of(module):
                uses[index] = 0, 0, timing.entered[module] / timing.seconds
        for layer in (layer for layer in self._layers if layer in timing.entered):
            for index in self._blocks.parameters_of(layer)[:1]:
                layer_rows = timing.elements[layer] / columns_of(layer) / rows
                uses[index] = layer_rows, timing.calls[layer], timing.entered[layer] / timing.seconds
        return uses


def training_batch_norm(blocks: Blocks) -> str:
    """Returns the name of a batch norm that uses its batch's statistics, if there is one."""
    norms = (module for module in blocks.modules if isinstance(module, _BatchNorm))
    return next((blocks.names[norm] for norm in norms if norm.training or norm.running_mean is None), "")


def _has_changed(now: Any, before: Any) -> bool:
    return now is not before and not (isinstance(now, bool | int | float | str) and now == before)


def _is_among(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any(tensor is other for other in tensors)


class _Outliner:
    """Divides a run into the units that the planner places."""

    def __init__(self, blocks: Blocks, inspection: Inspection, timings: list[Timing], rows: int) -> None:
        self._blocks, self._inspection, self._timings, self._rows = blocks, inspection, timings, rows
        self._outline = Outline()
        self._end: Callable[[Timing], float] = lambda _: 0  # Where the last unit has ended.
        self._saved = 0

    def outline(self) -> Outline:
        inspection, outline = self._inspection, self._outline
        calls = [call for call in inspection.calls if all(call.module in one.entered for one in self._timings)]
        last: Call | None = None  # The last block, if it is movable and nothing has come since.
        for call in calls:
            passed_on = [tensor for tensor in call.inputs if last and _is_among(tensor, last.outputs)]
            # A holder would edit only its own copy, which is harmless within a run of blocks.
            if any(not _is_among(tensor, passed_on) for tensor in call.edited):
                inspection.obstacles.setdefault(call.module, "changes its input in place")
            if call.module in inspection.obstacles:
                if last:
                    self._add_drivers_code(last, call)
                last = None
                continue
            if not passed_on:
                self._add_drivers_code(last, call)
            self._add_block(
                call, passed_on or [tensor for tensor in call.inputs if tensor.requires_grad] or call.inputs
            )
            last = call
        if not outline.units:
            self._add("the start", lambda _: 0, 0, [])
        self._add("the end", operator.attrgetter("seconds"), inspection.saved_bytes, last.outputs if last else [])
        outline.eager = [self._blocks.numbers[block] for block in inspection.feed_functions if block]
        outline.obstacle = self._describe_obstacles()
        return outline

    def _add(self, name: str, end: Callable[[Timing], float], saved: int, inputs: list[Tensor], **fields: Any) -> None:
        seconds = min(end(timing) - self._end(timing) for timing in self._timings)
        self._outline.add(
            name=name,
            seconds=max(seconds, 1e-9),
            input_bytes=sum(tensor.nbytes for tensor in inputs) / self._rows,
            activation_bytes=(saved - self._saved) / self._rows,
            **fields,
        )
        self._end, self._saved = end, saved

    def _add_drivers_code(self, last: Call | None, until: Call) -> None:
        self._add("the driver's code", _entry_of(until), until.saved_before, last.outputs if last else [])

    def _add_block(self, call: Call, inputs: list[Tensor]) -> None:
        blocks, block = self._blocks, call.module
        assert block is not None
        name, number = blocks.names[block], blocks.numbers[block]
        is_recomputed = call.is_recomputed or any(step.is_recomputed or step.obstacle for step in call.steps)
        fields = {"block": number, "is_recomputed": is_recomputed, "may_begin_stage": not call.edited}
        cut = None if is_recomputed else self._find_cut(call)
        if cut is None:
            self._add(name, _exit_of(call), call.saved_after, inputs, parameters=blocks.parameters_of(block), **fields)
            return

        def half(steps: list[Call]) -> dict[str, Any]:
            layers = [step.module for step in steps if step.module and blocks.parameters_of(step.module)]
            parameters = [index for layer in layers for index in blocks.parameters_of(layer)]
            return {**fields, "layers": [blocks.numbers[layer] for layer in layers], "parameters": parameters}

        first, second = call.steps[:cut], call.steps[cut:]
        self._add(name, _entry_of(second[0]), second[0].saved_before, inputs, **half(first))
        self._add(name, _exit_of(call), call.saved_after, second[0].inputs[:1], is_second_half=True, **half(second))

    def _find_cut(self, call: Call) -> int | None:
        """Returns the step nearest the block's middle before which one tensor holds all that has been computed."""
        steps, timing = call.steps, self._timings[-1]
        layers = [step.module for step in steps if step.module and self._blocks.parameters_of(step.module)]
        weights = [index for layer in layers for index in self._blocks.parameters_of(layer)]
        if call.module is None or call.has_other_steps or call.edited or any(step.edited for step in steps):
            return None
        if sorted(weights) != sorted(self._blocks.parameters_of(call.module)):
            return None
        cuts = []
        for at, step in enumerate(steps):
            made = [*call.inputs[:1], *(tensor for earlier in steps[:at] for tensor in earlier.outputs)]
            needed = [*call.outputs, *(tensor for later in steps[at:] for tensor in later.inputs)]
            crossing = {id(tensor) for tensor in needed if _is_among(tensor, made)}
            if step.module in layers[1:] and step.module in timing.entered and len(crossing) == 1:
                cuts.append(at)
        middle = (_entry_of(call)(timing) + _exit_of(call)(timing)) / 2
        return min(cuts, key=lambda at: abs(_entry_of(steps[at])(timing) - middle), default=None)

    def _describe_obstacles(self) -> str:
        blocks = self._blocks
        stuck = [block for block in blocks.all if block in self._inspection.obstacles and blocks.parameters_of(block)]
        if stuck:
            others = f", and {len(stuck) - 1} more blocks cannot either" if len(stuck) > 1 else ""
            reason = self._inspection.obstacles[stuck[0]]
            return f'"{blocks.names[stuck[0]]}" cannot move to another stage{others}: it {reason}'
        if not self._inspection.calls:
            return "the model is not cut into stages, since it calls no member of a ModuleList or Sequential"
        return ""


def _entry_of(call: Call) -> Callable[[Timing], float]:
    return lambda timing: timing.entered.get(_module_of(call), 0)


def _exit_of(call: Call) -> Callable[[Timing], float]:
    return lambda timing: timing.left.get(_module_of(call), 0)


def _module_of(call: Call) -> nn.Module:
    if call.module is None:
        raise _core.Error("an addition has no times of its own")
    return call.module
