from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from covey import _arrays, _core

Array = TypeVar("Array")


class Work(Generic[Array]):
    """A call that runs in the background. Leave its arrays alone until it is done. Deleting it waits for it."""

    def __init__(self, call: _core.Call, result: Callable[[], Array]) -> None:
        self._call, self._result = call, result

    def wait(self) -> Array:
        """Returns what the blocking call would."""
        self._call.wait()
        return self._result()

    def done(self) -> bool:
        return self._call.done()


class Group:
    """A set of ranks. All make the same collective calls in the same order, or all get a `MismatchError`.

    An array is anything contiguous on the CPU that supports DLPack, and is not copied; or a PyTorch tensor on a GPU,
    which is. Where a call works in place, it also returns the array. TensorFlow and JAX arrays and plain numbers cannot
    change, so for them it returns a new one. Each call has an `_async` form that returns a `Work`.
    """

    def __init__(self, core: _core.Group) -> None:
        self._core = core
        self._shares: list[float] = []
        self._asynchronous: Callable[[], Any] | None = None  # Returns the optimizer, if it is asynchronous.
        self._bindings: list[Callable[[], Any]] = []  # Weak references to the distributed models' bindings.
        self._elastic: Callable[[], Any] | None = None  # Returns the snapshots of an elastic job's optimizer.

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def role(self) -> str:
        """The task that TF_CONFIG gave this process: "worker", "evaluator" or "server". Only workers may train."""
        return self._core.role

    def __repr__(self) -> str:
        return f"<covey.Group: rank {self.rank} of {self.size}>"

    def all_reduce(self, array: Array, op: str = "sum") -> Array:
        """Reduces in place, with `op` "sum", "mean", "min" or "max". Every rank ends with the same bits."""
        return self._all_reduce(array, op, True).wait()

    def broadcast(self, array: Array, root: int = 0) -> Array:
        """Overwrites every rank's array with that of rank `root`."""
        return self._broadcast(array, root, True).wait()

    def all_gather(self, array: Any, out: Any = None) -> Any:
        """Every rank's array, stacked along a new first axis."""
        return self._all_gather(array, out, True).wait()

    def reduce_scatter(self, array: Any, out: Any = None, op: str = "sum") -> Any:
        """The first axis is cut into `size` blocks, and rank r gets the reduction of all blocks r."""
        return self._reduce_scatter(array, out, op, True).wait()

    def all_to_all(self, array: Any, out: Any = None) -> Any:
        """The first axis is cut into `size` blocks. Block r goes to rank r, and the result's block r comes from it."""
        return self._all_to_all(array, out, True).wait()

    def barrier(self) -> None:
        self._core.barrier(True)

    def send(self, array: Any, to: int, tag: int = 0) -> None:
        """Messages between two ranks with one tag arrive in order."""
        self._core.send(_arrays.view(array, writable=False), to, tag, True)

    def receive(self, array: Array, source: int, tag: int = 0) -> Array:
        """Overwrites `array` with the next message from rank `source` that has this tag."""
        return self._receive(array, source, tag, True).wait()

    def all_reduce_async(self, array: Array, op: str = "sum") -> Work[Array]:
        return self._all_reduce(array, op, False)

    def broadcast_async(self, array: Array, root: int = 0) -> Work[Array]:
        return self._broadcast(array, root, False)

    def all_gather_async(self, array: Any, out: Any = None) -> Work[Any]:
        return self._all_gather(array, out, False)

    def reduce_scatter_async(self, array: Any, out: Any = None, op: str = "sum") -> Work[Any]:
        return self._reduce_scatter(array, out, op, False)

    def all_to_all_async(self, array: Any, out: Any = None) -> Work[Any]:
        return self._all_to_all(array, out, False)

    def barrier_async(self) -> Work[None]:
        return Work(self._core.barrier(False), lambda: None)

    def send_async(self, array: Any, to: int, tag: int = 0) -> Work[None]:
        return Work(self._core.send(_arrays.view(array, writable=False), to, tag, False), lambda: None)

    def receive_async(self, array: Array, source: int, tag: int = 0) -> Work[Array]:
        return self._receive(array, source, tag, False)

    def subgroup(self, ranks: Sequence[int]) -> Group:
        """The group of `ranks`, numbered in that order. Only they call this."""
        return Group(self._core.subgroup(list(ranks)))

    def split(self, color: int) -> Group:
        """Collective: ranks with the same `color` form a group."""
        return Group(self._core.split(color))

    def abort(self, reason: str) -> None:
        """Ends every call of the job, on every rank, with an error that gives `reason`."""
        self._core.abort(reason)

    def _all_reduce(self, array: Array, op: str, wait: bool) -> Work[Array]:
        values, result = _arrays.in_place(array)
        return Work(self._core.all_reduce(values, op, wait), result)

    def _broadcast(self, array: Array, root: int, wait: bool) -> Work[Array]:
        values, result = _arrays.in_place(array)
        return Work(self._core.broadcast(values, root, wait), result)

    def _receive(self, array: Array, source: int, tag: int, wait: bool) -> Work[Array]:
        values, result = _arrays.in_place(array)
        return Work(self._core.receive(values, source, tag, wait), result)

    def _all_gather(self, array: Any, out: Any, wait: bool) -> Work[Any]:
        source = _arrays.view(array, writable=False)
        target, result = _arrays.output(array, (self.size, *_arrays.shape_of(array)), out)
        return Work(self._core.all_gather(source, target, wait), result)

    def _reduce_scatter(self, array: Any, out: Any, op: str, wait: bool) -> Work[Any]:
        source = _arrays.view(array, writable=False)
        target, result = _arrays.output(array, self._block_shape(array), out)
        return Work(self._core.reduce_scatter(source, target, op, wait), result)

    def _all_to_all(self, array: Any, out: Any, wait: bool) -> Work[Any]:
        source = _arrays.view(array, writable=False)
        self._block_shape(array)
        target, result = _arrays.output(array, _arrays.shape_of(array), out)
        return Work(self._core.all_to_all(source, target, wait), result)

    def _block_shape(self, array: Any) -> tuple[int, ...]:
        shape = _arrays.shape_of(array)
        if not shape or shape[0] % self.size:
            raise _core.Error(f"the first axis of an array of shape {shape} does not divide among {self.size} ranks")
        return (shape[0] // self.size, *shape[1:])
