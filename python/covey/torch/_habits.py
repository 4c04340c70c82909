"""Observes what the core cannot see of the training loop. The core compares it among the workers at each step."""

import gc
import os
import weakref
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

import torch
from covey import _core, _streams
from covey.torch import _batches
from covey.torch._collated import arrays_in
from covey.torch._entry import Entry
from covey.torch._guard import unwatched
from covey.torch._tensors import plain_name
from torch import Tensor, nn

BufferPlace = tuple[str, nn.Module, str]  # Its full name, its module, and its name there.
_has_looked_for_loaders = False


def buffer_places(model: nn.Module) -> list[BufferPlace]:
    return [
        (plain_name(f"{path}.{name}".lstrip(".")), module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


class Observer:
    def __init__(self, model: nn.Module, entries: list[Entry], rank: int, gpu: int) -> None:
        self._model, self._entries, self._rank, self._gpu = weakref.ref(model), entries, rank, gpu
        self._steps = 0
        self._random_state: Tensor | None = None
        self._has_dropout = any(map(_drops_out, model.modules()))
        self._known_buffers = {(id(module), name) for _, module, name in buffer_places(model)}
        self._renormalised = [
            plain_name(f"{name}.weight".lstrip("."))
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
        ]
        self.accept_weights()

    def accept_weights(self) -> None:
        """Runs after an update, so that the update does not count as an edit by the caller."""
        self._versions = self._count_versions()

    def ignore_draws(self) -> None:
        """A shuffle's draws are rightly the same on all workers."""
        self._random_state = None

    def before_combining(self, habits: _core.Habits) -> None:
        habits.reports_clearing = True
        if self._steps == 0 and _batches.current()[1] == 0:
            habits.data = habits.data or _whole_data_set()

    def before_step(self, habits: _core.Habits) -> None:
        self.before_combining(habits)
        habits.touched_weights |= self._count_versions() != self._versions
        self._steps += 1
        if self._steps & (self._steps - 1):
            return
        # Without a Loader, the workers may share a seed on purpose, in order to draw the same batches.
        may_draw = self._has_dropout or _batches.current()[1] > 0
        earlier, self._random_state = self._random_state, torch.get_rng_state()
        has_drawn = earlier is not None and not torch.equal(earlier, self._random_state)
        if may_draw and (has_drawn or (self._gpu >= 0 and self._has_dropout)):
            habits.seed = 1 + torch.initial_seed() % (1 << 63)
        self._look_for_new_buffers()

    def cure_for(self, error: _core.Error) -> str:
        if not any(f" differ in {name};" in str(error) for name in self._renormalised):
            return ""
        return (
            "Its layer has max_norm, which changes only the rows that this worker looks up; "
            "leave that out, and call weight.data.renorm_(2, 0, max_norm) after each step"
        )

    def _count_versions(self) -> int:
        with unwatched():
            return sum(entry.parameter._version + entry.count_edits() for entry in self._entries)

    def _look_for_new_buffers(self) -> None:
        model = self._model()
        places = buffer_places(model) if model is not None and self._rank == 0 else []
        if new := [place for place in places if (id(place[1]), place[2]) not in self._known_buffers]:
            self._known_buffers |= {(id(module), name) for _, module, name in new}
            _core.log(
                f"buffer {new[0][0]} was added after distribute(), so each worker keeps its own; "
                "if training changes it, finish the model first, and then call distribute()"
            )


def _drops_out(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, nn.modules.dropout._DropoutNd) else vars(layer).get("dropout")
    return isinstance(rate, float) and rate > 0


def _whole_data_set() -> int:
    """A fingerprint of the data that a plain `DataLoader` is going through whole, or 0. The search is slow."""
    global _has_looked_for_loaders
    if _has_looked_for_loaders:
        return 0
    _has_looked_for_loaders = True
    for found in gc.get_objects():
        if issubclass(type(found), _BaseDataLoaderIter) and not isinstance(found._dataset, IterableDataset):
            sampler = getattr(found._index_sampler, "sampler", None)
            if type(sampler) in (SequentialSampler, RandomSampler):
                return 1 + _streams.fingerprint([len(found._dataset), *_glimpse(found._dataset)])
    return 0


def _glimpse(value: Any, depth: int = 4) -> list[Any]:
    """Returns a few values that identify a data set. It reads no sample, since that may need a loader's process."""
    if isinstance(value, str | int | float | os.PathLike):
        return [str(value)]
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided):
        return arrays_in(value[:2] if value.ndim else value)
    if isinstance(value, list | tuple | range):
        parts = value[:4]
    else:
        parts = list(getattr(value, "__dict__", {}).values()) if hasattr(value, "__getitem__") else []
    return [item for part in parts for item in _glimpse(part, depth - 1)] if depth else []
