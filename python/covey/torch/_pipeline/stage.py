"""What the driver and the holders have in common: messages come in, and the core's schedule picks the next task."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.autograd.graph import GradientEdge, get_gradient_edge

import torch
from covey import _core
from covey.torch._linear import PutOff
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.blocks import Blocks
from covey.torch._pipeline.messages import Message, Post
from covey.torch._pipeline.outline import Layout
from torch import Tensor


@dataclass
class Setting:
    """What one call gives its stage."""

    rank: int
    workers: int
    stages: _core.Stages
    layout: Layout
    blocks: Blocks
    post: Post
    device: torch.device
    put_off: PutOff
    trains: bool


class Node:
    """A part of one micro-batch's graph that is cut off from the rest: a holder's segment, or the driver's visit."""

    def __init__(self, setting: Setting, number: int) -> None:
        self._setting, self.number = setting, number
        self.ranks: dict[int, int] = {}  # The ranks of the nodes that it exchanges anything with.
        self.leaves: dict[int, dict[int, Tensor]] = {}  # What it has received, by node and by value.
        self.sent: dict[int, dict[int, GradientEdge]] = {}
        self.gradients: dict[int, dict[int, Tensor]] = {}

    def send_values(self, to: int, values: dict[int, Tensor], **header: Any) -> None:
        if self._setting.trains:
            # An edge still leads to the same values if the caller edits the tensor in place.
            self.sent[to] = {key: get_gradient_edge(value) for key, value in values.items() if value.requires_grad}
        wanted = [tensor.requires_grad for tensor in values.values()]
        self._send("values", to, values, repeats="operations" in header, wants_gradients=wanted, **header)

    def take_values(self, message: Message) -> None:
        header = message.header
        self.ranks[header["from"]] = message.sender
        flags = zip(header["values"], message.tensors, header["wants_gradients"], strict=True)
        self.leaves[header["from"]] = {key: tensor.requires_grad_(wanted) for key, tensor, wanted in flags}

    def send_gradients(self) -> None:
        for source, leaves in self.leaves.items():
            self._send("gradients", source, {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None})
        self.leaves = {source: {} for source in self.leaves}

    def take_gradients(self, message: Message) -> bool:
        """Returns whether all have come."""
        self.gradients[message.header["from"]] = dict(zip(message.header["values"], message.tensors, strict=True))
        return self.gradients.keys() == self.sent.keys()

    def backward(self, *, keeps_graph: bool) -> None:
        pairs = [(self.sent[to][key], value) for to, values in self.gradients.items() for key, value in values.items()]
        self.sent, self.gradients = {}, {}
        backward(pairs, self._setting.device, keeps_graph=keeps_graph)

    def _send(self, kind: str, to: int, values: dict[int, Tensor], *, repeats: bool = False, **header: Any) -> None:
        header |= {"kind": kind, "to": to, "from": self.number, "values": list(values)}
        self._setting.post.send(self.ranks[to], header, list(values.values()), repeats=repeats)


def backward(pairs: Iterable[tuple[Any, Tensor]], device: torch.device, *, keeps_graph: bool) -> None:
    """Each pair is a tensor, or its edge in the graph, and its gradient."""
    if roots := list(pairs):
        with thread_state.autocast(device, None):
            torch.autograd.backward([root for root, _ in roots], [value for _, value in roots], keeps_graph)


class Stage:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._ready: list[tuple[_core.Task, Callable[[], None]]] = []
        self._in_flight = 0
        # Each worker's sum of its samples' losses, their number, and how many micro-batches gave counts of their own.
        self.totals = {setting.rank: [0.0, 0.0, 0.0]}

    def run(self) -> None:
        """Collective. If this raises on one worker, it does on all."""
        post = self._setting.post
        try:
            self._begin()
            self._work()
            self._hear_from_all()
        except _core.PeerError:
            raise
        except _OtherStageError as error:
            post.close()
            raise _core.Error(str(error)) from None
        except BaseException as error:
            with contextlib.suppress(_core.Error):
                self._tell_all({"kind": "failure", "text": f"{type(error).__name__}: {error}"})
                post.close()
            raise
        post.close()

    def _tell_all(self, header: dict[str, Any]) -> None:
        for rank in set(range(self._setting.workers)) - {self._setting.rank}:
            self._setting.post.send(rank, header)

    def _hear_from_all(self) -> None:
        self._tell_all({"kind": "totals", "totals": self.totals[self._setting.rank]})
        while len(self.totals) < self._setting.workers:
            self._sort(self._setting.post.receive(may_wait=True))

    def _work(self) -> None:
        setting = self._setting
        while self._ready or setting.put_off.nbytes or not self._is_done():
            while message := setting.post.receive(may_wait=False):
                self._sort(message)
            choice = setting.stages.next_task(
                [task for task, _ in self._ready], self._in_flight, setting.put_off.nbytes
            )
            if choice == _core.WEIGHT_GRADIENT:
                setting.put_off.compute_some(is_hurried=not self._is_done())
            elif choice != _core.WAIT:
                self._ready.pop(choice)[1]()
            elif not self._is_done():
                self._sort(setting.post.receive(may_wait=True))

    def _sort(self, message: Message | None) -> None:
        if message is None:
            raise _core.Error("the other stages of the pipeline have finished, and this one still waits for them")
        if message.header["kind"] == "failure":
            raise _OtherStageError(f"rank {message.sender} failed in the pipeline's pass: {message.header['text']}")
        if message.header["kind"] == "totals":
            self.totals[message.sender] = message.header["totals"]
        else:
            self._take(message)

    def _schedule(self, kind: _core.TaskKind, micro_batch: int, task: Callable[[], None]) -> None:
        self._ready.append((_core.Task(kind, micro_batch), task))

    def _begin(self) -> None:
        raise NotImplementedError

    def _take(self, message: Message) -> None:
        raise NotImplementedError

    def _is_done(self) -> bool:
        """Whether only weight gradients are left."""
        raise NotImplementedError


class _OtherStageError(Exception):
    pass
