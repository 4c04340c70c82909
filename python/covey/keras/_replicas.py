"""Keeping Keras's state alike on all workers, between epochs."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from covey._group import Group
from covey._streams import fingerprint
from covey.keras._bridge import ON_TENSORFLOW, to_numpy


def _differing(group: Group, variables: Sequence[Any]) -> list[Any]:
    prints = group.all_gather(np.array([fingerprint([to_numpy(variable)]) for variable in variables], np.int64))
    return [variable for variable, column in zip(variables, prints.T, strict=True) if len(set(column)) > 1]


def take_rank_zeros(group: Group, variables: Sequence[Any]) -> list[Any]:
    """Returns the variables that differed."""
    differing = _differing(group, variables)
    for variable in differing:
        variable.assign(group.broadcast(to_numpy(variable)))
    return differing


def average(group: Group, variables: Sequence[Any], weight: float) -> None:
    for variable in _differing(group, [v for v in variables if keras.backend.is_float_dtype(v.dtype)]):
        values = to_numpy(variable).astype(np.float64)
        own = weight if np.isfinite(values).all() else 0.0  # The moments of an empty share are NaN.
        sums = group.all_reduce(np.append(np.nan_to_num(values) * own, own))
        variable.assign((sums[:-1] / sums[-1]).reshape(values.shape))


def add_up(group: Group, variables: Sequence[Any]) -> None:
    for variable in variables:
        variable.assign(group.all_reduce(to_numpy(variable)))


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
