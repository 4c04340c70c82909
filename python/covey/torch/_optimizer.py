from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from covey import _core
from covey._metrics import Mean
from covey.torch._bound_optimizer import BoundOptimizer
from covey.torch._elastic import Snapshots
from covey.torch._entry import entry_of
from covey.torch._pipeline.passes import Passes
from covey.torch._sliced_state import FUSED, SlicedState, rule_of
from covey.torch._watched import split_of
from torch import Tensor, nn

Tracked = TypeVar("Tracked")


class Optimizer(BoundOptimizer):
    """An optimizer that has been through `distribute`. It is still an instance of its original class too."""

    committed = True
    """False if the last step will be redone."""
    late = False
    """True if the last gradient was not applied because the weights had moved on, as with backup workers."""
    exhausted = False
    """True once the privacy budget is spent. Steps then change nothing, and `Loader.epochs()` ends."""
    gradient_norm = math.nan
    """The norm of the last step's global gradient before clipping, if `clip_norm` is set."""

    _original: type[torch.optim.Optimizer]
    _passes: Passes
    _clip_norm: float
    _snapshots: Snapshots | None = None
    _stop_requested = False
    _applied = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. Combines the workers' gradients and updates every worker's weights."""
        self._opt_called = True  # What a scheduler's own wrapper of step() would set.
        if self._snapshots:
            self._snapshots.before_step()
        return self._step(closure)

    def forward_backward(self, function: Callable[..., Any], *batch: Any) -> Tensor:
        """Collective. Adds the gradient of the global batch's mean loss to `.grad`, and returns that loss.

        Each worker passes its share, as tensors in any nesting of tuples, lists and dicts, with the rows along their
        first axis. `function(*rows)` returns the mean loss of any of those rows, or that and the count of what it is a
        mean over, such as tokens. It may run several times and on any worker, so it must treat rows independently.
        """
        if self._snapshots:
            self._snapshots.before_pass()
        if self._binding.pipeline.awaits_rehearsal():
            self._prepare()
        loss = self._passes.forward_backward(function, batch, self._find_trained)
        return torch.tensor(loss, dtype=torch.float64, device="cpu")

    def forward(self, function: Callable[..., Any], *batch: Any) -> Any:
        """Collective. Returns `function(*batch)` for this worker's rows, with no gradients, or None if it has none.

        The function returns tensors that have its rows along their first axis, or are means over them. They come back
        in plain tuples, lists and dicts.
        """
        return self._passes.forward(function, batch)

    def step_split_layers(self) -> None:
        """Collective. Updates the split layers alone, from the passes since their last update.

        Called after each of a step's backward passes, it gives those layers a smaller batch than the others. That is
        the variable batch size of "one weird trick", and differs from what one process would compute.
        """
        if not isinstance(self, FusedOptimizer):
            raise _core.Error(
                f"step_split_layers() needs one of {', '.join(kind.__name__ for kind in FUSED)}, "
                f"not {self._original.__name__}"
            )
        self._prepare()
        self._binding.engine.step_split_layers()
        torch.autograd.graph.increment_version([parameter for parameter in self._parameters() if split_of(parameter)])
        self._binding.show_gradients()

    def plan(
        self,
        workers: int | None = None,
        link: str | None = None,
        delay: float | None = None,
        *,
        batch_size: int | None = None,
        strategy: str | None = None,
        compression: str | None = None,
        local_steps: int | None = None,
    ) -> _core.Plan:
        """Whether the workers pay, what would help, and how each layer is exchanged. It needs three steps.

        With `workers`, `link` or `delay`, it is the plan for that many machines like this one, on that link with that
        delay in seconds: by default as many as now, "1gbit" and 0.1 ms. The other arguments ask what would happen with
        another global batch, strategy or compression. None of them changes the job.
        """
        cluster = None
        if (workers, link, delay) != (None, None, None):
            workers = self._binding.group.size if workers is None else workers
            cluster = _core.cluster(workers, str(link or "1gbit"), 1e-4 if delay is None else delay)
        compression = None if compression is None else str(compression).removeprefix("torch.")
        return self._binding.engine.plan(_core.what_if(cluster, batch_size, strategy or "", compression, local_steps))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._binding.clear_gradients(self._parameters(), set_to_none=set_to_none)

    def set_samples(self, samples: float | Tensor) -> None:
        """The next backward pass is a mean over this many samples, such as tokens. It may be 0.

        Without it, the rows from a `Loader` count; without one, all workers count equally. A second call within one
        step waits for the other workers.
        """
        self._binding.notice_gradients()
        self._binding.engine.set_samples(float(samples))

    def set_loss(self, loss: float | Tensor) -> None:
        """Reports this worker's loss in this step. `combine="best"` needs it, and a recorded run shows the mean."""
        self._binding.engine.set_loss(loss.item() if isinstance(loss, Tensor) else loss)

    def log(self, **values: float | Tensor) -> None:
        """Adds rank 0's values, as in `log(accuracy=0.9)`, to the run's record, if the run is recorded."""
        for name, value in values.items():
            self._binding.engine.log(name, value.item() if isinstance(value, Tensor) else float(value))

    def reduce_gradients(self) -> None:
        """Makes `.grad` the global gradient. Only gradients that you assigned yourself need this."""
        self._binding.warns_of_assignment = False
        self._binding.reduce_gradients()

    def track(self, state: Tracked) -> Tracked:
        """Makes checkpoints hold the `state_dict()` of a scheduler, a gradient scaler or the like. Returns it.

        In an elastic job it also goes back when a step is redone, and is sent to workers that join.
        """
        if not (hasattr(state, "state_dict") and hasattr(state, "load_state_dict")):
            raise _core.Error(f"track() needs state_dict() and load_state_dict(), which {type(state).__name__} lacks")
        self._tracked.append(state)
        return state

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here send nothing. It only saves traffic: passes add up without it too."""
        self._binding.engine.hold_gradients(True)
        try:
            yield
        finally:
            self._binding.engine.hold_gradients(False)

    def join(self) -> None:
        """For a worker that has no batches left: takes part in the others' steps until all have called this.

        Under every strategy, all then have the same weights.
        """
        self._prepare()
        while result := self._binding.engine.stand_in():
            self._finish(result)
        self._binding.wait_for_weights()
        if not self._binding.options.is_synchronous:
            self._stop_requested = self._binding.engine.was_asked_to_stop()
            torch.autograd.graph.increment_version(self._parameters())

    @property
    def applied(self) -> bool:
        """False if all workers skipped the last update: a gradient was not finite, or there was none."""
        return self._applied and not self._binding.engine.was_skipped()

    @applied.setter
    def applied(self, value: bool) -> None:
        self._applied = value

    @property
    def epsilon(self) -> float:
        """The privacy budget spent so far in private federated training, and NaN otherwise."""
        return self._binding.engine.epsilon()

    @property
    def steps(self) -> int:
        """The number of steps taken so far, including those before a resume."""
        return self._binding.engine.steps()

    def __getstate__(self) -> dict[str, Any]:
        raise _core.Error("a distributed optimizer cannot be pickled or copied; use its state_dict()")

    def _find_trained(self) -> list[bool]:
        own = set(map(id, self._parameters()))
        return [id(entry.parameter) in own and entry.parameter.requires_grad for entry in self._binding.by_index]

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        """This works for any optimizer: every worker gets the whole gradient and runs the whole update."""
        self._prepare()
        if closure is None:
            self._binding.reduce_gradients()
            self._finish(self._binding.step())
            return None

        if not self._binding.options.is_synchronous:
            raise _core.Error(f"{self._original.__name__} with a closure needs a synchronous strategy")
        if self._snapshots:
            raise _core.Error(f"{self._original.__name__} with a closure cannot redo a step, which --min needs")

        def on_all_workers() -> Tensor:
            loss = Mean(self._binding.group)
            loss.add(closure(), self._binding.engine.pass_weight())
            self._binding.reduce_gradients()
            self._clip()
            return torch.tensor(loss.compute(), dtype=torch.float64)

        loss = self._run_original(on_all_workers)
        self._binding.notice_changes()
        self._record(self._binding.step())
        self._applied = True  # The engine may have found the gradients used up.
        return loss

    def _finish(self, result: _core.StepResult) -> None:
        self._record(result)
        if result.applied:
            self._binding.show_gradients()
            self._clip()
            self._run_original()
            self._binding.accept_weights()

    def _record(self, result: _core.StepResult) -> None:
        self.committed, self._applied, self._stop_requested = result.committed, result.applied, result.stop
        self.late, self.exhausted = result.late, result.exhausted
        self._binding.after_step(result)
        if self._snapshots:
            self._snapshots.after_step(result)

    def _clip(self) -> None:
        if self._clip_norm:
            self.gradient_norm = nn.utils.clip_grad_norm_(self._parameters(), self._clip_norm).item()

    def _run_original(self, *closure: Callable[[], Any]) -> Any:
        step: Any = self._original.step
        # Its outermost wrapper runs the step hooks, which ours has done.
        return (step.__wrapped__ if getattr(step, "hooked", False) else step)(self, *closure)


Optimizer.step = torch.optim.Optimizer.profile_hook_step(Optimizer.step)  # type: ignore[method-assign]
vars(Optimizer.step).update(hooked=True, _wrapped_by_lr_sched=True)


class FusedOptimizer(Optimizer):
    """The state is sharded as in ZeRO-1: each slice's owner keeps its state and runs its update, in C++."""

    _state: SlicedState

    @property  # type: ignore[override]
    def state(self) -> SlicedState:
        """The state is fetched from its owners. One worker may read it alone, but all must make the same changes."""
        return self._state

    @state.setter
    def state(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        if states is not self._state:
            self._state.clear()
            self._state.update(states)

    def __setstate__(self, state: dict[str, Any]) -> None:
        with self._state.copies():
            super().__setstate__({key: value for key, value in state.items() if key != "state"})
        self.state = state.get("state", self._state)

    def state_dict(self) -> dict[str, Any]:
        with self._state.copies():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        try:
            super().load_state_dict({**state_dict, "state": {}})  # It would round the state to the parameters' type.
        finally:
            self._state.forget()
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        saved = state_dict["state"]
        self._replace_state({p: saved[n] for n, p in zip(numbers, self._parameters(), strict=True) if n in saved})

    def _replace_state(self, states: dict[Tensor, Any]) -> None:
        self._binding.group.barrier()  # Another worker may still be reading this one's slices.
        self.state.replace(states)
        self._binding.group.barrier()

    def _prepare(self) -> None:
        super()._prepare()
        rules = [_core.rule("none", {})] * len(self._binding.by_index)
        for group in self.param_groups:
            rule = rule_of(FUSED[self._original], group)
            for entry in filter(None, map(entry_of, group["params"])):
                rules[entry.index] = rule
        self._binding.engine.set_rules(rules)
        self._state.hand_in(is_elastic=self._binding.recovery is not None)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._prepare()
        self._finish(self._binding.step())
        return loss

    def _finish(self, result: _core.StepResult) -> None:
        self._record(result)
        self._state.after_step()
        self.gradient_norm = result.gradient_norm

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._state.forget()
