from typing import Any

import torch
from covey import _core
from covey._group import Group
from covey._job import init
from covey.torch._guard import unwatched
from torch import Tensor


def gather(rows: Tensor, group: Group | None = None) -> Tensor:
    """Collective. Concatenates all workers' rows in the order of their ranks. The numbers of rows may differ.

    It serves metrics that are not means, and losses that compare rows, such as contrastive ones. Gradients flow back
    to each row's worker, so all must then run the backward pass.
    """
    group = group or init()
    if not (rows.requires_grad and torch.is_grad_enabled()):
        return _join(rows, group)[0]
    joined: Tensor = _Gather.apply(rows, group)
    return joined.as_subclass(_Gathered)


def _join(rows: Tensor, group: Group) -> tuple[Tensor, list[int]]:
    counts = group.all_gather(len(rows)).tolist()
    padded = rows.new_zeros((max(counts), *rows.shape[1:]))
    padded[: len(rows)] = rows.detach()
    return torch.cat([block[:count] for block, count in zip(group.all_gather(padded), counts, strict=True)]), counts


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: Group) -> Tensor:
        joined, context.counts = _join(rows, group)
        context.group = group
        return joined

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        group, weight = context.group, 1.0
        if binding := next((binding for reference in reversed(group._bindings) if (binding := reference())), None):
            binding.begin_pass()
            weight = binding.engine.pass_weight()
        # Each worker's loss counts by its weight, and the step will weigh what flows back from here once more.
        with unwatched():
            sums = gradient.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
            _core.merge_gradient_sums(group._core, weight, 1, sums.numpy())
            return sums.split(context.counts)[group.rank].to(gradient), None


class _Gathered(Tensor):
    """Code that only wants a metric may hand these to NumPy, or save them, although they have a graph."""

    def _plain(self) -> Tensor:
        return self.detach().as_subclass(Tensor)

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().clone()

    def __array__(self, dtype: Any = None) -> Any:
        return self._plain().__array__(dtype)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)
