"""After every step, each worker's metrics have the state that they would have in a single process."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from covey.keras._bridge import call_numpy, is_keras_own, wrapped
from covey.keras._losses import can_be_joined, whole_batch, works_row_by_row
from covey.keras._share import Share


def _kinds(base: type) -> set[type]:
    return {base}.union(*map(_kinds, base.__subclasses__()))


@contextlib.contextmanager
def updates_wrapped(wrapper: Callable[..., None]) -> Iterator[None]:
    """`wrapper` gets the original, the metric and its bound arguments. It does not see one metric update another.

    Classes are wrapped, not objects, since Keras makes some metrics within the step and the model may not list others.
    """
    is_nested = False

    def update(original: Callable[..., Any], metric: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_nested
        if is_nested:
            return original(metric, *arguments, **keywords)
        is_nested = True
        try:
            return wrapper(original, metric, inspect.signature(original).bind(metric, *arguments, **keywords))
        finally:
            is_nested = False

    with contextlib.ExitStack() as stack:
        for kind in _kinds(keras.Metric):
            # Those of compile_utils are only lists of metrics.
            if "update_state" in vars(kind) and not kind.__module__.endswith(".compile_utils"):
                stack.enter_context(wrapped(kind, "update_state", update))
        yield


def is_number(value: Any) -> bool:
    if isinstance(value, int | float):
        return not isinstance(value, bool)
    return (ops.is_tensor(value) or isinstance(value, np.generic | np.ndarray)) and len(value.shape) == 0


def name_of_argument(metric: Any, argument: str) -> str:
    return f"the argument {argument!r} of the metric {metric.name!r}"


def over_workers(model: Any, share: Share, *, exact: bool) -> contextlib.AbstractContextManager[None]:
    def update(original: Callable[..., None], metric: Any, call: inspect.BoundArguments) -> None:
        if model._compile_loss and any(metric is own for own in model._compile_loss.metrics):
            # Keras weights each output's loss by the rows only if the graph happens to know their number.
            call.arguments["sample_weight"] = call_numpy(lambda _: [share.rows], [0], [np.float32(0)])[0]
        if _adds_up(metric, call) or not exact:
            _update_and_add_up(share, metric, lambda: original(*call.args, **call.kwargs))
            return
        given = {key: value if is_number(value) else _tensors(value) for key, value in [*call.arguments.items()][1:]}
        joins = can_be_joined(share, f"the metric {metric.name!r}", given)
        for argument, value in given.items():
            name = name_of_argument(metric, argument)
            call.arguments[argument] = (
                _combined(share, name, value) if is_number(value) else whole_batch(share, name, value, joins)
            )
        _update_and_add_up(share, metric, lambda: original(*call.args, **call.kwargs), unless=joins)

    return updates_wrapped(update)


def _tensors(structure: Any) -> Any:
    return keras.tree.map_structure(
        lambda leaf: ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, structure
    )


def _adds_up(metric: Any, call: inspect.BoundArguments) -> bool:
    """Whether the state is known to be a sum over rows. Any other metric gets the whole batch on every worker."""
    if not is_keras_own(type(metric).update_state):
        return False
    if hasattr(metric, "_fn"):  # It reduces the last axis, which for a vector is that of the rows.
        return works_row_by_row(metric._fn) and len(getattr(call.arguments["y_pred"], "shape", ())) > 1
    return not is_number(call.arguments.get("values")) or call.arguments.get("sample_weight") is not None


def _combined(share: Share, name: str, number: Any) -> Any:
    tensor = ops.convert_to_tensor(number)
    return call_numpy(lambda own: [share.combine(name, share.gather(np.asarray(own)))], [tensor], [tensor])[0]


def _update_and_add_up(share: Share, metric: Any, update: Callable[[], None], unless: Any = 0) -> None:
    earlier = {id(variable): ops.copy(variable) for variable in metric.variables}
    update()
    variables = metric.variables  # Some are made by the first update.

    def add_up(is_whole: Any, *arrays: Any) -> list[Any]:
        before, after = arrays[: len(variables)], arrays[len(variables) :]
        if is_whole:
            return list(after)
        changes = [np.ravel(np.float64(new) - np.float64(old)) for old, new in zip(before, after, strict=True)]
        totals = np.split(
            share.add_up(np.concatenate(changes)), np.cumsum([len(change) for change in changes[:-1]], dtype=int)
        )
        return [np.asarray(old + total.reshape(np.shape(old))) for old, total in zip(before, totals, strict=True)]

    if variables:
        before = [earlier[id(v)] if id(v) in earlier else ops.zeros_like(v) for v in variables]
        for variable, value in zip(
            variables, call_numpy(add_up, [unless, *before, *variables], variables), strict=True
        ):
            variable.assign(value)
