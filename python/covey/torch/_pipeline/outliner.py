"""Divides a rehearsed run into the units that the planner places."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from covey import _core
from covey.torch._pipeline.blocks import Blocks
from covey.torch._pipeline.outline import Outline
from covey.torch._pipeline.watching import Call, Inspection, Timing
from torch import Tensor, nn


def _is_among(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any(tensor is other for other in tensors)


class Outliner:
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
