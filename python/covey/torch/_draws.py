"""Random numbers for a data set's augmentations, apart from those of the caller's own code."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import torch


@contextmanager
def own_streams(seed: int) -> Iterator[None]:
    """Seeds the three generators that `DataLoader` seeds in its processes, and then puts them back as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed % (1 << 63))
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
