"""Gives every worker what one of them has: values, and the files of a checkpoint. Nothing is unpickled."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from covey import _core
from covey._group import Group
from covey.torch import _codec

_MOST_BYTES = 16 << 30
_CHUNK = 16 << 20


def gather_values(group: Group, value: Any) -> list[Any]:
    """Collective. Returns each worker's value, which may hold tensors, numbers, text and plain containers."""
    if group.size == 1:
        return [value]
    own = np.frombuffer(bytearray(_codec.to_bytes(value)), np.uint8)
    lengths = group.all_gather(len(own)).tolist()
    if max(lengths) > _MOST_BYTES:
        raise _core.Error(f"a worker shares a value of {max(lengths)} bytes, and the limit is {_MOST_BYTES >> 30} GiB")
    parts = [own if rank == group.rank else np.empty(length, np.uint8) for rank, length in enumerate(lengths)]
    calls = [group.broadcast_async(part, rank) for rank, part in enumerate(parts)]
    return [_codec.from_bytes(call.wait().tobytes()) for call in calls]


def chiefs_value(group: Group, value: Any) -> Any:
    """Collective. Returns rank 0's value."""
    return gather_values(group, value if group.rank == 0 else None)[0]


@contextlib.contextmanager
def chiefs_files(group: Group, path: str | os.PathLike[str]) -> Iterator[str]:
    """Collective. Gives a path with the content of rank 0's file or folder, which is sent to those that lack it."""
    given = chiefs_value(group, os.fspath(path))  # It may be a URL, which each worker then opens itself.
    path = Path(given)
    digests = _digests(path) if group.size > 1 else {}
    wanted = chiefs_value(group, digests)
    is_lacking = gather_values(group, bool(wanted) and digests != wanted)
    if not is_lacking[group.rank]:
        for rank in (rank for rank, lacks in enumerate(is_lacking) if lacks and group.rank == 0):
            for name in wanted:
                _send(group, path / name, rank)
        yield given
        return
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        copy = Path(folder).resolve() / (path.resolve().name or "copy")
        for name, (size, _) in wanted.items():
            if not (copy / name).resolve().is_relative_to(copy):
                raise _core.Error(f"rank 0 sent the file {name!r}, which lies outside {path}")
            _receive(group, copy / name, size)
        yield str(copy)


def _digests(path: Path) -> dict[str, tuple[int, str]]:
    """A path that is itself a file has the name "."."""
    digests = {}
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        digest = hashlib.sha256()
        for chunk in _chunks(file):
            digest.update(chunk)
        digests[str(file.relative_to(path))] = file.stat().st_size, digest.hexdigest()
    return digests


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as source:
        while chunk := source.read(_CHUNK):
            yield chunk


def _send(group: Group, file: Path, rank: int) -> None:
    for chunk in _chunks(file):
        group.send(np.frombuffer(chunk, np.uint8), rank)


def _receive(group: Group, file: Path, size: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as target:
        for start in range(0, size, _CHUNK):
            target.write(group.receive(np.empty(min(_CHUNK, size - start), np.uint8), 0).data)
