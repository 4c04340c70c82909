"""State dicts and batches as JSON, with their tensors kept apart. Unlike a pickle, it cannot hold code."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

import torch
from covey import _core
from torch import Tensor

_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"counter": Counter, "dict": dict}


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """Appends the tensors in `value` to `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors.append(value.detach().contiguous().cpu())
        return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape)]}
    if isinstance(value, Mapping):
        pairs = [[encode(key, tensors), encode(item, tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [encode(item, tensors) for item in value]}  # type: ignore[attr-defined]
    raise _core.Error(
        f"a {type(value).__name__} cannot be stored; state may hold tensors, numbers, text and containers"
    )


def decode(value: Any, tensors: list[Tensor]) -> Any:
    """Appends the tensors that it makes, still unfilled, to `tensors`."""
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "float":
        return float(content)
    if kind == "tensor":
        tensors.append(torch.empty(content[1], dtype=getattr(torch, content[0]), device="cpu"))
        return tensors[-1]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, tensors): decode(item, tensors) for key, item in content})
    return _COLLECTIONS[kind](decode(item, tensors) for item in content)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def to_bytes(value: Any) -> bytes:
    tensors: list[Tensor] = []
    return b"".join([json.dumps(encode(value, tensors)).encode(), b"\n", *map(_bytes_of, tensors)])


def from_bytes(packed: bytes) -> Any:
    tensors: list[Tensor] = []
    at = packed.index(b"\n") + 1
    value = decode(json.loads(packed[:at]), tensors)
    for tensor in tensors:
        _bytes_of(tensor)[:] = memoryview(packed)[at : at + tensor.nbytes]
        at += tensor.nbytes
    return value
