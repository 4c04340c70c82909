"""Subclasses that a parameter takes on for as long as Covey must intercept its uses.

Hooks on modules would miss weights that a parent reads without calling their module, as attention layers do.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from covey import _core
from covey.torch._guard import ABOUT_A_TENSOR, is_called_by
from covey.torch._guard import unwatched as unwatched
from torch import Tensor, nn

_TENSOR: Any = Tensor
_PRODUCTS = {_TENSOR.T.__get__, Tensor.t, Tensor.transpose, Tensor.matmul, torch.matmul, nn.functional.linear}


@dataclass
class Watch:
    """What to do when a parameter is used. A split layer needs nothing else, so it outlives its optimizer."""

    arriving: Callable[[], None] | None = None
    split: tuple[_core.SplitLayers, int] | None = None
    tap: Callable[[Tensor], Tensor] | None = None
    asked: Callable[[], None] | None = None
    staged: Callable[[Tensor, Any], Tensor] | None = None  # It has the arguments and the result of `make_whole`.


_watches: dict[int, Watch] = {}  # By id, to leave the parameter's own attributes alone.


def split_of(parameter: Tensor) -> tuple[_core.SplitLayers, int] | None:
    return _watches[id(parameter)].split if type(parameter) is Watched else None


def watch(parameter: Tensor, **changes: Any) -> None:
    if id(parameter) not in _watches:
        _watches[id(parameter)] = Watch()
        weakref.finalize(parameter, _watches.pop, id(parameter)).atexit = False  # type: ignore[misc]
    now = _watches[id(parameter)]
    vars(now).update(changes)
    parameter.__class__ = (
        Watched
        if now.arriving or now.split or now.staged
        else Tapped
        if now.tap
        else Asked
        if now.asked
        else nn.Parameter
    )


def wait_for_arrival(parameter: Any) -> None:
    if type(parameter) is Watched and (arriving := _watches[id(parameter)].arriving):
        arriving()
        watch(parameter, arriving=None)


def make_whole(parameter: Any, function: Any = None) -> Any:
    """Returns the parameter, or what `function` must get in its place."""
    wait_for_arrival(parameter)
    if split := split_of(parameter):
        split[0].gather(split[1])
    lend = _watches[id(parameter)].staged if type(parameter) is Watched else None
    return lend(parameter, function) if lend else parameter


def _make_all_whole(value: Any, function: Any) -> Any:
    if not isinstance(value, list | tuple):
        return make_whole(value, function)
    items = [_make_all_whole(item, function) for item in value]
    return value if all(map(operator.is_, items, value)) else type(value)(items)


def make_plain(parameter: Tensor) -> None:
    if isinstance(parameter, Asked):
        make_whole(parameter)
        watch(parameter, split=None, tap=None, asked=None, staged=None)


class Asked(nn.Parameter):
    """A parameter that this worker has not used. Only the others can tell whether its `.grad` is None."""

    @property
    def grad(self) -> Tensor | None:
        if (asked := _watches[id(self)].asked) and not is_called_by("zero_grad", "_apply"):
            asked()
        return _TENSOR.grad.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _TENSOR.grad.__set__(self, gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))


class Tapped(Asked):
    """A tied embedding's weight. A product's gradient for it is sent at once, without waiting for the look-ups'."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and function in _PRODUCTS and torch.is_grad_enabled():
            taps = [_watches[id(argument)].tap if isinstance(argument, Tapped) else None for argument in args]
            args = [tap(argument) if tap else argument for tap, argument in zip(taps, args, strict=True)]
        with unwatched():
            return function(*args, **(kwargs or {}))


class Watched(Tapped):
    """A parameter that is split or staged, or whose new values are still arriving. Its first use makes it whole."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            raise _core.Error("split layers and overlap_forward cannot be used with torch.compile, nor can pipelines")
        if function not in ABOUT_A_TENSOR:
            args = _make_all_whole(args, function)
            kwargs = {name: _make_all_whole(value, function) for name, value in (kwargs or {}).items()}
        return super().__torch_function__(function, types, args, kwargs)
