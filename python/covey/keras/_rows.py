"""The rows of a batch, in any nesting of tensors."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from covey import _core
from covey.keras._bridge import to_numpy


def has_rows(leaf: Any) -> bool:
    return (ops.is_tensor(leaf) or isinstance(leaf, np.ndarray)) and len(getattr(leaf, "shape", ())) > 0


def arrays_of(batch: Any) -> list[Any]:
    return [to_numpy(leaf) for leaf in keras.tree.flatten(batch) if has_rows(leaf)]


def count_rows(batch: Any) -> int:
    return int(next(leaf for leaf in keras.tree.flatten(batch) if has_rows(leaf)).shape[0])


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """`rows` must be consecutive, or few."""
    total = count_rows(batch)

    def take(leaf: Any) -> Any:
        if not has_rows(leaf) or leaf.shape[0] != total:
            return leaf
        if list(rows) == list(range(rows[0], rows[-1] + 1)):
            return leaf[rows[0] : rows[-1] + 1]
        return ops.concatenate([leaf[row : row + 1] for row in rows])

    return keras.tree.map_structure(take, batch)


def refuse_fixed_batches(model: Any) -> None:
    cure = "give each worker its own rows, in batches of that size, with distribute(model, same_stream=False)"
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise _core.Error(
                f"layer {layer.name!r} has stateful=True, so it keeps a state for a fixed number of rows and its "
                f"batches cannot be shared out; {cure}"
            )
