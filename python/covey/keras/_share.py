"""One worker's part of the current batch, and how values of the parts become those of the whole."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey import _core
from covey._group import Group

INEXACT = "or accept each worker's own value with distribute(model, exact=False)"

RULES: dict[str, Callable[[Any, Any], Any]] = {
    "mean": lambda values, rows: np.average(values, axis=0, weights=rows),
    "sum": lambda values, _: np.sum(values, axis=0),
    "max": lambda values, _: np.max(values, axis=0),
    "min": lambda values, _: np.min(values, axis=0),
}
"""Each rule gets the parts' values and their numbers of rows. A value that fits several rules takes the first."""


class Share:
    """A graph is traced once and then runs on many batches, so it reads this only through `call_numpy`.

    A worker that has no rows still runs the step, on spare rows, since the others wait for it in every exchange.
    Nothing that it computes from them counts.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.rows_of_all = np.ones(group.size, np.int64)
        self.rules: dict[str, str | None] = {}
        """For each value that the probe saw, the name of its rule, or None if no rule fits."""
        self._said: set[str] = set()

    @property
    def rows(self) -> int:
        return int(self.rows_of_all[self.group.rank])

    @property
    def first_with_rows(self) -> int:
        return int(np.flatnonzero(self.rows_of_all)[0])

    @property
    def inverse_weight(self) -> float:
        """Gradients are weighted by rows. A term that is multiplied by this comes out as a plain sum."""
        return float(self.rows_of_all.sum() / self.rows) if self.rows else 0.0

    def say_once(self, message: str) -> None:
        if self.group.rank == 0 and message not in self._said:
            self._said.add(message)
            _core.log(message)

    def add_up(self, array: Any) -> Any:
        return self.group.all_reduce(np.array(array) if self.rows else np.zeros_like(array))

    def gather(self, array: Any) -> list[Any]:
        """Each worker's array, whatever its shape. Those of workers with no rows are None."""
        if array.ndim == 0:
            shapes = np.zeros((self.group.size, 0), np.int64)
        else:
            shapes = self.group.all_gather(np.array(array.shape, np.int64))
        sizes = shapes.prod(axis=1) * array.itemsize
        padded = np.zeros(max(sizes.max(), 1), np.uint8)
        padded[: array.nbytes] = array.reshape(-1).view(np.uint8)
        return [
            content[:size].view(array.dtype).reshape(shape) if rows else None
            for content, size, shape, rows in zip(
                self.group.all_gather(padded), sizes, shapes, self.rows_of_all, strict=True
            )
        ]

    def combine(self, name: str, parts: Sequence[Any]) -> Any:
        """The value of the whole batch, from what `gather` gave. `name` is as the probe knows it."""
        values = np.stack([part for part in parts if part is not None])
        rule = self.rules.get(name, "mean")
        if rule != "sum" and all(value.tobytes() == values[0].tobytes() for value in values):
            return values[0]
        if rule is None:
            raise _core.Error(
                f"{name} is no mean, sum, maximum or minimum over the batch's rows, so the workers' values cannot be "
                f"combined; compute it in a keras.Metric from values for each row, {INEXACT}"
            )
        return RULES[rule](values.astype(np.float64), self.rows_of_all[self.rows_of_all > 0])


def join_rows(name: str, parts: Sequence[Any]) -> Any:
    present = [part for part in parts if part is not None]
    if len({part.shape[1:] for part in present}) > 1:
        shapes = " and ".join(str(part.shape) for part in present)
        raise _core.Error(
            f"{name} needs the whole batch, but the workers' parts have shapes {shapes}; pad them alike, {INEXACT}"
        )
    return np.concatenate(present)
