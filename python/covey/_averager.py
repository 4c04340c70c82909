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


class Averager:
    """Averages the workers' gradients, weighted by their samples, for a framework that runs its own optimizer."""

    def __init__(
        self,
        group: Group,
        variables: Sequence[Any],
        threads: int,
        strategy: str = "allreduce",
        steps: int = 0,
        combine: str = "mean",
    ) -> None:
        """Collective. Only the variables' shapes and dtypes are read. `steps` is the number already taken."""
        wide = [getattr(variable.dtype, "name", variable.dtype) == "float64" for variable in variables]
        blanks = [
            np.zeros(tuple(v.shape), np.float64 if w else np.float32) for v, w in zip(variables, wide, strict=True)
        ]
        tensors = [
            _core.tensor(f"variable {index}", blank.dtype.name, blank.shape, [], blank.ctypes.data)
            for index, blank in enumerate(blanks)
        ]
        strategy = "allreduce" if strategy.lower() in ("auto", "hybrid") else strategy  # It has no layers to plan.
        options = _core.training_options(strategy, combine, 0, False, [], "", [], "none")
        self.engine = _core.engine(
            group._core, tensors, [], options, False, False, [], threads, 0, True, False, steps, -1, 0
        )
        self._slots = [
            self.engine.arena_bytes(index, True).view(blank.dtype).reshape(blank.shape)
            for index, blank in enumerate(blanks)
        ]

    def average(self, gradients: Sequence[NDArray[Any] | None], samples: float) -> tuple[_core.StepResult, Gradients]:
        """The gradients are those of a mean loss over `samples`. A result is None where no worker has a gradient."""
        self.engine.set_samples(samples)
        for index, (slot, gradient) in enumerate(zip(self._slots, gradients, strict=True)):
            if gradient is not None:
                slot[...] = gradient
                self.engine.gradient_ready(index, False)
        self.engine.reduce_gradients()
        return self.engine.step(), self._take()

    def _take(self) -> Gradients:
        gradients = [slot.copy() if self.engine.has_gradient(index) else None for index, slot in enumerate(self._slots)]
        for index in range(len(gradients)):
            self.engine.gradient_dropped(index)
        return gradients
