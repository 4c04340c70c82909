"""Joining the job, and leaving it."""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import sys
import threading
from typing import Any, NoReturn, cast

from covey import _core
from covey._group import Group

_lock = threading.Lock()
_world: Group | None = None
_place = (0, 1)  # The rank and size at the time of joining. In an elastic job, the group's own may change later.
_is_inherited = False
_last_trained: _core.Engine | None = None


def init() -> Group:
    """Joins the job that the environment describes, and returns once all its ranks are connected.

    With no launcher it is a group of one. Calling it again gives the same group, unless a process that was alone, or a
    forked child, has since been made a rank of another job: it then joins that one.
    """
    global _world, _place, _is_inherited, _last_trained
    with _lock:
        if _world is None or _has_new_place():
            earlier, _world = _world, Group(_join())
            _place, _is_inherited, _last_trained = _described_place(), False, None
            _leave_at_exit(_world._core)
            if earlier is not None:
                earlier._core = cast(_core.Group, _Superseded())
    return _world


def is_newcomer() -> bool:
    """Whether this process was started to join an elastic job that runs already."""
    return os.environ.get("COVEY_JOINS") == "1"


def workers_at_launch() -> int:
    """Unlike a group's size, this is the same for an elastic job's newcomers, and after a loss."""
    init()
    return int(os.environ.get("WORLD_SIZE") or 1) if is_newcomer() else _place[1]


def stand_in_at_exit(engine: _core.Engine) -> None:
    """If this script ends while others still train, the process keeps doing its part of this engine's steps."""
    global _last_trained
    _last_trained = engine


def _after_fork() -> None:
    global _lock, _is_inherited
    _lock, _is_inherited = threading.Lock(), True  # Another thread may have held the lock.


os.register_at_fork(after_in_child=_after_fork)


class _Superseded:
    """Takes the place of a group's core, so that a loader or a metric that holds the group does not go on alone."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _core.Error(
            "this group, or the loader or metric that uses it, was made before this process had its RANK; "
            "make it after the fork, once RANK and WORLD_SIZE are set"
        )


def _has_new_place() -> bool:
    """A DataLoader's worker process has its parent's rank and size, and so keeps its parent's group."""
    if _place[1] > 1 and not _is_inherited:
        return False
    place = _described_place()
    return place[1] > 1 and place != _place


def _described_place() -> tuple[int, int]:
    if distributed := _initialised_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    options = _core.discover()
    return options.rank, options.size


def _initialised_distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    is_over_world = _world is not None and getattr(distributed.group.WORLD, "group", None) is _world
    return None if is_over_world else distributed


def _join() -> _core.Group:
    if distributed := _initialised_distributed():  # PyTorch then holds MASTER_PORT already.
        store = distributed.distributed_c10d._get_default_store()
        return join_through_store(store, "init", distributed.get_rank(), distributed.get_world_size())
    return _core.join(_core.discover())


def _leave_at_exit(core: _core.Group) -> None:
    atexit.register(lambda: _core.leave_at_exit(core, _last_trained if _world and _world._core is core else None))
    # A child that multiprocessing has forked ends with os._exit(), while others may still need its part of the state.
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, core.close, exitpriority=-1)


def _address_towards_master() -> str:
    """Returns the address of this host that other hosts can most likely reach. Nothing is sent."""
    with contextlib.suppress(OSError, KeyError):
        family, kind, _, _, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(master)
            address: str = route.getsockname()[0]
            return "" if address.startswith("127.") or address == "::1" else address
    return ""


def join_through_store(store: Any, purpose: str, rank: int, size: int) -> _core.Group:
    """Rank 0 hands the job's key out through a torch.distributed store, unless COVEY_KEY gives one."""
    options = _core.discover_settings()
    options.rank, options.size = rank, size
    return _core.join_through_store(options, store, purpose, _address_towards_master())
