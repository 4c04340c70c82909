"""Random numbers within a step. With one seed on all workers, every share would get the same dropout masks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from covey._group import Group
from covey.keras._bridge import ON_TENSORFLOW, to_numpy

_KERAS_GLOBAL = "global_seed_generator"


def _seed_for(rank: int, seed: int) -> int:
    return int(np.random.default_rng([seed % 2**32, rank]).integers(1, 10**9))


def separate_layers(group: Group, model: Any) -> None:
    """Collective. Reseeds each generator of a layer that has the seed of a lower rank's."""
    states = [generator.state for layer in model._flatten_layers() for generator in layer._seed_generators]
    seeds = group.all_gather(np.array([to_numpy(state)[0] for state in states], np.int64))
    for state, column in zip(states, seeds.T, strict=True):
        if column[group.rank] in column[: group.rank]:
            state.assign(np.array([_seed_for(group.rank, int(column[group.rank])), 0], state.dtype))


class OwnDraws:
    """Replaces the global generators during steps. Between steps those stay the same on all workers, for shuffling."""

    def __init__(self, rank: int) -> None:
        if ON_TENSORFLOW:
            import tensorflow as tf

            seed, _ = tf.compat.v1.random.get_seed(0)
            self._seed = _seed_for(rank, seed or int(np.random.default_rng().integers(2**31)))
        else:
            import torch

            self._seed = _seed_for(rank, torch.initial_seed())
            self._state = torch.Generator().manual_seed(self._seed).get_state()
        self._generator = keras.random.SeedGenerator(self._seed)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            outer = global_state.get_global_attribute(_KERAS_GLOBAL)
            undo.callback(global_state.set_global_attribute, _KERAS_GLOBAL, outer)
            global_state.set_global_attribute(_KERAS_GLOBAL, self._generator)
            if ON_TENSORFLOW:
                import tensorflow as tf

                if not tf.executing_eagerly():
                    tf.compat.v1.get_default_graph().seed = self._seed
                yield
            else:
                import torch

                undo.callback(torch.set_rng_state, torch.get_rng_state())
                torch.set_rng_state(self._state)
                yield
                self._state = torch.get_rng_state()
