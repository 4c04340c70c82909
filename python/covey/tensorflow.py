"""Gradient reduction for a hand-written TensorFlow loop: eager, inside `tf.function`, or in a v1 graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from covey import _core, _job
from covey._averager import Averager, plain_options, tensorflow_threads
from covey._group import Group

__all__ = ["Reducer"]


class Reducer:
    """Averages the gradients of `variables` over the workers. Making one is collective; do it outside `tf.function`.

    Each worker's loss is a mean over its own samples. If it is a sum, or a sum divided by the global batch size as
    `tf.nn.compute_average_loss` makes it, pass `combine="sum"`.

    Its operations call back into Python, so they cannot be compiled with XLA or saved in a graph.
    """

    def __init__(self, variables: Sequence[Any], group: Group | None = None, *, combine: str = "mean") -> None:
        if combine not in ("mean", "sum"):
            raise _core.Error(f"combine must be 'mean' or 'sum', not {combine!r}")
        self._group = group or _job.init()
        self._variables = list(variables)
        self._averager = Averager(
            self._group, self._variables, tensorflow_threads(), plain_options("allreduce", combine)
        )
        _job.stand_in_at_exit(self._averager.engine)
        if tf.executing_eagerly():
            self.broadcast()

    def broadcast(self, variables: Sequence[Any] | None = None) -> Any:
        """Gives every worker rank 0's values. In eager mode the constructor does this; in a graph, run the result."""
        targets = self._variables if variables is None else variables
        values = [tf.convert_to_tensor(variable) for variable in targets]
        received = tf.numpy_function(
            lambda *arrays: [self._group.broadcast(np.array(array)) for array in arrays],
            values,
            [value.dtype for value in values],
        )
        return tf.group(
            [target.assign(value) for target, value in zip(targets, tf.nest.flatten(received), strict=True)]
        )

    def __call__(self, gradients: Sequence[Any], samples: Any = 1) -> list[Any]:
        """Returns the mean of the workers' gradients, weighted by the `samples` that each worker's loss is a mean over.

        If any worker's gradient is not finite, all get zeros, and rank 0 names the worker.
        """
        if len(gradients) != len(self._variables):
            raise _core.Error(f"{len(gradients)} gradients were given for {len(self._variables)} variables")
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        dense = [tf.convert_to_tensor(gradients[index]) for index in present]
        if tf.executing_eagerly():
            means = self._average(present, samples, dense)
            return [
                mean if mean is None else tf.cast(mean, v.dtype) for mean, v in zip(means, self._variables, strict=True)
            ]

        def in_graph(count: Any, *arrays: Any) -> list[Any]:
            means = self._average(present, count, arrays)
            if sum(mean is not None for mean in means) > len(present):
                raise _core.Error("another worker's graph has a gradient where this one has None; pass zeros there")
            return [np.asarray(means[index], array.dtype) for index, array in zip(present, arrays, strict=True)]

        results = tf.nest.flatten(tf.numpy_function(in_graph, [samples, *dense], [tensor.dtype for tensor in dense]))
        reduced = list(gradients)
        for index, result in zip(present, results, strict=True):
            reduced[index] = tf.ensure_shape(result, self._variables[index].shape)
        return reduced

    def _average(self, present: Sequence[int], samples: Any, arrays: Sequence[Any]) -> list[Any]:
        own = dict(zip(present, map(np.asarray, arrays), strict=True))
        result, means = self._averager.average(
            [own.get(index) for index in range(len(self._variables))], float(samples)
        )
        if not result.applied:
            return [np.zeros_like(own[index]) if index in own else None for index in range(len(means))]
        return means
