"""What the stages send each other: JSON and the bytes of tensors. Nothing is unpickled."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import torch
from covey import _core
from torch import Tensor

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "size": torch.Size}
_NAMES = {kind: name for name, kind in _SEQUENCES.items()}


class UnsendableError(Exception):
    """Its text is the name of the type that cannot travel."""


def pack(value: Any, number: Callable[[Tensor], int], *, is_strict: bool = True) -> Any:
    """Returns JSON in which each tensor is its `number`. Unless it `is_strict`, subclasses become plain containers."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and (
        type(value) is not Tensor or (value.layout == torch.strided and not value.is_nested)
    ):
        return {"tensor": number(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": _name_of(value)}
    if type(value) in _NAMES or (not is_strict and isinstance(value, list | tuple)):
        return {_NAMES.get(type(value), "tuple"): [pack(item, number, is_strict=is_strict) for item in value]}
    if type(value) is dict or (not is_strict and isinstance(value, Mapping)):
        return {"dict": [pack(list(pair), number, is_strict=is_strict) for pair in value.items()]}
    raise UnsendableError("sparse or nested tensor" if isinstance(value, Tensor) else type(value).__name__)


def unpack(packed: Any, tensor: Callable[[int], Any]) -> Any:
    if not isinstance(packed, dict):
        return packed
    [(kind, content)] = packed.items()
    if kind == "tensor":
        return tensor(content)
    if kind == "dtype":
        return _dtype_named(content)
    items = [unpack(item, tensor) for item in content]
    return dict(items) if kind == "dict" else _SEQUENCES[kind](items)


def flatten(value: Any, *, is_strict: bool = True) -> tuple[Any, list[Tensor]]:
    """Returns the packed value, and the tensors that its numbers stand for."""
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    return pack(value, number, is_strict=is_strict), tensors


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise _core.Error(f"a stage of the pipeline sent the unknown type {name!r}")
    return dtype


class Message(NamedTuple):
    sender: int
    header: dict[str, Any]
    tensors: list[Tensor]


class Post:
    """One call's messages. Tensors travel through the hosts' memory, and arrive on `device`."""

    def __init__(self, mailbox: _core.Mailbox, device: torch.device) -> None:
        self._mailbox, self._device = mailbox, device
        # Masks and rotary tables are often those of the last message, and then need not travel again.
        self._last_sent: dict[int, list[Tensor | None]] = {}
        self._last_received: dict[int, list[Tensor]] = {}

    def send(self, rank: int, header: dict[str, Any], tensors: Sequence[Tensor] = (), *, repeats: bool = False) -> None:
        """With `repeats`, tensors that have no gradient are compared with those of the last such message."""
        forms: list[Any] = []
        parts = []
        earlier = self._last_sent.get(rank, []) if repeats else []
        kept: list[Tensor | None] = []
        for place, tensor in enumerate(tensors):
            if tensor.layout != torch.strided or tensor.is_nested:
                raise _core.Error("a sparse or nested tensor cannot pass between the stages of a pipeline")
            is_constant = repeats and not tensor.requires_grad
            last = earlier[place] if is_constant and place < len(earlier) else None
            if last is not None and last.dtype == tensor.dtype and torch.equal(last, tensor):
                forms.append(None)
                kept.append(last)
                continue
            kept.append(tensor.clone() if is_constant else None)
            forms.append([_name_of(tensor.dtype), list(tensor.shape)])
            flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
            parts.append(flat.view(torch.uint8).numpy())
        if repeats:
            self._last_sent[rank] = kept
        text = np.frombuffer(json.dumps([header, forms, repeats]).encode(), np.uint8)
        length = np.array([len(text)], np.uint64).view(np.uint8)
        self._mailbox.send(rank, [length, text, *(part for part in parts if len(part))])

    def receive(self, *, may_wait: bool) -> Message | None:
        arrived = self._mailbox.receive(may_wait)
        if arrived is None:
            return None
        sender, data = arrived
        at = 0

        def take(count: int) -> Any:
            nonlocal at
            if not 0 <= count <= len(data) - at:
                raise _core.Error(f"rank {sender} sent a message that is cut short")
            part, at = data[at : at + count], at + count + -count % _core.CACHE_LINE
            return part

        header, forms, repeats = json.loads(take(int(take(8).view(np.uint64)[0])).tobytes())
        tensors = []
        for place, form in enumerate(forms):
            if form is None:
                tensors.append(self._last_received[sender][place])
                continue
            dtype, shape = _dtype_named(form[0]), torch.Size(form[1])
            part = take(shape.numel() * dtype.itemsize)
            flat = torch.frombuffer(part, dtype=dtype) if len(part) else torch.empty(0, dtype=dtype, device="cpu")
            tensors.append(flat.view(shape).detach().to(self._device))
        if repeats:
            self._last_received[sender] = tensors
        return Message(sender, header, tensors)

    def close(self) -> None:
        self._mailbox.close()
