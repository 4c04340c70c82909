"""The losses that `compile` was given, so that their mean over the workers, by rows, is one process's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.losses import loss as loss_module

from covey.keras._bridge import call_numpy, is_keras_own, wrapped
from covey.keras._share import Share, join_rows

# Those of Keras's functions that look at several rows at once.
_OVER_THE_BATCH = {"circle", "concordance_correlation", "dice", "pearson_correlation", "tversky"}


def works_row_by_row(function: Any) -> bool:
    return is_keras_own(function) and inspect.isfunction(function) and function.__name__ not in _OVER_THE_BATCH


@contextlib.contextmanager
def compiled_losses_wrapped(model: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A loss that a step calls by itself is left alone, since the step may divide it by its own rows."""

    def call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with wrapped(keras.losses.Loss, "__call__", wrapper):
            return original(*arguments, **keywords)

    with wrapped(model._compile_loss, "call", call) if model._compile_loss else contextlib.nullcontext():
        yield


def over_workers(model: Any, share: Share, *, exact: bool) -> contextlib.AbstractContextManager[None]:
    is_nested = False  # A loss may call other losses, on rows that are whole by then.

    def compute(call: Callable[..., Any], loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        nonlocal is_nested
        if is_nested:
            return call(loss, y_true, y_pred, sample_weight)
        is_nested = True
        try:
            if is_keras_own(type(loss)) and works_row_by_row(getattr(loss, "fn", None)):
                with wrapped(loss_module, "reduce_weighted_values", functools.partial(_reduce, share)):
                    return call(loss, y_true, y_pred, sample_weight)
            if not exact:
                value = call(loss, y_true, y_pred, sample_weight)
                return _as_a_sum(share, value) if loss.reduction == "sum" else value
            name = f"the loss {loss.name!r}"
            share.say_once(f"{name} may look at several rows at once, so each worker gets all the outputs for it")
            given = y_true, y_pred, sample_weight
            joins = can_be_joined(share, name, given, must=loss.reduction == "sum")
            return call(loss, *whole_batch(share, name, given, joins))
        finally:
            is_nested = False

    return compiled_losses_wrapped(model, compute)


def _as_a_sum(share: Share, value: Any) -> Any:
    return value * call_numpy(lambda _: [share.inverse_weight], [value], [value])[0]


def _reduce(
    share: Share, reduce: Callable[..., Any], values: Any, sample_weight: Any, mask: Any, reduction: str, dtype: Any
) -> Any:
    """Keras divides by a local count. If that is not the number of rows, this uses the whole batch's count."""
    value = reduce(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
    counted = mask
    if reduction == "mean_with_sample_weight":
        weights = None if sample_weight is None else ops.convert_to_tensor(sample_weight, dtype)
        counted = loss_module.apply_mask(weights, mask, dtype, reduction)
    if reduction == "sum":
        return _as_a_sum(share, value)
    if counted is None:
        return value

    def factor(count: Any) -> list[float]:
        total = share.add_up(np.float64(count))
        return [float(share.inverse_weight * count / total) if total else 0.0]

    return value * call_numpy(factor, [ops.sum(ops.cast(counted, "float32"))], [value])[0]


def can_be_joined(share: Share, name: str, structure: Any, *, must: bool = False) -> Any:
    """Returns a tensor that is 0 if workers that have their own data have padded it to different lengths."""
    sizes = [size for one in keras.tree.flatten(structure) if ops.is_tensor(one) for size in ops.shape(one)[1:]]

    def compare(own: Any) -> list[bool]:
        if must or len({part.tobytes() for part in share.gather(own) if part is not None}) == 1:
            return [True]
        share.say_once(f"the workers' batches have different lengths, so {name} sees each worker's rows apart")
        return [False]

    return call_numpy(compare, [ops.convert_to_tensor([0, *sizes], "int32")], [np.int32(0)])[0]


def whole_batch(share: Share, name: str, structure: Any, joins: Any) -> Any:
    """Gives each tensor, and its mask, the rows of all workers. Gradients reach this worker's rows."""

    def others(array: Any, is_joined: Any) -> list[Any]:
        if not is_joined:
            return [array[:0], array[:0], len(array), 1.0]
        parts, rank = share.gather(array), share.group.rank
        whole = join_rows(name, parts)
        first = sum(len(part) for part in parts[:rank] if part is not None)
        own = len(array) if share.rows else 0
        return [whole[:first], whole[first + own :], own, share.inverse_weight]

    def whole(tensor: Any) -> Any:
        if not ops.is_tensor(tensor) or len(tensor.shape) == 0:
            return tensor
        like = [tensor, tensor, np.int32(0), np.float32(0)]
        before, after, count, scale = call_numpy(others, [tensor, joins], like, any_rows=True)
        own = tensor[:count]
        if keras.backend.is_float_dtype(own.dtype):
            fixed = ops.stop_gradient(own)
            own = ops.where(ops.isfinite(fixed), fixed + ops.cast(scale, own.dtype) * (own - fixed), fixed)
        result = ops.concatenate([before, own, after])
        if (mask := getattr(tensor, "_keras_mask", None)) is not None:
            result._keras_mask = whole(mask)
        return result

    return keras.tree.map_structure(whole, structure)
