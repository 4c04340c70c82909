"""Uses of a parameter that PyTorch offers no hook for: its `.data`, and the hooks that others put on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from covey import _core
from covey.torch._entry import Entry, entry_of
from covey.torch._guard import unwatched
from torch import Tensor, nn

_TENSOR: Any = Tensor


@functools.cache
def watch_all() -> None:
    """Parameters that are not distributed behave as before."""
    parameter: Any = nn.Parameter
    parameter.data = property(_data_of, _TENSOR.data.__set__, doc=_TENSOR.data.__doc__)
    for register in (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook):
        setattr(parameter, register.__name__, _then_wrap_hooks(register))


def _data_of(parameter: Tensor) -> Tensor:
    """PyTorch's own gives each result a new version counter, so that no change through it can be seen."""
    data: Tensor = _TENSOR.data.__get__(parameter)
    entry = entry_of(parameter)
    if entry is None or data.data_ptr() != entry.address or not data.is_set_to(entry.weights):
        return data
    return entry.weights.detach()


def _then_wrap_hooks(register: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register)
    def register_and_wrap(parameter: Tensor, hook: Any) -> Any:
        handle = register(parameter, hook)
        if (entry := entry_of(parameter)) and entry.binding.steps_with_others:
            wrap_hooks(entry)
        return handle

    return register_and_wrap


def wrap_hooks(entry: Entry) -> None:
    with unwatched():
        kinds: Any = (
            (entry.parameter._backward_hooks, _Checked),
            (entry.parameter._post_accumulate_grad_hooks, _Deferred),
        )
    for hooks, wrapper in kinds:
        for key, hook in list((hooks or {}).items()):
            hooks[key] = hook if isinstance(hook, wrapper) else wrapper(hook, entry.name)


class _Checked:
    """A hook sees this worker's own gradient. What it does to that is right for their mean only if it is linear."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None], name: str) -> None:
        self._hook, self._name, self._is_linear = hook, name, False

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if self._is_linear or gradient is None:
            return self._hook(gradient)  # type: ignore[arg-type]
        given = gradient.detach().clone()
        result = self._hook(gradient)
        after = (gradient if result is None else result).detach().to_dense()
        if not torch.equal(after, given.to_dense()) and given.to_dense().isfinite().all():
            self._check(given, after)
        return result

    def _check(self, given: Tensor, after: Tensor) -> None:
        low, high = (self._result(probe) for probe in (given * -1, given * 3))
        if (low + high - 2 * after).abs().max() > 32 * torch.finfo(after.dtype).eps * max(
            low.abs().max(), high.abs().max()
        ):
            raise _core.Error(
                f"a hook on {self._name} changes its gradient in a way that is not linear, such as clipping, and would "
                "see only this worker's part; make that change to .grad after backward(), as clip_grad_value_ does"
            )
        self._is_linear = True

    def _result(self, probe: Tensor) -> Tensor:
        result = self._hook(probe)
        return (probe if result is None else result).detach().to_dense()


class _Deferred:
    """A hook that reads `.grad` runs when the backward pass has ended, since that is then the global gradient."""

    def __init__(self, hook: Callable[[Tensor], None], name: str) -> None:
        self._hook = hook

    def __call__(self, parameter: Tensor) -> None:
        if (entry := entry_of(parameter)) and entry.binding.in_pass:
            entry.binding.after_pass.append(functools.partial(self._hook, parameter))
        else:
            self._hook(parameter)
