"""Divides the batches of a library's own `DataLoader` among the workers."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

import torch
from covey import _core
from covey.torch import _batches
from covey.torch._loader import Loader

_OPTIONS = "collate_fn num_workers pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor"


class Share(NamedTuple):
    """This worker's part of a global batch. If it has no rows, the batch holds a spare one, which must not count."""

    batch: Any
    rows: int
    total: int


def options_of(source: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in [*_OPTIONS.split(), "persistent_workers"]}


def batch_sampler_of(source: Any) -> BatchSampler:
    if not isinstance(source, DataLoader):
        raise _core.Error(f"Covey divides the batches of a DataLoader, and this is a {type(source).__name__}")
    if type(source.batch_sampler) is not BatchSampler:
        what = f"a {type(source.batch_sampler).__name__}" if source.batch_sampler else "batch_size=None"
        raise _core.Error(f"Covey cannot divide the batches of a DataLoader with {what}; give it a batch_size instead")
    return source.batch_sampler


class Shares:
    """It gives the global batches that one process would get from `source`, if that had `batch_size`."""

    def __init__(self, source: DataLoader[Any], batch_size: int, sampler: Any = None) -> None:
        batches = batch_sampler_of(source)
        self.dataset: Any = source.dataset
        self._generator = source.generator
        self.sampler = batches.sampler if sampler is None else sampler
        is_in_order = isinstance(self.dataset, IterableDataset) or (
            type(self.sampler) is SequentialSampler and self.sampler.data_source is cast(Any, self.dataset)
        )
        order = None if is_in_order else self.sampler
        self.loader = Loader(self.dataset, batch_size, drop_last=batches.drop_last, sampler=order, **options_of(source))
        self.loader._gives_spare_rows = True

    def __len__(self) -> int:
        return len(self.loader)

    def shares(self) -> Iterator[Share]:
        # A DataLoader draws a seed at this point. Without that draw, a RandomSampler would shuffle differently.
        torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        self.loader._excuse_draws()
        return (Share(batch, *_batches.current()[:2]) for batch in self.loader)
