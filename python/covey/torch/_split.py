"""Linear and embedding layers that are split over workers. The core runs them, with PyTorch's matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

import torch
from covey import _core
from covey.torch._entry import entry_of
from covey.torch._guard import ABOUT_A_TENSOR
from covey.torch._tensors import as_array, keeps_graph
from covey.torch._watched import split_of, unwatched
from torch import Tensor


def _split_in_arena(parameter: Tensor) -> tuple[_core.SplitLayers, int] | None:
    """A parameter whose `.data` was swapped, as for evaluating an average, is whole until the next step."""
    split = split_of(parameter)
    entry = entry_of(parameter) if split else None
    return None if entry and not entry.is_in_arena() else split


def runs(weight: Tensor, *, embedding: bool) -> bool:
    split = None if torch.compiler.is_compiling() else _split_in_arena(weight)
    return split is not None and split[0].runs(split[1], embedding)


def apply(input: Tensor, weight: Tensor, bias: Tensor | None, *, embedding: bool = False) -> Tensor:
    split = split_of(weight)
    assert split
    call = _Call(*split, trains=torch.is_grad_enabled() and weight.requires_grad)
    shape = input.shape if embedding else input.shape[:-1]
    if embedding:
        rows = input.long().reshape(-1, 1)
    elif isinstance(input, LazyOutput) and input.is_usable_by(call):
        rows, call.source = input.shard, input.call.layer_pass
    else:
        rows = input.reshape(shape.numel(), input.shape[-1])
        rows = rows.to(weight.dtype) if torch.is_autocast_enabled("cpu") else rows
    has_own_bias = bias is not None and _split_in_arena(bias) == (call.layers, call.layers.bias_of(call.index))
    output: Tensor = _Pass.apply(rows, weight, bias if has_own_bias else None, call)
    shape = torch.Size((*shape, call.layer_pass.units))
    if call.layer_pass.output_is_shared:
        output = LazyOutput.over(output, call, shape)
    elif len(shape) != 2:
        output = output.view(shape)
    return output if bias is None or call.layer_pass.added_bias else output + bias


@dataclass
class _Call:
    layers: _core.SplitLayers
    index: int
    trains: bool
    source: _core.Pass | None = None
    layer_pass: Any = None


def _multiply(left: Any, right: Any, transposed: bool, out: Any) -> None:
    left, right, out = map(torch.from_numpy, (left, right, out))
    torch.mm(left, right.T if transposed else right, out=out)


def _will_accumulate(parameter: Tensor | None) -> bool:
    if parameter is None or not parameter.requires_grad or not (entry := entry_of(parameter)):
        return False
    if (accumulates := entry.will_accumulate()) is None:
        raise _core.Error(
            f"{entry.name} is split over the workers, so hooks and torch.autograd.grad cannot get its gradient; "
            'use strategy="auto"'
        )
    if accumulates:
        entry.binding.begin_pass()
        entry.binding.has_new_gradients = True
    return accumulates


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        context.save_for_backward(weight, bias)  # So that autograd refuses a backward pass after a step.
        context.call, context.parameters = call, (weight, bias)
        output, call.layer_pass = call.layers.forward(
            call.index, as_array(rows), call.source, bias is not None, call.trains, _multiply
        )
        call.source = None
        return torch.from_numpy(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise _core.Error('a layer that is split over the workers has no second derivative; use strategy="auto"')
        call, _ = context.call, context.saved_tensors
        of_weight, of_bias = map(_will_accumulate, context.parameters)
        result = call.layers.backward(
            call.layer_pass,
            as_array(gradient),
            context.needs_input_grad[0],
            of_weight and call.trains,
            of_bias,
            _multiply,
        )
        if not keeps_graph():
            call.layer_pass.let_go()
        return None if result is None else torch.from_numpy(result), None, None, None


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, call: _Call, shape: torch.Size, with_values: bool) -> Tensor:
        context.call = call
        if not with_values:
            return shard.new_empty_strided(shape, [0] * len(shape)).fill_(torch.nan)
        return torch.from_numpy(call.layers.to_own(call.layer_pass, as_array(shard)).reshape(shape))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer_pass = context.call.layer_pass
        rows = as_array(gradient.reshape(layer_pass.own_rows, layer_pass.units))
        return torch.from_numpy(context.call.layers.to_shared(layer_pass, rows)), None, None, None


class _Reroute(torch.autograd.Function):
    """Returns `values`, but sends their gradient to the lazy output."""

    @staticmethod
    def forward(context: Any, lazy_output: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None


class LazyOutput(Tensor):
    """A lazy output: that of a layer that is split by columns, on its way to one that is split by rows.

    It has the usual shape, but its values lie with the workers whose units they are. Element-wise functions run
    there. Any other use fetches this worker's rows, so a model may do anything with it.
    """

    shard: Tensor
    call: _Call
    version: int
    whole: Tensor | None

    @staticmethod
    def over(shard: Tensor, call: _Call, shape: torch.Size) -> LazyOutput:
        # A custom autograd function takes its inputs' edges without asking them, so a lazy output needs a real one.
        output: LazyOutput = _Reveal.apply(shard, call, shape, False).as_subclass(LazyOutput)
        output.shard, output.call, output.whole = shard, call, None
        output.version = 0 if shard.is_inference() else shard._version
        return output

    def is_usable_by(self, call: _Call) -> bool:
        return (
            self.is_spread()
            and call.layers is self.call.layers
            and call.layers.accepts(call.index, self.call.layer_pass)
        )

    def is_spread(self) -> bool:
        return self.whole is None and not self.has_own_graph()

    def has_own_graph(self) -> bool:
        """True if a custom function, such as a reentrant checkpoint, has returned it. The shard then has no graph."""
        return self.requires_grad and not self.shard.requires_grad

    def reveal(self) -> Tensor:
        if self.shard.requires_grad and not torch.is_grad_enabled() and self.shard._version != self.version:
            raise _core.Error(
                "a split layer's output was changed in place and then used under no_grad; "
                "use the result of the in-place function instead, as in x = x.relu_()"
            )
        if self.whole is None:
            with torch.set_grad_enabled(self.shard.requires_grad):
                self.whole = _Reveal.apply(self.shard, self.call, self.shape, True)
        assert self.whole is not None
        if self.has_own_graph() and not self.whole.requires_grad:
            self.whole = _Reroute.apply(self, self.whole)
        assert self.whole is not None
        return self.whole

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in ABOUT_A_TENSOR:
            with unwatched():
                return function(*args, **kwargs)
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        if (
            isinstance(first, LazyOutput)
            and first.is_spread()
            and _core.is_element_wise(name)
            and (torch.is_grad_enabled() or not first.shard.requires_grad)
            and not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args[1:], kwargs)))
        ):
            if name.startswith("dropout"):  # Workers with the same seed would otherwise drop the same units.
                torch.rand(first.call.layer_pass.member)
            return LazyOutput.over(function(first.shard, *args[1:], **kwargs), first.call, first.shape)
        args, kwargs = tree_map_only(LazyOutput, LazyOutput.reveal, (args, kwargs))
        return function(*args, **kwargs)
