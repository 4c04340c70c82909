"""One worker's copy of the weights in the core, where an asynchronous strategy exchanges them."""

import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from covey import _core
from covey._averager import arena_arrays, arena_dtype, describe
from covey._group import Group
from covey.keras import _replicas
from covey.keras._bridge import back_end_threads, to_numpy, view_of


def _as_buffer(weight: Any) -> Any:
    return to_numpy(weight).astype(arena_dtype(weight) if keras.backend.is_float_dtype(weight.dtype) else weight.dtype)


class Replica:
    """Keras's variables cannot lie in the arena, so their values are copied."""

    def __init__(self, model: Any, group: Group, options: _core.TrainingOptions) -> None:
        """Collective."""
        self.variables, self._moving = list(model.trainable_weights), _replicas.moving_weights(model)
        self.places = {id(variable): place for place, variable in enumerate(self.variables)}
        values = [_as_buffer(variable) for variable in self.variables]
        self._buffers = [_as_buffer(weight) for weight in self._moving]
        self.engine = _core.engine(
            group._core,
            [describe(f"variable {index}", array) for index, array in enumerate(values)],
            [describe(f"non-trainable variable {index}", array) for index, array in enumerate(self._buffers)],
            options,
            has_local_batch_norm=False,
            overlap_forward=False,
            layers=[],
            threads=back_end_threads(),
            seed=0,
            has_own_optimizer=False,
            can_redo_steps=True,
            earlier_steps=int(to_numpy(model.optimizer.iterations)),
            gpu=-1,
            stream=0,
        )
        self._weights = arena_arrays(self.engine, values, gradient=False)
        self._gradients = arena_arrays(self.engine, values, gradient=True)
        self.engine.set_rules([_core.rule("sgd", {"lr": 1})] * len(self.variables))

    def keep_privacy_record(self, folder: str | os.PathLike[str], group: Group) -> None:
        """Collective. The record belongs to a checkpoint, which here has no weights."""
        if _core.has_checkpoint(Path(folder), group._core):
            self.engine.load(Path(folder), [], [], None)
        self.engine.save(Path(folder), [], [], None, "{}")

    def read_model(self) -> None:
        for weights, variable in zip(self._weights, self.variables, strict=True):
            weights[...] = view_of(variable)
        self._read_buffers()

    def write_model(self) -> None:
        # TensorFlow might keep the very memory that it is given.
        for variable, values in zip([*self.variables, *self._moving], [*self._weights, *self._buffers], strict=True):
            variable.assign(values.copy())

    def put_gradient(self, place: int, gradient: Any) -> None:
        self._gradients[place][...] = gradient
        self.engine.gradient_ready(place, False)

    def put_changes(self, *, is_finite: bool) -> None:
        """Keras has updated its variables. The core repeats that, as a step of plain SGD at the learning rate 1."""
        for place, variable in enumerate(self.variables):
            np.subtract(self._weights[place], view_of(variable) if is_finite else np.nan, out=self._gradients[place])
            self.engine.gradient_ready(place, False)
        self._read_buffers()

    def step(self, rows: int) -> _core.StepResult:
        self.engine.set_samples(rows)
        result = self.engine.step()
        for place in range(len(self.variables)):
            self.engine.gradient_dropped(place)
        return result

    def _read_buffers(self) -> None:
        for buffer, weight in zip(self._buffers, self._moving, strict=True):
            buffer[...] = view_of(weight)
