"""Uses of a parameter that PyTorch offers no hook for: its `.data`, and the hooks that others put on it."""

from __future__ import annotations

import functools
import math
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
    data: Tensor = _TENSOR.data.__get__(parameter)
    if entry := entry_of(parameter):
        entry.watch_alias(data)
    return data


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
        kinds: Any = (entry.parameter._backward_hooks, _Checked), (entry.parameter._post_accumulate_grad_hooks, _Late)
    for hooks, wrapper in kinds:
        for key, hook in list((hooks or {}).items()):
            hooks[key] = hook if isinstance(hook, wrapper) else wrapper(hook, entry)
            if wrapper is _Late and entry not in entry.binding.with_late_hooks:
                entry.binding.with_late_hooks.append(entry)


def run_late_hooks(entry: Entry) -> None:
    """Runs the deferred hooks, if the pass gave the parameter a gradient on this worker or on another."""
    is_due, entry.awaits_late_hooks = entry.awaits_late_hooks, False
    with unwatched():
        hooks: list[Any] = list((entry.parameter._post_accumulate_grad_hooks or {}).values())
    if hooks and (is_due or (entry.is_asked and entry.parameter.grad is not None)):
        with torch.no_grad():
            for hook in hooks:
                hook(entry.parameter)


class _Late:
    """A hook that reads `.grad` runs when the backward pass has ended, since that is then the global gradient."""

    def __init__(self, hook: Callable[[Tensor], None], _: Entry) -> None:
        self._hook = hook

    def __call__(self, parameter: Tensor) -> None:
        if (entry := entry_of(parameter)) and entry.binding.in_pass:
            entry.awaits_late_hooks = True
        else:
            self._hook(parameter)


class _Checked:
    """A hook sees this worker's own gradient. What it does to that is right for their mean only if it is linear.

    A hook may have state, so it is never called just to test it. Clipping is recognised from its results.
    """

    _has_spoken = False

    def __init__(self, hook: Callable[[Any], Tensor | None], entry: Entry) -> None:
        self._hook, self._name, self._speaks = hook, entry.name, entry.binding.group.rank == 0
        self._works_in_place = False
        self._changes = 0
        self._norms = (0.0, 0.0)  # Before and after the last change.

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return self._hook(gradient)
        version, given = gradient._version, gradient.detach().clone() if self._works_in_place else gradient.detach()
        result = self._hook(gradient)
        if gradient._version != version and not self._works_in_place:
            self._works_in_place = True
        elif result is not None or gradient._version != version:
            after = (gradient if result is None else result).detach()
            if not after.is_sparse and not torch.equal(after, given):
                self._judge(given, after)
        return result

    def _judge(self, given: Tensor, after: Tensor) -> None:
        self._changes += 1
        if self._changes > 8 and self._changes & (self._changes - 1):
            return
        if given.isfinite().all() and (_has_clamped(given, after) or self._has_normalised(given, after)):
            raise _core.Error(
                f"a hook on {self._name} clips its gradient, and would see only this worker's part; clip .grad after "
                "backward(), with clip_grad_value_ or clip_grad_norm_"
            )
        if self._speaks and not _Checked._has_spoken:
            _Checked._has_spoken = True
            _core.log(
                f"a hook on {self._name} changes each worker's own gradient, which gives the result of one process "
                "only if the change is linear, as masking or scaling is; otherwise change .grad after backward()"
            )

    def _has_normalised(self, given: Tensor, after: Tensor) -> bool:
        """Whether two gradients of different norms have come out with the same."""
        earlier, self._norms = self._norms, (given.double().norm().item(), after.double().norm().item())
        is_alike = [math.isclose(*pair, rel_tol=1e-5) for pair in zip(earlier, self._norms, strict=True)]
        return given.dtype.itemsize >= 4 and self._norms[1] > 0 and is_alike == [False, True]


def _has_clamped(given: Tensor, after: Tensor) -> bool:
    """Whether clearly different values have become the same bound."""
    sizes = after.abs()
    at_bound = given[sizes == sizes.max()].abs()
    return bool(sizes.max() > 0 and at_bound.numel() > 1 and at_bound.max() > 1.05 * at_bound.min() > 0)
