"""What the parts of a distributed `Trainer` have in common."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers
from accelerate.data_loader import prepare_data_loader

from covey._group import Group
from covey._libraries.shares import Share
from covey._libraries.steps import Steps
from covey.accelerate import Accelerator
from covey.accelerate._loader import PreparedLoader
from covey.torch import Optimizer


class TrainersAccelerator(Accelerator):
    """It divides only the training batches. An evaluation gives each worker whole batches."""

    _survives_losses = True
    training_batch_size: int | None = None  # While this is set, a loader that it prepares is for training.
    share: Share | None = None  # That of the running training step.

    @contextlib.contextmanager
    def dividing(self, global_batch_size: int) -> Iterator[None]:
        self.training_batch_size = global_batch_size
        try:
            yield
        finally:
            self.training_batch_size = None

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if self.training_batch_size:
            return super().prepare_data_loader(data_loader, device_placement)
        return prepare_data_loader(data_loader, self.device, 1, 0, put_on_device=True, dispatch_batches=False)

    def _global_batch_size(self, batch_size: int) -> int:
        assert self.training_batch_size
        return self.training_batch_size

    def _share(self) -> Share | None:
        return self.share


class Base(transformers.Trainer):  # type: ignore[misc]
    accelerator: TrainersAccelerator
    _covey_group: Group
    _covey_steps: Steps
    _covey_loader: PreparedLoader
    _covey_batch_size: int  # The global batch of one pass.

    @property
    def _covey_optimizer(self) -> Optimizer:
        optimizer: Optimizer = self.optimizer.optimizer
        return optimizer

    @contextlib.contextmanager
    def _with_global_batch(self) -> Iterator[None]:
        """In this block, the training arguments are those of one process."""
        own, self.args.per_device_train_batch_size = self.args.per_device_train_batch_size, self._covey_batch_size
        try:
            yield
        finally:
            self.args.per_device_train_batch_size = own
