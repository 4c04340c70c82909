from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from covey import _core
from covey._group import Group
from covey.keras._bridge import call_numpy


def synchronise(layer: Any, group: Group, own_rows: Callable[[], int]) -> None:
    """Makes a BatchNormalization layer take its moments over all workers."""

    def add_up_gradients(gradient: Any) -> list[Any]:
        # Each worker's gradients are weighted by its rows later, so the others' part is divided by them here.
        rows = own_rows()
        return [group.all_reduce(gradient * rows if rows else np.zeros_like(gradient)) / max(rows, 1)]

    def add_up(values: Any) -> Any:
        def backward(*arguments: Any, upstream: Any = None) -> Any:
            gradient = arguments[0] if upstream is None else upstream
            return call_numpy(add_up_gradients, [gradient], [values])[0]

        return call_numpy(lambda array: [group.all_reduce(np.array(array))], [values], [values])[0], backward

    over_workers = keras.ops.custom_gradient(add_up)

    def moments(inputs: Any, mask: Any) -> tuple[Any, Any]:
        if mask is not None:
            raise _core.Error(f"layer {layer.name} has a mask, so it needs distribute(model, sync_batch_norm=False)")
        axes = layer._reduction_axes
        counts = ops.sum(ops.ones_like(inputs), axes, keepdims=True)
        total, count = ops.unstack(over_workers(ops.stack([ops.sum(inputs, axes, keepdims=True), counts])), 2)
        mean = total / count
        variance = over_workers(ops.sum(ops.square(inputs - mean), axes, keepdims=True)) / count
        return ops.squeeze(mean, axes), ops.squeeze(variance, axes)

    object.__setattr__(layer, "_moments", moments)
