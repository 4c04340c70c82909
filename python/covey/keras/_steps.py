"""What takes the place of Keras's steps under any strategy."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from covey import _core, _streams
from covey._group import Group
from covey.keras import _draws
from covey.keras._bridge import is_keras_own
from covey.keras._rows import arrays_of, count_rows, refuse_fixed_batches


@dataclass(frozen=True)
class Choices:
    sync_batch_norm: bool
    same_stream: bool | None
    exact: bool


@dataclass
class Pass:
    """One epoch of training, or one evaluation."""

    steps: Steps
    same_stream: bool | None
    is_first: bool
    batches: int = 0
    rows: int = 0
    is_over: bool = False
    spare: Any = None
    """The latest share, which a worker runs again while others have batches left."""
    logs: Any = None


class Steps(abc.ABC):
    """The training steps of a model, or its test steps."""

    def __init__(self, model: Any, group: Group, *, training: bool) -> None:
        self.model, self.group, self.training = model, group, training
        self._name = "train_step" if training else "test_step"
        self.is_custom = not is_keras_own(getattr(type(model), self._name))
        self._own_step = getattr(model, self._name)
        self._draws: _draws.OwnDraws | None = None
        self._function: Callable[[Any], Any] | None = None

    def make_function(self, make: Callable[..., None]) -> None:
        """`make` is the model's `make_train_function` or `make_test_function`."""
        object.__setattr__(self.model, self._name, self._step)
        try:
            make(force=True)
        finally:
            object.__setattr__(self.model, self._name, self._own_step)
        self._function = self.model.train_function if self.training else self.model.test_function

    def run(self, current: Pass, batches: Iterable[Any]) -> Any:
        """Takes the place of Keras's function. It runs one batch at a time, whatever `steps_per_execution` is."""
        before = current.batches
        for batch in itertools.islice(batches, self.model.steps_per_execution):
            current.batches += 1
            if not self._run_batch(current, batch):
                setattr(self.model, "stop_training" if self.training else "stop_evaluating", True)
                return current.logs or {}
        if current.batches == before:
            raise StopIteration  # As Keras's own function ends an epoch on TensorFlow.
        return current.logs or {}

    @abc.abstractmethod
    def finish(self, current: Pass) -> None:
        """Runs when this worker is at the end of its data."""

    @abc.abstractmethod
    def _run_batch(self, current: Pass, batch: Any) -> bool:
        """Returns False if the pass must stop."""

    @abc.abstractmethod
    def _step(self, data: Any) -> Any:
        """What Keras traces or calls."""

    def _own_rows(self, current: Pass, batch: Any) -> Sequence[int]:
        total = count_rows(batch)
        if not self._reads_one_stream(current, batch):
            return range(total)
        share = _core.sampler(self.group._core, total, max(total, 1), False, 0, False, [], False, []).at(0, 0)
        return share.indices if share else []

    def _reads_one_stream(self, current: Pass, first_batch: Any) -> bool:
        if current.same_stream is None:
            current.same_stream = _streams.is_one_stream(self.group, arrays_of(first_batch), say_so=current.is_first)
        if current.same_stream and current.batches == 1 and self.group.size > 1:
            refuse_fixed_batches(self.model)
        return current.same_stream
