from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from covey import _core, _streams
from covey._averager import Averager
from covey._group import Group
from covey.keras import _batch_norm, _replicas
from covey.keras._bridge import call_numpy, to_numpy

# All workers would write the same files.
_CHIEF_ONLY = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.CSVLogger,
    keras.callbacks.TensorBoard,
)


@dataclass
class _Pass:
    """One epoch of training, or one evaluation."""

    training: bool
    same_stream: bool | None
    rows: int = 0
    rows_so_far: int = 0


class Trainer:
    """Wraps the methods of one model. Keras's own loop and optimizer run on every worker."""

    def __init__(
        self, model: Any, group: Group, strategy: str, sync_batch_norm: bool, same_stream: bool | None
    ) -> None:
        self.model, self.group, self.sync_batch_norm, self.same_stream = model, group, sync_batch_norm, same_stream
        self.strategy = strategy
        self.current: _Pass | None = None
        self.averager: Averager | None = None
        self.optimizer: Any = None
        self.apply_alone: Callable[..., None] | None = None
        self.applies = 0
        self.passes = 0

    def take_over(self) -> None:
        model = self.model
        _wrap(model, "fit", self.run_loop)
        _wrap(model, "evaluate", self.run_loop)
        _wrap(model, "train_step", self.train_step)
        _wrap(model, "test_step", lambda step, data: step(self.own_share(data, training=False)))
        _wrap(model, "_compute_loss", _loss_of_any_share)
        _wrap(model, "_get_metrics_result_or_logs", self.end_pass)
        if hasattr(model, "_maybe_symbolic_build"):  # On TensorFlow, Keras builds a model only in its first step.
            _wrap(model, "_maybe_symbolic_build", lambda _, **data: model.built or model._symbolic_build(**data))
        model.train_function = model.test_function = None
        if model.built:
            _replicas.take_rank_zeros(self.group, model.weights)

    def run_loop(self, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(loop).bind(*arguments, **keywords)
        given = call.arguments
        fitting = loop.__name__ == "fit"
        self.refuse_the_unsupported()
        # fit() hands its own list on to evaluate().
        if not isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
            callbacks = keras.tree.flatten(given.get("callbacks") or [])
            if self.group.rank > 0:
                callbacks = [callback for callback in callbacks if not isinstance(callback, _CHIEF_ONLY)]
                given["verbose"] = 0
            given["callbacks"] = [*callbacks, _Events(self)]
        elif not any(isinstance(callback, _Events) for callback in given["callbacks"].callbacks):
            raise _core.Error("give the callbacks as a list, not as a CallbackList")
        inputs = keras.tree.flatten(given.get("x"))
        if fitting and given.get("shuffle", True) and all(hasattr(array, "shape") for array in inputs):
            starts = [to_numpy(array[:64]) if keras.ops.is_tensor(array) else array[:64] for array in inputs]
            if _streams.same_on_all(self.group, starts):
                _replicas.shuffle_as_rank_zero(self.group)
        outer = self.current  # A callback may evaluate in the middle of an epoch.
        try:
            return loop(*call.args, **call.kwargs)
        finally:
            self.current = outer
            if fitting:
                self.averager = None

    def refuse_the_unsupported(self) -> None:
        if self.model.jit_compile:
            raise _core.Error("Covey's exchanges cannot be compiled; use compile(jit_compile=False)")
        for loss in keras.tree.flatten(self.model.loss):
            if getattr(loss, "reduction", "mean") not in ("sum_over_batch_size", "mean"):
                raise _core.Error(f"the loss has reduction={loss.reduction!r}; Covey needs a mean over the batch")

    def begin_training(self) -> None:
        model = self.model
        if self.optimizer is not model.optimizer:
            self.optimizer, self.apply_alone = model.optimizer, model.optimizer.apply
            _wrap(model.optimizer, "apply", self.apply)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        steps = int(to_numpy(model.optimizer.iterations))
        self.averager = Averager(self.group, model.trainable_weights, self.strategy, steps)
        for layer in model._flatten_layers() if self.sync_batch_norm and self.group.size > 1 else []:
            if isinstance(layer, keras.layers.BatchNormalization):
                _batch_norm.synchronise(layer, self.group, lambda: self.current.rows if self.current else 1)
        _replicas.take_rank_zeros(self.group, [*model.weights, *model.optimizer.variables])
        model._initial_epoch = self.group.broadcast(model._initial_epoch or 0)  # From BackupAndRestore.

    def begin_pass(self, *, training: bool) -> None:
        self.current = _Pass(training, self.same_stream)
        self.passes += 1
        if self.averager is None:
            _replicas.take_rank_zeros(self.group, self.model.weights)
        elif training:
            self.mend_drift()

    def mend_drift(self) -> None:
        """After a callback that only rank 0 has, or where unlike processors round the update differently."""
        differing = _replicas.take_rank_zeros(self.group, [*self.model.weights, *self.optimizer.variables])
        if differing and self.group.rank == 0:
            _core.log(f"{len(differing)} variables, such as {differing[0].path}, differed; all take rank 0's")

    def own_share(self, data: Any, *, training: bool) -> Any:
        def choose_rows(*arrays: Any) -> list[Any]:
            total, current = len(arrays[0]), self.current
            if current is None and training:
                raise _core.Error("a distributed model trains through fit(), not train_on_batch()")
            rows: Sequence[int] = range(total)
            if current and self.reads_one_stream(current, arrays):
                share = _core.sampler(self.group._core, total, max(total, 1), False, 0, False, [], False, []).at(0, 0)
                rows = share.indices if share else []
            if current:
                current.rows = len(rows)
                current.rows_so_far += len(rows)
            return [rows[0], rows[-1] + 1] if rows else [0, 0]

        tensors = [leaf for leaf in keras.tree.flatten(data) if leaf is not None]
        first, end = call_numpy(choose_rows, tensors, [np.int64(0), np.int64(0)])
        return keras.tree.map_structure(lambda leaf: leaf if leaf is None else leaf[first:end], data)

    def reads_one_stream(self, current: _Pass, first_batch: Sequence[Any]) -> bool:
        if current.same_stream is None:
            current.same_stream = _streams.is_one_stream(self.group, first_batch, say_so=self.passes == 1)
        return current.same_stream

    def train_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        before = self.applies
        logs = step(self.own_share(data, training=True))
        if self.applies == before and self.model.trainable_weights:
            raise _core.Error("train_step() must update through model.optimizer; Covey does not see other optimizers")
        return logs

    def apply(self, apply: Callable[..., None], gradients: Sequence[Any], variables: Any = None) -> None:
        self.applies += 1
        variables = self.optimizer._trainable_variables if variables is None else variables
        places = {id(weight): index for index, weight in enumerate(self.model.trainable_weights)}
        pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
        if any(id(variable) not in places for _, variable in pairs):
            raise _core.Error("the optimizer was given a variable that is not among model.trainable_weights")
        present = [places[id(variable)] for _, variable in pairs]
        used = [variable for _, variable in pairs]

        def average(*arrays: Any) -> list[Any]:
            if self.averager is None or self.current is None:
                raise _core.Error("the optimizer of a distributed model works only inside fit()")
            own = dict(zip(present, arrays, strict=True))
            result, means = self.averager.average([own.get(index) for index in places.values()], self.current.rows)
            if sum(mean is not None for mean in means) > len(present):
                raise _core.Error("another worker has a gradient where this one has None; use the same layers on all")
            self.model.stop_training = self.model.stop_training or result.stop
            return [self.should_apply(result), *(own[i] if means[i] is None else means[i] for i in present)]

        applied, *means = call_numpy(average, [gradient for gradient, _ in pairs], [np.bool_(), *used])
        keras.ops.cond(applied, lambda: apply(means, used), lambda: None)

    def should_apply(self, result: _core.StepResult) -> bool:
        # A loss scaler skips by itself, and must see the overflow.
        return result.applied or (
            result.samples > 0 and isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer)
        )

    def end_pass(self, results: Callable[[Any], Any], logs: Any) -> Any:
        current, self.current = self.current, None
        if current is not None:
            self.reads_one_stream(current, [])
            if current.training:
                self.stand_in()
                _replicas.average(self.group, self.model.non_trainable_weights, current.rows_so_far)
            _replicas.add_up(self.group, self.model.metrics_variables)
        return results(logs or self.model.get_metrics_result())

    def stand_in(self) -> None:
        """Until every worker is at the end of its epoch."""
        assert self.averager
        assert self.apply_alone
        if self.model.stop_training:
            self.averager.engine.request_stop()
        while outcome := self.averager.stand_in():
            result, means = outcome
            weights = self.model.trainable_weights
            pairs = [(mean, weight) for mean, weight in zip(means, weights, strict=True) if mean is not None]
            if self.should_apply(result):
                gradients = [keras.ops.convert_to_tensor(mean, weight.dtype) for mean, weight in pairs]
                self.apply_alone(gradients, [weight for _, weight in pairs])


def _loss_of_any_share(compute: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Keras leaves the loss of a batch that it knows to be empty unreduced."""
    outputs = keras.tree.flatten(inspect.signature(compute).bind(*arguments, **keywords).arguments.get("y_pred"))
    if keras.ops.is_tensor(outputs[0]) and tuple(outputs[0].shape[:1]) == (0,):
        return sum(keras.ops.sum(output) for output in outputs)
    return compute(*arguments, **keywords)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    object.__setattr__(owner, name, wrapped)


class _Events(keras.callbacks.Callback):  # type: ignore[misc]
    """Comes last among the callbacks, so it sees what the others did."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    def on_train_begin(self, logs: Any = None) -> None:
        self.trainer.begin_training()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.trainer.begin_pass(training=True)

    def on_test_begin(self, logs: Any = None) -> None:
        self.trainer.begin_pass(training=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = self.trainer.group.all_reduce(bool(self.model.stop_training), "max")
        for name, value in (logs or {}).items():
            if self.trainer.averager and isinstance(value, int | float):
                self.trainer.averager.engine.log(name, value)

    def on_train_end(self, logs: Any = None) -> None:
        self.trainer.mend_drift()
