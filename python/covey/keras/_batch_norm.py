import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from covey import _core
from covey.keras._bridge import call_numpy, wrapped
from covey.keras._share import Share


def layers_of(model: Any) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization)]


@contextlib.contextmanager
def synchronised(layer: Any, share: Share) -> Iterator[None]:
    """Makes a BatchNormalization layer take its moments over all workers."""

    def add_up_gradients(gradient: Any) -> list[Any]:
        # Each worker's gradients are weighted by its rows later, so the others' part is divided by them here.
        return [share.add_up(gradient * share.rows) / max(share.rows, 1)]

    def add_up(values: Any) -> Any:
        def backward(*arguments: Any, upstream: Any = None) -> Any:
            gradient = arguments[0] if upstream is None else upstream
            return call_numpy(add_up_gradients, [gradient], [values])[0]

        return call_numpy(lambda array: [share.add_up(array)], [values], [values])[0], backward

    over_workers = keras.ops.custom_gradient(add_up)

    def moments(_: Callable[..., Any], inputs: Any, mask: Any) -> tuple[Any, Any]:
        if mask is not None:
            raise _core.Error(f"layer {layer.name} has a mask, so it needs distribute(model, sync_batch_norm=False)")
        axes = layer._reduction_axes
        counts = ops.sum(ops.ones_like(inputs), axes, keepdims=True)
        total, count = ops.unstack(over_workers(ops.stack([ops.sum(inputs, axes, keepdims=True), counts])), 2)
        mean = total / count
        variance = over_workers(ops.sum(ops.square(inputs - mean), axes, keepdims=True)) / count
        return ops.squeeze(mean, axes), ops.squeeze(variance, axes)

    with wrapped(layer, "_moments", moments):
        yield
