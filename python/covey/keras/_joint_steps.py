"""Keras's steps, run by all workers together, each on its share of the batch."""

from __future__ import annotations

import contextlib
import enum
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
from keras import ops

from covey import _core
from covey._group import Group
from covey.keras import _batch_norm, _draws, _losses, _metrics, _probe
from covey.keras._bridge import is_keras_own, to_numpy, without_gradients
from covey.keras._gradients import Gradients
from covey.keras._rows import count_rows, has_rows, take_rows
from covey.keras._share import Share, join_rows
from covey.keras._steps import Choices, Pass, Steps


class _State(enum.IntEnum):
    """What a worker tells the others before each step."""

    HAS_BATCH = 0
    FINISHED = 1
    STOPPED = 2
    HAD_NO_BATCH = 3


class JointSteps(Steps):
    def __init__(self, model: Any, group: Group, choices: Choices, *, training: bool) -> None:
        super().__init__(model, group, training=training)
        self.choices = choices
        self.share = Share(group)
        self.gradients = Gradients(model, self.share)
        self._verdict: _probe.Verdict | None = None

    def make_function(self, make: Callable[..., None]) -> None:
        super().make_function(make)
        self.prepare_again()

    def prepare_again(self) -> None:
        self._verdict = None

    @property
    def _has_peers(self) -> bool:
        """An elastic job's graph is traced once, however many workers there are later."""
        return self.group.size > 1 or self.group._core.is_elastic

    def _run_batch(self, current: Pass, batch: Any) -> bool:
        rows = self._own_rows(current, batch)
        current.spare = take_rows(batch, rows or [0])
        if not self._call_roll(current, _State.HAS_BATCH, len(rows)):
            return False
        if self._verdict is None:
            self._prepare(batch)
        self._run_spare(current)
        return True

    def finish(self, current: Pass) -> None:
        """Does this worker's part of the others' steps until all are at the end of their data."""
        self._reads_one_stream(current, None)
        state = self._state_at_end(current)
        while self._call_roll(current, state, 0):
            self._run_spare(current)

    def _state_at_end(self, current: Pass) -> _State:
        is_stopped = self.model.stop_training if self.training else self.model.stop_evaluating
        return _State.STOPPED if is_stopped else _State.FINISHED if current.batches else _State.HAD_NO_BATCH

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

    def _prepare(self, batch: Any) -> None:
        """Runs with the first batch after each `compile()`, and after each change of an elastic job's workers."""
        verdict = _probe.Verdict()
        if self._has_peers:
            self._draws = self._draws or _draws.OwnDraws(self.group.rank)
            if self.choices.exact and _probe.has_own_code(self.model, self._name):
                try:
                    with self._draws.in_step(), contextlib.nullcontext() if self.training else without_gradients():
                        verdict = _probe.probe(
                            self.model, self._own_step, lambda r: take_rows(batch, r), count_rows(batch)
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
        self.gradients.is_finite, self.gradients.result = True, None
        with contextlib.ExitStack() as undo:
            if not self.share.rows and not self.choices.sync_batch_norm:
                for layer in _batch_norm.layers_of(self.model):
                    for weight in layer.non_trainable_weights:
                        undo.callback(weight.assign, to_numpy(weight))
            logs = current.logs = self._function([current.spare])
        if self.is_custom or not is_keras_own(type(self.model).compute_metrics):
            logs = self._combine(logs) if isinstance(logs, dict) and self.group.size > 1 else logs
        current.logs = logs

    def _step(self, data: Any) -> Any:
        assert self._verdict
        exchanges, has_peers = self.gradients.exchanges, self._has_peers
        with contextlib.ExitStack() as stack:
            if self.training and self.is_custom:
                stack.enter_context(self.gradients.in_custom_step(average_at_once=not self._verdict.is_per_example))
            elif self.training:
                stack.enter_context(self.gradients.in_own_step())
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
            if not (_metrics.is_number(value) or has_rows(value)):
                return value
            name, own = _probe.name_of_result(key), to_numpy(value)
            parts = self.share.gather(own)
            present = [(part, rows) for part, rows in zip(parts, self.share.rows_of_all, strict=True) if rows]
            is_per_row = all(part.shape[:1] == (rows,) for part, rows in present)
            if is_per_row and len({part.tobytes() for part, _ in present}) > 1:
                return ops.convert_to_tensor(join_rows(name, parts))
            return ops.convert_to_tensor(np.asarray(self.share.combine(name, parts)).astype(own.dtype))

        return {key: combine(key, value) for key, value in logs.items()}
