import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import _core
from covey._group import Group

Gradients = list[NDArray[Any] | None]


def tensorflow_threads() -> int:
    """How many threads TensorFlow computes with. Unless the user has chosen, it is the worker's share of the cores."""
    import tensorflow as tf

    variables = [os.environ.get(name, "") for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")]
    counts = [tf.config.threading.get_intra_op_parallelism_threads(), *map(int, filter(str.isdecimal, variables))]
    return next(filter(None, counts), len(os.sched_getaffinity(0)))


def plain_options(strategy: str, combine: str = "mean", compression: str | None = None) -> _core.TrainingOptions:
    strategy = "allreduce" if strategy.lower() in ("auto", "hybrid") else strategy  # There are no layers to plan.
    return _core.training_options(strategy, combine, 0, False, [], "", [], str(compression))


def arena_dtype(variable: Any) -> type[np.floating[Any]]:
    return np.float64 if getattr(variable.dtype, "name", variable.dtype) == "float64" else np.float32


def describe(name: str, array: NDArray[Any]) -> _core.Tensor:
    """A kernel has its outputs last. It is described as a matrix, since PowerSGD would cut it after its first axis."""
    shape = (math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim > 2 else array.shape
    return _core.tensor(name, array.dtype.name, shape, [], array.ctypes.data)


def arena_arrays(engine: _core.Engine, like: Sequence[NDArray[Any]], *, gradient: bool) -> list[NDArray[Any]]:
    return [engine.arena_bytes(at, gradient).view(array.dtype).reshape(array.shape) for at, array in enumerate(like)]


class Averager:
    """Averages the workers' gradients, weighted by their samples, for a framework that runs its own optimizer."""

    def __init__(
        self,
        group: Group,
        variables: Sequence[Any],
        threads: int,
        options: _core.TrainingOptions,
        steps: int = 0,
        *,
        can_redo_steps: bool = False,
    ) -> None:
        """Collective. Only the variables' shapes and dtypes are read. `steps` is the number already taken."""
        blanks = [np.zeros(tuple(variable.shape), arena_dtype(variable)) for variable in variables]
        tensors = [describe(f"variable {index}", blank) for index, blank in enumerate(blanks)]
        self.engine = _core.engine(
            group._core, tensors, [], options, False, False, [], threads, 0, True, can_redo_steps, steps, -1, 0
        )
        self.variables = list(variables)
        self.places = {id(variable): index for index, variable in enumerate(variables)}
        self._slots = arena_arrays(self.engine, blanks, gradient=True)

    def put(self, index: int, gradient: NDArray[Any] | float) -> None:
        """Starts a gradient on its way, perhaps in the middle of a backward pass."""
        self._slots[index][...] = gradient
        self.engine.gradient_ready(index, False)

    def finish(self, samples: float, *, copies: bool = True) -> tuple[_core.StepResult, Gradients]:
        """The gradients were those of a mean loss over `samples`. A result is None where no worker has a gradient.

        Without `copies`, the results last only until the next `put`.
        """
        self.engine.set_samples(samples)
        self.engine.reduce_gradients()
        result = self.engine.step()
        means = [slot if self.engine.has_gradient(index) else None for index, slot in enumerate(self._slots)]
        for index in range(len(means)):
            self.engine.gradient_dropped(index)
        return result, [mean.copy() if copies and mean is not None else mean for mean in means]

    def keep_values(self, values: Sequence[NDArray[Any]]) -> None:
        """These are the weights that an elastic job rescues, if it loses its chief after the last step."""
        for place, array in zip(arena_arrays(self.engine, self._slots, gradient=False), values, strict=True):
            place[...] = array

    def average(self, gradients: Sequence[NDArray[Any] | None], samples: float) -> tuple[_core.StepResult, Gradients]:
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                self.put(index, gradient)
        return self.finish(samples)
