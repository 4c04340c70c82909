"""An optimizer that is not distributed trains a different model on each worker, and nothing else would say so."""

from functools import cache
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

import torch
from covey import _core
from covey.torch._entry import entry_of

_has_distributed = _has_spoken = False


def note_distribute() -> None:
    global _has_distributed
    _has_distributed = True


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, *_: object) -> None:
    global _has_spoken
    if _has_spoken or hasattr(optimizer, "_binding") or torch.distributed.is_initialized():
        return
    entries = [entry_of(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    # The gradients of distributed parameters are the global ones, whoever reads them. Only buffers need Covey's step.
    if all(entries):
        is_wrapper = any(hasattr(held, "_binding") for held in vars(optimizer).values())
        if not is_wrapper and any(entry and entry.binding.buffers for entry in entries):
            _has_spoken = True
            _core.log(
                f"{type(optimizer).__name__} has not been through covey.torch.distribute, so its steps leave each "
                "worker with buffers of its own; call distribute() for every new optimizer"
            )
        return
    _has_spoken = True
    cause = "a Loader divides the data, but covey.torch.distribute has not been called"
    if _has_distributed:
        cause = f"{type(optimizer).__name__} steps parameters that have not been through covey.torch.distribute"
    _core.log(f"{cause}; unless you combine the gradients yourself, each worker trains a model of its own")
