"""What an elastic job needs of Keras: the place that `fit` has reached, and the state that a newcomer lacks."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from covey import _core, _job
from covey._group import Group
from covey.keras._bridge import to_numpy

AFTER_ALL_EPOCHS = 1 << 62


class Place(NamedTuple):
    fit: int  # A program may call `fit` several times.
    epoch: int
    batch: int


class _Due(NamedTuple):
    """Where the job is, and its state there."""

    place: Place
    metrics: bytes
    variables: bytes


def _pack(variables: Sequence[Any]) -> bytes:
    return b"".join(to_numpy(variable).tobytes() for variable in variables)


def _unpack(packed: bytes, variables: Sequence[Any]) -> bool:
    """Returns False, and changes nothing, if the bytes do not fit."""
    arrays = [to_numpy(variable) for variable in variables]
    if sum(array.nbytes for array in arrays) != len(packed):
        return False
    first = 0
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(np.frombuffer(packed, array.dtype, array.size, first).reshape(array.shape).copy())
        first += array.nbytes
    return True


class Elastic:
    def __init__(self, model: Any, group: Group, for_newcomers: Callable[[], list[Any]]) -> None:
        """`for_newcomers` returns the variables that a worker needs in order to join."""
        self._model, self._group, self._for_newcomers = model, group, for_newcomers
        self._recovery: Any = None
        self._due: _Due | None = None
        self._seed = group.broadcast(int(np.random.randint(2**31)))
        self._has_trained = False
        self.place = Place(0, 0, 0)
        self.is_apart = _job.is_newcomer()
        """Whether this worker has yet to reach the place of the others, and is a group of one until then."""
        self.has_changed = False
        """Whether the workers have changed since the caller last reset this."""

    def is_chief(self) -> bool:
        return self._group.rank == 0 and not self.is_apart

    def seed_of_epoch(self) -> tuple[int, ...]:
        return self._seed, self.place.fit, self.place.epoch

    def begin_fit(self, engine: _core.Engine) -> None:
        """A newcomer joins here."""
        self._recovery, self.place = engine.recovery(), Place(self.place.fit + 1, 0, 0)
        _job.stand_in_at_exit(engine)
        if self.is_apart and self._due is None and self._recovery.must_recover():
            self.recover()

    def first_epoch(self) -> int | None:
        """Returns the epoch at which a newcomer must begin."""
        if self._due is None:
            return None
        return self._due.place.epoch if self._due.place.fit == self.place.fit else AFTER_ALL_EPOCHS

    def reach(self, batch: int, example: Any = None) -> bool:
        """Returns False if the job is past this batch of the present epoch."""
        self.place = self.place._replace(batch=batch)
        if self._due and self.place < self._due.place:
            return False
        if example is not None and (self._due or batch == 1):
            self._model._symbolic_build(data_batch=example)  # On TensorFlow, metrics are built only in a step.
        if self._due:
            _unpack(self._due.metrics, self._model.metrics_variables)
            if self._due.variables and not _unpack(self._due.variables, self._for_newcomers()):
                raise _core.Error("this worker's optimizer or trainable weights are not those of the job that it joins")
            self._take_part()
        self._has_trained = True
        return True

    def recover(self) -> None:
        """Call this after a step that was not committed, once the model is as it was before that step."""
        snapshot, variables = _core.recover(self._recovery, self._describe)
        text, _, metrics = snapshot.partition(b"\n")
        place, self._seed, has_trained = json.loads(text)
        # If no worker that has trained is left, all start anew, perhaps from a backup.
        if self._recovery.is_current() or not has_trained:
            self._take_part()
        else:
            self._due, self.is_apart = _Due(Place(*place), metrics, variables), True

    def _take_part(self) -> None:
        self._recovery.take_part()
        self._due, self.is_apart, self.has_changed = None, False, True

    def _describe(self, for_newcomer: bool) -> tuple[bytes, bytes]:
        text = json.dumps([self.place, self._seed, self._has_trained]).encode()
        if not for_newcomer:
            return text + b"\n", b""
        return text + b"\n" + _pack(self._model.metrics_variables), _pack(self._for_newcomers())


class FirstEvents(keras.callbacks.Callback):  # type: ignore[misc]
    """Comes first among the callbacks, so that the others know the job's place and its chief."""

    def __init__(self, elastic: Elastic, make_engine: Callable[[], _core.Engine]) -> None:
        super().__init__()
        self._elastic, self._make_engine = elastic, make_engine

    def on_train_begin(self, logs: Any = None) -> None:
        self._elastic.begin_fit(self._make_engine())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._elastic.place = Place(self._elastic.place.fit, epoch, 0)

    def on_train_end(self, logs: Any = None) -> None:
        self._elastic.place = Place(self._elastic.place.fit, AFTER_ALL_EPOCHS, 0)
