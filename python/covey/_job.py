"""Joining the job, and leaving it."""

import atexit
import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from typing import Any

from covey import _core
from covey._group import Group

_lock = threading.Lock()
_world: Group | None = None
_last_trained: _core.Engine | None = None


def init() -> Group:
    """Joins the job that the environment describes, and returns once all its ranks are connected.

    With no launcher it is a group of one. Calling it again gives the same group.
    """
    global _world
    with _lock:
        if _world is None:
            _world = Group(_join())
            atexit.register(lambda core: _core.leave_at_exit(core, _last_trained), _world._core)
    return _world


def stand_in_at_exit(engine: _core.Engine) -> None:
    """If this script ends while others still train, the process keeps doing its part of this engine's steps."""
    global _last_trained
    _last_trained = engine


def _join() -> _core.Group:
    # PyTorch then holds MASTER_PORT already.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
        return join_through_store(store, "init", distributed.get_rank(), distributed.get_world_size())
    return _core.join(_core.discover())


def _address_towards_master() -> str:
    """Of this host's addresses, the one that others can most likely reach. Nothing is sent."""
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
    # A store can outlive a restart of the workers, and serve several joins.
    prefix = f"covey/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f"/{store.add(f'{prefix}/joins/{rank}', 1)}"

    def fetch(name: str, giver: int) -> bytes:
        deadline = time.monotonic() + options.start_timeout
        while not store.check([f"{prefix}/{name}"]):  # The store's own wait would not heed Ctrl-C.
            if time.monotonic() > deadline:
                raise _core.PeerError(f"rank {giver} never came in {options.start_timeout:g} s (COVEY_START_TIMEOUT)")
            time.sleep(0.01)
        return bytes(store.get(f"{prefix}/{name}"))

    def swap(card: bytes) -> list[tuple[bytes, str]]:
        store.set(f"{prefix}/{rank}", _address_towards_master().encode() + b" " + card)
        entries = [fetch(str(other), other).partition(b" ") for other in range(size)]
        return [(other_card, address.decode()) for address, _, other_card in entries]

    if not options.key:
        if rank == 0:
            store.set(f"{prefix}/key", secrets.token_hex(32))
        options.key = fetch("key", 0).decode()
    return _core.join_through(options, swap)
