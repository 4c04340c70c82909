"""What the strategy makes of a `DataLoader`."""

import collections
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, SequentialSampler

from covey._group import Group
from covey._libraries.shares import Share, Shares, options_of
from covey._libraries.sharing import chiefs_value


class TrainingLoader(Shares):
    def __init__(self, source: DataLoader[Any], batch_size: int) -> None:
        super().__init__(source, batch_size)
        self.fetched: collections.deque[Share] = collections.deque()  # Lightning may fetch a batch ahead.

    def __iter__(self) -> Iterator[Any]:
        self.fetched.clear()
        return map(self._note, self.shares())

    def _note(self, share: Share) -> Any:
        self.fetched.append(share._replace(batch=None))
        return share.batch


class Turns:
    """A batch sampler that gives the workers whole batches in turn. Spare ones, which must not count, follow them."""

    def __init__(self, batches: Any, group: Group) -> None:
        self._batches, self._group = batches, group
        self.sampler = getattr(batches, "sampler", None)
        self.own = len(range(group.rank, len(batches), group.size))
        self._length = -(-len(batches) // group.size)  # A step may make collective calls, as split layers do.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Any]]:
        batches = list(self._batches)
        if type(self.sampler) is not SequentialSampler:
            batches = chiefs_value(self._group, batches)
        yield from batches[self._group.rank :: self._group.size]
        yield from batches[:1] * (self._length - self.own)


def in_turns(source: DataLoader[Any], group: Group) -> DataLoader[Any]:
    turns = Turns(source.batch_sampler, group)
    return DataLoader(source.dataset, batch_sampler=turns, generator=source.generator, **options_of(source))
