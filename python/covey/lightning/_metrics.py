"""Keeps the metrics of torchmetrics right when workers run unequal numbers of steps, and some steps on trial."""

import contextlib
import functools
from typing import Any

import torchmetrics
from lightning.fabric.utilities import move_data_to_device

import torch
from covey import _job
from covey._libraries.sharing import gather_values
from covey._libraries.side_effects import undone
from torch import Tensor, nn

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def without_updates(module: nn.Module) -> contextlib.ExitStack:
    """Whatever runs in this block leaves no trace in the module's metrics."""
    stack = contextlib.ExitStack()
    for member in module.modules():
        if isinstance(member, torchmetrics.Metric):
            stack.enter_context(undone(member, _OF_ANY_MODULE))
        elif isinstance(member, torchmetrics.MetricCollection) and not member._groups_checked:
            member._enable_compute_groups = False  # It would merge the metrics that happen to agree on a single row.
    return stack


def forget_results(module: nn.Module) -> None:
    """Another worker may have updated the metrics, so `compute()` must not answer from its cache without the others."""
    for member in module.modules():
        if isinstance(member, torchmetrics.Metric):
            member._computed = None


@functools.cache
def gather_states_whole() -> None:
    """torchmetrics makes one collective call for each tensor of a list, so the lists would need equal lengths."""
    original = torchmetrics.Metric._sync_dist

    def sync(metric: Any, *args: Any, **kwargs: Any) -> None:
        if metric.dist_sync_fn or metric.process_group:
            return original(metric, *args, **kwargs)  # type: ignore[no-any-return]
        torch.distributed.barrier()  # Inside a step, this is refused.
        own = {name: getattr(metric, name) for name in metric._reductions}
        tensors = {name: state for name, state in own.items() if _has_only_tensors(state)}
        states = move_data_to_device(gather_values(_job.init(), tensors), metric.device)
        for name, reduce in metric._reductions.items():
            if all(name in state for state in states):
                parts = [state[name] for state in states]
                whole = torch.stack(parts) if isinstance(parts[0], Tensor) else [one for part in parts for one in part]
                setattr(metric, name, reduce(whole) if reduce and len(whole) else whole)

    torchmetrics.Metric._sync_dist = sync


def _has_only_tensors(state: Any) -> bool:
    return isinstance(state, Tensor) or all(isinstance(one, Tensor) for one in state)
