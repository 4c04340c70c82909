"""What PyTorch keeps for each thread. Micro-batches take turns on one thread, and each needs its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_AUTOGRAD: Any = torch._C._autograd
CAN_READ_HOOKS = hasattr(_AUTOGRAD, "_top_saved_tensors_default_hooks")


def top_hooks() -> Any:
    """Returns the innermost hooks on saved tensors, such as those of activation checkpointing, or None."""
    return _AUTOGRAD._top_saved_tensors_default_hooks(True)


def is_checkpointed() -> bool:
    return (hooks := top_hooks()) is not None and hooks[0].__module__ == "torch.utils.checkpoint"


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if dtype == autocast_dtype(device):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def seed(device: torch.device, value: int) -> None:
    for generator in _generators(device):
        generator.manual_seed(value % (1 << 63))


@contextlib.contextmanager
def own_random_numbers(device: torch.device, value: int) -> Iterator[None]:
    """The caller's generators are left as they were, and so stay in step on all workers."""
    states = [generator.get_state() for generator in _generators(device)]
    seed(device, value)
    try:
        yield
    finally:
        for generator, state in zip(_generators(device), states, strict=True):
            generator.set_state(state)


class ThreadState:
    """The state as it is now. Making one takes the hooks on saved tensors off the thread, until `restore`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_gradients, self.is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = [
            (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in {"cpu", device.type}
        ]
        self._random: list[Tensor] = [generator.get_state() for generator in _generators(device)]
        self._hooks = []
        while (hooks := top_hooks()) is not None:
            self._hooks.append(hooks)
            _AUTOGRAD._pop_saved_tensors_default_hooks()

    def restore(self) -> None:
        torch._C._set_grad_enabled(self._has_gradients)
        for kind, is_enabled, dtype in self._autocast:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        for generator, state in zip(_generators(self._device), self._random, strict=True):
            generator.set_state(state)
        for hooks in reversed(self._hooks):
            _AUTOGRAD._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def switched_to(state: ThreadState | None, device: torch.device) -> Iterator[list[ThreadState]]:
    """Runs a block in that state, or in a copy of the present one. The list then gets the state in which it ended."""
    outer = ThreadState(device)
    ended: list[ThreadState] = []
    try:
        # Only a guard can set inference mode, and its end also undoes any guard that the block has left open.
        with torch.inference_mode((state or outer).is_inference):
            (state or outer).restore()
            try:
                yield ended
            finally:
                ended.append(ThreadState(device))
    finally:
        outer.restore()
