"""Reads from a loss's graph what it is a mean over, since these libraries' users return no count."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

_MEAN, _SUM = 1, 2  # These are PyTorch's numbers for a loss function's reduction.
_LINEAR = {"Add", "Sub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"}
_MOST_DEPTH = 32


class Reduction(NamedTuple):
    """If it has no divisors and is no sum, the graph does not tell, and the loss counts as a mean over rows."""

    divisors: list[float]  # Each term of the loss that is a mean has one, such as the number of tokens.
    is_sum: bool = False

    def divisor_or(self, rows: float) -> float:
        return self.divisors[0] if self.divisors else rows


def reduction_of(loss: Tensor) -> Reduction:
    try:
        terms = list(_terms(loss.grad_fn, _MOST_DEPTH))
    except RuntimeError:  # A backward pass has freed the graph.
        terms = []
    return Reduction([term for term in terms if isinstance(term, float)], set(terms) == {"sum"})


def _divides_by_a_number(node: Any) -> bool:
    return node.name() == "DivBackward0" and node.next_functions[1][0] is None and node._saved_other.numel() == 1


def _terms(node: Any, depth: int) -> Iterator[float | str]:
    """Yields a divisor, "sum" or "unknown" for each term."""
    if node is None or depth == 0:
        yield "unknown"
        return
    kind = node.name().partition("Backward")[0]
    operands = [operand for operand, _ in node.next_functions]
    inputs = [operand for operand in operands if operand is not None]
    reduction = getattr(node, "_saved_reduction", None)
    is_of_one = kind in ("Mean", "Sum") and not getattr(node, "_saved_self_sym_sizes", True)
    if kind in _LINEAR or is_of_one or (kind == "Mul" and len(inputs) == 1):
        for operand in inputs:
            yield from _terms(operand, depth - 1)
    elif _divides_by_a_number(node):
        for term in _terms(operands[0], depth - 1):
            yield abs(float(node._saved_other)) if term == "sum" else term
    elif kind == "Sum" and _divides_by_a_number(operands[0]):
        yield abs(float(operands[0]._saved_other))
    elif reduction == _SUM or kind == "Sum":
        yield "sum"
    elif reduction == _MEAN and kind.startswith("NllLoss"):
        yield float(node._saved_total_weight)
    elif reduction == _MEAN:
        yield float(node._saved_self.numel())
    elif node.name() == "MeanBackward0":
        yield float(node._saved_self_sym_numel)
    else:
        yield "unknown"
