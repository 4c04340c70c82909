"""The worker that runs the caller's function for a pipeline. It has both ends of the model, and so the loss."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from covey import _core
from covey.torch._pipeline import batches
from covey.torch._pipeline.batches import Batch, Result
from covey.torch._pipeline.blocks import Forward, collects_inner_outputs, intercepted, layers_of
from covey.torch._pipeline.messages import Message, UnsendableError, unpack
from covey.torch._pipeline.micro_batch import MicroBatch, Visit
from covey.torch._pipeline.placeholders import Forms, resolved
from covey.torch._pipeline.stage import Setting, Stage, backward
from torch import nn


class Job(NamedTuple):
    function: Callable[..., Any]
    own: Batch
    parts: dict[int, int]  # Into how many micro-batches each rank of the pipeline cuts its share.
    scale: float  # The factor on each sample's loss.
    seed: int
    forms: Forms
    on_stray_call: Callable[[nn.Module, str], None]  # Hears why the driver has to run a held block itself.


Source = tuple[int, int, int]  # A part of a share: its rank, its number and its rows.


class Driver(Stage):
    def __init__(self, setting: Setting, job: Job) -> None:
        super().__init__(setting)
        self._job = job
        self._numbers = itertools.count()
        self._unjoined: dict[tuple[int, int], Batch] = {}
        self._micro_batches: list[MicroBatch] = []
        self._sources: list[list[Source]] = []
        self._visits: dict[int, Visit] = {}
        self._current: MicroBatch | None = None
        self._parts_to_run = sum(job.parts.values())
        self._settings = {block: setting.blocks.settings_of(block) for block in self._shared_blocks()}
        self.results: dict[int, Result] = {}

    def _shared_blocks(self) -> list[nn.Module]:
        return [*self._setting.layout.held, *self._setting.layout.halved]

    def run(self) -> None:
        layout = self._setting.layout
        interceptors: dict[nn.Module, Callable[..., Any]] = {}
        if self._shared_blocks():
            interceptors = dict.fromkeys(self._setting.blocks.all, self._call_own)
            interceptors |= dict.fromkeys(layout.held, self._call_held) | dict.fromkeys(
                layout.halved, self._call_halved
            )
            interceptors |= {layer: self._call_layer for block in layout.halved for layer in layers_of(block)}
        try:
            with intercepted(interceptors), self._refusing_inner_passes():
                super().run()
        finally:
            for micro_batch in self._micro_batches:
                micro_batch.abandon()
            self._micro_batches, self._visits, self._ready = [], {}, []

    @contextlib.contextmanager
    def _refusing_inner_passes(self) -> Iterator[None]:
        """A backward pass inside the function would silently stop where the graph is cut."""
        autograd: Any = torch.autograd
        run_backward = autograd._engine_run_backward

        def checked(*args: Any, **kwargs: Any) -> Any:
            if self._current and self._current.is_running and self._current.has_left_the_driver:
                raise _core.Error(
                    "the function calls autograd.grad() or backward(), which cannot pass through other stages; "
                    "use strategy allreduce, or let the function do so from the first call on"
                )
            return run_backward(*args, **kwargs)

        autograd._engine_run_backward = checked
        try:
            yield
        finally:
            autograd._engine_run_backward = run_backward

    def _begin(self) -> None:
        count = self._job.parts[self._setting.rank]
        for number, part in enumerate([self._job.own] if count == 1 else self._job.own.split(count)):
            self._add_rows(self._setting.rank, number, part)
        self._finish_parts(0)

    def _is_done(self) -> bool:
        return self._parts_to_run == 0 and self._in_flight == 0

    def _take(self, message: Message) -> None:
        header = message.header
        if header["kind"] == "rows":
            leaves = unpack(header["form"], message.tensors.__getitem__)
            self._add_rows(message.sender, header["part"], self._job.own.with_leaves(leaves, message.sender))
            return
        visit = self._visits[header["to"]]
        micro_batch = visit.micro_batch
        if header["kind"] == "values":
            visit.take_values(message)
            visit.forms[header["from"]] = header["form"]
            if len(visit.leaves) == visit.awaited:
                self._schedule(_core.TaskKind.FORWARD, micro_batch.index, partial(self._resume, micro_batch))
        elif visit.take_gradients(message):
            kind = _core.TaskKind.BACKWARD if len(micro_batch.visits) > 1 else _core.TaskKind.LAST_BACKWARD
            self._schedule(kind, micro_batch.index, partial(self._continue_backward, micro_batch))

    def _add_rows(self, rank: int, number: int, part: Batch) -> None:
        """A plan of one micro-batch waits for all shares, and joins them if they are alike."""
        self._unjoined[rank, number] = part
        if self._setting.stages.micro_batches == 1 and len(self._unjoined) < sum(self._job.parts.values()):
            return
        parts, self._unjoined = dict(sorted(self._unjoined.items())), {}
        sources = [(*key, batch.rows) for key, batch in parts.items()]
        joined = batches.join(list(parts.values())) if len(parts) > 1 else None
        groups = [(sources, joined)] if joined else [([one], parts[one[:2]]) for one in sources]
        for group, batch in groups:
            micro_batch = MicroBatch(self._setting, self._job.forms, self._numbers, len(self._micro_batches))
            self._micro_batches.append(micro_batch)
            self._sources.append(group)
            self._schedule(_core.TaskKind.START, micro_batch.index, partial(self._start, micro_batch, batch))

    def _start(self, micro_batch: MicroBatch, batch: Batch) -> None:
        self._in_flight += 1
        self._current = micro_batch
        seed = hash((self._job.seed, *self._sources[micro_batch.index][0]))
        micro_batch.start(lambda: resolved(self._job.function(*batch.arguments())), seed)
        self._after_turn(micro_batch)

    def _resume(self, micro_batch: MicroBatch) -> None:
        self._current = micro_batch
        micro_batch.resume()
        self._after_turn(micro_batch)

    def _after_turn(self, micro_batch: MicroBatch) -> None:
        if not micro_batch.result:
            self._visits[micro_batch.visits[-1].number] = micro_batch.visits[-1]
            return
        sources = self._sources[micro_batch.index]
        if self._setting.trains:
            self._begin_backward(micro_batch, sum(rows for _, _, rows in sources))
        else:
            self._hand_back(micro_batch, sources)
        self._finish_parts(len(sources))

    def _finish_parts(self, count: int) -> None:
        self._parts_to_run -= count
        for rank in self._job.parts if self._parts_to_run == 0 else ():
            if rank != self._setting.rank:
                self._setting.post.send(rank, {"kind": "end"})

    def _hand_back(self, micro_batch: MicroBatch, sources: list[Source]) -> None:
        rows = [count for _, _, count in sources]
        results = Result.of(micro_batch.result.pop(), sum(rows)).split(rows)
        for (rank, number, count), result in zip(sources, results, strict=True):
            if rank == self._setting.rank:
                self.results[number] = result
            else:
                header = {"kind": "result", "part": number, "form": result.form, "rows": count}
                self._setting.post.send(rank, header, result.tensors)
        while micro_batch.visits:
            del self._visits[micro_batch.visits.pop().number]
        self._in_flight -= 1

    def _begin_backward(self, micro_batch: MicroBatch, rows: int) -> None:
        totals = self.totals[self._setting.rank]
        totals[2] += not isinstance(micro_batch.result[0], torch.Tensor)
        loss, count = batches.loss_and_count(micro_batch.result.pop(), rows)
        if count > 0:
            totals[:2] = totals[0] + loss.item() * count, totals[1] + count
            # A tensor that skips over a visit takes the gradient through the earlier code more than once.
            roots = [(loss, torch.full_like(loss, count * self._job.scale))]
            backward(roots, self._setting.device, keeps_graph=bool(micro_batch.visits))
        self._pass_back(micro_batch)

    def _continue_backward(self, micro_batch: MicroBatch) -> None:
        self._current = micro_batch
        visit = micro_batch.visits.pop()
        del self._visits[visit.number]
        visit.backward(keeps_graph=bool(micro_batch.visits))
        self._pass_back(micro_batch)

    def _pass_back(self, micro_batch: MicroBatch) -> None:
        if micro_batch.visits:
            micro_batch.visits[-1].send_gradients()
        else:
            self._in_flight -= 1
            micro_batch.forget()

    def _call_own(self, _: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        return forward(*resolved(args), **resolved(kwargs))

    def _find_obstacle(self, block: nn.Module, kwargs: Any) -> str:
        if kwargs.get("output_attentions") or collects_inner_outputs() or self._setting.blocks.has_inner_hooks(block):
            return "a hook looks inside it"
        if self._setting.blocks.settings_of(block) != self._settings[block]:
            return "the function changes its attributes"
        return ""

    def _call_held(self, block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        assert self._current
        obstacle = self._find_obstacle(block, kwargs)
        if not self._current.is_running and not obstacle and block not in self._current.strays:
            return self._current.replay(block)
        if self._current.is_running and not obstacle:
            try:
                rank = self._setting.layout.held[block]
                return self._current.call(rank, block, block, (args, kwargs), self._settings[block])
            except UnsendableError as error:
                obstacle = f"it is passed a {error}"
        self._current.strays.add(block)
        self._job.on_stray_call(block, obstacle)
        return self._call_own(block, forward, args, kwargs)

    def _call_halved(self, block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """The block's own code runs here, and only notes what its layers and additions do."""
        micro_batch = self._current
        assert micro_batch
        obstacle = self._find_obstacle(block, kwargs)
        if obstacle or not micro_batch.is_running or getattr(block, "gradient_checkpointing", False):
            self._job.on_stray_call(block, obstacle or "it now runs under activation checkpointing")
            return self._call_own(block, forward, args, kwargs)
        micro_batch.half = block, next(iter(self._setting.layout.halved[block].values()))
        try:
            return forward(*args, **kwargs)
        finally:
            micro_batch.half = None

    def _call_layer(self, layer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        micro_batch = self._current
        if not micro_batch or not micro_batch.half:
            return self._call_own(layer, forward, args, kwargs)
        block, rank = micro_batch.half
        rank = self._setting.layout.halved[block].get(layer, rank)
        micro_batch.half = block, rank
        try:
            if rank != self._setting.rank:
                return micro_batch.call(rank, block, layer, (args, kwargs), self._settings[block])
        except UnsendableError as error:
            self._job.on_stray_call(block, f"it is passed a {error}")
        return self._call_own(layer, forward, args, kwargs)
