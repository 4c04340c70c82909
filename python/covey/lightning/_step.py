"""A `LightningModule`'s `training_step`, as `forward_backward` runs it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule

from covey import _core
from covey._libraries.side_effects import undone
from covey.lightning import _logs
from covey.lightning._metrics import without_updates
from covey.torch._collated import without_rows
from torch import Tensor

_OF_LIGHTNING = frozenset(vars(LightningModule()))


def on_trial(module: Any, changed: set[str] | None = None) -> contextlib.ExitStack:
    """A step that runs in this block leaves no trace in the module's attributes or in its metrics."""
    stack = without_updates(module)
    stack.enter_context(undone(module, _OF_LIGHTNING, changed))
    return stack


class TrainingStep:
    def __init__(self, module: Any, step: Callable[[Any], Any], calls: list[_logs.Note]) -> None:
        """`calls` are those of `self.log`, which are being held back."""
        self._module, self._step, self._calls = module, step, calls
        self._changed: set[str] = set()
        self._has_extras = False
        self.scale = 1 / module.trainer.accumulate_grad_batches
        self.extras: dict[str, Any] = {}  # What the step has returned beside its loss.
        self.notes: list[_logs.Note] = []

    @property
    def obstacle(self) -> str:
        if self._changed:
            return f"training_step changes self.{min(self._changed)}, which only one worker of a pipeline would see"
        return "training_step returns more than its loss" if self._has_extras else ""

    def count(self, batch: Any, rows: int) -> float:
        return rows

    def run(self, batch: Any, rows: int, *, is_trial: bool) -> Tensor:
        with on_trial(self._module, self._changed) if is_trial else contextlib.nullcontext():
            output = self._step(batch)
            notes = _logs.take(self._calls, rows)
        extras = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if not isinstance(loss := extras.pop("loss", None), Tensor):
            raise _core.Error('training_step must return the loss, or a dict with "loss"; it cannot skip a batch')
        self._has_extras |= bool(extras)
        if not is_trial:
            self.extras, self.notes = extras, self.notes + notes
        elif not rows:
            self.extras = without_rows(extras)
        return loss
