"""One run of the caller's function on the driver. It has a greenlet, which parks while other stages work for it."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from greenlet import getcurrent, greenlet

import torch
from covey import _core
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.messages import pack, unpack
from covey.torch._pipeline.placeholders import Forms, Operation, Placeholder, Value
from covey.torch._pipeline.stage import Node, Setting
from torch import Tensor, nn

# An operation whose outputs are not known yet may number this many.
_MOST_OUTPUTS = 1 << 16


class Visit(Node):
    """The driver's end of a run of operations on other stages."""

    def __init__(self, setting: Setting, number: int, micro_batch: MicroBatch) -> None:
        super().__init__(setting, number)
        self.micro_batch = micro_batch
        self.awaited = 0  # How many segments send values back.
        self.forms: dict[int, Any] = {}  # What the last operation of each of them has returned.


class MicroBatch:
    def __init__(self, setting: Setting, forms: Forms, numbers: Iterator[int], index: int) -> None:
        self._setting, self._forms, self._numbers, self.index = setting, forms, numbers, index
        self._greenlet: greenlet | None = None
        self._state: thread_state.ThreadState | None = None
        self._operations: list[Operation] = []
        self._given: dict[int, Value] = {}  # The driver's tensors that those operations take, by their ids.
        self._next_value = 0
        self._replays: dict[nn.Module, Operation | None] = {}  # None stands for several calls.
        self.visits: list[Visit] = []
        self.strays: set[nn.Module] = set()  # Held blocks that the driver has run itself.
        self.half: tuple[nn.Module, int] | None = None  # A block that is cut in two and running, and its latest rank.
        self.result: list[Any] = []  # It holds what the function has returned, once it has.

    @property
    def is_running(self) -> bool:
        return getcurrent() is self._greenlet

    @property
    def has_left_the_driver(self) -> bool:
        return bool(self.visits or self._operations)

    def start(self, function: Callable[[], Any], seed: int) -> None:
        def run() -> None:
            thread_state.seed(self._setting.device, seed)
            result = function()
            self.visit()  # The caller may have kept placeholders.
            self.result.append(result)

        self._greenlet = greenlet(run)
        self._greenlet.gr_context = contextvars.copy_context()
        self._switch(self._greenlet.switch)

    def resume(self) -> None:
        assert self._greenlet is not None
        self._switch(self._greenlet.switch)

    def abandon(self) -> None:
        """Unwinds a function that is parked, in its own thread state."""
        if self._greenlet:
            self._switch(self._greenlet.throw)

    def forget(self) -> None:
        self._replays, self._state = {}, None

    def _switch(self, switch: Callable[[], Any]) -> None:
        with thread_state.switched_to(self._state, self._setting.device) as ended:
            switch()
        [self._state] = ended

    def call(self, rank: int, block: nn.Module, module: nn.Module, arguments: Any, settings: int) -> Any:
        """Notes a call of a held module, and returns what stands for its output."""
        numbers = self._setting.blocks.numbers
        operation = self._note(rank, module, arguments, module=numbers[module], block=numbers[block], settings=settings)
        packed = operation.header["arguments"]
        operation.form = operation.header["form"] = self._forms.of(module, packed)
        if operation.header["is_checkpointed"]:
            self._replays[module] = None if module in self._replays else operation
        if operation.form is None:
            self.visit()
            self._forms.learn(module, packed, operation.form)
            return unpack(operation.form, lambda number: operation.outputs[number].tensor)
        output = unpack(operation.form, lambda _: self._placeholder(operation))
        if module not in self._setting.layout.eager:
            return output
        self.visit()
        return unpack(operation.form, lambda number: operation.outputs[number].tensor)

    def add(self, left: Tensor, right: Tensor) -> Tensor | None:
        """Notes the addition of a residual, if that belongs to a holder's half of a block."""
        if not self.half or self.half[1] == self._setting.rank or not self.is_running:
            return None
        operation = self._note(self.half[1], None, ((left, right), {}), module=None)
        operation.form = operation.header["form"] = {"tensor": 0}
        return self._placeholder(operation)

    def replay(self, module: nn.Module) -> Any:
        """Activation checkpointing calls a held module again, for the sake of the driver's code around it."""
        operation = self._replays.get(module)
        if operation is None:
            raise _core.Error(
                f'"{self._setting.blocks.names[module]}" is on another stage, and is called in the backward pass; '
                "give activation checkpointing use_reentrant=False, and checkpoint single blocks if they run twice"
            )

        def output(number: int) -> Tensor:
            value = operation.outputs[number]
            return Placeholder.of(value, self, self._setting.device) if value.leaf is None else value.leaf.clone()

        return unpack(operation.form, output)

    def _note(self, rank: int, called: nn.Module | None, arguments: Any, **header: Any) -> Operation:
        inputs: list[Value] = []

        def number(tensor: Tensor) -> int:
            if isinstance(tensor, Placeholder) and tensor.value.tensor is None and tensor.owner is self:
                inputs.append(tensor.value)
            else:
                real = tensor.resolve() if isinstance(tensor, Placeholder) else tensor
                if id(real) not in self._given:
                    self._given[id(real)] = Value(self._new_numbers(1), None, real, _version_of(real))
                inputs.append(self._given[id(real)])
            return inputs[-1].number

        header |= {
            "arguments": pack(arguments, number),
            "first_output": self._new_numbers(_MOST_OUTPUTS),
            "has_gradients": torch.is_grad_enabled(),
            "autocast": pack(thread_state.autocast_dtype(self._setting.device), number),
            "is_checkpointed": thread_state.is_checkpointed(),
        }
        self._operations.append(Operation(rank, called, header, inputs))
        return self._operations[-1]

    def _new_numbers(self, count: int) -> int:
        self._next_value += count
        return self._next_value - count

    def _output(self, operation: Operation) -> Value:
        operation.outputs.append(Value(operation.header["first_output"] + len(operation.outputs), operation))
        return operation.outputs[-1]

    def _placeholder(self, operation: Operation) -> Tensor:
        return Placeholder.of(self._output(operation), self, self._setting.device)

    def visit(self) -> None:
        """Has the holders run the noted operations, and parks until the outputs that are still in use have come."""
        if not self.is_running:
            return
        operations, self._operations, self._given = self._operations, [], {}
        wanted = [out for one in operations for out in one.outputs if out.placeholder and out.placeholder() is not None]
        unknown = operations[-1] if operations and operations[-1].form is None else None
        needed = {value.maker for value in wanted} | {unknown}
        for operation in reversed(operations):
            needed |= {value.maker for value in operation.inputs if operation in needed}
        if not (operations := [operation for operation in operations if operation in needed]):
            return
        visit = Visit(self._setting, next(self._numbers), self)
        self.visits.append(visit)
        last_segment = self._dispatch(visit, operations, wanted)
        assert self._greenlet is not None
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch()

        leaves = {key: leaf for values in visit.leaves.values() for key, leaf in values.items()}
        if unknown:
            unknown.form = visit.forms[last_segment]
            unpack(unknown.form, lambda _: wanted.append(self._output(unknown)))
        for leaf in (leaf for leaf in leaves.values() if leaf.requires_grad):
            leaf.register_hook(
                torch.clone
            )  # Later passes add to its gradient, which may also be a factor that is put off.
        for value in wanted:
            # The caller may edit it in place, which autograd does not allow of a leaf.
            with torch.set_grad_enabled(leaves[value.number].requires_grad):
                value.leaf, value.tensor = leaves[value.number], leaves[value.number].clone()
        for operation in operations:
            operation.inputs = []
            for value in operation.outputs:
                value.maker = None  # Otherwise the two would wait for the garbage collector.

    def _dispatch(self, visit: Visit, operations: list[Operation], wanted: list[Value]) -> int:
        """Sends each run of operations on one rank to it as a *segment*. Returns the number of the last."""
        segments: dict[int, list[Operation]] = {}
        segment_of: dict[Operation | None, int] = {None: visit.number}
        segment = visit.number
        for operation in operations:
            if operation.rank != visit.ranks.get(segment):
                segment = next(self._numbers)
                visit.ranks[segment] = operation.rank
            segments.setdefault(segment, []).append(operation)
            segment_of[operation] = segment
        flows: dict[tuple[int, int], dict[int, Value]] = {(visit.number, number): {} for number in segments}
        uses = [(value, segment_of[one]) for one in operations for value in one.inputs]
        for value, consumer in [*uses, *((value, visit.number) for value in wanted)]:
            if segment_of[value.maker] != consumer:
                flows.setdefault((segment_of[value.maker], consumer), {})[value.number] = value
        is_unknown = operations[-1].form is None
        if is_unknown:
            flows.setdefault((segment, visit.number), {})
        visit.awaited = sum(consumer == visit.number for _, consumer in flows)

        ranks = {**visit.ranks, visit.number: self._setting.rank}
        for number, own in segments.items():
            given = flows[visit.number, number].values()
            if any(value.tensor is None or _version_of(value.tensor) != value.version for value in given):
                raise _core.Error("a tensor was changed in place after it was passed to a block on another stage")
            visit.send_values(
                number,
                {value.number: value.tensor for value in given if value.tensor is not None},
                operations=[operation.header for operation in own],
                micro_batch=self.index,
                sources=sum(consumer == number for _, consumer in flows),
                consumers=[[to, ranks[to], list(keys)] for (source, to), keys in flows.items() if source == number],
                returns_all=visit.number if is_unknown and number == segment else None,
            )
        return segment


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
