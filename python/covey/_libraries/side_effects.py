"""Covey runs a library's training step a few times on trial, and those runs must leave no trace."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor

_MOST_DEPTH = 3


def _keep(value: Any, depth: int = _MOST_DEPTH) -> Callable[[], bool]:
    """Returns a function that undoes changes within the value, and tells whether it had to."""
    if type(value) is Tensor and not value.is_inference():
        copy, version = value.detach().clone(), value._version
        return lambda: value._version != version and value.data.copy_(copy) is not None
    if isinstance(value, list | collections.deque):
        items = list(value)

        def refill() -> bool:
            has_changed = list(map(id, value)) != list(map(id, items))
            value.clear()
            value.extend(items)
            return has_changed

        return refill
    if isinstance(value, dict) and depth:
        restore = _keep_entries(value, (), depth - 1)
        return lambda: bool(restore())
    return lambda: False


def _keep_entries(entries: dict[Any, Any], skipped: Collection[str], depth: int) -> Callable[[], list[Any]]:
    """Its function returns the keys whose values had changed."""
    kept = {key: (value, _keep(value, depth)) for key, value in entries.items() if key not in skipped}

    def restore() -> list[Any]:
        changed = [key for key in entries if key not in kept and key not in skipped]
        for key in changed:
            del entries[key]
        for key, (value, undo) in kept.items():
            is_same = entries.get(key) is value or (isinstance(value, int | float | str) and entries.get(key) == value)
            if undo() or not is_same:
                changed.append(key)
                entries[key] = value
        return changed

    return restore


@contextlib.contextmanager
def undone(owner: object, skipped: Collection[str], changed: set[str] | None = None) -> Iterator[None]:
    """Puts the owner's attributes back, except the skipped ones. `changed` gets the names of those that had changed."""
    restore = _keep_entries(vars(owner), skipped, _MOST_DEPTH)
    try:
        yield
    finally:
        names = restore()
        if changed is not None:
            changed.update(names)
