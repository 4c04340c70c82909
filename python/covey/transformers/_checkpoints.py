"""A distributed `Trainer` writes the checkpoints of one process, on rank 0, and no other worker needs the folder."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from covey import _core, _job
from covey._libraries.sharing import chiefs_files, chiefs_value
from covey.accelerate._state import alone
from covey.transformers._base import Base


class Checkpoints(Base):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        group, checkpoint = self._covey_group, resume_from_checkpoint
        if checkpoint is True:
            last = get_last_checkpoint(self.args.output_dir) if group.rank == 0 else None
            checkpoint = last or True  # Trainer has the error for a folder without any.
        checkpoint = chiefs_value(group, checkpoint if isinstance(checkpoint, bool | None) else str(checkpoint))
        with chiefs_files(group, checkpoint) if isinstance(checkpoint, str) else contextlib.nullcontext() as folder:
            self._covey_batch_size = self._choose_batch_size(folder)
            return super().train(folder or checkpoint, *args, **kwargs)

    def _choose_batch_size(self, checkpoint: str | None) -> int:
        """A resumed run keeps its global batch, since its position in the data and its schedule count in batches."""
        size: int = self._train_batch_size * (1 if self.accelerator.split_batches else _job.workers_at_launch())
        if not checkpoint or self.args.ignore_data_skip or not (state := Path(checkpoint, TRAINER_STATE_NAME)).exists():
            return size
        ddp_workers = len(list(Path(checkpoint).glob("rng_state_*.pth")))
        saved: int = (json.loads(state.read_text()).get("train_batch_size") or 0) * max(1, ddp_workers) or size
        if saved != size and self._covey_group.rank == 0:
            _core.log(
                f"the run keeps its checkpoint's global batch of {saved}, where a new one would have {size}; "
                "ignore_data_skip=True changes it"
            )
        return saved

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._with_global_batch():  # Trainer warns if the checkpoint's batch is not that of one device.
            position = super()._init_training_state(*args, **kwargs)
        self.state.train_batch_size = self._covey_batch_size
        self._share_best_checkpoint()
        return position

    def _share_best_checkpoint(self) -> None:
        self.state.best_model_checkpoint = chiefs_value(self._covey_group, self.state.best_model_checkpoint)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.store_flos()
        if self.args.should_save:
            with alone():
                super()._save_checkpoint(*args, **kwargs)
        self._share_best_checkpoint()  # If the chief of an elastic job is lost before this, its successor saves.

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with alone():
            super()._load_rng_state(checkpoint or None)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        with chiefs_files(self._covey_group, best) as self.state.best_model_checkpoint:
            super()._load_best_model()
        self.state.best_model_checkpoint = best
