from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, tee
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

import torch
from covey import _core, _job, _streams
from covey._group import Group
from covey.torch import _batches, _codec, _draws, _moves, _reminder
from covey.torch._collated import arrays_in, without_rows
from covey.torch._elastic import Place, Snapshots

_ENDLESS = 1 << 62
Dealt = Iterator[tuple[Any, int, int]]  # A batch, its rows, and the rows of the global batch.


class Loader:
    """A `DataLoader` that gives each worker its share of every global batch.

    The global batches depend on the seed and the epoch, and never on the number of workers. No sample is repeated to
    fill a batch, so a share may have no rows. Each `for` loop over it is the next epoch.

    Args:
        batch_size: The global batch size, over all workers.
        seed: Seeds the shuffle, and must be the same on all workers. A draw from rank 0's `generator` is added to it.
        multiple_of: Makes every share a multiple of this, as for pairs of rows. A short last batch may not divide.
        shares: Each worker's part of a batch. By default those given to `distribute`, or else set by speed.
        same_stream: For an iterable data set: whether every worker reads the same samples, and keeps its share of
            them, or each reads its own. By default their first batches tell. Under `federated` it holds for any
            data set, and with its own data a client takes the whole of every batch.
        options: Arguments for `DataLoader`, such as `num_workers`, `collate_fn` and `sampler`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        multiple_of: int = 1,
        shares: Sequence[float] = (),
        same_stream: bool | None = None,
        group: Group | None = None,
        **options: Any,
    ) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        self._group = group or _job.init()
        self._shuffle, self._drop_last, self._shares, self._same_stream = bool(shuffle), drop_last, shares, same_stream
        self._multiple_of, generator = multiple_of, options.pop("generator", None)
        self._awaits_seed = generator is not None and self._shuffle
        if generator is not None:
            seed += int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
        self._order = options.pop("sampler", None)
        self._collate = options.pop("collate_fn", None) or default_collate
        self._is_stream = isinstance(dataset, IterableDataset)
        if options.pop("batch_sampler", None) is not None or batch_size is None or not options.get("in_order", True):
            raise _core.Error("a Loader makes the batches itself: give batch_size, and no batch_sampler or in_order")
        if isinstance(self._order, torch.utils.data.DistributedSampler):
            raise _core.Error("a Loader divides the data itself; leave the DistributedSampler out")
        if self._is_stream and (shuffle or self._order is not None):
            raise _core.Error("an iterable data set has its own order; leave shuffle and sampler out")
        self._samples = _ENDLESS if self._is_stream else len(dataset if self._order is None else self._order)
        self._parts: list[int] = []
        if getattr(dataset, "is_partitioned", False):
            self._parts = self._group.all_gather(self._samples).tolist()
            self._samples = sum(self._parts)
        self._name = f"{self._samples} samples in batches of {batch_size} (shuffle {self._shuffle})"
        self.index = 0
        """The last batch's index in its epoch. Unlike `enumerate`, it is right after a resume and in an elastic job."""
        self._own_data: bool | None = None
        self._position = self._dealer(self._samples, seed)
        self._unfinished_from: int | None = None  # Where a loop began that has not reached its end.
        self._counted_epoch: int | None = None
        self._epochs_in_all = 0  # It is known only within epochs().
        self._after_batch: Callable[[], None] = lambda: None
        self._joins_each_epoch = False
        self._gives_spare_rows = False  # With this, one row stands in for an empty share, and must not count.
        self._has_repeatable_order = False  # With this, the sampler draws the same order on every worker.
        self._indices, self._share = _Indices(), _moves.Share()
        self._dealers: dict[tuple[float, ...], _core.Sampler] = {}
        self._generator = options["generator"] = torch.Generator()
        self._loader = (
            DataLoader(dataset, batch_size, collate_fn=list, **options)
            if self._is_stream
            else DataLoader(dataset, batch_sampler=self._indices, collate_fn=self._collate, **options)
        )

    @property
    def epoch(self) -> int:
        """The number of finished epochs, including those before a resume."""
        return self._position.position[0]

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but a resumed job starts at its own epoch. A second loop in an epoch repeats it.

        Under an asynchronous strategy the workers join at the end, so that all have the same weights.
        """
        try:
            epoch, self._epochs_in_all = self.epoch, count
            while (epoch := self._epoch_of_job(epoch)) < count:
                self.set_epoch(epoch)
                self._counted_epoch = epoch
                yield epoch
                if self._is_exhausted():
                    break
                epoch += 1
                self.set_epoch(max(self.epoch, epoch))
            self._join()
        finally:
            self._counted_epoch, self._epochs_in_all = None, 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop that epoch. A resumed loader keeps its place in it."""
        if epoch != self.epoch:
            self._position.seek(epoch, 0)
        elif self._unfinished_from is not None:
            self._position.seek(epoch, self._unfinished_from)
        self._unfinished_from = None

    def __len__(self) -> int:
        return self._dealer(len(self.dataset) if self._is_stream else self._samples, 0).batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        if self._group.size > 1 and self._group.rank == 0:
            _reminder.watch_optimizers()
        try:
            yield from self._epoch()
        finally:
            if snapshots := self._group._elastic and self._group._elastic():
                snapshots.after_loop(self)

    def _epoch(self) -> Iterator[Any]:
        self._settle_whose_data()
        self._settle_seed()
        was_exhausted = self._is_exhausted()
        counted, broken_off = self._counted_epoch, self._unfinished_from is not None
        self.set_epoch(self.epoch + (broken_off and counted is None))
        epoch, start = (counted, 0) if counted is not None and self.epoch > counted else self._position.position
        moves, offset = epoch == self.epoch, start
        snapshots, asked_for = self._snapshots(), epoch
        while True:
            if snapshots and (place := snapshots.place_for(self._place(epoch, offset))):
                if place.epoch > asked_for:  # This loop ends here, so that a caller who counts epochs keeps count.
                    break
                snapshots.resume()
                moves, epoch, offset = moves or place.epoch < epoch, place.epoch, place.offset
                self._position = self._dealer(self._samples, place.seed)
                self._position.seek(*((epoch, offset) if moves else (epoch + 1, 0)))
            # It seeds the loader's processes, so that each worker and epoch gets its own augmentations.
            self._generator.manual_seed(hash((self._position.seed, epoch, self._group.rank)))
            dealer = None if self._is_stream else self._lasting_dealer()
            with _batches.iteration(dealer) as hand_out:
                for batch, rows, total in (self._from_stream if self._is_stream else self._by_index)(epoch, offset):
                    if snapshots:
                        snapshots.before_batch(self, self._place(epoch, offset))
                    self.index = offset // self.batch_size
                    offset += self.batch_size if self._is_stream else total
                    if moves:
                        self._position.seek(epoch, offset)
                        self._unfinished_from = start
                    if dealer and _is_main_thread():  # Another thread fetches ahead as far as it happens to get.
                        dealer.seek(epoch, offset)  # Each step compares it among the workers.
                        self._share.note(rows, total)
                    hand_out(rows, total)
                    self._log_progress(epoch + offset / self._samples)
                    yield batch
                    self._after_batch()
                    if self._is_exhausted() and not was_exhausted:
                        return
                    if snapshots and snapshots.due_for(self._name):
                        break
                else:
                    if snapshots and not snapshots.secure(self):
                        continue
                    if epoch == asked_for:
                        break
                    epoch, offset = epoch + 1, 0  # The step that was redone had begun in the epoch before.
        self.set_epoch(asked_for + 1)
        if self._joins_each_epoch:
            self._join()

    def _log_progress(self, epochs: float) -> None:
        """From this, `covey ps` tells the time left."""
        for reference in self._group._bindings if self._epochs_in_all and _is_main_thread() else ():
            if binding := reference():
                binding.engine.log("fraction_done", epochs / self._epochs_in_all)

    def _join(self) -> None:
        if optimizer := self._asynchronous():
            optimizer.join()
            self._after_batch()

    def _snapshots(self) -> Snapshots | None:
        snapshots: Snapshots | None = self._group._elastic and self._group._elastic()
        has_own_order = self._order is not None and not self._has_repeatable_order
        if snapshots and (self._is_stream or has_own_order or self._shares or self._parts):
            raise _core.Error(
                "with --min any worker may get any sample, so a Loader takes an indexed data set that all have whole, "
                "and no sampler or shares"
            )
        return snapshots

    def _place(self, epoch: int, offset: int) -> Place:
        return Place(self._name, self._position.seed, epoch, offset)

    def _epoch_of_job(self, own: int) -> int:
        """An elastic job's epoch may be later than `own` if this worker is new, or earlier if a step is redone."""
        snapshots = self._snapshots()
        place = snapshots.place_for(self._place(*self._position.position)) if snapshots else None
        if snapshots and place:
            snapshots.roll_back()
        return place.epoch if place else own

    def _seek(self, epoch: int, batches: int) -> None:
        """Makes the next loop begin after that many of the epoch's batches."""
        self._position.seek(epoch, min(batches * self.batch_size, self._samples))
        self._unfinished_from = None

    def _catch_up(self) -> tuple[int, int] | None:
        """Ends a change of an elastic job's workers, if there is one, and returns the job's epoch and batches in it."""
        snapshots = self._snapshots()
        if not snapshots or not (place := snapshots.place_for(self._place(*self._position.position))):
            return None
        snapshots.resume()
        return place.epoch, -(-place.offset // self.batch_size)

    def _committed_position(self) -> _core.Sampler:
        snapshots = self._snapshots()
        if not snapshots or not (place := snapshots.due_for(self._name)):
            return self._position
        position = self._dealer(self._samples, place.seed)
        position.seek(place.epoch, place.offset)
        return position

    def _asynchronous(self) -> Any:
        return self._group._asynchronous and self._group._asynchronous()

    def _is_exhausted(self) -> bool:
        return bool((optimizer := self._asynchronous()) and optimizer.exhausted)

    def _settle_whose_data(self) -> None:
        """Federated clients that all have the same data divide it, as other workers do."""
        optimizer = self._asynchronous()
        if self._own_data is not None or self._is_stream or not (optimizer and optimizer._binding.options.is_federated):
            return
        same = self._same_stream
        if same is None:
            first = [self.dataset[index] for index in range(min(len(self.dataset), 16))]
            contents = [self._samples, *(arrays_in(self._collate(first)) if first else [])]
            same = _streams.is_one_stream(self._group, contents, say_so=True)
        self._own_data, position = not same, self._position.position
        self._position = self._dealer(self._samples, self._position.seed)
        self._position.seek(*position)
        self._dealers.clear()

    def _settle_seed(self) -> None:
        """Workers may have seeded their generators differently. A newcomer to an elastic job is told its seed later."""
        if self._awaits_seed and not (self._own_data or self._snapshots()):
            position = self._position.position
            self._position = self._dealer(self._samples, int(self._group.broadcast(np.uint64(self._position.seed))))
            self._position.seek(*position)
        self._awaits_seed = False

    def _resumable(self) -> _core.Sampler:
        self._settle_whose_data()
        return self._position

    def _dealer(self, samples: int, seed: int) -> _core.Sampler:
        shares = list(self._shares or self._group._shares)
        return _core.sampler(
            self._group._core,
            samples,
            self.batch_size,
            self._shuffle,
            seed,
            self._drop_last,
            shares,
            bool(self._own_data),
            self._parts,
            self._multiple_of,
        )

    def _lasting_dealer(self) -> _core.Sampler:
        """Returns a sampler that is kept between epochs, since it remembers how the shares have changed."""
        snapshots = self._snapshots()
        generation = (snapshots.changes, self._group.rank, self._group.size) if snapshots else ()
        key = (self._position.seed, *self._group._shares, *generation)
        if key not in self._dealers:
            if snapshots:
                self._dealers.clear()
            self._dealers[key] = self._dealer(self._samples, self._position.seed)
        return self._dealers[key]

    def _by_index(self, epoch: int, offset: int) -> Dealt:
        dealer = self._lasting_dealer()
        order: Any = range(self._samples)
        if self._order is not None:
            own = np.fromiter(self._order, np.int64)
            self._excuse_draws()
            order = (own if self._own_data or self._has_repeatable_order else self._group.broadcast(own)).tolist()

        def shares() -> Iterator[_core.Share]:
            return filter(None, (dealer.at(epoch, start) for start in range(offset, self._samples, self.batch_size)))

        # An empty share takes its form from one sample.
        self._indices.make = lambda: ([order[index] for index in share.indices or [0]] for share in shares())
        for batch, share in zip(self._fetch(epoch, offset), shares(), strict=True):
            rows = len(share.indices)
            yield batch if rows or self._gives_spare_rows else without_rows(batch), rows, share.total

    def _excuse_draws(self) -> None:
        for reference in self._group._bindings:
            if (binding := reference()) and binding.observer:
                binding.observer.ignore_draws()

    def _fetch(self, epoch: int, offset: int) -> Iterator[Any]:
        """Workers that have one seed would otherwise draw the same augmentations for different samples."""
        if self._loader.num_workers or self._group.size == 1 or not _is_main_thread():
            yield from self._loader
            return
        batches = iter(self._loader)
        for start in count(offset, self.batch_size):
            with _draws.own_streams(hash((torch.initial_seed(), self._position.seed, epoch, start, self._group.rank))):
                batch = list(islice(batches, 1))
            if not batch:
                return
            yield batch.pop()

    def _from_stream(self, epoch: int, offset: int) -> Dealt:
        group, size = self._group, self.batch_size
        samples, ahead = tee(chain.from_iterable(self._loader))
        first = list(islice(ahead, size))
        del ahead
        same = self._same_stream
        if same is None:
            contents = arrays_in(self._collate(first)) if first else []
            same = _streams.is_one_stream(group, contents, say_so=epoch == 0)
        take = size if same else max(1, len(self._own_rows(size)))
        empty = self._empty_batch(first)
        rest = islice(samples, offset // size * take, None)
        while True:
            chunk = list(islice(rest, take))
            counts = [len(chunk)] if self._asynchronous() else group.all_gather(len(chunk)).tolist()
            if same and len(set(counts)) > 1:
                raise _core.Error(
                    "the workers' streams have the same first batch but different lengths; pass same_stream=False"
                )
            total = counts[0] if same else sum(counts)
            if total == 0 or (self._drop_last and total < (take if len(counts) == 1 else size)):
                return
            own = [chunk[index] for index in self._own_rows(total)] if same else chunk
            rows = own or (first[:1] if self._gives_spare_rows else [])
            yield self._collate(rows) if rows else empty(), len(own), total

    def _own_rows(self, total: int) -> list[int]:
        share = self._dealer(total, 0).at(0, 0)
        return share.indices if share else []

    def _empty_batch(self, first: list[Any]) -> Callable[[], Any]:
        def own() -> Any:
            return without_rows(self._collate(first[:1]))

        has_samples = self._group.all_gather(bool(first)).tolist()
        if all(has_samples) or not any(has_samples):
            return own
        # A worker whose stream is empty learns from another what a batch looks like.
        form = json.dumps(_codec.encode(own(), [])) if first else ""
        form = self._group._core.text_of(has_samples.index(True), form)
        return own if first else lambda: _codec.decode(json.loads(form), [])


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Indices:
    """A batch sampler whose indices can be replaced, so that the loader's processes may persist."""

    make: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.make()
