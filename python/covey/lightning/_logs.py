"""Holds back what a step gives to `self.log`, so that all workers then log what one process would."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from covey._libraries.losses import Reduction, reduction_of
from torch import Tensor

# They say how to combine the workers' values, which Covey does by itself.
_DROPPED = ("sync_dist", "sync_dist_fn", "sync_dist_group", "rank_zero_only")


class Note(NamedTuple):
    fx: str
    name: str
    value: Any  # For a torchmetrics metric, this is its value on the batch, if it has one.
    weight: float  # Until `take`, it is -1 if the graph does not tell.
    is_sum: bool
    options: dict[str, Any]


@contextlib.contextmanager
def held_back(module: Any) -> Iterator[list[Note]]:
    """Gives a list of the calls that Lightning's collection of results would have got."""
    calls: list[Note] = []
    results, reduction = module.trainer._results, Reduction([])

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal reduction
        reduction = reduction_of(value) if isinstance(value, Tensor) else Reduction([])  # Lightning drops the graph.
        type(module).log(module, name, value, *args, **kwargs)

    def note(fx: str, name: str, value: Any, **options: Any) -> None:
        calls.append(Note(fx, name, value, reduction.divisor_or(-1), reduction.is_sum, options))

    vars(module)["log"], vars(results)["log"] = log, note
    try:
        yield calls
    finally:
        del vars(module)["log"], vars(results)["log"]


def take(calls: list[Note], rows: int) -> list[Note]:
    """Empties `calls`, and returns them in a form that can travel."""
    notes = []
    for fx, name, value, weight, is_sum, given in calls:
        options = {key: option for key, option in given.items() if key not in _DROPPED}
        options["reduce_fx"] = getattr(options["reduce_fx"], "__name__", options["reduce_fx"])
        options["batch_size"] = options["batch_size"] or rows
        value = value if isinstance(value, Tensor) else value._forward_cache
        notes.append(Note(fx, name, value, options["batch_size"] if weight < 0 else weight, is_sum, options))
    calls.clear()
    return notes


def combine(notes: list[Note]) -> list[Note]:
    """Makes one note of those that the parts of a batch have under each name."""
    combined = []
    for name in dict.fromkeys(note.name for note in notes):
        parts = [note for note in notes if note.name == name]
        first, value = parts[0], None
        if all(isinstance(part.value, Tensor) for part in parts):
            values, how = torch.stack([part.value for part in parts]), first.options["reduce_fx"].lower()
            how = "sum" if first.is_sum else how
            if how in ("sum", "max", "min"):
                value = getattr(torch, how if how == "sum" else f"a{how}")(values, 0)
            else:
                weighed = [part for part in parts if part.weight] or parts
                value = sum(part.value * part.weight for part in weighed) / sum(part.weight for part in weighed)
        rows = sum(part.options["batch_size"] for part in parts)
        combined.append(first._replace(value=value, options=first.options | {"batch_size": rows}))
    return combined


def _as_it_is(value: Any, *_: Any, **__: Any) -> Any:
    return value


def log(module: Any, notes: list[Note]) -> None:
    for note in notes:
        value = note.value
        if attribute := note.options["metric_attribute"]:
            value = module.get_submodule(attribute)
            value._forward_cache = note.value
        value = value.to(module.device)
        module.trainer._results.log(note.fx, note.name, value, sync_dist=True, sync_dist_fn=_as_it_is, **note.options)
