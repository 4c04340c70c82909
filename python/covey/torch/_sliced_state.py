"""torch.optim's rules and state, for the optimizers whose update the slices' owners run."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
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


class _State(dict[str, Any]):
    """One parameter's state. A step empties it, and its next use fills it again, so keeping one costs nothing."""

    refill: Callable[[], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _refilling(name: str) -> Callable[..., Any]:
    def method(state: _State, *args: Any, **kwargs: Any) -> Any:
        if refill := vars(state).pop("refill", None):
            refill()
        return getattr(dict, name)(state, *args, **kwargs)

    return method


_USES = "__getitem__ __setitem__ __delitem__ __iter__ __len__ __contains__ __eq__ __repr__"
for _name in f"{_USES} keys values items get copy update pop setdefault clear".split():
    setattr(_State, _name, _refilling(_name))


def _copy_of(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}


def _is_unchanged(state: Mapping[str, Any], was: Mapping[str, Tensor]) -> bool:
    return state.keys() == was.keys() and all(
        (now := torch.as_tensor(state[name] if state[name] is not None else []).to(value)).shape == value.shape
        and (torch.equal(now, value) or torch.allclose(now, value, 0, 0, equal_nan=True))
        for name, value in was.items()
    )


class SlicedState(MutableMapping[Tensor, dict[str, Any]]):
    """Replaces `optimizer.state` when the state is sharded over the workers.

    A look-up fetches a whole copy from the owners, without their help. The next step applies what the caller has
    changed in that copy, and brings it up to date if the caller has kept it.
    """

    def __init__(self, kind: str, optimizer: torch.optim.Optimizer, engine: _core.Engine) -> None:
        self._kind, self._optimizer, self._engine = kind, weakref.proxy(optimizer), engine
        self._lent: dict[Tensor, tuple[dict[str, Any], dict[str, Tensor] | None]] = {}  # The copy, and its original.
        self._emptied: weakref.WeakValueDictionary[Tensor, _State] = weakref.WeakValueDictionary()
        self._lends = True

    def __iter__(self) -> Iterator[Tensor]:
        return iter([key for group in self._optimizer.param_groups for key in group["params"] if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, parameter: Any) -> bool:
        if parameter in self._lent:
            return bool(self._lent[parameter][0])
        entry = entry_of(parameter)
        # Adagrad has its state from the start.
        return bool(entry and self._group_of(parameter) and (self._kind == "adagrad" or self._updates(entry)))

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        if not self._lends:
            return _copy_of(self._lent[parameter][0]) if parameter in self._lent else self._fetch(parameter)
        if parameter not in self._lent:
            self._fill(parameter, self._emptied.pop(parameter, _State()), {})
        return self._lent[parameter][0]

    def __setitem__(self, parameter: Tensor, state: dict[str, Any]) -> None:
        self._place_of(parameter)
        if parameter in self._emptied:  # The caller keeps that one as it is now.
            self[parameter]
        self._lent[parameter] = state, self._lent.get(parameter, (None, None))[1]

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = _State()

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]

    @contextlib.contextmanager
    def copies(self) -> Iterator[None]:
        """In this block a look-up returns an independent copy, and changes to that copy are not applied."""
        lends, self._lends = self._lends, False
        try:
            yield
        finally:
            self._lends = lends

    def hand_in(self, *, is_elastic: bool) -> None:
        """Gives the core what the caller has changed."""
        if not self._lent:
            return
        habits = self._engine.habits()
        if habits:
            habits.forget_state_edits()
        for parameter, (state, fetched) in self._lent.items():
            if fetched is not None and _is_unchanged(state, fetched):
                continue
            entry, updates, values = self._as_slots(parameter, state, strict=True)
            if not habits or is_elastic:
                raise _core.Error(
                    f"optimizer.state was changed for {entry.name}, which needs a synchronous strategy and no "
                    "--min; change a copy from state_dict(), and call load_state_dict() on every worker"
                )
            wholes = [None if value is None else _blank(entry).copy_(value.detach()) for value in values]
            habits.edit_state(entry.index, updates, [None if one is None else describe("", one) for one in wholes])

    def after_step(self) -> None:
        if not self._lent:
            return
        kept = {
            parameter: (
                weakref.ref(state) if isinstance(state, _State) else lambda: None,
                {name: weakref.ref(value) for name, value in state.items() if isinstance(value, Tensor)},
            )
            for parameter, (state, _) in self._lent.items()
        }
        for whole, _ in kept.values():
            if (state := whole()) is not None:
                state.clear()
        self._lent, state = {}, None
        for parameter, (whole, parts) in kept.items():
            tensors = {name: value for name, part in parts.items() if (value := part()) is not None}
            if tensors:
                self._fill(parameter, _State() if (state := whole()) is None else state, tensors)
            elif (state := whole()) is not None:
                self._emptied[parameter] = state
                state.refill = functools.partial(self.__getitem__, parameter)

    def _fill(self, parameter: Tensor, state: _State, kept: Mapping[str, Tensor]) -> None:
        vars(state).pop("refill", None)
        fetched = self._fetch(parameter)
        for name, value in fetched.items():
            state[name] = kept[name] if name in kept else torch.empty_like(value)
            state[name].detach().copy_(value)
        self._lent[parameter] = state, fetched

    def forget(self) -> None:
        """After a load, as in PyTorch, what the caller has kept is no longer the state."""
        self._lent = {}
        if habits := self._engine.habits():
            habits.forget_state_edits()

    def replace(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Each worker keeps its own slices of the whole state."""
        parameters = [key for group in self._optimizer.param_groups for key in group["params"] if entry_of(key)]
        plan = [self._as_slots(parameter, states.get(parameter, {}), strict=False) for parameter in parameters]
        self.forget()
        for entry, updates, values in plan:
            self._engine.set_updates(entry.index, updates)
            for slot, value in enumerate(values):
                whole = None if value is None else _blank(entry).copy_(value)
                self._engine.write_state(entry.index, slot, None if whole is None else describe("", whole))

    def _group_of(self, parameter: Tensor) -> dict[str, Any] | None:
        return next(
            (group for group in self._optimizer.param_groups if id(parameter) in map(id, group["params"])), None
        )

    def _place_of(self, parameter: Tensor) -> tuple[Entry, dict[str, Any]]:
        entry, group = entry_of(parameter), self._group_of(parameter)
        if not entry or not group:
            raise KeyError(parameter)
        return entry, group

    def _updates(self, entry: Entry) -> int:
        return self._engine.updates(entry.index)

    def _fetch(self, parameter: Tensor) -> dict[str, Tensor]:
        entry, group = self._place_of(parameter)
        updates = self._updates(entry)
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

    def _as_slots(
        self, parameter: Tensor, given: Mapping[str, Any], *, strict: bool
    ) -> tuple[Entry, int, list[Tensor | None]]:
        """Also returns the number of updates. Unless `strict`, it ignores keys that the update rule does not use."""
        entry, group = self._place_of(parameter)
        state = {name: value for name, value in given.items() if value is not None}
        updates, names = int(state.get("step", bool(state))), rule_of(self._kind, group).state_names
        if strict and (unknown := set(state) - {"step", *names}):
            raise _core.Error(
                f"optimizer.state has no room for {min(unknown)!r} of {entry.name}, since Covey runs the update; "
                "keep that in a dict of your own, or distribute a subclass of the optimizer"
            )
        wanted = [name if updates or (strict and name in state) else "" for name in names]
        for name in filter(None, wanted):
            if getattr(state.get(name), "shape", None) != parameter.shape:
                raise _core.Error(
                    f"the optimizer state has no {name} of shape {list(parameter.shape)} for {entry.name}"
                )
        return entry, updates, [state.get(name) for name in wanted]
