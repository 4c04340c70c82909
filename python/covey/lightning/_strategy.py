from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.data import extract_batch_size, sized_len
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from covey import _core, _job
from covey._libraries.losses import reduction_of
from covey._libraries.shares import Share, batch_sampler_of
from covey._libraries.sharing import chiefs_files, chiefs_value, gather_values
from covey._libraries.steps import Steps
from covey.lightning import _logs
from covey.lightning._loaders import TrainingLoader, Turns, in_turns
from covey.lightning._metrics import forget_results, without_updates
from covey.lightning._step import TrainingStep, on_trial
from covey.lightning._workers import Workers
from covey.torch import backend, distribute
from torch import Tensor

_CHECKPOINT_VERSION = 1
_NO_COLLECTIVES = (
    "training_step makes a collective call, as all_gather() and a metric's compute() do, and Covey may run it on one "
    "worker alone; move that call to a hook, or pass per_worker_loss=True"
)


class CoveyStrategy(Workers):
    """Trains on all workers of the job. The global batch is the `DataLoader`'s times the workers.

    Args:
        per_worker_loss: Allows a loss that compares rows, such as a contrastive one. Each worker then compares only its
            own, as under DistributedDataParallel.
        options: These and `strategy` go to `covey.torch.distribute`.
    """

    strategy_name = "covey"
    optimizers: list[Any]

    def __init__(self, strategy: str = "auto", *, per_worker_loss: bool = False, **options: Any) -> None:
        super().__init__()
        self._options, self._per_worker_loss = {"strategy": strategy, **options}, per_worker_loss
        self._batches_in_one = self.world_size  # The global batch is this many of the DataLoader's.
        self._share = Share(None, 1, self.world_size)
        self._evaluated: list[tuple[int, list[_logs.Note]]] = []  # By the batch's place among all workers' batches.

    @property
    def _trainer(self) -> Any:
        return self.lightning_module.trainer

    def setup_environment(self) -> None:
        super().setup_environment()
        connector = self._trainer._checkpoint_connector

        def resume_start(path: Any = None, *args: Any, **kwargs: Any) -> None:
            # For ckpt_path="last" each worker has searched its own disk.
            type(connector).resume_start(connector, chiefs_value(_job.init(), path and str(path)), *args, **kwargs)

        connector.resume_start = resume_start

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        module, options = self.lightning_module, dict(self._options)
        if getattr(self.precision_plugin, "scaler", None):
            raise _core.Error('Covey does not take precision="16-mixed"; use "bf16-mixed", which needs no scaler')
        if module.automatic_optimization and is_overridden("backward", module, LightningModule):
            raise _core.Error("Covey runs the backward passes; to override backward(), use manual optimization")
        if self._layer_sync:
            options.setdefault("sync_batch_norm", True)
        clips_norm = trainer.gradient_clip_val and trainer.gradient_clip_algorithm in (None, "norm")
        if clips_norm and not is_overridden("configure_gradient_clipping", module, LightningModule):
            options["clip_norm"] = trainer.gradient_clip_val
            self.precision_plugin.clip_grad_by_norm = lambda *_: None  # It would send whole gradients.
        for optimizer in self.optimizers:
            if distribute(module, optimizer, **options)[1]._snapshots:
                raise _core.Error("Lightning's loops cannot redo a step, which --min needs; leave --min out")
        self.optimizers = self.optimizers  # Lightning's wrappers take on the optimizers' new classes.
        if module.automatic_optimization:
            self._steps = Steps(module, self.optimizers[0], per_worker_loss=self._per_worker_loss)
            _zero_first(trainer.fit_loop.epoch_loop.automatic_optimization)

    def process_dataloader(self, dataloader: Any) -> Any:
        stage = self._trainer.state.stage
        if stage == RunningStage.TRAINING:
            return TrainingLoader(dataloader, batch_sampler_of(dataloader).batch_size * self._batches_in_one)
        can_take_turns = isinstance(dataloader, DataLoader) and not (
            isinstance(dataloader.dataset, IterableDataset)
            or isinstance(dataloader.sampler, DistributedSampler)
            or sized_len(dataloader.batch_sampler) is None
        )
        if stage == RunningStage.PREDICTING or self.world_size == 1 or not can_take_turns:
            return dataloader
        return in_turns(dataloader, _job.init())

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        loaders = self._trainer.fit_loop._combined_loader.flattened
        if len(loaders) > 1:
            raise _core.Error("Covey trains from one DataLoader; join the data sets into one")
        self._share, trainer = loaders[0].fetched.popleft(), self._trainer
        # A limit that is not set is -1.
        by_epochs = (trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches) / (
            trainer.max_epochs or -1
        )
        if self.optimizers and (done := max(by_epochs, (trainer.global_step + 1) / (trainer.max_steps or -1))) > 0:
            self.optimizers[0].log(fraction_done=done)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        module, run = self.lightning_module, super().training_step
        with _logs.held_back(module) as calls:
            if module.automatic_optimization:
                step = TrainingStep(module, lambda batch: run(batch, *args[1:], **kwargs), calls)
                with contextlib.nullcontext() if self._per_worker_loss else backend.refusing(_NO_COLLECTIVES):
                    loss = self._steps.forward_backward(step, self._share._replace(batch=args[0]), module.global_step)
                output = {"loss": loss.to(self.root_device) * self._trainer.accumulate_grad_batches, **step.extras}
                notes = step.notes
            else:
                with contextlib.nullcontext() if self._share.rows else on_trial(module):
                    output = run(*args, **kwargs)
                notes = _logs.take(calls, self._share.rows) if self._share.rows else []
        if all(optimizer._binding.options.is_synchronous for optimizer in self.optimizers):
            notes = [_logs.Note(*note) for own in gather_values(_job.init(), notes) for note in own]
        forget_results(module)
        _logs.log(module, _logs.combine(notes))
        return output

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        if module.automatic_optimization:  # The pass has run already, so only the hooks are left.
            return self.precision_plugin.post_backward(self.precision_plugin.pre_backward(closure_loss, module), module)
        reduction, (_, rows, total) = reduction_of(closure_loss), self._share
        for each in self.optimizers:
            each.set_samples(reduction.divisor_or(rows) if rows else 0)
        factor = total / rows if reduction.is_sum and rows else 1
        return super().backward(closure_loss * factor, optimizer, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(super().validation_step, *args, **kwargs), args[0])

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(super().test_step, *args, **kwargs), args[0])

    def _evaluate(self, step: Callable[[], Any], batch: Any) -> Any:
        """After a loader's last batch, every worker logs the values of all batches, in their order."""
        loop, module = self._trainer._active_loop, self.lightning_module
        loader, index = loop._results.dataloader_idx or 0, len(self._evaluated)
        turns = getattr(loop._combined_loader.flattened[loader], "batch_sampler", None)
        if not isinstance(turns, Turns):
            return step()
        is_spare = index >= turns.own
        # A worker that has only a spare batch keeps what that adds to its lists, since hooks may need an item.
        undoing = on_trial if turns.own else without_updates
        with _logs.held_back(module) as calls, undoing(module) if is_spare else contextlib.nullcontext():
            output = step()
            needs_rows = any(call.options["batch_size"] is None for call in calls)
            notes = [] if is_spare else _logs.take(calls, extract_batch_size(batch) if needs_rows else 1)
        self._evaluated.append((index * self.world_size + self.global_rank, notes))
        if index + 1 == loop.max_batches[loader]:
            forget_results(module)
            batches, self._evaluated = gather_values(_job.init(), self._evaluated), []
            for _, notes in sorted((one for own in batches for one in own), key=lambda one: one[0]):
                _logs.log(module, [_logs.Note(*note) for note in notes])
        return output

    def on_train_end(self) -> None:
        for optimizer in self.optimizers:
            if not optimizer._binding.options.is_synchronous:
                optimizer.join()

    def optimizer_state(self, optimizer: Any) -> Any:
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    def lightning_module_state_dict(self) -> Any:
        """Only rank 0 saves, so the others need not fetch a pipeline's weights."""
        return self.lightning_module.state_dict(keep_vars=not self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        checkpoint["covey"] = {"version": _CHECKPOINT_VERSION, "batches_in_one": self._batches_in_one}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0 needs the file. A resumed run keeps its global batch, since Lightning counts in batches."""
        with chiefs_files(_job.init(), checkpoint_path) as path:
            checkpoint = super().load_checkpoint(path, *args, **kwargs)
        saved = checkpoint.get("covey", {}).get("batches_in_one", self.world_size)
        if self._trainer.state.fn == TrainerFn.FITTING and saved != self._batches_in_one:
            self._batches_in_one = saved
            if self.is_global_zero:
                _core.log(f"the run keeps its checkpoint's global batch, which is {saved} of the DataLoader's batches")
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The model stays where it is, since moving it would fetch the other workers' weights and state."""
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()


def _zero_first(loop: Any) -> None:
    """Lightning clears the gradients between its forward and backward passes, and Covey runs those as one."""

    def make_closure(*args: Any, **kwargs: Any) -> Any:
        closure = type(loop)._make_closure(loop, *args, **kwargs)
        step, zero_grad, closure._zero_grad_fn = closure._step_fn, closure._zero_grad_fn, None

        def zero_and_step() -> Any:
            zero_grad()
            return step()

        closure._step_fn = zero_and_step if zero_grad else step
        return closure

    loop._make_closure = make_closure
