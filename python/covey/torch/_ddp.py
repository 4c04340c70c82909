"""Makes `DistributedDataParallel` around a distributed model do nothing. Accelerate and Lightning add one unasked.

Its hooks would average gradients that Covey has already taken, or has never written.
"""

import functools
import gc
import types
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

import torch
from covey import _core
from covey.torch._entry import entry_of
from torch import nn


class _PassThrough:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            (args,), (kwargs,) = self.to_kwargs(args, kwargs, self.device_ids[0])
        return self.module(*args, **kwargs)

    def no_sync(self: Any) -> Any:
        return self.module.no_sync() if hasattr(self.module, "no_sync") else type(self).no_sync(self)

    def join_hook(self: Any, **_: Any) -> Any:
        raise _core.Error("DistributedDataParallel's join() does not work with Covey's models; call optimizer.join()")

    def register_comm_hook(self: Any, *_: Any, **__: Any) -> Any:
        raise _core.Error("Covey sends this model's gradients, so a comm hook would never run; use compression=")


def disarm_wrappers() -> None:
    """Disarms the wrappers that exist, and those that are made later."""
    _watch_new_wrappers()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and "module" in vars(found).get("_modules", ()):
                _disarm(found, "module", found.module)


@functools.cache
def _watch_new_wrappers() -> None:
    register_module_module_registration_hook(_disarm)


def _disarm(wrapper: nn.Module, name: str, model: nn.Module) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or name != "module":
        return
    others = [name for name, weights in model.named_parameters() if weights.requires_grad and not entry_of(weights)]
    if not any(entry_of(weights) and weights.requires_grad for weights in model.parameters()):
        return
    if others:
        raise _core.Error(
            f"DistributedDataParallel wraps both distributed parameters and others, such as {others[0]}; "
            "give the whole model to distribute(), and leave the wrapper out"
        )
    for method in (_PassThrough.forward, _PassThrough.no_sync, _PassThrough.join_hook, _PassThrough.register_comm_hook):
        vars(wrapper)[method.__name__] = types.MethodType(method, wrapper)
