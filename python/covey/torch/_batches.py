"""Which batch a backward pass is over: the last one handed out by a loader that is still being iterated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_handed_out: dict[object, tuple[int, int]] = {}


@contextmanager
def iteration() -> Iterator[Callable[[int, int], None]]:
    """Gives the function that a loader calls with each batch's own and global number of rows."""
    key = object()

    def hand_out(rows: int, total: int) -> None:
        _handed_out.pop(key, None)
        _handed_out[key] = (rows, total)

    try:
        yield hand_out
    finally:
        _handed_out.pop(key, None)


def current() -> tuple[int, int]:
    """(0, 0) if there is none."""
    return next(reversed(_handed_out.values()), (0, 0))
