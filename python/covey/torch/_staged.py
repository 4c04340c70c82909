"""A pipeline's parameters as the caller's own code sees them, outside the passes that Covey runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from covey import _core
from covey.torch._entry import Entry
from covey.torch._watched import unwatched, watch
from torch import Tensor

_TENSOR: Any = Tensor
_NORMS = {torch.linalg.vector_norm, torch.norm, Tensor.norm}
_KEEPING = {Tensor.detach, _TENSOR.data.__get__, _TENSOR.data.__set__, Tensor.numpy, Tensor.__setitem__}


class _Lender:
    """Fetches weights from their stages. Parameters hold it, so that a model outlives its optimizer."""

    def __init__(self, engine: _core.Engine, speaks: bool) -> None:
        self._engine, self._speaks = engine, speaks
        self.in_pass = False

    def lend(self, index: int, name: str, parameter: Tensor, function: Any) -> Tensor:
        pipeline = self._engine.pipeline()
        assert pipeline
        if pipeline.is_too_large() and not pipeline.holds(index):
            return _copy_for(function, pipeline, index, name, parameter)
        if self.in_pass and self._speaks:
            self._speaks = False
            _core.log(f"the function uses {name}, which another stage holds, so each step sends it and its gradient")
        pipeline.lend(index)
        return parameter


def _copy_for(function: Any, pipeline: _core.Pipeline, index: int, name: str, parameter: Tensor) -> Tensor:
    """A model that is too large for this worker gives each operator a copy, which is freed with its last view."""
    operator = getattr(function, "__name__", "")
    if function is None or function in _KEEPING or (operator.endswith("_") and not operator.endswith("__")):
        pipeline.refuse_if_too_large(f"keep or change {name} on this one; covey.torch.save() saves the weights")
    if torch.is_grad_enabled():
        pipeline.refuse_if_too_large(f"use {name} here with gradients on; call the model under torch.no_grad()")
    pipeline.lend(index)
    with unwatched():
        copy = parameter.clone()
    pipeline.release(index)
    return copy


class StagedParameters:
    def __init__(self, engine: _core.Engine, entries: list[Entry]) -> None:
        self._engine, self._entries = engine, entries
        self._lender = _Lender(engine, speaks=True)
        self._staged: list[Entry] = []
        self._held: list[Entry] = []
        self.is_read = False  # Whether the loop has used a gradient's values.
        self.norms: dict[int, float] = {}  # The global gradients' norms, while nothing has changed them unseen.

    def follow_plan(self, pipeline: _core.Pipeline) -> None:
        for entry in self._staged:
            watch(entry.parameter, staged=None)
        self._staged = [entry for entry in self._entries if pipeline.is_staged(entry.index)]
        self._held = [entry for entry in self._staged if pipeline.holds(entry.index)]
        self._watch(self._staged)

    def _watch(self, entries: list[Entry]) -> None:
        for entry in entries:
            watch(entry.parameter, staged=partial(self._lender.lend, entry.index, entry.name))

    @contextlib.contextmanager
    def in_pass(self) -> Iterator[None]:
        """In this block, the parameters that this worker holds are plain ones."""
        for entry in self._held:
            watch(entry.parameter, staged=None)
        self._lender.in_pass = True
        try:
            yield
        finally:
            self._lender.in_pass = False
            self._watch(self._held)

    def shortcut(self, entry: Entry, function: Any, args: Any, kwargs: Any) -> Any:
        """Answers what `clip_grad_norm_` asks of a gradient without fetching it. Returns None for anything else."""
        self.is_read = True
        if entry.index not in self.norms:
            return None
        order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord", 2))
        rest = [*args[2:], *(value for name, value in kwargs.items() if name not in ("p", "ord"))]
        if function in _NORMS and order in (2, "fro") and all(value is None or value is False for value in rest):
            return torch.tensor(self.norms[entry.index], dtype=entry.layout[0], device=entry.binding.device)
        is_number = isinstance(order, int | float) or (type(order) is Tensor and order.dim() == 0)
        if function is not Tensor.mul_ or len(args) != 2 or not is_number:
            return None
        factor, pipeline = float(order), self._engine.pipeline()
        assert pipeline
        if factor != 1:
            pipeline.note_scaling(entry.index, factor)
            self.norms[entry.index] *= abs(factor)
            if self._engine.has_gradient(entry.index):
                entry.slot.mul_(order)
        return args[0]
