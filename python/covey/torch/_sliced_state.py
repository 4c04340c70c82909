"""torch.optim's rules and state, for the optimizers whose update the slices' owners run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from covey import _core
from covey.torch._entry import Entry, entry_of
from covey.torch._tensors import describe
from torch import Tensor

FUSED: dict[type, str] = {
    torch.optim.SGD: "sgd",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adamw",
    torch.optim.Adagrad: "adagrad",
    torch.optim.RMSprop: "rmsprop",
}


def rule_of(kind: str, group: dict[str, Any]) -> _core.Rule:
    betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    return _core.rule("adamw" if group.get("decoupled_weight_decay") else kind, group | betas)


def _blank(entry: Entry) -> Tensor:
    dtype, shape, strides = entry.layout
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return torch.empty_strided(shape, strides, dtype=wide, device="cpu")


class SlicedState(Mapping[Tensor, dict[str, Tensor]]):
    """Stands in for `optimizer.state`. Each look-up fetches a whole copy from the owners, without their help."""

    def __init__(self, kind: str, groups: list[dict[str, Any]], engine: _core.Engine) -> None:
        self._kind, self._engine = kind, engine
        entries = ((entry_of(parameter), group) for group in groups for parameter in group["params"])
        self._all = {entry.parameter: (entry, group) for entry, group in entries if entry}

    def __iter__(self) -> Iterator[Tensor]:
        # Adagrad has its state from the start.
        return (
            key for key, (entry, _) in self._all.items() if self._kind == "adagrad" or self._engine.updates(entry.index)
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, parameter: Tensor) -> dict[str, Tensor]:
        entry, group = self._all[parameter]
        updates = self._engine.updates(entry.index)
        state = {} if self._kind == "sgd" else {"step": torch.tensor(float(updates))}
        if not updates:
            return (
                state | {"sum": _blank(entry).fill_(group["initial_accumulator_value"])}
                if self._kind == "adagrad"
                else {}
            )
        for slot, name in enumerate(rule_of(self._kind, group).state_names):
            if name:
                state[name] = _blank(entry)
                self._engine.read_state(entry.index, slot, describe(name, state[name]))
        return state

    def replace(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Each worker keeps its own slices of the whole state."""
        plan = []
        for parameter, (entry, group) in self._all.items():
            state = {name: value for name, value in states.get(parameter, {}).items() if value is not None}
            updates = int(state.get("step", bool(state)))
            wanted = [name if updates else "" for name in rule_of(self._kind, group).state_names]
            for name in filter(None, wanted):
                if getattr(state.get(name), "shape", None) != parameter.shape:
                    raise _core.Error(
                        f"the optimizer state has no {name} of shape {list(parameter.shape)} for {entry.name}"
                    )
            plan.append((entry, updates, [state.get(name) for name in wanted]))
        for entry, updates, values in plan:
            self._engine.set_updates(entry.index, updates)
            for slot, value in enumerate(values):
                whole = None if value is None else _blank(entry).copy_(value)
                self._engine.write_state(entry.index, slot, None if whole is None else describe("", whole))
