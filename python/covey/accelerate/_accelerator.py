from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

import accelerate
from accelerate.utils import gather_object, recursively_apply
from torch.utils._pytree import tree_leaves

import torch
from covey import _core, _job
from covey._libraries.losses import reduction_of
from covey._libraries.shares import Share, batch_sampler_of
from covey._libraries.sharing import chiefs_files
from covey.accelerate import _state
from covey.accelerate._loader import PreparedLoader, SkippingLoader
from covey.torch import Optimizer, distribute, gather
from torch import Tensor, nn


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's `Accelerator`, with Covey in place of DistributedDataParallel.

    It takes Accelerate's own arguments. `strategy` and any other keywords go to `covey.torch.distribute`.
    """

    _survives_losses = False
    _has_told_of_sums = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = inspect.signature(accelerate.Accelerator.__init__).parameters
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in own}
        super().__init__(*args, **kwargs)
        self._join(options)

    def _join(self, options: dict[str, Any]) -> None:
        self._group, self._options = _job.init(), options
        _state.follow(self._group)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        self._distribute()
        return prepared

    def prepare_model(self, *args: Any, **kwargs: Any) -> Any:
        with _state.alone():
            return super().prepare_model(*args, **kwargs)

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        is_placed = self.device_placement if device_placement is None else device_placement
        total = self._global_batch_size(batch_sampler_of(data_loader).batch_size)
        self._dataloaders.append(
            PreparedLoader(data_loader, total, self.device if is_placed else None, self.dataloader_config)
        )
        return self._dataloaders[-1]

    def _global_batch_size(self, batch_size: int) -> int:
        return batch_size if self.split_batches else batch_size * _job.workers_at_launch()

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return SkippingLoader(dataloader, num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    def _distribute(self) -> None:
        """Each optimizer is distributed with the prepared models that have its parameters, once there are such."""
        for optimizer in (prepared.optimizer for prepared in self._optimizers):
            if isinstance(optimizer, Optimizer):
                continue
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            models = [model for model in self._models if not own.isdisjoint(model.parameters())]
            if not own <= {one for model in models for one in model.parameters()}:
                continue
            distribute(models[0] if len(models) == 1 else nn.ModuleList(models), optimizer, **self._options)
            if optimizer._snapshots and not self._survives_losses:
                raise _core.Error("Accelerate's loops cannot redo a step, which --min needs; leave --min out")

    def _distributed_optimizers(self) -> list[Optimizer]:
        self._distribute()
        optimizers = [prepared.optimizer for prepared in self._optimizers]
        if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
            raise _core.Error("pass each optimizer, and the models that have its parameters, to accelerator.prepare()")
        return optimizers

    def _share(self) -> Share | None:
        loader = self.gradient_state.active_dataloader
        return loader.share if isinstance(loader, PreparedLoader) else None

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Each worker counts by the divisor of its mean loss, such as its tokens."""
        share, reduction = self._share(), reduction_of(loss)
        rows = share.rows if share else 1
        if reduction.is_sum and self._group.rank == 0 and self._group.size > 1 and not self._has_told_of_sums:
            self._has_told_of_sums = True
            _core.log("the loss is a sum, and Accelerate averages over the workers; one process would add them up")
        for optimizer in self._distributed_optimizers():
            optimizer.set_samples(1 if reduction.is_sum else reduction.divisor_or(rows) if rows else 0)
            optimizer.set_loss(loss)
        super().backward(loss * 0 if reduction.is_sum and not rows else loss, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """The workers' tensors may have different numbers of rows. A spare row is left out."""
        if self.num_processes == 1:
            return super().gather(tensor)
        is_spare = (share := self._share()) and not share.rows

        def own(rows: Tensor) -> Tensor:
            return rows[:0] if is_spare and rows.dim() else torch.atleast_1d(rows)

        return recursively_apply(lambda rows: gather(own(rows.detach())), tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Returns exactly one row for each sample of the global batch, and one scalar for each worker that has any."""
        if self.num_processes == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        share, loader = self._share(), self.gradient_state.active_dataloader

        def own(rows: Any) -> Any:
            # A loss that is repeated for each row of a full share has too many in the last batch.
            is_repeated = share and len(rows) == loader.batch_size > share.rows and loader.end_of_dataloader
            return rows[: share.rows] if share and (is_repeated or not share.rows) else rows

        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data)):
            return gather_object(own(list(input_data)))
        return self.gather(recursively_apply(lambda rows: own(torch.atleast_1d(rows)), input_data))

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Only rank 0 needs the folder."""
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            folders = (Path(self.project_dir) / "checkpoints").glob("checkpoint_*")
            input_dir = str(max(folders, key=lambda path: int(path.name.split("_")[-1]), default="checkpoints"))
        if input_dir is None:
            super().load_state(input_dir, *args, **kwargs)  # It has the error for this.
            return
        with chiefs_files(self._group, os.path.expanduser(input_dir)) as folder:
            super().load_state(folder, *args, **kwargs)

    def end_training(self) -> None:
        for prepared in self._optimizers:
            if isinstance(prepared.optimizer, Optimizer) and not prepared.optimizer._binding.options.is_synchronous:
                prepared.optimizer.join()
        super().end_training()
