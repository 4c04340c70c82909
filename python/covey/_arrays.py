"""Views of any framework's arrays. The framework is never imported here."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey import _core


def _instance_of(value: object, module: str, *names: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def _is_on_gpu(value: Any) -> bool:
    """A collective works on a CPU copy of such a tensor."""
    return _instance_of(value, "torch", "Tensor") and value.is_cuda


def maker_if_immutable(value: object) -> Callable[[Any], Any] | None:
    """Returns a function that converts a NumPy array to the type of `value`, or None if that type is mutable."""
    if isinstance(value, np.ndarray):
        return None
    if isinstance(value, np.generic):
        return lambda array: array[()]
    if isinstance(value, int | float):
        return lambda array: array if array.ndim else array.item()
    if _instance_of(value, "tensorflow", "Tensor", "Variable"):
        return lambda array: sys.modules["tensorflow"].convert_to_tensor(array)
    if _instance_of(value, "jax", "Array"):
        return lambda array: sys.modules["jax"].numpy.asarray(array)
    return None


def view(array: Any, *, writable: bool) -> _core.View:
    if maker_if_immutable(array):
        if writable:
            raise _core.Error(f"a {type(array).__name__} cannot be written to; omit `out` and use the returned array")
        array = np.array(array, order="C")
    if _instance_of(array, "torch", "Tensor"):
        if array.is_sparse:
            raise _core.Error("the tensor is sparse; make it dense")
        array = array.detach().cpu() if array.is_cuda else array.detach()
    # NumPy has no bfloat16 of its own, and cannot export the one that TensorFlow and JAX add.
    if isinstance(array, np.ndarray) and array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return _core.view(array.view(np.uint16), writable, True)
    return _core.view(array, writable, False)


def in_place(array: Any) -> tuple[_core.View, Callable[[], Any]]:
    """Returns the view that a collective writes to, and a function that gives the result afterwards."""
    if _is_on_gpu(array):
        on_host = array.detach().cpu()

        def copy_back() -> Any:
            array.detach().copy_(on_host)
            return array

        return view(on_host, writable=True), copy_back
    make = maker_if_immutable(array)
    if make is None:
        return view(array, writable=True), lambda: array
    copy = np.array(array, order="C")
    return view(copy, writable=True), lambda: make(copy)


def output(like: Any, shape: Sequence[int], out: Any) -> tuple[_core.View, Callable[[], Any]]:
    """Like `in_place(out)`. If `out` is None, it makes a new array with the framework and dtype of `like`."""
    make = maker_if_immutable(like) if out is None else None
    if out is None and _instance_of(like, "torch", "Tensor"):
        out = like.new_empty(shape)
    elif out is None:
        out = np.empty(
            shape, (np.asarray(like) if make or isinstance(like, np.ndarray) else np.from_dlpack(like)).dtype
        )
    if _is_on_gpu(out):
        return in_place(out)
    return view(out, writable=True), lambda: make(out) if make else out


def shape_of(array: Any) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ()))
