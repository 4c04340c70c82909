"""Before the first call's passes, every worker runs the function's forward pass on the same few rows.

That shows the blocks' order, times and sizes, and each worker's speed, so the job has its plan from the first step on.
"""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
from covey.torch._binding import Binding
from covey.torch._layers import Layer, columns_of
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.batches import Batch, loss_and_count
from covey.torch._pipeline.blocks import Blocks, layers_of
from covey.torch._pipeline.coupling import Buffers, SingleRows, find_batch_norm, have_changed
from covey.torch._pipeline.messages import Post, flatten, unpack
from covey.torch._pipeline.outline import Outline
from covey.torch._pipeline.outliner import Outliner
from covey.torch._pipeline.placeholders import Forms
from covey.torch._pipeline.watching import Inspection, Timing
from torch import Tensor

_MOST_ROWS = 64
# A worker whose processor time is rationed shows its true speed only over several of the kernel's periods.
_LEAST_SECONDS = 0.3
_LEAST_RUNS, _MOST_RUNS = 3, 12
_PERIOD_SECONDS = 0.1


def _typical(seconds: list[float]) -> float:
    """Other load only ever slows a run, so the quickest is the truest, unless it fits into one period's ration."""
    return min(seconds) if min(seconds) > _PERIOD_SECONDS else statistics.mean(seconds)


class Rehearsal:
    def __init__(self, binding: Binding, blocks: Blocks, forms: Forms, layers: list[Layer]) -> None:
        self._binding, self._blocks, self._forms, self._layers = binding, blocks, forms, layers

    def plan(self, function: Callable[..., Any], batch: Batch, rows: list[int], trained: list[bool]) -> Outline:
        """Collective. `rows` is by rank."""
        binding, pipeline = self._binding, self._binding.pipeline
        probe = self._share_probe(batch, rows)
        buffers = Buffers(self._blocks)
        try:
            with thread_state.own_random_numbers(binding.device, 0):
                outline, seconds, seconds_of_one = self._measure(function, probe, buffers)
        finally:
            buffers.restore()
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

    def _measure(self, function: Callable[..., Any], probe: Batch, buffers: Buffers) -> tuple[Outline, float, float]:
        blocks, device = self._blocks, self._binding.device

        def on(first: int, end: int) -> Callable[[], Tensor]:
            torch.clear_autocast_cache()
            arguments = probe.part(first, end).arguments()
            return lambda: loss_and_count(function(*arguments), end - first)[0]

        attributes = {block: (blocks.attributes_of(block), blocks.settings_of(block)) for block in blocks.all}
        inspection = Inspection(blocks, self._forms)
        inspection.run(on(0, probe.rows))
        buffers.note_first_pass()
        timed = [*blocks.all, *(layer for block in blocks.all for layer in layers_of(block)), *self._layers]
        timings: list[Timing] = []
        while len(timings) < (_MOST_RUNS if sum(one.seconds for one in timings) < _LEAST_SECONDS else _LEAST_RUNS):
            timings.append(Timing(timed, device, on(0, probe.rows)))
        for block, (before, settings) in attributes.items():
            if have_changed(blocks.attributes_of(block), before) or blocks.settings_of(block) != settings:
                inspection.obstacles[block] = "keeps state in an attribute"
            if obstacle := blocks.obstacle_of(block):
                inspection.obstacles[block] = obstacle

        outline = Outliner(blocks, inspection, timings, probe.rows).outline()
        outline.uses = self._uses(timings[-1], probe.rows)
        seconds, share_of_one = _typical([one.seconds for one in timings]), 0.0
        coupling = find_batch_norm(blocks) or buffers.find_change()
        try:
            if not coupling:
                order = [call.module for call in inspection.calls if call.module]
                ones = SingleRows(device, on, probe.rows, len(timings), order)
                # The quickest runs give the truest ratio.
                coupling, share_of_one = ones.coupling, ones.seconds / min(one.seconds for one in timings)
        except (RuntimeError, ValueError, IndexError) as error:
            coupling = f"the function fails on a single row: {error}"
        if coupling:
            outline.couples_rows = True
            lines = filter(None, [outline.obstacle, f"the model is not cut into stages, since {coupling}"])
            outline.obstacle = "; ".join(lines)
        return outline, seconds, seconds * share_of_one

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
