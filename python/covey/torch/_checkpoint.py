import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from covey import _core, _job
from covey.torch import _codec
from covey.torch._loader import Loader
from covey.torch._optimizer import FusedOptimizer, Optimizer
from covey.torch._tensors import describe_all, plain_name
from covey.torch._watched import unwatched
from torch import Tensor, nn

Folder = str | os.PathLike[str]
_VERSION = 1


def save(
    folder: Folder, model: nn.Module, optimizer: Optimizer, loader: Loader | None = None, *, only_trained: bool = False
) -> None:
    """Rank 0 writes the weights, the optimizer with all that it tracks, and the loader's position.

    Other ranks wait for nobody, and need not call it. In an elastic job they should: one of them then saves if rank 0
    is lost first. A crash at any point leaves the folder's old checkpoint or the new one.

    With `only_trained`, a parameter that has been frozen and unchanged since `distribute` is saved as its hash. The
    checkpoint then loads only into a model that has the same values there.
    """
    _require_distributed(optimizer)
    if optimizer._binding.group.rank > 0 and not optimizer._snapshots:
        return
    if optimizer._snapshots:
        optimizer._snapshots.roll_back()
    optimizer._prepare()
    tensors, rest = _split_state(model)
    state = {
        "optimizer": optimizer._original.__name__,
        "unsliced": None if isinstance(optimizer, FusedOptimizer) else optimizer.state_dict(),
        **optimizer._changing_state(),
        "model": rest,
    }
    others: list[Tensor] = []
    extra = json.dumps({"python": _VERSION, "state": _codec.encode(state, others)})
    sampler = None if loader is None else loader._committed_position()
    optimizer._binding.engine.save(Path(folder), _as_they_lie(tensors), _numbered(others), sampler, extra, only_trained)


def load(folder: Folder, model: nn.Module, optimizer: Optimizer | None = None, loader: Loader | None = None) -> None:
    """Collective. Only rank 0 needs the folder, and it may have been saved by any number of workers, or from C++.

    With no optimizer, it loads the weights and buffers alone.
    """
    tensors, _ = _split_state(model)
    if optimizer is None:
        on_host = [(name, tensor.cpu() if tensor.is_cuda else tensor) for name, tensor in tensors]
        _core.load_weights(Path(folder), _job.init()._core, describe_all(on_host))
        for (_, tensor), (_, values) in zip(tensors, on_host, strict=True):
            if values is not tensor:
                tensor.detach().copy_(values.detach())
        return
    _require_distributed(optimizer)
    optimizer._prepare()
    others: list[Tensor] = []
    state = _read_state(folder, optimizer, others)
    sampler = None if loader is None else loader._resumable()
    optimizer._binding.engine.load(Path(folder), _as_they_lie(tensors), _numbered(others), sampler)
    torch.autograd.graph.increment_version([tensor for _, tensor in tensors])
    if loader is not None:
        loader._unfinished_from = None
    if state is None:
        return
    if state["unsliced"]:
        optimizer.load_state_dict(state["unsliced"])
    optimizer._restore(state)
    if state["model"]:
        model.load_state_dict(state["model"], strict=False)


def resume(folder: Folder, model: nn.Module, optimizer: Optimizer, loader: Loader | None = None) -> bool:
    """Collective: `load`, if rank 0 finds a checkpoint there. Returns whether it did.

    A checkpoint that is damaged or has lost its manifest is an error.
    """
    _require_distributed(optimizer)
    found = _core.has_checkpoint(Path(folder), optimizer._binding.group._core)
    if found:
        load(folder, model, optimizer, loader)
        _log_on_rank_0(optimizer, f"resuming after step {optimizer.steps}, from {folder}")
    return found


def save_on_sigterm(
    folder: Folder, model: nn.Module, optimizer: Optimizer, loader: Loader, *, only_trained: bool = False
) -> None:
    """Once any worker gets SIGTERM, all finish the step, and the loader saves and exits with status 143."""

    def stop_if_asked() -> None:
        if optimizer._stop_requested:
            if not optimizer._binding.options.is_synchronous:
                optimizer.join()
            save(folder, model, optimizer, loader, only_trained=only_trained)
            _log_on_rank_0(optimizer, f"stopped on request after step {optimizer.steps}; saved to {folder}")
            with contextlib.suppress(_core.PeerError):  # Federated clients may have gone.
                optimizer._binding.group.barrier()
            sys.exit(_core.TERMINATED_STATUS)

    _require_distributed(optimizer)
    # A worker that had gone on to an evaluation's collective calls could not be brought back to stop with the others.
    loader._after_batch, loader._joins_each_epoch = stop_if_asked, True
    _core.watch_for_sigterm()


def _log_on_rank_0(optimizer: Optimizer, message: str) -> None:
    if optimizer._binding.group.rank == 0:
        _core.log(message)


def _require_distributed(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise _core.Error(
            f"the optimizer is a plain {type(optimizer).__name__}; pass it to covey.torch.distribute() first"
        )


def _split_state(model: nn.Module) -> tuple[list[tuple[str, Tensor]], dict[str, Any]]:
    """Splits the model's `state_dict()` into its tensors and everything else."""
    state = model.state_dict(keep_vars=True)
    rest = {name: value for name, value in state.items() if name.endswith("_extra_state") or not torch.is_tensor(value)}
    return [(plain_name(name), value) for name, value in state.items() if name not in rest], rest


def _as_they_lie(tensors: list[tuple[str, Tensor]]) -> list[_core.Tensor]:
    """Describes the tensors without gathering split ones, which the engine reads and writes one at a time."""
    with unwatched():
        return describe_all(tensors)


def _numbered(tensors: list[Tensor]) -> list[_core.Tensor]:
    return describe_all((f"/python/{index}", tensor) for index, tensor in enumerate(tensors))


def _read_state(folder: Folder, optimizer: Optimizer, others: list[Tensor]) -> dict[str, Any] | None:
    """Returns None for a checkpoint from C++. Raises an error if the checkpoint does not match the optimizer."""
    extra = json.loads(_core.read_extra(Path(folder), optimizer._binding.group._core))
    name = optimizer._original.__name__
    if not isinstance(extra, dict) or "python" not in extra:
        if not isinstance(optimizer, FusedOptimizer):
            raise _core.Error(f"{folder} has no state for {name}; load the weights alone, with no optimizer")
        return None
    if extra["python"] > _VERSION:
        raise _core.Error(
            f"{folder} was written by a newer Covey, in format {extra['python']}; this one reads up to {_VERSION}"
        )
    state: dict[str, Any] = _codec.decode(extra["state"], others)
    for what, saved, here in (
        ("optimizer", state["optimizer"], name),
        ("number of parameter groups", len(state["groups"]), len(optimizer.param_groups)),
        ("number of track() calls", len(state["tracked"]), len(optimizer._tracked) or len(state["tracked"])),
    ):
        if saved != here:
            raise _core.Error(f"in {folder} the {what} is {saved}, but here it is {here}")
    if state["tracked"] and not optimizer._tracked and optimizer._binding.group.rank == 0:
        _core.log(f"{folder} holds a scheduler or other tracked state; call track() before load() to restore it")
    return state
