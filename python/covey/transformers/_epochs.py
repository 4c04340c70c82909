"""A `Trainer`'s epochs. When an elastic job's workers change, its loop is left, and resumed at the job's place."""

import contextlib
import json
from typing import Any
from unittest import mock

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from covey import _core
from covey.accelerate import _state
from covey.transformers._base import Base

_COUNTERS = "_tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step _total_train_tokens"
_ROLES = ("is_world_process_zero", "is_local_process_zero")


class _UncommittedError(Exception):
    pass


class _Progress:
    """What must go back when steps are redone, and what a newcomer must be told."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _stateful_callbacks(self) -> list[Any]:
        return [one for one in self._trainer.callback_handler.callbacks if isinstance(one, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": json.dumps({name: value for name, value in vars(trainer.state).items() if name not in _ROLES}),
            "control": dict(vars(trainer.control)),
            "callbacks": [callback.state()["attributes"] for callback in self._stateful_callbacks()],
            "counters": {name: getattr(trainer, name) for name in _COUNTERS.split() if hasattr(trainer, name)},
            "scheduler": trainer.lr_scheduler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(json.loads(saved["state"]))
        vars(trainer.control).update(saved["control"])
        for callback, attributes in zip(self._stateful_callbacks(), saved["callbacks"], strict=True):
            vars(callback).update(attributes)
        vars(trainer).update(saved["counters"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])


class _LeaveUncommittedStep(TrainerCallback):  # type: ignore[misc]
    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if not optimizer.optimizer.committed:
            raise _UncommittedError


class Epochs(Base):
    _covey_place: tuple[int, int] | None  # The epoch and the batches in it, at which the loop goes on.

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        optimizer, self._covey_place = self._covey_optimizer, None
        if optimizer._snapshots and not optimizer._tracked:
            optimizer.track(_Progress(self))
            self.callback_handler.callbacks.insert(0, _LeaveUncommittedStep())
        return prepared

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _run_epoch(self, **loop: Any) -> None:
        epoch, loader, snapshots = loop["epoch"], self._covey_loader.loader, self._covey_optimizer._snapshots
        checkpoint = None if self._covey_place else loop["resume_from_checkpoint"]
        place = self._covey_place or (epoch, loop["steps_trained_in_current_epoch"])
        loader._seek(*place)
        batches = None  # A loader that is still open lets a pipeline go back to its earlier steps.
        while True:
            if job_place := loader._catch_up():
                place, checkpoint = job_place, None
                self._take_up_role()
            if batches:
                batches.close()
            loader._seek(*place)
            if place[0] > epoch:
                break
            batches = self._covey_loader.continued()
            try:
                if job_place and 0 < place[1] < loop["steps_in_epoch"]:
                    self._finish_last_step(place[0], loop)
                rest = () if self.control.should_training_stop else batches
                resumed = {"epochs_trained": place[0], "steps_trained_in_current_epoch": place[1]}
                resumed |= {"epoch": place[0], "resume_from_checkpoint": checkpoint or "", "train_dataloader": rest}
                # Older releases call this function themselves.
                with mock.patch("transformers.trainer.skip_first_batches", self.get_resumed_dataloader):
                    super()._run_epoch(**loop | resumed)
            except _UncommittedError:
                continue
            except _core.PeerError:
                if not snapshots:
                    raise
                # The workers agree on how to go on in a step, which now fails.
                snapshots.before_batch(loader, loader._place(*loader._position.position))
                self._covey_optimizer.step()
                continue
            if not snapshots or snapshots.secure(loader):
                place = place[0] + 1, 0
                epoch = -1 if self.control.should_training_stop else epoch
        self._covey_place = place

    def _finish_last_step(self, epoch: int, loop: dict[str, Any]) -> None:
        """A loss may have interrupted the logging, evaluating or saving that follows a step."""
        self._maybe_log_save_evaluate(
            self._tr_loss, None, loop["model"], loop["trial"], epoch, loop["ignore_keys_for_eval"], loop["start_time"]
        )

    def _take_up_role(self) -> None:
        """A new chief starts the progress bar and the loggers."""
        _state.follow(self._covey_group)
        was_chief, self.state.is_world_process_zero = self.state.is_world_process_zero, self.is_world_process_zero()
        self.model.zero_grad()
        for callback in self.callback_handler.callbacks if self.state.is_world_process_zero and not was_chief else ():
            if type(callback).__module__.startswith("transformers."):
                callback.on_train_begin(self.args, self.state, self.control, model=self.model)

    def store_flos(self) -> None:
        """An elastic job must not fail for this figure after its last step."""
        with contextlib.suppress(*[_core.PeerError] if self._covey_group._elastic else []):
            super().store_flos()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self._covey_optimizer._binding.options.is_synchronous:
            self._covey_optimizer.join()
        return super()._finalize_training(*args, **kwargs)
