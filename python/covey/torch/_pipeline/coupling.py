"""Finds what would make a run in micro-batches differ from one on the whole batch."""

import contextvars
import time
from collections.abc import Callable
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

import torch
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.blocks import Blocks, Forward, intercepted
from torch import Tensor, nn

Place = tuple[nn.Module, str]


def find_batch_norm(blocks: Blocks) -> str:
    norms = (module for module in blocks.modules if isinstance(module, _BatchNorm))
    name = next((blocks.names[norm] for norm in norms if norm.training or norm.running_mean is None), None)
    return "" if name is None else f"{name} is a batch norm in training mode, which needs all of a batch's rows at once"


def have_changed(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or any(
        one is not was and not (isinstance(one, bool | int | float | str) and one == was)
        for one, was in zip(now, before, strict=True)
    )


class Buffers:
    """The model's buffers as they were before the rehearsal. A cache that only the first pass fills may stay filled."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._before = self._after_first = self._copy()

    def _copy(self) -> dict[Place, tuple[Tensor, Tensor]]:
        named = [(module, *pair) for module in self._blocks.modules for pair in module.named_buffers(recurse=False)]
        return {(module, name): (buffer, buffer.detach().clone()) for module, name, buffer in named}

    def note_first_pass(self) -> None:
        self._after_first = self._copy()

    def _changed(self) -> list[Place]:
        def differs(module: nn.Module, name: str) -> bool:
            is_cache = name in module._non_persistent_buffers_set
            was, now = (self._after_first if is_cache else self._before).get((module, name)), module._buffers[name]
            return was is not None and (now is None or not torch.equal(now.nan_to_num(), was[1].nan_to_num()))

        return [place for place in self._before if differs(*place)]

    def find_change(self) -> str:
        names = (f"{self._blocks.names[module]}.{name}".lstrip(".") for module, name in self._changed())
        return next((f"a pass changes the buffer {name}, as each micro-batch would" for name in names), "")

    def restore(self) -> None:
        for module, name in self._changed():
            buffer, values = self._before[module, name]
            buffer.data.copy_(values)
            module._buffers[name] = buffer


class SingleRows:
    """Times the function on one row, and checks that another row's run in the middle of it changes nothing."""

    def __init__(
        self,
        device: torch.device,
        on: Callable[[int, int], Callable[[], Tensor]],
        rows: int,
        runs: int,
        order: list[nn.Module],
    ) -> None:
        """`on(first, end)` prepares a run on those rows, and `order` has the blocks as they are called."""
        self._device, self._on, self._is_inside = device, on, False
        self._state, self._context = thread_state.ThreadState(device), contextvars.copy_context()
        self._state.restore()
        losses, seconds = zip(*(self._run() for _ in range(runs)), strict=True)
        self.seconds: float = min(seconds)
        self.coupling = ""
        if rows < 2 or not order or len(set(losses)) > 1:  # Without a repeatable loss there is nothing to compare.
            return
        with intercepted(dict.fromkeys([order[0], order[len(order) // 2], order[-1]], self._interrupt)):
            if self._run()[0] != losses[0]:
                self.coupling = (
                    "the function keeps a value in an attribute or a variable that micro-batches would share"
                )

    def _run(self) -> tuple[str, float]:
        thread_state.seed(self._device, 0)
        function, began = self._on(0, 1), time.perf_counter()
        return f"{function().item():.6g}", time.perf_counter() - began

    def _interrupt(self, _: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not self._is_inside:
            self._is_inside = True
            with thread_state.switched_to(self._state, self._device):
                self._context.copy().run(self._on(1, 2))
            self._is_inside = False
        return output
