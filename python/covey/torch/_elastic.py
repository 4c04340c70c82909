"""What an elastic job needs of Python: a snapshot of the state that the core does not hold, and a way back to it."""

import weakref
from typing import Any, NamedTuple

import torch
from covey import _core
from covey.torch import _codec
from covey.torch._bound_optimizer import BoundOptimizer
from torch import nn


class Place(NamedTuple):
    """Where a batch begins."""

    loader: str  # This name is the same on all workers, and tells the training loader from others.
    seed: int
    epoch: int
    offset: int


class Snapshots:
    def __init__(self, optimizer: BoundOptimizer, model: nn.Module, recovery: _core.Recovery, *, fused: bool) -> None:
        self._optimizer, self._model = weakref.proxy(optimizer), model
        self._recovery, self._fused = recovery, fused
        self._taken: dict[object, bytes] = {}  # Each loader's snapshot from before this step's first batch.
        self._due: dict[str, Any] | None = None  # The snapshot to restore before the next batch.
        self._restorable: dict[int, bytes] = {}  # A pipeline may go back several steps, whose snapshots these are.
        self._trains_from: object = None  # The loader from which a pipeline takes its batches.
        self._has_outlived_its_loop = False  # This step's first batch came from a loop that has ended.
        self._steps = 0  # The steps that the loop has taken.
        self.changes = 0  # This grows whenever the set of workers changes.

    def place_for(self, own: Place) -> Place | None:
        """Returns where the loader must seek to before its next batch, if anywhere. A new worker joins here."""
        if self._recovery.must_recover():
            self._taken = {own.loader: self._describe(own)}  # It is used if no worker that has trained is left.
            self.recover()
            self._taken = {}
        return self.due_for(own.loader)

    def due_for(self, loader: str) -> Place | None:
        place = self._due and self._due["place"]
        return Place(*place) if place and place[0] == loader else None

    def before_batch(self, loader: object, place: Place) -> None:
        if self._due is None and torch.is_grad_enabled() and not self._optimizer._binding.has_had_pass:
            self._taken[loader] = self._describe(place)

    def keep_first_batch(self) -> None:
        """For a loop that fetches all of a step's batches before it runs a pass. The step begins at the first."""
        self._optimizer._binding.has_had_pass = True

    def after_loop(self, loader: object) -> None:
        """A loop with no backward pass, such as an evaluation, is no part of the step."""
        if not self._optimizer._binding.has_had_pass:
            self._taken.pop(loader, None)
        self._has_outlived_its_loop |= loader in self._taken
        if loader is self._trains_from:
            self._restorable, self._trains_from = {}, None

    def before_pass(self) -> None:
        """A loop that was left early cannot be redone, so the next one begins by securing its steps."""
        if self._recovery.restorable_steps() and not self._restorable:
            self._recovery.secure()

    def secure(self, loader: object) -> bool:
        """Ends a pipeline's epoch, so that no later loss undoes any of it. Returns False if that has failed."""
        if loader is self._trains_from:
            self._recovery.secure()
        return not (loader is self._trains_from and self._recovery.must_recover())

    def before_step(self) -> None:
        if self._due and self._due["place"] and not self._recovery.is_current():
            raise _core.Error(f"the job trains on {self._due['place'][0]}, and this worker has no such Loader")
        if len(self._taken) > 1:
            raise _core.Error("with --min a step's batches must come from one Loader; join the data sets into one")
        self.resume()
        if not self._recovery.must_recover():  # A checkpoint may have been loaded since the last step.
            self._steps = self._optimizer.steps
        self._taken = self._taken or {"": self._describe(None)}
        if self._optimizer._binding.pipeline.stages() and not self._recovery.must_recover():
            [(self._trains_from, snapshot)] = self._taken.items()
            self._restorable[self._optimizer.steps] = snapshot

    def after_step(self, result: _core.StepResult) -> None:
        if not result.committed:
            self.recover()
        self._steps = self._optimizer.steps
        if result.committed and (self._has_outlived_its_loop or "" in self._taken):
            self._recovery.secure()  # A pipeline must not go back to a step that no loop would come to again.
        self._taken, self._has_outlived_its_loop = {}, False
        if self._recovery.must_recover():
            return
        kept = self._recovery.restorable_steps()
        self._restorable = {steps: snapshot for steps, snapshot in self._restorable.items() if steps in kept}

    def recover(self) -> None:
        self._optimizer._prepare()
        snapshot, whole = _core.recover(self._recovery, self._describe_for_others)
        self._due = _codec.from_bytes(snapshot)
        self._restorable, self._steps = {}, self._optimizer.steps
        self.changes += 1
        self._optimizer._binding.follow_plan()
        self._optimizer._binding.forget_gradients()
        if not self._due["place"]:  # The caller deals the next batch itself, by its rank.
            self._recovery.take_part()
        if whole:
            state = _codec.from_bytes(whole)
            self._model.load_state_dict(state["model"], strict=False)
            if state["optimizer"]:
                self._optimizer.load_state_dict(state["optimizer"])

    def roll_back(self) -> None:
        """Undoes what the caller has changed since the snapshot, as by stepping a scheduler."""
        if self._due is None:
            return
        optimizer = self._optimizer
        state = _codec.from_bytes(_codec.to_bytes(self._due))  # Loading may keep the very tensors.
        if len(state["tracked"]) != len(optimizer._tracked):
            raise _core.Error(
                f"other workers have called track() {len(state['tracked'])} times and this one "
                f"{len(optimizer._tracked)} times; "
                "call track() before the first batch"
            )
        optimizer._restore(state)

    def resume(self) -> None:
        if self._due is not None:
            self.roll_back()
            self._due, self._taken = None, {}
            self.changes += 1
            self._recovery.take_part()

    def _describe(self, place: Place | None) -> bytes:
        return _codec.to_bytes({"place": place and list(place), **self._optimizer._changing_state()})

    def _describe_for_others(self, for_newcomer: bool) -> tuple[bytes, bytes]:
        snapshot = _codec.to_bytes(self._due) if self._due else [*self._taken.values()][-1]
        if (steps := self._optimizer.steps) < self._steps:
            if steps not in self._restorable:
                raise _core.Error(
                    f"the pipeline has lost a stage, and cannot go back to step {steps}, since its loop has ended; "
                    "resume from the last checkpoint"
                )
            snapshot = self._restorable[steps]
        if not for_newcomer:
            return snapshot, b""
        extra = {name: value for name, value in self._model.state_dict().items() if name.endswith("_extra_state")}
        return snapshot, _codec.to_bytes(
            {"model": extra, "optimizer": None if self._fused else self._optimizer.state_dict()}
        )
