from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from covey import _core, _job, _streams
from covey._group import Group
from covey.keras import _fused, _replicas, _shuffle
from covey.keras._bridge import to_numpy, wrap
from covey.keras._callbacks import CHIEF_ONLY, WhileChief
from covey.keras._elastic import Elastic, FirstEvents
from covey.keras._joint_steps import JointSteps
from covey.keras._rows import arrays_of
from covey.keras._steps import Choices, Pass, Steps

_NEEDS_ONE_STREAM = "with --min any worker may get any sample; give all the same data, and seed its shuffling"


class Trainer(abc.ABC):
    """Wraps the methods of one model. Keras's own loop runs on every worker."""

    training: Steps

    def __init__(self, model: Any, group: Group, options: _core.TrainingOptions, choices: Choices) -> None:
        self.model, self.group, self.options, self.choices = model, group, options, choices
        self.testing = JointSteps(model, group, choices, training=False)
        self.elastic: Elastic | None = None
        self.current: Pass | None = None
        self.same_stream = choices.same_stream
        """What the next epoch of training takes for granted."""
        self._optimizer: Any = None
        self._passes = 0
        self._evaluates_alone = False

    @abc.abstractmethod
    def engine(self) -> _core.Engine:
        """Collective, if this is the first call of a `fit`."""

    @abc.abstractmethod
    def apply(self, apply: Callable[..., None], gradients: Any, variables: Any = None) -> None:
        """Replaces the optimizer's `apply`."""

    @abc.abstractmethod
    def end_epoch(self, epoch: Pass, logs: Any) -> Any:
        """Gets this worker's logs, and returns those that the callbacks shall see."""

    @abc.abstractmethod
    def end_training(self) -> None: ...

    @abc.abstractmethod
    def leave_fit(self) -> None:
        """Runs after `fit` has returned or failed."""

    @abc.abstractmethod
    def mend_drift(self) -> None: ...

    def may_talk(self) -> bool:
        """Whether the workers are all at this point of their programs, and so can make collective calls."""
        return True

    @contextlib.contextmanager
    def unless_a_worker_is_lost(self) -> Iterator[None]:
        """An elastic job regroups only in a step. Until then, each survivor goes on with what it has."""
        try:
            yield
        except Exception:  # TensorFlow wraps the errors of a graph in its own.
            if not self.elastic or self.group._core.is_usable:
                raise

    def become_elastic(self, for_newcomers: Callable[[], list[Any]]) -> None:
        if self.same_stream is False:
            raise _core.Error(_NEEDS_ONE_STREAM)
        self.elastic = Elastic(self.model, self.group, for_newcomers)
        self.same_stream = self.same_stream or _job.is_newcomer() or None

    def require_one_stream(self, current: Pass, batch: Any) -> None:
        """Only an elastic job's first workers can compare their data, at their first batch."""
        if current.same_stream is None:
            current.same_stream = self.same_stream = True
            if not _streams.same_on_all(self.group, arrays_of(batch)):
                raise _core.Error(f"the workers' first batches differ, and {_NEEDS_ONE_STREAM}")

    def take_over(self) -> None:
        model = self.model
        wrap(model, "fit", self._fit)
        wrap(model, "evaluate", self._evaluate)
        wrap(model, "test_on_batch", self._run_alone)
        wrap(model, "make_train_function", functools.partial(self._make_function, self.training, "train_function"))
        wrap(model, "make_test_function", functools.partial(self._make_function, self.testing, "test_function"))
        wrap(model, "_get_metrics_result_or_logs", self._end_pass)
        if hasattr(model, "_maybe_symbolic_build"):
            wrap(model, "_maybe_symbolic_build", self._build)
        model.train_function = model.test_function = None
        if model.built:
            _replicas.take_from(self.group, model.weights)

    def _build(self, _: Callable[..., None], **data: Any) -> None:
        """On TensorFlow, Keras builds a model only in its first step. One with no `call` has only its parts."""
        parts_are_built = all(layer.built for layer in self.model.layers)
        if not self.model.built and not (type(self.model).call is keras.Model.call and parts_are_built):
            self.model._symbolic_build(**data)

    def _make_function(self, steps: Steps, name: str, make: Callable[..., None], force: bool = False) -> None:
        if getattr(self.model, name) is not None and not force:
            return
        make(force=True)
        alone = getattr(self.model, name)
        steps.make_function(make)

        def function(batches: Iterable[Any]) -> Any:
            if self.current and self.current.steps is steps:
                return steps.run(self.current, batches)
            if steps.training:
                raise _core.Error("a distributed model trains through fit(), not train_on_batch()")
            return alone(batches)

        setattr(self.model, name, function)

    def _run_alone(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        outer = self.current, self._evaluates_alone
        self.current, self._evaluates_alone = None, True
        try:
            return method(*arguments, **keywords)
        finally:
            self.current, self._evaluates_alone = outer

    def _fit(self, fit: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given = self._with_events(fit, arguments, keywords, self.elastic)
        inputs = keras.tree.flatten(given.get("x"))
        if given.get("shuffle", True) and all(hasattr(array, "shape") for array in inputs):
            starts = [to_numpy(array[:64]) if keras.ops.is_tensor(array) else array[:64] for array in inputs]
            if self.elastic and given.get("steps_per_epoch") is None:
                _shuffle.shuffle_by_epoch(given, self.elastic.seed_of_epoch)
            elif self.may_talk():
                with self.unless_a_worker_is_lost():
                    if _streams.same_on_all(self.group, starts):
                        _replicas.shuffle_as_rank_zero(self.group)
        try:
            return fit(**given)
        finally:
            self.current = None
            self.leave_fit()

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        given = self._with_events(evaluate, arguments, keywords, None)
        outer = self.current  # A callback may evaluate in the middle of an epoch.
        if self.may_talk():
            with self.unless_a_worker_is_lost():
                try:
                    return evaluate(**given)
                finally:
                    self.current = outer
        return self._run_alone(evaluate, **given)

    def _with_events(
        self, loop: Callable[..., Any], arguments: Any, keywords: Any, elastic: Elastic | None
    ) -> dict[str, Any]:
        """Returns the loop's arguments by name, with Covey's callbacks among them."""
        given = dict(inspect.signature(loop).bind(*arguments, **keywords).arguments)
        given |= given.pop("kwargs", {})
        self.refuse_the_unsupported()
        # fit() hands its own list on to evaluate().
        if isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
            if not any(isinstance(callback, _Events) for callback in given["callbacks"].callbacks):
                raise _core.Error("give the callbacks as a list, not as a CallbackList")
            return given
        callbacks = keras.tree.flatten(given.get("callbacks") or [])
        is_chief = self.elastic.is_chief() if self.elastic else self.group.rank == 0
        if elastic:
            callbacks = [WhileChief(c, elastic.is_chief) if isinstance(c, CHIEF_ONLY) else c for c in callbacks]
            callbacks.insert(0, FirstEvents(elastic, self.engine))
        elif not is_chief:
            callbacks = [callback for callback in callbacks if not isinstance(callback, CHIEF_ONLY)]
        return given | {"callbacks": [*callbacks, _Events(self)]} | ({} if is_chief else {"verbose": 0})

    def refuse_the_unsupported(self) -> None:
        if self.model.jit_compile:
            raise _core.Error("Covey's exchanges cannot be compiled; use compile(jit_compile=False)")
        for loss in keras.tree.flatten(self.model.loss):
            if getattr(loss, "reduction", "mean") in (None, "none"):
                raise _core.Error(f"the loss has reduction={loss.reduction!r}; Covey needs a mean or a sum")

    def take_from(self, root: int) -> list[Any]:
        variables = [*_replicas.trained_variables(self.model), *self.model.non_trainable_weights]
        return _replicas.take_from(self.group, variables, root)

    def build_optimizer(self) -> None:
        model = self.model
        if self._optimizer is not model.optimizer:
            self._optimizer = model.optimizer
            wrap(model.optimizer, "apply", self.apply)
            if self.options.is_synchronous:
                _fused.fuse(model.optimizer)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)

    def begin_training(self) -> None:
        model = self.model
        self.build_optimizer()
        if self.may_talk():
            with self.unless_a_worker_is_lost():
                self.take_from(0)
                model._initial_epoch = self.group.broadcast(model._initial_epoch or 0)  # From BackupAndRestore.
        self.engine()
        if self.elastic and (epoch := self.elastic.first_epoch()) is not None:
            model._initial_epoch = epoch

    def begin_pass(self, *, training: bool) -> None:
        if not training and self._evaluates_alone:
            return
        self._passes += 1
        if training:
            with self.unless_a_worker_is_lost():
                self.mend_drift()
            self.current = Pass(self.training, self.same_stream, self._passes == 1)
        else:
            self.current = Pass(self.testing, self.choices.same_stream, self._passes == 1)
            _replicas.take_from(self.group, self.model.weights)

    def _end_pass(self, results: Callable[[Any], Any], logs: Any) -> Any:
        current = self.current
        if current is None:
            return results(logs or self.model.get_metrics_result())
        with self.unless_a_worker_is_lost() if current.steps.training else contextlib.nullcontext():
            current.steps.finish(current)
        self.current = None
        logs = results(current.logs or self.model.get_metrics_result())
        return self.end_epoch(current, logs) if current.steps.training else logs

    def after_callbacks_of_epoch(self, logs: dict[str, Any]) -> None:
        if self.may_talk():
            with self.unless_a_worker_is_lost():
                self.model.stop_training = self.group.all_reduce(bool(self.model.stop_training), "max")
        for name, value in logs.items():
            if isinstance(value, int | float):
                self.engine().log(name, value)


class _Events(keras.callbacks.Callback):  # type: ignore[misc]
    """Comes last among the callbacks, so it sees what the others did."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    def on_train_begin(self, logs: Any = None) -> None:
        self.trainer.begin_training()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.trainer.begin_pass(training=True)
        self.trainer.engine().log("fraction_done", epoch / self.params["epochs"])
        self.trainer.engine().log("lr", float(to_numpy(self.model.optimizer.learning_rate)))

    def on_test_begin(self, logs: Any = None) -> None:
        self.trainer.begin_pass(training=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.trainer.after_callbacks_of_epoch(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        self.trainer.end_training()
