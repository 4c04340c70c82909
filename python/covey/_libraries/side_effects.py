"""Covey runs a library's training step a few times on trial, and those runs must leave no trace."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def _copy(value: Any) -> Any:
    return value.detach().clone() if type(value) is Tensor else [*value] if type(value) is list else value


def _differs(now: Any, before: Any) -> bool:
    if type(now) is list and type(before) is list:
        return len(now) != len(before)
    return now != before if isinstance(now, int | float) and isinstance(before, int | float) else False


@contextlib.contextmanager
def undone(owners: Iterable[object], changed: set[str] | None = None) -> Iterator[None]:
    """Puts back the owners' numbers, tensors and lists. `changed` gets the names of the numbers and lists that grew."""
    kept = [
        (vars(owner), name, value, _copy(value))
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) in (int, float, Tensor, list)
    ]
    try:
        yield
    finally:
        for attributes, name, value, copy in kept:
            if changed is not None and _differs(attributes.get(name), copy):
                changed.add(name)
            if type(value) is list:
                value[:] = copy
            elif type(value) is Tensor and value.shape == copy.shape and not value.is_inference():
                value.data.copy_(copy)
            attributes[name] = value
