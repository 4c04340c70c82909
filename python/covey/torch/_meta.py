"""Models that were built on the meta device, so that no worker ever holds all of a split layer."""

from collections.abc import Collection

import torch
from covey import _core
from torch import nn


def make_all_but(model: nn.Module, layers: Collection[nn.Module], *, speaks: bool) -> None:
    """Materialises all but `layers`, which the core initialises. Parameters stay the same objects."""
    for name, module in reversed(list(model.named_modules())):
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        on_meta = [tensor for tensor in tensors if tensor.is_meta]
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if module in layers:
            continue
        if reset and speaks and any(child in layers and next(child.parameters()).is_meta for child in module.modules()):
            _core.log(
                f"the layers within {name or 'the model'} get default values, whatever its {reset.__name__}() does"
            )
        if not on_meta:
            continue
        for tensor in on_meta:
            made = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
            torch.utils.swap_tensors(
                tensor, nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
            )
        if reset:
            reset()
        if not reset or any(tensor.isnan().any() for tensor in on_meta):
            raise _core.Error(
                f"{name or 'the model'} has tensors on the meta device and no reset_parameters() that fills them; "
                "build only its linear and embedding layers there"
            )
