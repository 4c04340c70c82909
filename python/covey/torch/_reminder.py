"""A Loader without `distribute` trains a different model on each worker, and nothing else would say so."""

from functools import cache

from torch.optim.optimizer import register_optimizer_step_pre_hook

import torch
from covey import _core

_is_settled = False


def note_distribute() -> None:
    global _is_settled
    _is_settled = True


@cache
def watch_optimizers() -> None:
    if not _is_settled:
        register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    if not _is_settled and not torch.distributed.is_initialized():
        _core.log(
            "a Loader divides the data, but covey.torch.distribute has not been called; "
            "unless you combine the gradients yourself, each worker trains a model of its own"
        )
    note_distribute()
