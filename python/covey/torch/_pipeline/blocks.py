"""A model's blocks: the members of its `ModuleList`s and `Sequential`s, which a stage can hold."""

import contextlib
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from covey import _core
from covey.torch._entry import BindingBase, entry_of
from covey.torch._tensors import plain_name
from torch import Tensor, nn

Forward = Callable[..., Any]
_SIMPLE = (bool, int, float, str, type(None))
# A member that has more of the model's weights than this is divided further, if it has members of its own.
_LARGEST_SHARE = 0.25


class Blocks:
    def __init__(self, model: nn.Module, binding: BindingBase) -> None:
        self._binding = binding
        self.modules = list(model.modules())
        self.numbers = {module: number for number, module in enumerate(self.modules)}
        self.names = {module: plain_name(name) for name, module in model.named_modules()}
        self._uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self._weights = _count_weights(model)
        self._whole = {name for module in self.modules for name in getattr(module, "_no_split_modules", None) or ()}
        self.all = list(dict.fromkeys(self._within(model)))
        self._parts = {block: list(block.modules()) for block in self.all}

    def _within(self, module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_member = isinstance(module, nn.ModuleList | nn.Sequential) and _is_callable(child)
            is_large = _count_weights(child) > _LARGEST_SHARE * self._weights
            inner = list(self._within(child)) if not is_member or is_large else []
            yield from [child] if is_member and (not inner or type(child).__name__ in self._whole) else inner

    def parameters_of(self, module: nn.Module) -> list[int]:
        return [entry.index for parameter in module.parameters() if (entry := entry_of(parameter))]

    def obstacle_of(self, block: nn.Module) -> str:
        """Returns why the block must stay with the driver, as far as that shows without running it."""
        own = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
        if any(self._uses[key] > count for key, count in own.items()):
            return "shares a parameter with another part of the model"
        entries = [entry_of(parameter) for parameter in block.parameters() if parameter.is_floating_point()]
        if any(not entry or entry.binding is not self._binding for entry in entries):
            return "has a parameter that another optimizer trains"
        if block._forward_pre_hooks and block._parameters:
            return "has a hook that may compute its weights"
        if self.has_inner_hooks(block):
            return "has a hook on one of its layers, which would run on another worker"
        return ""

    def has_inner_hooks(self, block: nn.Module) -> bool:
        """PyTorch's and Hugging Face's own hooks do not count, since they keep nothing or are switched off."""
        return any(
            not (getattr(hook, "__module__", None) or "").startswith(("torch.nn.", "transformers.", "peft."))
            for part in self._parts[block][1:]
            for hooks in (part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks)
            for hook in hooks.values()
        )

    def settings_of(self, block: nn.Module) -> int:
        """A checksum of the plain attributes that decide what the block does, such as `training`."""
        settings = [
            (name, "tensor" if type(value) is Tensor else value)
            for part in self._parts[block]
            for name, value in vars(part).items()
            if _is_plain(name, value) or (type(value) is Tensor and value.grad_fn is not None)
        ]
        return zlib.crc32(repr(settings).encode())

    def attributes_of(self, block: nn.Module) -> list[Any]:
        return [value for part in self._parts[block] for name, value in vars(part).items() if name != "forward"]

    def numbered(self, number: int) -> nn.Module:
        if not 0 <= number < len(self.modules):
            raise _core.Error(f"the pipeline's driver asks for module {number}, and this worker's model has no such")
        return self.modules[number]


def collects_inner_outputs() -> bool:
    """Whether Hugging Face's hooks are collecting more than the blocks' outputs, such as attentions."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return any("hidden_states" not in key for key in (collector and collector.get()) or ())


def _is_plain(name: str, value: Any) -> bool:
    if type(value) in (list, tuple, dict) and not name.startswith("_"):
        return all(type(item) in _SIMPLE for item in (value.values() if type(value) is dict else value))
    return type(value) in _SIMPLE


def _count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def layers_of(block: nn.Module) -> list[nn.Module]:
    """Returns the modules that the block's own code can call."""
    return [layer for child in block.children() for layer in ([child] if _is_callable(child) else layers_of(child))]


@contextlib.contextmanager
def intercepted(interceptors: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In this block, each module's `forward` is `interceptor(module, its own forward, args, kwargs)`."""

    def replacement(module: nn.Module, forward: Forward) -> Forward:
        return lambda *args, **kwargs: interceptors[module](module, forward, args, kwargs)

    earlier = {module: vars(module).get("forward") for module in interceptors}
    for module in interceptors:
        vars(module)["forward"] = replacement(module, module.forward)
    try:
        yield
    finally:
        for module, forward in earlier.items():
            vars(module).pop("forward") if forward is None else vars(module).update(forward=forward)
