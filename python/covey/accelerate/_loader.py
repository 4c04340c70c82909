"""What `Accelerator.prepare` makes of a `DataLoader`."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import torch
from covey._libraries.shares import Share, Shares, batch_sampler_of


class PreparedLoader(Shares):
    remainder = -1  # No sample is repeated, so Accelerate has none to drop.
    end_of_dataloader = False

    def __init__(
        self, source: DataLoader[Any], total_batch_size: int, device: torch.device | None, configuration: Any
    ) -> None:
        batches = batch_sampler_of(source)
        sampler = batches.sampler
        if configuration.use_seedable_sampler and isinstance(sampler, RandomSampler):
            arguments = sampler.data_source, sampler.replacement, sampler._num_samples, sampler.generator
            sampler = SeedableRandomSampler(*arguments, data_seed=configuration.data_seed)
        super().__init__(source, total_batch_size, sampler)
        self.batch_size, self.total_batch_size, self.device = batches.batch_size, total_batch_size, device
        self.drop_last, self.collate_fn = batches.drop_last, source.collate_fn
        self.share: Share | None = None  # That of the batch which it has yielded last.

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def batch_sampler(self) -> Any:
        raise AttributeError("Covey's loader has no batch_sampler; to skip batches, use accelerator.skip_first_batches")

    def set_epoch(self, epoch: int) -> None:
        self.loader._seek(epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        if self.loader._unfinished_from is not None:  # As in Accelerate, an epoch that was left early comes again.
            self.set_epoch(self.loader.epoch)
        return self.continued()

    def continued(self, skipped: int = 0) -> Generator[Any, None, None]:
        if skipped:
            self.loader._seek(self.loader.epoch, skipped)
        for holder in (self.sampler, self.dataset):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self.loader.epoch)
        GradientState()._add_dataloader(self)
        try:
            for share, is_last in self._with_ends():
                self.share, self.end_of_dataloader = share, is_last
                yield send_to_device(share.batch, self.device) if self.device else share.batch
        finally:
            GradientState()._remove_dataloader(self)

    def _with_ends(self) -> Iterator[tuple[Share, bool]]:
        """Accelerate steps after the last batch, however few it has accumulated."""
        if isinstance(self.dataset, IterableDataset):
            pairs = itertools.pairwise(itertools.chain(self.shares(), [None]))
            return ((share, following is None) for share, following in pairs if share)
        last = len(self) - 1
        return ((share, self.loader.index == last) for share in self.shares())


class SkippingLoader:
    """A prepared loader's present epoch, without its first batches."""

    def __init__(self, whole: PreparedLoader, skipped: int) -> None:
        self._whole, self._skipped = whole, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return max(0, len(self._whole) - self._skipped)

    def __iter__(self) -> Iterator[Any]:
        self._whole.set_epoch(self._whole.loader.epoch)
        return self._whole.continued(self._skipped)
