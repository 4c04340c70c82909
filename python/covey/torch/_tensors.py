"""A model's tensors as the core sees them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from covey import _core
from torch import Tensor, nn


def as_array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


def keeps_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def describe(name: str, tensor: Tensor) -> _core.Tensor:
    """The description holds an address, so the tensor must outlive its use. On the meta device that is 0."""
    if nn.parameter.is_lazy(tensor):
        raise _core.Error(f"{name} belongs to a lazy layer; run one forward pass first")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise _core.Error(f"{name} is on {tensor.device}; only CPUs and CUDA are supported")
    if tensor.layout != torch.strided or not _is_dense(tensor):
        raise _core.Error(f"{name} is sparse, expanded or a slice with gaps; make it contiguous")
    dtype = str(tensor.dtype).removeprefix("torch.")
    try:
        return _core.tensor(
            name, dtype, tensor.shape, [] if tensor.is_contiguous() else tensor.stride(), tensor.data_ptr()
        )
    except _core.Error as error:
        raise _core.Error(f"{name}: {error}") from None


def describe_all(named: Iterable[tuple[str, Tensor]]) -> list[_core.Tensor]:
    return [describe(name, tensor) for name, tensor in named]


def move_to_arena(named: Sequence[tuple[str, Tensor]]) -> _core.WeightsMover:
    """Training's own memory hides a second copy of a model that trains, but not of one that is largely frozen."""
    mover = _core.WeightsMover(describe_all(named))
    for index, (_, parameter) in enumerate(named):
        if parameter.is_meta or not parameter.numel():
            continue
        old = parameter.untyped_storage()
        is_only_user = torch._C._storage_Use_Count(old._cdata) == 2  # The second is `old`.
        discards = is_only_user and old.resizable() and not (old.is_shared() or parameter.is_pinned())
        with torch.inference_mode(False), torch.device("cpu"):
            flat = torch.frombuffer(mover.place(index), dtype=parameter.dtype)
            parameter.data = flat.as_strided(parameter.shape, parameter.stride())
        mover.move(index, discards)
    return mover


def device_of(named: Iterable[tuple[str, Tensor]]) -> torch.device:
    """Layers on the meta device are made on the CPU."""
    examples = {torch.device("cpu") if tensor.is_meta else tensor.device: name for name, tensor in named}
    if len(examples) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in examples.items())
        raise _core.Error(f"{places}; a worker's parameters must all be on one device")
    return next(iter(examples), torch.device("cpu"))


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)).is_contiguous()


def plain_name(name: str) -> str:
    """Removes the prefix that torch.compile adds to names."""
    return name.replace("_orig_mod.", "")
