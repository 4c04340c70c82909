"""Tracks which batch a backward pass belongs to: the last one from a loader that is still being iterated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from covey import _core

Batch = tuple[int, int, _core.Sampler | None]  # Local rows, global rows, and the sampler if shares may change.
_handed_out: dict[object, Batch] = {}


@contextmanager
def iteration(sampler: _core.Sampler | None) -> Iterator[Callable[[int, int], None]]:
    """Gives the function that a loader calls with each batch's own and global number of rows."""
    key, handed_out = object(), _handed_out  # A loader may be closed at exit, when this module's names have gone.

    def hand_out(rows: int, total: int) -> None:
        handed_out.pop(key, None)
        handed_out[key] = (rows, total, sampler)

    try:
        yield hand_out
    finally:
        handed_out.pop(key, None)


def current() -> Batch:
    """Returns a batch of no rows if no loader is being iterated."""
    return next(reversed(_handed_out.values()), (0, 0, None))
