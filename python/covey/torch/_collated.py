"""Batches of any shape that a collate function may give."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

import torch


def without_rows(batch: Any) -> Any:
    """Turns a batch of one sample into an empty batch of the same structure."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[:0] if batch.ndim else batch
    if isinstance(batch, MutableMapping):
        emptied = copy.copy(batch)
        emptied.update({key: without_rows(value) for key, value in batch.items()})
        return emptied
    if isinstance(batch, list | tuple):
        items = [without_rows(item) for item in batch]
        if hasattr(batch, "_make"):
            return batch._make(items)
        is_column = len(batch) == 1 and not isinstance(batch[0], torch.Tensor | np.ndarray | Mapping | list | tuple)
        return type(batch)([] if is_column else items)
    if hasattr(batch, "__dataclass_fields__"):
        batch = copy.copy(batch)
        vars(batch).update(without_rows(vars(batch)))
    return batch


def arrays_in(batch: Any) -> list[Any]:
    if isinstance(batch, torch.Tensor):
        return [batch.detach().double().cpu().numpy()]
    if isinstance(batch, np.ndarray | str | bytes | int | float):
        return [batch]
    items = (
        batch
        if isinstance(batch, list | tuple)
        else (batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", {})).values()
    )
    return [array for item in items for array in arrays_in(item)]
