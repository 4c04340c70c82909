"""One run of the caller's function on one worker, with a record of what each block did in it."""

from __future__ import annotations

import bisect
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import torch
from covey.torch._guard import unwatched
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.blocks import Blocks, Forward, intercepted, layers_of
from covey.torch._pipeline.messages import UnsendableError, flatten
from covey.torch._pipeline.placeholders import ADDITIONS, Forms
from torch import Tensor, nn

_next_node: Callable[[], int] = torch._C._autograd._get_sequence_nr


@dataclass
class Call:
    """A call of a block, or a step in a block's own code: a call of one of its layers, or an addition."""

    module: nn.Module | None
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    input_nodes: set[int] = field(default_factory=set)
    output_nodes: set[int] = field(default_factory=set)
    nodes: range = range(0)  # The numbers of the autograd nodes that it made.
    saved_before: int = 0
    saved_after: int = 0
    edited: list[Tensor] = field(default_factory=list)  # The inputs that it changed in place.
    is_recomputed: bool = False
    obstacle: str = ""
    steps: list[Call] = field(default_factory=list)
    has_other_steps: bool = False  # Its own code does more than call layers and add.


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _nodes_of(tensors: list[Tensor]) -> set[int]:
    return {tensor.grad_fn._sequence_nr() for tensor in tensors if tensor.grad_fn}


class Inspection(TorchFunctionMode):
    """Finds out which blocks another worker could run in place of this one, with the same result."""

    def __init__(self, blocks: Blocks, forms: Forms) -> None:
        super().__init__()
        self._blocks, self._forms = blocks, forms
        self._members = set(blocks.all)
        self._open: list[Call | None] = []  # None stands for Covey's own code, whose operators do not count.
        self._storages: set[int] = set()
        self.calls: list[Call] = []
        self.saved_bytes = 0
        self.feed_functions: set[nn.Module | None] = set()  # Blocks whose outputs go to a custom autograd function.
        self.obstacles: dict[nn.Module | None, str] = {}

    def run(self, function: Callable[[], Tensor]) -> None:
        modules = [*self._blocks.all, *(layer for block in self._blocks.all for layer in layers_of(block))]
        hooks = torch.autograd.graph.saved_tensors_hooks(self._count_saved, lambda tensor: tensor)
        with intercepted(dict.fromkeys(modules, self._watch)), hooks, self:
            loss = function()
        self._follow_graph(loss)
        counts = Counter(call.module for call in self.calls)
        for call in self.calls:
            if obstacle := "is called more than once" if counts[call.module] > 1 else call.obstacle:
                self.obstacles[call.module] = obstacle

    def _count_saved(self, tensor: Tensor) -> Tensor:
        with unwatched(), torch._C.DisableTorchFunction():
            if not isinstance(tensor._base if tensor._is_view() else tensor, nn.Parameter) and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                self.saved_bytes += 0 if storage.data_ptr() in self._storages else storage.nbytes()
                self._storages.add(storage.data_ptr())
            return tensor.detach()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if len(self._open) == 1 and (block := self._open[0]):
            if function in ADDITIONS and not kwargs and all(isinstance(argument, Tensor) for argument in args):
                block.steps.append(Call(None, list(args), [result]))
            else:
                block.has_other_steps = True
        return result

    def _watch(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        block = self._open[0] if self._open else None
        if len(self._open) > 1 or (block is None and module not in self._members):
            if module in self._members:
                self.obstacles[module] = "is called by another block"
            elif block is None:
                owners = [other for other in self._blocks.all if module in layers_of(other)]
                self.obstacles |= dict.fromkeys(owners, "has a layer that other code calls")
            return forward(*args, **kwargs)
        self._open.append(None)
        call = Call(module, _tensors_in((args, kwargs)), saved_before=self.saved_bytes)
        call.input_nodes, call.is_recomputed = _nodes_of(call.inputs), thread_state.is_checkpointed()
        if not torch.is_grad_enabled():
            call.obstacle = "runs with gradients off, as under checkpointing with use_reentrant=True"
        versions, first_node = [tensor._version for tensor in call.inputs], _next_node()
        self._open[-1] = call
        output = forward(*args, **kwargs)
        self._open[-1] = None
        call.nodes, call.saved_after, call.outputs = (
            range(first_node, _next_node()),
            self.saved_bytes,
            _tensors_in(output),
        )
        call.output_nodes = _nodes_of(call.outputs)
        call.edited = [tensor for tensor, was in zip(call.inputs, versions, strict=True) if tensor._version != was]
        try:
            self._forms.learn(module, flatten((args, kwargs))[0], flatten(output)[0])
        except UnsendableError as error:
            cure = "; pass use_cache=False" if "Cache" in str(error) else ""
            call.obstacle = f"takes or returns a {error}, which cannot be sent{cure}"
        self._open.pop()
        (block.steps if block else self.calls).append(call)
        return output

    def _follow_graph(self, loss: Tensor) -> None:
        """A gradient may enter a block only through its outputs, and leave it only for its inputs and weights."""
        starts = [call.nodes.start for call in self.calls]
        owners = {id(parameter): call for call in self.calls if call.module for parameter in call.module.parameters()}

        def owner_of(node: Any) -> Call | None:
            if hasattr(node, "variable"):
                return owners.get(id(node.variable))
            at = bisect.bisect_right(starts, node._sequence_nr()) - 1
            return self.calls[at] if at >= 0 and node._sequence_nr() in self.calls[at].nodes else None

        waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            user = owner_of(node)
            for source in (function for function, _ in node.next_functions if function is not None):
                if source not in seen:
                    seen.add(source)
                    waiting.append(source)
                if (maker := owner_of(source)) is not user:
                    self._check_edge(node, user, source, maker)

    def _check_edge(self, node: Any, user: Call | None, source: Any, maker: Call | None) -> None:
        leaf = getattr(source, "variable", None)
        if maker and leaf is not None:
            maker.obstacle = "has a weight that other code reads"
        elif maker and source._sequence_nr() not in maker.output_nodes:
            maker.obstacle = "hands a tensor to other code without returning it"
        elif maker and not user and isinstance(node, torch.autograd.function.BackwardCFunction):
            self.feed_functions.add(maker.module)
        is_input = user and (any(leaf is one for one in user.inputs) or source._sequence_nr() in user.input_nodes)
        if user and not is_input:
            user.obstacle = "uses a tensor that it is not passed"


class Timing:
    """The times at which a run enters and leaves some modules, and the rows that each is given."""

    def __init__(self, modules: list[nn.Module], device: torch.device, function: Callable[[], Any]) -> None:
        self._device = device
        self.entered: dict[nn.Module, float] = {}
        self.left: dict[nn.Module, float] = {}
        self.calls: Counter[nn.Module] = Counter()
        self.elements: Counter[nn.Module] = Counter()  # Those of each module's first argument.
        with intercepted(dict.fromkeys(modules, self._watch)):
            self._began = 0.0
            self._began = self._now()
            function()
            self.seconds = self._now()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter() - self._began

    def _watch(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.calls[module] += 1
        self.elements[module] += args[0].numel() if args and isinstance(args[0], Tensor) else 0
        self.entered.setdefault(module, self._now())
        output = forward(*args, **kwargs)
        self.left.setdefault(module, self._now())
        return output
