"""A linear layer whose backward pass writes the weight's gradient straight into the arena.

Autograd would allocate it, and we would then copy it: on wide layers that costs as much as the whole update.
"""

from typing import Any

import torch
from covey import _core
from covey.torch._binding import Entry, entry_of
from covey.torch._tensors import describe
from torch import Tensor

MIN_BYTES = 512 << 10  # Below this, Python's overhead is more than the copy.


def can_write_to_arena(input: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(input) is Tensor
        and torch.is_grad_enabled()
        and weight.requires_grad
        and input.layout == torch.strided
        and not (input.is_nested or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
        and not torch._C._are_functorch_transforms_active()
        and input.shape[-1:] == weight.shape[1:]
        and entry_of(weight) is not None
    )


def apply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Reshaped out here, since a custom function's output may not be changed in place if it is a view.
    output: Tensor = _Product.apply(input.reshape(-1, weight.shape[1]), weight, bias)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], weight.shape[0])


def _may_write_in_place(entry: Entry) -> bool:
    """Whether this is a plain backward(), and nobody else wants to see the gradient on its way."""
    weight = entry.parameter
    if torch.is_grad_enabled() or not entry.hooks or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(entry.accumulator)
    except RuntimeError:  # Its answer under torch.autograd.grad.
        return False


def _write(entry: Entry, output_gradient: Tensor, input: Tensor) -> None:
    entry.binding.begin_pass()
    slot = entry.slot
    if entry.parameter.grad is not None:
        slot.addmm_(output_gradient.T, input)
        return
    rows = _core.rows_per_block(input.shape[1] * input.itemsize)
    for first in range(0, len(slot), rows):
        torch.mm(output_gradient[:, first : first + rows].T, input, out=slot[first : first + rows])
    if _core.product_is_finite(describe("", output_gradient), describe("", input), slot.numel()):
        entry.finite_at = slot._version
    entry.parameter.grad = entry.guard


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        context.entry = entry_of(weight)
        return torch.nn.functional.linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        wants_input, _, wants_bias = context.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            weight_gradient = None
            if _may_write_in_place(context.entry):
                _write(context.entry, gradient.contiguous(), input.contiguous())
            else:
                weight_gradient = gradient.T @ input
            return gradient @ weight if wants_input else None, weight_gradient, gradient.sum(0) if wants_bias else None
