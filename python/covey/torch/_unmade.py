"""Models that were built on the meta device, so that no worker ever holds all of a split layer."""

from collections.abc import Collection

import torch
from covey import _core
from torch import nn


def make_all_but(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """The core makes the values of `layers`. Parameters stay the objects that the optimizer knows."""
    for name, module in reversed(list(model.named_modules())):
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        unmade = [tensor for tensor in tensors if tensor.is_meta]
        if not unmade or module in layers:
            continue
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if reset is None:
            raise _core.Error(
                f"{name or 'the model'} has tensors on the meta device and no reset_parameters() to fill them; "
                "build only its linear and embedding layers there"
            )
        for tensor in unmade:
            made = torch.zeros_like(tensor, device="cpu")
            torch.utils.swap_tensors(
                tensor, nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
            )
        reset()
