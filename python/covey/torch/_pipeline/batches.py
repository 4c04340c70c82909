"""The batch that a worker passes, and the micro-batches that are cut from it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves

import torch
from covey import _core
from covey.torch._pipeline.messages import UnsendableError, flatten, unpack
from torch import Tensor

_CONSTANTS = (bool, int, float, str)


def _map_leaves(value: Any, change: Callable[[Any], Any], *, is_in_list: bool = False) -> Any:
    """Containers keep their types."""
    if isinstance(value, Mapping):
        # Workers may have built theirs in different orders.
        items = {key: _map_leaves(value[key], change) for key in sorted(value, key=repr)}
        if not isinstance(value, MutableMapping):
            return {key: items[key] for key in value}
        changed = copy.copy(value)
        for key, item in items.items():
            changed[key] = item
        return changed
    if isinstance(value, list | tuple):
        members = [_map_leaves(item, change, is_in_list=isinstance(value, list)) for item in value]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    # A list of numbers or texts usually has one for each row, and would not be divided with the rows.
    if value is None or isinstance(value, Tensor) or (type(value) in _CONSTANTS and not is_in_list):
        return change(value)
    what = f"a list of {type(value).__name__}" if type(value) in _CONSTANTS else f"a {type(value).__name__}"
    raise _core.Error(
        f"the batch holds {what}, which Covey cannot divide into rows; pass tensors in tuples, lists and dicts"
    )


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


@dataclass
class Batch:
    """The arguments of the caller's function. Tensors have rows along their first axis, and the rest is constant."""

    form: tuple[Any, ...]
    leaves: list[Any]

    @staticmethod
    def of(arguments: tuple[Any, ...]) -> Batch:
        leaves: list[Any] = []
        _map_leaves(arguments, leaves.append)
        lengths = sorted({len(leaf) for leaf in leaves if _has_rows(leaf)})
        if len(lengths) != 1:
            found = f"these have {' and '.join(map(str, lengths))} rows" if lengths else "there is none"
            raise _core.Error(f"the batch needs tensors that have its rows along their first axis, and {found}")
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            raise _core.Error(
                "a tensor of the batch requires a gradient, and its rows may be computed on another worker; "
                "detach it, or compute it inside the function"
            )
        return Batch(arguments, leaves)

    @property
    def rows(self) -> int:
        return next(len(leaf) for leaf in self.leaves if _has_rows(leaf))

    @property
    def row_bytes(self) -> float:
        return float(sum(leaf.nbytes for leaf in self.leaves if _has_rows(leaf)) / max(self.rows, 1))

    def arguments(self) -> Any:
        leaves = iter(self.leaves)
        return _map_leaves(self.form, lambda _: next(leaves))

    def part(self, first: int, end: int) -> Batch:
        """It has copies, since autograd takes an edit of one view of a tensor for an edit of all."""
        return Batch(self.form, [leaf[first:end].clone() if _has_rows(leaf) else leaf for leaf in self.leaves])

    def split(self, count: int) -> list[Batch]:
        return [self.part(self.rows * part // count, self.rows * (part + 1) // count) for part in range(count)]

    def with_leaves(self, leaves: list[Any], sender: int) -> Batch:
        """Returns another worker's rows in this batch's containers."""
        if len(leaves) != len(self.leaves):
            raise _core.Error(
                f"rank {sender} passed a batch of {len(leaves)} values, and this worker one of {len(self.leaves)}; "
                "all must pass the same arguments, even with no rows"
            )
        pairs = zip(leaves, self.leaves, strict=True)
        return Batch(
            self.form, [a.to(b.device) if isinstance(a, Tensor) and isinstance(b, Tensor) else a for a, b in pairs]
        )


def join(batches: Sequence[Batch]) -> Batch | None:
    """Returns None if they differ in more than their rows, as when each is padded to its own length."""
    columns = list(zip(*(batch.leaves for batch in batches), strict=True))

    def kind(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return (leaf.dtype, leaf.shape[1:]) if leaf.dim() else leaf.item()

    if any(kind(leaf) != kind(column[0]) for column in columns for leaf in column):
        return None
    return Batch(batches[0].form, [torch.cat(column) if _has_rows(column[0]) else column[0] for column in columns])


@dataclass
class Result:
    """What the function of `forward` has returned for some rows."""

    form: Any
    tensors: list[Tensor]
    rows: int

    @staticmethod
    def of(value: Any, rows: int) -> Result:
        try:
            form, tensors = flatten(value, is_strict=False)
        except UnsendableError as error:
            raise _core.Error(
                f"the function returned a {error}; it must return tensors in tuples, lists and dicts"
            ) from None
        if any(type(leaf) in (int, float) for leaf in tree_leaves(value)):
            raise _core.Error("the function returned a number, which Covey cannot combine over rows; return tensors")
        if odd := next(([*tensor.shape] for tensor in tensors if tensor.dim() and len(tensor) != rows), None):
            raise _core.Error(
                f"the function returned a tensor of shape {odd} for {rows} rows; each must have the rows along its "
                "first axis, or be a mean over them"
            )
        return Result(form, tensors, rows)

    def split(self, rows: list[int]) -> list[Result]:
        columns = [tensor.split(rows) if tensor.dim() else [tensor] * len(rows) for tensor in self.tensors]
        return [Result(self.form, [column[at] for column in columns], count) for at, count in enumerate(rows)]


def combine(results: Sequence[Result]) -> Any:
    """Returns the value for all their rows together, or None if there are none."""
    if not results:
        return None
    if any(result.form != results[0].form for result in results):
        raise _core.Error("the function returned different numbers or containers for different rows; return tensors")
    rows = sum(result.rows for result in results)

    def tensor(number: int) -> Tensor:
        parts = [result.tensors[number] for result in results]
        if parts[0].dim():
            return torch.cat(parts) if len(parts) > 1 else parts[0]
        if not parts[0].is_floating_point():
            raise _core.Error("the function returned a count; return a value for each row, and add them up afterwards")
        return torch.stack([part * (result.rows / rows) for part, result in zip(parts, results, strict=True)]).sum()

    return unpack(results[0].form, tensor)


def loss_and_count(value: Any, rows: int) -> tuple[Tensor, float]:
    """Reads what the function of `forward_backward` has returned."""
    loss, count = value if isinstance(value, tuple | list) and len(value) == 2 else (value, rows)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a tensor of shape {[*loss.shape]}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise _core.Error(f"the function returned {what}; it must return the mean loss, or that and a count")
    if not 0 <= float(count) < float("inf"):
        raise _core.Error(f"the function returned the count {float(count)}; a count must be 0 or more")
    return loss, float(count)
