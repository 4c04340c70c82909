"""A worker that is not its pipeline's driver. It sends its rows there, and runs the blocks that it holds, if any."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

import torch
from covey import _core
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.batches import Batch, Result
from covey.torch._pipeline.messages import Message, UnsendableError, flatten, unpack
from covey.torch._pipeline.stage import Node, Setting, Stage
from torch import Tensor


class _Segment(Node):
    """The operations of one visit that follow each other on this worker."""

    program: dict[str, Any] | None = None


class Holder(Stage):
    def __init__(self, setting: Setting, parts: list[Batch]) -> None:
        super().__init__(setting)
        self._parts = parts
        self._segments: dict[int, _Segment] = {}
        self._has_heard_the_last = False
        self.results: dict[int, Result] = {}

    def _begin(self) -> None:
        for number, part in enumerate(self._parts):
            form, tensors = flatten(part.leaves)
            self._setting.post.send(
                self._setting.layout.driver, {"kind": "rows", "part": number, "form": form}, tensors
            )

    def _is_done(self) -> bool:
        return self._has_heard_the_last and not self._segments

    def _take(self, message: Message) -> None:
        header = message.header
        if header["kind"] == "end":
            self._has_heard_the_last = True
        elif header["kind"] == "result":
            self.results[header["part"]] = Result(header["form"], message.tensors, header["rows"])
        elif header["kind"] == "gradients":
            segment = self._segments[header["to"]]
            if segment.take_gradients(message) and segment.program:
                self._schedule(
                    _core.TaskKind.BACKWARD, segment.program["micro_batch"], partial(self._backward, segment)
                )
        else:
            segment = self._segments.setdefault(header["to"], _Segment(self._setting, header["to"]))
            segment.take_values(message)
            segment.program = header if "operations" in header else segment.program
            if segment.program and len(segment.leaves) == segment.program["sources"]:
                self._schedule(_core.TaskKind.FORWARD, segment.program["micro_batch"], partial(self._forward, segment))

    def _forward(self, segment: _Segment) -> None:
        assert segment.program
        # A block may edit its input in place, which autograd does not allow of a leaf.
        values = {
            key: leaf.clone() if leaf.requires_grad else leaf
            for leaves in segment.leaves.values()
            for key, leaf in leaves.items()
        }
        form = None
        for operation in segment.program["operations"]:
            form, outputs = self._run(operation, values)
            values |= dict(enumerate(outputs, operation["first_output"]))
        for consumer, rank, keys in segment.program["consumers"]:
            segment.ranks[consumer] = rank
            if consumer == segment.program["returns_all"]:  # The driver does not know the last operation's outputs.
                keys += [key for key in values if key >= operation["first_output"]]
            segment.send_values(consumer, {key: values[key] for key in keys}, form=form)
        if not self._setting.trains:
            del self._segments[segment.number]

    def _run(self, operation: dict[str, Any], values: dict[int, Tensor]) -> tuple[Any, list[Tensor]]:
        blocks = self._setting.blocks
        args, kwargs = unpack(operation["arguments"], values.__getitem__)
        if operation["module"] is None:
            forward, name = torch.add, "an addition"
        else:
            module, block = blocks.numbered(operation["module"]), blocks.numbered(operation["block"])
            forward, name = module.forward, f'"{blocks.names[module]}"'
            if blocks.settings_of(block) != operation["settings"]:
                raise _core.Error(
                    f"{name} has other attributes on its stage than on the driver; call train() and eval() on every "
                    "worker, set attributes outside the function, and let the block return what it computes"
                )
        dtype = unpack(operation["autocast"], values.__getitem__)
        with torch.set_grad_enabled(operation["has_gradients"]), thread_state.autocast(self._setting.device, dtype):
            call = partial(forward, **kwargs)
            output = checkpoint(call, *args, use_reentrant=False) if operation["is_checkpointed"] else call(*args)
        try:
            form, tensors = flatten(output)
        except UnsendableError as error:
            raise _core.Error(f"{name} returned a {error}, which cannot be sent to another stage") from None
        if operation["form"] not in (None, form):
            raise _core.Error(f"{name} returned other containers than before, for the same kinds of arguments")
        return form, tensors

    def _backward(self, segment: _Segment) -> None:
        segment.backward(keeps_graph=False)
        segment.send_gradients()
        del self._segments[segment.number]
