"""Keras's steps, run by all workers together, each on its share of the batch."""

from __future__ import annotations

import contextlib
import enum
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from covey import _core, _streams
from covey._group import Group
from covey.keras import _batch_norm, _draws, _losses, _metrics, _probe
from covey.keras._bridge import ON_TENSORFLOW, is_keras_own, to_numpy
from covey.keras._gradients import Gradients
from covey.keras._share import Share, join_rows


@dataclass(frozen=True)
class Choices:
    sync_batch_norm: bool
    same_stream: bool | None
    exact: bool


class _State(enum.IntEnum):
    """What a worker tells the others before each step."""

    HAS_BATCH = 0
    FINISHED = 1
    STOPPED = 2
    HAD_NO_BATCH = 3


@dataclass
class Pass:
    """One epoch of training, or one evaluation."""

    steps: Steps
    same_stream: bool | None
    is_first: bool
    batches: int = 0
    rows: int = 0
    is_over: bool = False
    spare: Any = None
    """The latest share, which a worker runs again while others have batches left."""
    logs: Any = None


class Steps:
    """The training steps of a model, or its test steps."""

    def __init__(self, model: Any, group: Group, choices: Choices, *, training: bool) -> None:
        self.model, self.group, self.choices, self.training = model, group, choices, training
        self.share = Share(group)
        self.gradients = Gradients(model, self.share)
        self._name = "train_step" if training else "test_step"
        self._is_custom = not is_keras_own(getattr(type(model), self._name))
        self._own_step = getattr(model, self._name)
        self._draws: _draws.OwnDraws | None = None
        self._verdict: _probe.Verdict | None = None
        self._function: Callable[[Any], Any] | None = None

    def make_function(self, make: Callable[..., None]) -> None:
        """`make` is the model's `make_train_function` or `make_test_function`."""
        object.__setattr__(self.model, self._name, self._step)
        try:
            make(force=True)
        finally:
            object.__setattr__(self.model, self._name, self._own_step)
        self._function = self.model.train_function if self.training else self.model.test_function
        self._verdict = None

    def run(self, current: Pass, batches: Iterable[Any]) -> Any:
        """Takes the place of Keras's function. It runs one batch at a time, whatever `steps_per_execution` is."""
        before = current.batches
        for batch in itertools.islice(batches, self.model.steps_per_execution):
            current.batches += 1
            rows = self._own_rows(current, batch)
            current.spare = _take(batch, rows or [0])
            if not self._call_roll(current, _State.HAS_BATCH, len(rows)):
                self._ask_to_stop()
                return current.logs or {}
            if self._verdict is None:
                self._prepare(batch)
            self._run_spare(current)
        if current.batches == before:
            raise StopIteration  # As Keras's own function ends an epoch on TensorFlow.
        return current.logs

    def finish(self, current: Pass) -> None:
        """Does this worker's part of the others' steps until all are at the end of their data."""
        self._reads_one_stream(current, None)
        is_stopped = self.model.stop_training if self.training else self.model.stop_evaluating
        state = _State.STOPPED if is_stopped else _State.FINISHED if current.batches else _State.HAD_NO_BATCH
        while self._call_roll(current, state, 0):
            self._run_spare(current)

    def _ask_to_stop(self) -> None:
        setattr(self.model, "stop_training" if self.training else "stop_evaluating", True)

    def _call_roll(self, current: Pass, state: _State, rows: int) -> bool:
        """Tells the other workers this one's state, and returns whether there is another step."""
        if not current.is_over:
            states, self.share.rows_of_all = self.group.all_gather(np.array([state, rows], np.int64)).T
            current.is_over = _State.STOPPED in states or _State.HAS_BATCH not in states
            if not current.is_over and _State.HAD_NO_BATCH in states:
                raise _core.Error(f"rank {list(states).index(_State.HAD_NO_BATCH)} has no batch; give every worker one")
            if not current.is_over and not self.share.rows_of_all.any():
                raise _core.Error("a batch has no rows")
        return not current.is_over

    def _own_rows(self, current: Pass, batch: Any) -> Sequence[int]:
        total = _count_rows(batch)
        if not self._reads_one_stream(current, batch):
            return range(total)
        share = _core.sampler(self.group._core, total, max(total, 1), False, 0, False, [], False, []).at(0, 0)
        return share.indices if share else []

    def _reads_one_stream(self, current: Pass, first_batch: Any) -> bool:
        if current.same_stream is None:
            arrays = [to_numpy(leaf) for leaf in keras.tree.flatten(first_batch) if _has_rows(leaf)]
            current.same_stream = _streams.is_one_stream(self.group, arrays, say_so=current.is_first)
        if current.same_stream and current.batches == 1 and self.group.size > 1:
            _refuse_fixed_batches(self.model)
        return current.same_stream

    def _prepare(self, batch: Any) -> None:
        """Runs once for each `compile()`, with the first batch."""
        verdict = _probe.Verdict()
        if self.group.size > 1:
            self._draws = self._draws or _draws.OwnDraws(self.group.rank)
            if self.choices.exact and _probe.has_own_code(self.model, self._name):
                try:
                    with self._draws.in_step(), _without_gradients(unless=self.training):
                        verdict = _probe.probe(
                            self.model, self._own_step, lambda r: _take(batch, r), _count_rows(batch)
                        )
                except _probe.Inconclusive as error:
                    self.share.say_once(
                        f"Covey takes the values in {self._name}() to be means over the batch's rows, and could not "
                        f"check that on a few rows ({error})"
                    )
                text = np.frombuffer(json.dumps(asdict(verdict)).encode(), np.uint8)
                verdict = _probe.Verdict(**json.loads(self.share.gather(text)[self.share.first_with_rows].tobytes()))
            if verdict.refusal:
                raise _core.Error(verdict.refusal)
            _draws.separate_layers(self.group, self.model)
        self._verdict, self.share.rules = verdict, verdict.rules

    def _run_spare(self, current: Pass) -> None:
        assert self._function
        current.rows += self.share.rows
        self.gradients.is_finite = True
        with contextlib.ExitStack() as undo:
            if not self.share.rows and not self.choices.sync_batch_norm:
                for layer in _batch_norm.layers_of(self.model):
                    for weight in layer.non_trainable_weights:
                        undo.callback(weight.assign, to_numpy(weight))
            logs = self._function([current.spare])
        if self._is_custom or not is_keras_own(type(self.model).compute_metrics):
            logs = self._combine(logs) if isinstance(logs, dict) and self.group.size > 1 else logs
        current.logs = logs

    def _step(self, data: Any) -> Any:
        """What Keras traces or calls."""
        assert self._verdict
        exchanges, has_peers = self.gradients.exchanges, self.group.size > 1
        with contextlib.ExitStack() as stack:
            if self.training:
                at_once = self._is_custom and not self._verdict.is_per_example
                stack.enter_context(self.gradients.in_step(average_at_once=at_once))
            if self._draws:
                stack.enter_context(self._draws.in_step())
            if has_peers:
                stack.enter_context(_metrics.over_workers(self.model, self.share, exact=self.choices.exact))
                stack.enter_context(_losses.over_workers(self.model, self.share, exact=self.choices.exact))
            for layer in _batch_norm.layers_of(self.model) if has_peers and self.choices.sync_batch_norm else []:
                stack.enter_context(_batch_norm.synchronised(layer, self.share))
            logs = self._own_step(data)
        if self.training and self.gradients.exchanges == exchanges and self.model.trainable_weights:
            raise _core.Error(
                "Covey saw no gradients in train_step(); compute them with tf.GradientTape.gradient(), backward() or "
                "torch.autograd.grad(), or update through model.optimizer"
            )
        return logs

    def _combine(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Combines what a custom step returns. The metrics' results are already the same on all workers."""

        def combine(key: str, value: Any) -> Any:
            if not (_metrics.is_number(value) or _has_rows(value)):
                return value
            name, own = _probe.name_of_result(key), to_numpy(value)
            parts = self.share.gather(own)
            present = [(part, rows) for part, rows in zip(parts, self.share.rows_of_all, strict=True) if rows]
            is_per_row = all(part.shape[:1] == (rows,) for part, rows in present)
            if is_per_row and len({part.tobytes() for part, _ in present}) > 1:
                return ops.convert_to_tensor(join_rows(name, parts))
            return ops.convert_to_tensor(np.asarray(self.share.combine(name, parts)).astype(own.dtype))

        return {key: combine(key, value) for key, value in logs.items()}


def _without_gradients(*, unless: bool) -> contextlib.AbstractContextManager[Any]:
    """On PyTorch, Keras runs its test steps without gradients."""
    if ON_TENSORFLOW or unless:
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def _has_rows(leaf: Any) -> bool:
    return (ops.is_tensor(leaf) or isinstance(leaf, np.ndarray)) and len(getattr(leaf, "shape", ())) > 0


def _count_rows(batch: Any) -> int:
    return int(next(leaf for leaf in keras.tree.flatten(batch) if _has_rows(leaf)).shape[0])


def _take(batch: Any, rows: Sequence[int]) -> Any:
    """`rows` must be consecutive, or few."""
    total = _count_rows(batch)

    def take(leaf: Any) -> Any:
        if not _has_rows(leaf) or leaf.shape[0] != total:
            return leaf
        if list(rows) == list(range(rows[0], rows[-1] + 1)):
            return leaf[rows[0] : rows[-1] + 1]
        return ops.concatenate([leaf[row : row + 1] for row in rows])

    return keras.tree.map_structure(take, batch)


def _refuse_fixed_batches(model: Any) -> None:
    cure = "give each worker its own rows, in batches of that size, with distribute(model, same_stream=False)"
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise _core.Error(
                f"layer {layer.name!r} has stateful=True, so it keeps a state for a fixed number of rows and its "
                f"batches cannot be shared out; {cure}"
            )
