import math
from typing import Any

import numpy as np

from covey._group import Group
from covey._job import init


class Mean:
    """The exact mean of values that are spread over the workers in any way."""

    def __init__(self, group: Group | None = None) -> None:
        self._group = group or init()
        self._sums = np.zeros(2)
        self.count = 0.0
        """How many values all workers together had added at the last `compute()`."""

    def add(self, values: Any, count: float | None = None) -> None:
        """Adds each element of an array; or, with `count`, one number that is a mean over so many samples."""
        numbers = np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=np.float64)
        if count is None:
            self._sums += (numbers.sum(), numbers.size)
        elif count > 0:  # The mean of no samples is NaN.
            self._sums += (numbers.item() * float(count), float(count))

    def compute(self) -> float:
        """Collective. Returns the mean, or NaN if no worker has added anything."""
        total, self.count = self._group.all_reduce(self._sums.copy()).tolist()
        return float(total / self.count) if self.count else math.nan
