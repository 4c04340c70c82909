"""Keeping Keras's state alike on all workers, between epochs."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from covey._group import Group
from covey._streams import fingerprint
from covey.keras._bridge import ON_TENSORFLOW, to_numpy


def trained_variables(model: Any) -> list[Any]:
    """The list includes the variables of a custom step's own optimizers."""
    return [*model.trainable_weights, *(v for optimizer in optimizers_of(model) for v in optimizer.variables)]


def optimizers_of(model: Any) -> list[Any]:
    held = keras.tree.flatten([value for name, value in vars(model).items() if not name.startswith("_")])
    return [value for value in held if isinstance(value, keras.optimizers.Optimizer)]


def moving_weights(model: Any) -> list[Any]:
    """The weights that a step changes without a gradient, such as batch norm's statistics."""
    weights = {id(weight) for weight in model.weights}
    layers = [layer for layer in model._flatten_layers() if layer.trainable]
    return [weight for layer in layers for weight in layer._non_trainable_variables if id(weight) in weights]


def _differing(group: Group, variables: Sequence[Any]) -> list[Any]:
    prints = group.all_gather(np.array([fingerprint([to_numpy(variable)]) for variable in variables], np.int64))
    return [variable for variable, column in zip(variables, prints.T, strict=True) if len(set(column)) > 1]


def take_from(group: Group, variables: Sequence[Any], root: int = 0) -> list[Any]:
    """Gives all workers the values of rank `root`. Returns the variables that differed."""
    differing = _differing(group, variables)
    for variable in differing:
        variable.assign(group.broadcast(to_numpy(variable), root))
    return differing


def find_parted(group: Group, variables: Sequence[Any], root: int, *, is_compared: bool) -> Any:
    """A variable that differs from rank `root`'s by more than unlike processors' rounding explains, or None."""
    for variable in _differing(group, variables):
        own = to_numpy(variable).astype(np.float64)
        theirs = group.broadcast(own.copy(), root)
        rounding = 3e-2 if "16" in variable.dtype else 1e-3
        has_parted = is_compared and np.abs(own - theirs).max() > rounding * np.abs(theirs).max()
        if group.all_reduce(bool(has_parted), "max"):
            return variable
    return None


def average(group: Group, variables: Sequence[Any], weight: float) -> list[Any]:
    """Returns the variables that differed. Whole numbers are rounded."""
    differing = _differing(group, variables)
    for variable in differing:
        values = to_numpy(variable).astype(np.float64)
        own = weight if np.isfinite(values).all() else 0.0
        sums = group.all_reduce(np.append(np.nan_to_num(values) * own, own))
        if np.isnan(sums[-1]):  # An elastic job has lost a worker.
            continue
        mean = (sums[:-1] / sums[-1]).reshape(values.shape)
        variable.assign(mean if keras.backend.is_float_dtype(variable.dtype) else mean.round().astype(variable.dtype))
    return differing


def shuffle_as_rank_zero(group: Group) -> None:
    """Keras shuffles arrays with its back end's global generator."""
    if ON_TENSORFLOW:
        import tensorflow as tf

        seed, _ = tf.compat.v1.random.get_seed(0)
        seeds = group.all_gather(-1 if seed is None else int(seed))
        if len(set(seeds)) > 1 or seed is None:
            tf.random.set_seed(
                group.broadcast(int(np.random.default_rng().integers(2**31))) if seeds[0] < 0 else int(seeds[0])
            )
    else:
        import torch

        torch.set_rng_state(group.broadcast(torch.get_rng_state()))
