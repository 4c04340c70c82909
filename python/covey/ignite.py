"""A cache of Apache Ignite as a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey import _core


class Dataset:
    """The rows of a cache in the order of their keys, read into memory once.

    In a worker that `covey submit --cache` put beside an Ignite node it holds that node's partitions alone, and a
    `covey.torch.Loader` takes from each worker's part in proportion.

    Args:
        source: "ignite://HOST/NAME"; or NAME, for a cache of the cluster that COVEY_CLUSTER names.
        fields: Which of a row's fields make a sample, as a tuple. By default all do, in their order.
    """

    def __init__(self, source: str, fields: Sequence[str] | None = None) -> None:
        self._part = _core.read_cache(source)
        self._source, self._fields = source, fields
        self.is_partitioned: bool = not self._part.is_whole

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        row = self.row(index)
        if missing := [name for name in self._fields or () if name not in row]:
            raise _core.Error(f"a row of {self._source} has no field {missing[0]!r}; it has {', '.join(row)}")
        return tuple(row[name] for name in self._fields or row)

    def row(self, index: int) -> dict[str, Any]:
        """Returns the fields as NumPy values. A row that is not a map or an object has one field, "value"."""
        row = _as_values(self._part.fields(range(len(self))[index], False))
        if "x" in row and "shape" in row:  # As `covey load` writes an image.
            row["x"] = row["x"].reshape(row.pop("shape"))
        return row

    def key(self, index: int) -> Any:
        key = _as_values(self._part.fields(range(len(self))[index], True))
        return key.get("value", key)


def _as_values(fields: list[tuple[str, str, bool, bytes]]) -> dict[str, Any]:
    def value(dtype: str, is_array: bool, content: bytes) -> Any:
        if not dtype:
            return content.decode(errors="replace")
        numbers = np.frombuffer(content, dtype)
        return numbers.copy() if is_array else numbers[0]

    return {name or "value": value(*rest) for name, *rest in fields}  # type: ignore[arg-type]
