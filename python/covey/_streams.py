"""Whether the workers all read one stream of data, or each its own."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey import _core
from covey._group import Group


def fingerprint(arrays: Iterable[Any]) -> int:
    checksum = 0
    for array in map(np.asarray, arrays):
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        checksum = zlib.crc32(content, checksum)
    return checksum


def same_on_all(group: Group, arrays: Iterable[Any]) -> bool:
    return len(set(group.all_gather(fingerprint(arrays)))) == 1


def is_one_stream(group: Group, first_batch: Iterable[Any], *, say_so: bool) -> bool:
    same = same_on_all(group, first_batch)
    if not same and say_so and group.rank == 0:
        _core.log(
            "the workers' first batches differ, so each uses all of its own data; "
            "if they should share one data set, seed its shuffling or pass same_stream=True"
        )
    return same
