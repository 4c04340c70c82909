"""Tells Accelerate of the job's workers. Left to itself, it trains alone on each CPU."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from covey import _core, _job
from covey._group import Group
from covey.torch import backend

_PLAIN = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_prepare_backend = PartialState._prepare_backend


def _prepare_covey_backend(*args: Any, **kwargs: Any) -> Any:
    """On CPUs, Accelerate would train alone, or with `cpu=True` start Gloo, which does not survive a lost worker."""
    name, kind = _prepare_backend(*args, **kwargs)
    if kind not in (DistributedType.NO, DistributedType.MULTI_CPU) or _job.workers_at_launch() == 1:
        return name, kind
    backend.init_over(_job.init())
    return name or "gloo", DistributedType.MULTI_CPU  # It knows no other name, and keeps a process group that exists.


PartialState._prepare_backend = _prepare_covey_backend


def _update(values: dict[str, Any]) -> None:
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(values)


def follow(group: Group) -> None:
    """Makes Accelerate's ranks those of the group, as they are now."""
    kind = (AcceleratorState._shared_state or PartialState._shared_state).get("distributed_type", DistributedType.NO)
    if kind not in _PLAIN:
        raise _core.Error(f"Covey takes the place of {kind.value}; leave that out of the configuration")
    if kind == DistributedType.NO and max(group.size, _job.workers_at_launch()) > 1:
        backend.init_over(group)
        local_rank = int(os.environ.get("LOCAL_RANK", group.rank))
        _update({"distributed_type": DistributedType.MULTI_CPU, "backend": "covey", "local_process_index": local_rank})
    _update({"num_processes": group.size, "process_index": group.rank})


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In this block, Accelerate and Trainer act as in one process, and make no collective call. The rank stays."""
    before = {name: PartialState._shared_state[name] for name in ("distributed_type", "num_processes")}
    _update({"distributed_type": DistributedType.NO, "num_processes": 1})
    try:
        yield
    finally:
        _update(before)
