"""The driver's view of a block that another stage holds.

A call of such a block is only noted, and returns placeholders. So a run of blocks goes from holder to holder in one
*visit*, which begins when any other code uses a placeholder.
"""

from __future__ import annotations

import json
import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils._pytree import tree_any_only, tree_map_only

import torch
from covey import _core
from covey.torch._guard import unwatched
from torch import Tensor, nn

ADDITIONS = {Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add}
# Activation checkpointing asks these of a block's arguments.
_KNOWN = {getattr(Tensor, name).__get__ for name in ("device", "is_cuda", "is_cpu", "is_meta")}


class Forms:
    """The containers in which each module returns its tensors, by the kinds of its arguments."""

    def __init__(self) -> None:
        self._known: dict[tuple[nn.Module, bool, str], Any] = {}

    def of(self, module: nn.Module, arguments: Any) -> Any:
        return self._known.get((module, module.training, _kinds(arguments)))

    def learn(self, module: nn.Module, arguments: Any, output: Any) -> None:
        """A number or a text among the outputs may be another in each call, so such a call is never put off."""
        if _kinds(output) == _kinds(output, keeps_values=True):
            self._known[module, module.training, _kinds(arguments)] = output


def _kinds(packed: Any, *, keeps_values: bool = False) -> str:
    def kind(item: Any) -> Any:
        if isinstance(item, list):
            return [kind(member) for member in item]
        if not isinstance(item, dict):
            return item if keeps_values or item is None or isinstance(item, bool) else "value"
        [(name, content)] = item.items()
        if name == "dict":
            return [[pair["list"][0], kind(pair["list"][1])] for pair in content]
        return name if name in ("tensor", "dtype") else [name, kind(content)]

    return json.dumps(kind(packed))


@dataclass(eq=False)
class Value:
    """A tensor that a visit takes or makes."""

    number: int
    maker: Operation | None = None  # None if the driver has made it.
    tensor: Tensor | None = None
    version: int = 0
    leaf: Tensor | None = None  # It collects the gradient of a tensor that has come back to the driver.
    placeholder: weakref.ref[Placeholder] | None = None


@dataclass(eq=False)
class Operation:
    """A call of a held module, or the addition of a residual inside a block that is cut in two."""

    rank: int
    module: nn.Module | None
    header: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    form: Any = None  # The packed output, once it is known.


class Owner(Protocol):
    def add(self, left: Tensor, right: Tensor) -> Tensor | None: ...
    def visit(self) -> None: ...


class Placeholder(Tensor):
    value: Value
    owner: Owner

    @staticmethod
    def of(value: Value, owner: Owner, device: torch.device) -> Placeholder:
        placeholder: Placeholder = Tensor._make_subclass(Placeholder, torch.empty(0, device=device))
        placeholder.value, placeholder.owner, value.placeholder = value, owner, weakref.ref(placeholder)
        if torch.is_grad_enabled():
            with unwatched():
                placeholder.requires_grad_().register_hook(_refuse_gradient)
        return placeholder

    def resolve(self) -> Tensor:
        if self.value.tensor is None:
            self.owner.visit()
        if self.value.tensor is None:
            raise _core.Error("the output of a block on another stage is used after its pass has ended")
        return self.value.tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _KNOWN:
            with unwatched():
                return function(*args)
        if function in ADDITIONS and not kwargs and len(args) == 2 and all(isinstance(one, Tensor) for one in args):
            owner = next(one.owner for one in args if isinstance(one, Placeholder))
            if (total := owner.add(*args)) is not None:
                return total
        args, kwargs = resolved((args, kwargs or {}))
        return function(*args, **kwargs)


def resolved(value: Any) -> Any:
    """Containers without a placeholder stay the same objects."""
    if not tree_any_only(Placeholder, lambda _: True, value):
        return value
    return tree_map_only(Placeholder, Placeholder.resolve, value)


def _refuse_gradient(_: Tensor) -> None:
    raise _core.Error(
        "the output of a block on another stage went straight into a custom autograd function; pass output.clone()"
    )
