"""Fills a model on the meta device from a folder of safetensors, one tensor at a time."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from covey import _core
from covey.torch._entry import entry_of
from covey.torch._tensors import plain_name
from torch import Tensor, nn

_PLAIN, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Weights:
    def __init__(self, folder: str | os.PathLike[str], model: nn.Module) -> None:
        """Checks that the files fit the model, and makes the buffers. It reads no parameter yet."""
        self._folder, self._model = Path(folder), model
        self._prefix = next((p for module in model.modules() if (p := getattr(module, "base_model_prefix", ""))), "")
        self._files: dict[str, tuple[Path, list[int]]] = {}
        for path in self._find_files():
            self._files |= {key: (path, shape) for key, shape in _core.safetensors_shapes(path).items()}
        self._keys: dict[int, str] = {}
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        for name, tensor in named:
            if tensor.is_meta and (key := next((key for key in self._spellings(name) if key in self._files), None)):
                self._keys[id(tensor)] = key
                if (shape := self._files[key][1]) != list(tensor.shape):
                    raise _core.Error(f"{folder} has {key} with the shape {shape}, and {name} is {list(tensor.shape)}")
        if not any(parameter.is_meta for parameter in model.parameters()):
            raise _core.Error(
                'weights= is for a model that was built under `with torch.device("meta")`; this one was not'
            )
        if missing := [name for name, one in model.named_parameters() if one.is_meta and id(one) not in self._keys]:
            more = f" or {len(missing) - 1} other parameters" if len(missing) > 1 else ""
            raise _core.Error(
                f"{folder} has no tensor for {missing[0]}{more}; build new layers outside the meta device"
            )
        for name, module in model.named_modules():
            self._make_buffers(name, module)

    def _find_files(self) -> list[Path]:
        if (self._folder / _PLAIN).exists():
            return [self._folder / _PLAIN]
        if not (self._folder / _INDEX).exists():
            raise _core.Error(f"{self._folder} has neither {_PLAIN} nor {_INDEX}; every worker needs that folder")
        try:
            names = set(json.loads((self._folder / _INDEX).read_bytes())["weight_map"].values())
            return [self._folder / Path(name).name for name in sorted(names)]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise _core.Error(f"{self._folder / _INDEX} is not JSON with a weight_map of files: {error}") from None

    def _spellings(self, name: str) -> Iterator[str]:
        """A file may be of the model without its head, or the other way round, and PEFT renames what it wraps."""
        name = plain_name(name)
        for key in (name, name.removeprefix("base_model.model.").replace(".base_layer.", ".")):
            yield from (key, key.removeprefix(f"{self._prefix}."), f"{self._prefix}.{key}")

    def _read(self, key: str, into: Tensor) -> None:
        dtype, data = _core.read_safetensor(self._files[key][0], key)
        if len(data):
            into.copy_(torch.frombuffer(data, dtype=getattr(torch, dtype)).view(into.shape))

    def _make_buffers(self, name: str, module: nn.Module) -> None:
        """Files lack such buffers as rotary frequencies, which Hugging Face's `_init_weights` computes."""
        unfilled = []
        for key, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                continue
            made = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else -1, device="cpu")
            setattr(module, key, made)
            if id(buffer) in self._keys:
                self._read(self._keys.pop(id(buffer)), made)
            else:
                unfilled.append((key, made.clone()))
        owners = [owner for owner in self._model.modules() if hasattr(owner, "_init_weights")] if unfilled else []
        for owner in [owner for owner in owners if any(part is module for part in owner.modules())][-1:]:
            initialise: Callable[[nn.Module], None] = getattr(owner, "_init_weights")  # noqa: B009
            initialise(module)
        for key, blank in unfilled:
            if blank.numel() and torch.allclose(getattr(module, key).double(), blank.double(), equal_nan=True):
                raise _core.Error(
                    f"{self._folder} has no tensor for the buffer {name}.{key}; make it off the meta device"
                )

    def fill(self, holds: Callable[[int], bool]) -> None:
        """Reads the parameters that this worker holds into the arena."""
        for parameter in self._model.parameters():
            if (entry := entry_of(parameter)) and id(parameter) in self._keys and holds(entry.index):
                self._read(self._keys[id(parameter)], entry.view(gradient=False))
