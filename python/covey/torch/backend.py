"""The torch.distributed back end named "covey"."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch.distributed as dist

import torch
from covey import _core, _job
from covey._group import Group
from covey._group import Work as Call
from torch import Tensor

_OP = dist.ReduceOp
_NATIVE = ((_OP.SUM, "sum"), (_OP.AVG, "mean"), (_OP.MIN, "min"), (_OP.MAX, "max"))
_FOLDED = (
    (_OP.PRODUCT, torch.mul),
    (_OP.BAND, torch.bitwise_and),
    (_OP.BOR, torch.bitwise_or),
    (_OP.BXOR, torch.bitwise_xor),
)
_COLLECTIVES = ("allreduce", "reduce", "broadcast", "allgather", "all_gather_single", "gather", "barrier")
Started = tuple[list[Call[Any]], Callable[[], object]]  # Calls, and what to do once they are over.


def register() -> None:
    """PyTorch calls this when it first meets the name. Older releases need `import covey.torch`."""
    if dist.is_available() and not hasattr(dist.Backend, "COVEY"):
        dist.Backend.register_backend("covey", _create, extended_api=True, devices=["cpu"])


def init_over(group: Group) -> None:
    """Makes `group` the default process group, if there is none. It then follows an elastic job's changes."""
    if not dist.is_initialized():
        register()
        dist.init_process_group(
            "covey", store=dist.HashStore(), rank=group.rank, world_size=group.size, pg_options=group
        )


@contextlib.contextmanager
def refusing(reason: str) -> Iterator[None]:
    """In this block, a collective call on the default process group raises an error with that reason."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _core.Error(reason)

    attributes = vars(dist.group.WORLD) if isinstance(dist.group.WORLD, ProcessGroup) else {}
    attributes.update(dict.fromkeys(_COLLECTIVES, refuse))
    try:
        yield
    finally:
        for name in _COLLECTIVES:
            del attributes[name]


def _create(options: Any, given: object) -> ProcessGroup:
    world = dist.group.WORLD
    if isinstance(given, Group):
        return ProcessGroup(given, options.store, owns_job=False)
    if isinstance(world, ProcessGroup):
        return ProcessGroup(world.group.subgroup(options.global_ranks_in_group), options.store, owns_job=False)
    _core.keep_freed_memory()
    core = _job.join_through_store(options.store, "backend", options.group_rank, options.group_size)
    atexit.register(_core.leave_at_exit, core, None)
    return ProcessGroup(Group(core), options.store, owns_job=True)


class Work(dist.Work):
    def __init__(self, owner: ProcessGroup, results: list[Tensor], parts: Sequence[Started]) -> None:
        super().__init__()
        self._owner, self._results, self._parts = owner, results, list(parts)
        self._lock = threading.Lock()
        self.is_awaited = self.has_failed = False

    def wait(self, timeout: Any = None) -> bool:
        self.is_awaited = True
        return self._finish()

    def _finish(self) -> bool:
        with self._lock:
            for calls, finish in self._parts:
                try:
                    for call in calls:
                        call.wait()
                except _core.PeerError:
                    self._give_up()
                    raise
                with torch.no_grad():
                    finish()
            self._parts = []
        return True

    def _give_up(self) -> None:
        """An elastic job goes on after a loss, so no later call may report it again."""
        self.has_failed = True
        for call in (call for calls, _ in self._parts for call in calls):
            with contextlib.suppress(_core.PeerError):
                call.wait()

    def is_completed(self) -> bool:
        return all(call.done() for calls, _ in self._parts for call in calls) and self._finish()

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        over: torch.futures.Future[None] = torch.futures.Future()
        self.is_awaited = True  # The future holds this Work.

        def complete() -> None:
            try:
                self.wait()
            finally:
                over.set_result(None)

        self._owner.waiter.submit(complete)
        # An error reaches DDP's C++ only if a callback raises it.
        return over.then(lambda _: self._results if self.wait() else [])


def _plain(tensor: Tensor) -> Tensor:
    """Contiguous, and of real numbers. A copy only if it has to be."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        raise _core.Error("the covey back end does not take sparse tensors")
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()


def _written(tensor: Tensor, start: Callable[[Tensor], Call[Any]]) -> Started:
    plain = _plain(tensor)
    return [start(plain)], lambda: plain.data_ptr() == tensor.data_ptr() or tensor.copy_(plain)


def _sent(call: Call[Any]) -> Started:
    return [call], lambda: None


def _copied(target: Tensor, source: Tensor) -> Started:
    return [], lambda: target.copy_(source.view_as(target))


class ProcessGroup(dist.ProcessGroup):
    _INTERNAL_TAG = -1
    _MOST_UNAWAITED = 16  # DDP leaves a few at a time. More were dropped by their callers, and would hold tensors.

    def __init__(self, group: Group, store: dist.Store, *, owns_job: bool) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg, arg-type]
        self.group, self._store, self._owns_job = group, store, owns_job
        self.waiter = ThreadPoolExecutor(1, "covey")
        self._unfinished: list[Work] = []
        self._unawaited: collections.deque[Work] = collections.deque()
        self._name = self._description = ""
        self._has_worked = False

    def _tell_of_dropped_back_ends(self) -> None:
        """PyTorch gives a group that is written in Python all devices, and reveals what was asked for only later."""
        asked = dist.distributed_c10d._world.pg_backend_config.get(self, "")
        if (others := [one for one in asked.split(",") if one and not one.endswith(":covey")]) and self._owns_job:
            _core.log(
                f"PyTorch has dropped {' and '.join(others)}, since the covey back end cannot share a process group; "
                "make one with new_group(backend=...) for those devices"
            )

    def _work(self, results: list[Tensor], *parts: Started) -> Work:
        if not self._has_worked and self.group.rank == 0:
            self._has_worked = True
            self._tell_of_dropped_back_ends()
        # Callers may drop a Work and rely on a later call, so it is kept until it is over.
        work = Work(self, results, parts)
        self._unfinished = [*(one for one in self._unfinished if not (one.has_failed or one.is_completed())), work]
        # The C++ of PyTorch 2.6 and older holds no reference to a Work in Python, and may wait long after it is over.
        waiting = [earlier for earlier in self._unawaited if not earlier.is_awaited]
        self._unawaited = collections.deque([*waiting, work], self._MOST_UNAWAITED)
        return work

    def _reduction(self, tensor: Tensor, op: Any) -> Started:
        for known, name in _NATIVE:
            if op == known:
                logical = "max" if tensor.dtype == torch.bool and name == "sum" else name
                return _written(tensor, functools.partial(self.group.all_reduce_async, op=logical))
        for known, fold in _FOLDED:
            if op == known:
                call = self.group.all_gather_async(_plain(tensor))
                return [call], lambda: tensor.copy_(functools.reduce(fold, call.wait()))  # noqa: B023
        raise _core.Error(f"the covey back end does not have the reduction {op}")

    def _exchange(self, outputs: dict[int, Tensor], inputs: dict[int, Tensor]) -> Work:
        """Sends each input to the rank that is its key, and receives each output likewise."""
        own, tag = self.group.rank, self._INTERNAL_TAG
        parts = [
            _sent(self.group.send_async(_plain(tensor), rank, tag)) for rank, tensor in inputs.items() if rank != own
        ]
        for rank, tensor in outputs.items():
            receive = functools.partial(self.group.receive_async, source=rank, tag=tag)
            parts.append(_copied(tensor, inputs[own]) if rank == own else _written(tensor, receive))
        return self._work(list(outputs.values()), *parts)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op = _OP.SUM if opts is None else getattr(opts, "reduceOp", opts)
        return self._work(tensors, *[self._reduction(tensor, op) for tensor in tensors])

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        return self.allreduce(tensors if opts.rootRank == self.group.rank else [t.clone() for t in tensors], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        start = functools.partial(self.group.broadcast_async, root=opts.rootRank)
        return self._work(tensors, *[_written(tensor, start) for tensor in tensors])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return self._exchange(dict(enumerate(outputs[0])), dict.fromkeys(range(self.group.size), inputs[0]))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._work([output], _written(output, lambda out: self.group.all_gather_async(_plain(input), out)))

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._as_one([self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._as_one([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)])

    def _as_one(self, works: list[Work]) -> Work:
        parts = [([call for calls, _ in work._parts for call in calls], work.wait) for work in works]
        return self._work([tensor for work in works for tensor in work.result()], *parts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        op = _OP.SUM if opts is None else opts.reduceOp
        for known, name in _NATIVE:
            if op == known:
                start = functools.partial(self.group.reduce_scatter_async, _plain(input).flatten(), op=name)
                return self._work([output], _written(output, start))
        whole = input.clone().reshape(self.group.size, -1)
        return self._work([output], self._reduction(whole, op), _copied(output, whole[self.group.rank]))

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._exchange(dict(enumerate(outputs)), dict(enumerate(inputs)))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Work:
        def blocks(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            return tensor.detach().split_with_sizes(sizes or [len(tensor) // self.group.size] * self.group.size)

        return self.alltoall(blocks(output, output_sizes), blocks(input, input_sizes))

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        return self._exchange(dict(enumerate(outputs[0] if outputs else [])), {opts.rootRank: inputs[0]})

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:  # type: ignore[override]
        return self._exchange({opts.rootRank: outputs[0]}, dict(enumerate(inputs[0] if inputs else [])))

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._work(tensors, _sent(self.group.send_async(_plain(tensors[0]), rank, tag)))

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._work(tensors, _written(tensors[0], lambda plain: self.group.receive_async(plain, rank, tag)))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise _core.Error("the covey back end cannot receive from any source; give src")

    def barrier(self, opts: Any = None) -> Work:
        earlier = self._unfinished
        return self._work([], ([self.group.barrier_async()], lambda: [work.is_completed() for work in earlier]))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every call of Covey's names a rank that is lost."""
        self.barrier().wait()

    def rank(self) -> int:
        return self.group.rank

    def size(self) -> int:
        return self.group.size

    def shutdown(self) -> None:
        self.waiter.shutdown()
        if self._owns_job:
            self.group._core.close()

    def abort(self) -> None:
        self.group.abort("its process group was aborted")

    # What PyTorch's C++ asks of a group written in Python, and the names that its earlier releases call.
    supports_coalescing = supports_splitting = supports_time_estimate = False

    @property
    def _device_types(self) -> list[torch.device]:
        """While it makes a group that has devices, PyTorch 2.16 attaches a recorder that needs a back end in C++."""
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return "covey"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _set_group_name = setGroupName
    group_name = property(getGroupName)
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
