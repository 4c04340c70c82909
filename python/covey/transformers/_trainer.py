from __future__ import annotations

import functools
import os
from typing import Any, TypeVar

import transformers
from accelerate.data_loader import SeedableRandomSampler

import torch
from covey import _core, _job
from covey._libraries.steps import Steps
from covey.accelerate import _state
from covey.accelerate._loader import PreparedLoader
from covey.torch import backend
from covey.transformers._base import Base, TrainersAccelerator
from covey.transformers._checkpoints import Checkpoints
from covey.transformers._epochs import Epochs
from covey.transformers._evaluation import Evaluation
from covey.transformers._steps import Batches, Passes

Trainer = TypeVar("Trainer")

_NO_LIMIT = 1e30  # Trainer logs the gradient's norm even if it does not clip.
_REFUSED = {
    "fp16": "use bf16, which needs no gradient scaler",
    "auto_find_batch_size": "the workers could choose different sizes, so give per_device_train_batch_size",
    "fsdp": "Covey takes its place",
    "deepspeed": "Covey takes its place",
}


class _Overrides(Checkpoints, Epochs, Batches, Evaluation):
    """These come before the user's subclass."""

    _covey_per_worker_loss: bool

    def train(self, *args: Any, **kwargs: Any) -> Any:
        _follow_job(self)  # Making other TrainingArguments resets Accelerate's state.
        self.accelerator._options["clip_norm"] = self.args.max_grad_norm if self.args.max_grad_norm > 0 else _NO_LIMIT
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        with self.accelerator.dividing(self._covey_batch_size), self._with_global_batch():
            loader = super().get_train_dataloader()
        if not isinstance(loader, PreparedLoader):
            raise _core.Error("get_train_dataloader() must return a DataLoader from self.accelerator.prepare()")
        # Trainer gives every worker the same seed.
        loader.loader._has_repeatable_order = isinstance(loader.sampler, SeedableRandomSampler)
        return loader

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._covey_batch_size * int(args.gradient_accumulation_steps)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, self._covey_loader = super()._prepare_for_training(*args, **kwargs)
        self._covey_steps = Steps(self.model, self._covey_optimizer, per_worker_loss=self._covey_per_worker_loss)
        return model, self._covey_loader

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if self.is_in_train:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            self._covey_optimizer.log(**{name: value for name, value in numbers.items() if name.startswith("eval_")})

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise _core.Error("a distributed Trainer cannot search hyperparameters; make a new one for each trial")


def _follow_job(trainer: Base) -> None:
    _state.follow(trainer._covey_group)
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()


def distribute(trainer: Trainer, strategy: str = "auto", *, per_worker_loss: bool = False, **options: Any) -> Trainer:
    """Collective. Makes a `Trainer`, or an instance of a subclass, train on all workers. It changes it in place.

    The global batch is `per_device_train_batch_size` times the workers, and the result is that of one process with
    such a batch. `max_grad_norm` becomes `clip_norm`.

    Args:
        per_worker_loss: Allows a loss that compares rows, such as a contrastive one. Each worker then compares only its
            own, as under DistributedDataParallel.
        options: These and `strategy` go to `covey.torch.distribute`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"distribute() takes a transformers.Trainer, not a {type(trainer).__name__}")
    if isinstance(trainer, Base):
        raise _core.Error("this trainer is distributed already")
    plain: Any = trainer
    for name, cure in _REFUSED.items():
        if getattr(plain.args, name, None):
            raise _core.Error(f"Covey does not take the training argument {name}; {cure}")
    for name, cure in {"clip_norm": "set max_grad_norm", "weights": "load the model whole"}.items():
        if name in options:
            raise _core.Error(f"a Trainer does not take the option {name}; {cure}")
    is_gloo = torch.distributed.is_initialized() and not isinstance(torch.distributed.group.WORLD, backend.ProcessGroup)
    if is_gloo and os.environ.get("COVEY_MIN", "0") not in ("", "0"):
        raise _core.Error(
            f"the training arguments have started {torch.distributed.get_backend()}, which does not survive "
            "the loss of a worker; on CPUs, import covey.transformers before you make them"
        )

    kind, accelerator = type(plain), plain.accelerator
    accelerator.__class__ = TrainersAccelerator
    accelerator._join({"strategy": strategy, **options})
    plain.gather_function = functools.partial(
        accelerator.gather_for_metrics, use_gather_object=plain.args.eval_use_gather_object
    )
    own = () if kind is transformers.Trainer else (kind,)
    plain.__class__ = type(kind.__name__, (_Overrides, *own, Passes), {"__module__": kind.__module__})
    plain._covey_group, plain._covey_per_worker_loss = _job.init(), per_worker_loss
    plain._covey_batch_size = plain._choose_batch_size(None)
    _follow_job(plain)
    return trainer
