"""Calling NumPy code from a Keras step, which on TensorFlow is a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def to_numpy(tensor: Any) -> Any:
    return np.array(keras.ops.convert_to_numpy(tensor), order="C")


def call_numpy(function: Callable[..., Sequence[Any]], inputs: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """The results get the types and shapes of `like`."""
    dtypes = [keras.backend.standardize_dtype(tensor.dtype) for tensor in like]
    if not ON_TENSORFLOW:
        results = function(*map(to_numpy, inputs))
        return [keras.ops.convert_to_tensor(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

    import tensorflow as tf

    def typed(*arrays: Any) -> list[Any]:
        return [np.asarray(result, dtype) for result, dtype in zip(function(*arrays), dtypes, strict=True)]

    dense = [tf.convert_to_tensor(tensor) for tensor in inputs]
    results = tf.nest.flatten(tf.numpy_function(typed, dense, dtypes))
    return [tf.ensure_shape(result, tuple(tensor.shape)) for result, tensor in zip(results, like, strict=True)]
