"""Ways to run Python code inside a Keras step, which on TensorFlow is a graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from covey._averager import tensorflow_threads

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def back_end_threads() -> int:
    if ON_TENSORFLOW:
        return tensorflow_threads()
    import torch

    return torch.get_num_threads()


def to_numpy(tensor: Any) -> Any:
    return np.array(ops.convert_to_numpy(tensor), order="C")


def view_of(tensor: Any) -> Any:
    """As `to_numpy`, but with no copy where that is possible. The result is only for reading, and not for keeping."""
    value = tensor.value if isinstance(tensor, keras.Variable) else tensor
    if ON_TENSORFLOW:
        import tensorflow as tf

        return np.asarray(tf.convert_to_tensor(value))
    is_plain = ops.is_tensor(value) and not value.is_sparse and value.dtype.itemsize >= 4
    return value.detach().cpu().numpy() if is_plain else to_numpy(value)


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    if ON_TENSORFLOW:
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def call_numpy(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    like: Sequence[Any],
    *,
    any_rows: bool = False,
    in_order: bool = True,
) -> list[Any]:
    """The results get the types and shapes of `like`; with `any_rows`, their first axes may have any length.

    Unless it is `in_order` with the other such calls, a graph may make the call as soon as it has the inputs.
    """
    dtypes = [keras.backend.standardize_dtype(tensor.dtype) for tensor in like]
    if not ON_TENSORFLOW:
        results = function(*map(to_numpy, inputs))
        return [ops.convert_to_tensor(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]

    import tensorflow as tf

    def typed(*arrays: Any) -> list[Any]:
        return [np.asarray(result, dtype) for result, dtype in zip(function(*arrays), dtypes, strict=True)]

    def shape_of(tensor: Any) -> tuple[int | None, ...]:
        return (None, *tensor.shape[1:]) if any_rows and len(tensor.shape) else tuple(tensor.shape)

    dense = [tf.convert_to_tensor(tensor) for tensor in inputs]
    results = tf.nest.flatten(tf.numpy_function(typed, dense, dtypes, stateful=in_order))
    return [tf.ensure_shape(result, shape_of(tensor)) for result, tensor in zip(results, like, strict=True)]


def is_keras_own(code: Any) -> bool:
    """Whether a class or a function comes with Keras."""
    return str(getattr(code, "__module__", "")).startswith("keras.")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of a function of an object, class or module go to `wrapper`, which gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    _kind_of(owner).__setattr__(owner, name, wrapped)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for the length of a block."""
    before = vars(owner).get(name)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        _kind_of(owner).__delattr__(owner, name) if before is None else _kind_of(owner).__setattr__(owner, name, before)


def _kind_of(owner: Any) -> Any:
    """Keras's own `__setattr__` would track the attribute, and may be locked."""
    return type if isinstance(owner, type) else object
