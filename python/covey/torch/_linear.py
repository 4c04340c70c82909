"""Linear and embedding layers that are replicated on every worker, not split.

Their backward pass gives the core the sufficient factors of the weight's gradient, or writes it into the arena.
Autograd would allocate it, and we would then copy it: on wide layers that costs as much as the whole update.
"""

from typing import Any

import torch
from covey import _core
from covey.torch._entry import Entry, entry_of
from covey.torch._tensors import as_array, describe, keeps_graph
from torch import Tensor, nn

_WIDE = (torch.float32, torch.float64)
_has_been_traced = False


def is_plain_pass(input: Tensor, weight: Tensor) -> bool:
    """Whether Covey runs this pass of a layer. If not, PyTorch does, and there are no sufficient factors."""
    if torch.compiler.is_compiling():
        _note_tracing()
        return False
    if not (torch.is_grad_enabled() and weight.requires_grad and (entry := entry_of(weight))):
        return False
    entry.has_run_eagerly = True
    if torch.is_autocast_enabled("cpu"):
        entry.binding.engine.note_autocast()
        return False
    return (
        type(input) is Tensor
        and input.layout == torch.strided
        and not (input.is_nested or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_tracing() -> bool:
    """torch.compile calls this while it traces, and puts nothing of it in the graph or among the guards."""
    global _has_been_traced
    _has_been_traced = True
    return True


def has_run_compiled(entry: Entry) -> bool:
    """For a weight that gets a gradient. Compiled code cannot report itself, but it skips the layer's Python code."""
    return _has_been_traced and entry.has_covey_forward and not entry.has_run_eagerly


def apply_transposed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that has a row for each input."""
    output: Tensor = _TransposedProduct.apply(input.reshape(-1, weight.shape[0]), weight, bias)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], weight.shape[1])


def apply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    entry = entry_of(weight)
    source = _source_of(input) if entry and entry.binding.whole_layers.watches() else None
    if entry and source and source.binding is entry.binding:
        entry.binding.whole_layers.note_feeds(source.index, entry.index)
    # Reshaped out here, since a custom function's output may not be changed in place if it is a view.
    output: Tensor = _Product.apply(input.reshape(-1, weight.shape[1]), weight, bias)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], weight.shape[0])


def look_up(layer: nn.Embedding, input: Tensor) -> Tensor:
    output: Tensor = _LookUp.apply(input, layer.weight, layer.padding_idx)
    return output


def tap(weight: Tensor) -> Tensor:
    return _Tap.apply(weight) if is_plain_pass(torch.empty(0), weight) else weight


def _source_of(input: Tensor) -> Entry | None:
    """Finds the linear layer that produced this tensor, looking through element-wise functions."""
    node: Any = input.grad_fn
    while node and (_core.is_element_wise(node.name()) or node.name() == "ViewBackward0"):
        earlier = [function for function, _ in node.next_functions if function]
        node = earlier[0] if len(earlier) == 1 else None
    return node.entry if node and node.name() == "_ProductBackward" else None


def _is_ours_to_write(entry: Entry) -> bool:
    """Whether this is a plain backward(), and nobody else wants to see the gradient on its way."""
    ours = not torch.is_grad_enabled() and bool(entry.will_accumulate())
    if ours:
        entry.binding.begin_pass()
    return ours


def _write(entry: Entry, output_gradient: Tensor, input: Tensor) -> None:
    slot = entry.slot
    if entry.gradient is not None:
        slot.addmm_(output_gradient.T, input)
    else:
        rows = _core.rows_per_block(input.shape[1] * input.itemsize)
        for first in range(0, len(slot), rows):
            torch.mm(output_gradient[:, first : first + rows].T, input, out=slot[first : first + rows])
        if _core.product_is_finite(describe("", output_gradient), describe("", input), slot.numel()):
            entry.finite_at = slot._version
    entry.binding.wrote(entry)


class PutOff:
    """Weight gradients that a pipeline's stage keeps as their factors, until it would otherwise wait."""

    # A stage that is waiting computes about this many multiplications before it looks for other work again.
    _HURRIED_WORK = 2e9

    def __init__(self) -> None:
        self._factors: dict[Entry, list[tuple[Tensor, Tensor]]] = {}
        self.nbytes = 0

    def add(self, entry: Entry, left: Tensor, right: Tensor) -> None:
        self._factors.setdefault(entry, []).append((left, right))
        self.nbytes += left.nbytes + right.nbytes + 1

    def compute_some(self, *, is_hurried: bool) -> None:
        """Takes the weight that has the most micro-batches, since one thick product beats several thin ones."""
        entry = max(self._factors, key=lambda one: len(self._factors[one]))
        pending = self._factors.pop(entry)
        count = (
            max(1, int(self._HURRIED_WORK / max(1, entry.slot.numel() * len(pending[0][0])))) if is_hurried else None
        )
        if count and pending[count:]:
            self._factors[entry] = pending[count:]
        lefts, rights = zip(*pending[:count], strict=True)
        self.nbytes -= sum(factor.nbytes for factor in lefts + rights) + len(lefts)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            _write(entry, *(torch.cat(side) if len(side) > 1 else side[0].contiguous() for side in (lefts, rights)))


def _weight_gradient(entry: Entry, entered: Any, left: Tensor, right: Tensor, passes_back: bool) -> Tensor | None:
    """The gradient is `left.T @ right`. It is returned only if autograd must deliver it."""
    binding = entry.binding
    if not _is_ours_to_write(entry):
        binding.whole_layers.note_other_use(entry.index)
        return left.T @ right
    if binding.put_off is not None:
        binding.put_off.add(entry, left.detach(), right.detach())
    elif (
        entered
        and binding.whole_layers.leave_linear(entry.index, entered, as_array(left), passes_back)
        == _core.Outcome.FACTORS
    ):
        binding.has_new_gradients = True
    else:
        _write(entry, left.contiguous(), right.contiguous())
    return None


def _enter(entry: Entry, right: Tensor) -> Any:
    return entry.binding.whole_layers.enter_linear(entry.index, as_array(right)) if right.dtype in _WIDE else None


class _TransposedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        context.entry = entry_of(weight)
        return input @ weight if bias is None else torch.addmm(bias, input, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), entry = context.saved_tensors, context.entry
        wants_input, _, wants_bias = context.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            entered = _enter(entry, gradient) if _is_ours_to_write(entry) else None
            of_weight = _weight_gradient(entry, entered, input, gradient, wants_input)
            return gradient @ weight.T if wants_input else None, of_weight, gradient.sum(0) if wants_bias else None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        entry = context.entry = entry_of(weight)
        assert entry
        context.entered = _enter(entry, input)
        return torch.nn.functional.linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        wants_input, _, wants_bias = context.needs_input_grad
        entry, entered = context.entry, context.entered
        context.entered = entered if keeps_graph() else None
        with torch.autocast("cpu", enabled=False):
            of_weight = _weight_gradient(entry, entered, gradient, input, wants_input)
            return gradient @ weight if wants_input else None, of_weight, gradient.sum(0) if wants_bias else None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        context.save_for_backward(input)
        context.entry, context.padding = entry_of(weight), -1 if padding is None else padding
        return torch.nn.functional.embedding(input, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [input], entry = context.saved_tensors, context.entry
        rows, width = entry.slot.shape
        outcome = _core.Outcome.DECLINED
        if gradient.dtype in _WIDE and _is_ours_to_write(entry):
            arrays = as_array(input.long().reshape(-1, 1)), as_array(gradient.reshape(-1, width))
            outcome = entry.binding.whole_layers.leave_embedding(
                entry.index, *arrays, context.padding, entry.gradient is not None
            )
        if outcome == _core.Outcome.DECLINED:
            return None, torch.ops.aten.embedding_dense_backward(gradient, input, rows, context.padding, False), None
        entry.binding.has_new_gradients = True
        if outcome == _core.Outcome.WRITTEN:
            torch.autograd.graph.increment_version(entry.slot)
            entry.binding.wrote(entry)
        return None, None, None


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        context.entry = entry_of(weight)
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor | None:
        entry = context.entry
        if not _is_ours_to_write(entry):
            return gradient
        (entry.slot.copy_ if entry.gradient is None else entry.slot.add_)(gradient)
        entry.binding.wrote(entry)
        return None
