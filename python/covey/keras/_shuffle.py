"""Keras's own shuffle depends on all epochs so far, which a worker that joins an elastic job has missed."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

Seed = tuple[int, ...]


class _ShuffledRows(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, adapter: Any, seed_of_epoch: Callable[[], Seed]) -> None:
        super().__init__()
        self._arrays = array_slicing.convert_to_sliceable(adapter._inputs, "numpy")
        self._adapter, self._seed_of_epoch = adapter, seed_of_epoch
        self._order = functools.lru_cache(1)(lambda seed: np.random.default_rng(seed).permutation(adapter._num_samples))

    def __len__(self) -> int:
        return int(self._adapter.num_batches)

    def __getitem__(self, index: int) -> Any:
        size = self._adapter.batch_size
        rows = self._order(self._seed_of_epoch())[index * size : (index + 1) * size]
        batch = keras.tree.map_structure(lambda a: None if a is None else a.convert_to_numpy(a[rows]), self._arrays)
        return batch if isinstance(batch, tuple) else (batch,)


def shuffle_by_epoch(given: dict[str, Any], seed_of_epoch: Callable[[], Seed]) -> None:
    """Replaces the arrays among `fit`'s arguments with batches whose order depends only on the epoch's seed."""
    arrays = tuple(given.pop(name, None) for name in ("x", "y", "sample_weight"))
    if (split := given.pop("validation_split", 0)) and given.get("validation_data") is None:
        arrays, given["validation_data"] = array_slicing.train_validation_split(arrays, split)
    batch_size = given.pop("batch_size", None)
    adapter = ArrayDataAdapter(*arrays, batch_size=batch_size, class_weight=given.pop("class_weight", None))
    given["x"], given["shuffle"] = _ShuffledRows(adapter, seed_of_epoch), False
    given["validation_batch_size"] = given.get("validation_batch_size") or batch_size
