from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from covey import _core, _streams
from covey._averager import Averager
from covey._group import Group
from covey.keras import _batch_norm, _replicas
from covey.keras._bridge import back_end_threads, to_numpy, wrap
from covey.keras._steps import Choices, Pass, Steps

# All workers would write the same files.
_CHIEF_ONLY = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.CSVLogger,
    keras.callbacks.TensorBoard,
)


class Trainer:
    """Wraps the methods of one model. Keras's own loop and optimizer run on every worker."""

    def __init__(self, model: Any, group: Group, strategy: str, choices: Choices) -> None:
        self.model, self.group, self.strategy, self.choices = model, group, strategy, choices
        self.training = Steps(model, group, choices, training=True)
        self.testing = Steps(model, group, choices, training=False)
        self.current: Pass | None = None
        self.optimizer: Any = None
        self.passes = 0

    def take_over(self) -> None:
        model = self.model
        wrap(model, "fit", self.run_loop)
        wrap(model, "evaluate", self.run_loop)
        wrap(model, "test_on_batch", self.run_alone)
        wrap(model, "make_train_function", functools.partial(self.make_function, self.training, "train_function"))
        wrap(model, "make_test_function", functools.partial(self.make_function, self.testing, "test_function"))
        wrap(model, "_get_metrics_result_or_logs", self.end_pass)
        if hasattr(model, "_maybe_symbolic_build"):
            wrap(model, "_maybe_symbolic_build", self.build)
        model.train_function = model.test_function = None
        if model.built:
            _replicas.take_from(self.group, model.weights)

    def build(self, _: Callable[..., None], **data: Any) -> None:
        """On TensorFlow, Keras builds a model only in its first step. One with no `call` has only its parts."""
        parts_are_built = all(layer.built for layer in self.model.layers)
        if not self.model.built and not (type(self.model).call is keras.Model.call and parts_are_built):
            self.model._symbolic_build(**data)

    def make_function(self, steps: Steps, name: str, make: Callable[..., None], force: bool = False) -> None:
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

    def run_alone(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        outer, self.current = self.current, None
        try:
            return method(*arguments, **keywords)
        finally:
            self.current = outer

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
                self.training.gradients.averager = None

    def refuse_the_unsupported(self) -> None:
        if self.model.jit_compile:
            raise _core.Error("Covey's exchanges cannot be compiled; use compile(jit_compile=False)")
        for loss in keras.tree.flatten(self.model.loss):
            if getattr(loss, "reduction", "mean") in (None, "none"):
                raise _core.Error(f"the loss has reduction={loss.reduction!r}; Covey needs a mean or a sum")

    def trained_variables(self) -> list[Any]:
        """The list includes the variables of a custom step's own optimizers."""
        held = keras.tree.flatten([value for name, value in vars(self.model).items() if not name.startswith("_")])
        optimizers = [value for value in held if isinstance(value, keras.optimizers.Optimizer)]
        return [*self.model.trainable_weights, *(v for optimizer in optimizers for v in optimizer.variables)]

    def take_from(self, root: int) -> list[Any]:
        return _replicas.take_from(self.group, [*self.trained_variables(), *self.model.non_trainable_weights], root)

    def begin_training(self) -> None:
        model, gradients = self.model, self.training.gradients
        if self.optimizer is not model.optimizer:
            self.optimizer = model.optimizer
            wrap(model.optimizer, "apply", gradients.apply)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        steps = int(to_numpy(model.optimizer.iterations))
        gradients.averager = Averager(self.group, model.trainable_weights, back_end_threads(), self.strategy, steps)
        self.take_from(0)
        model._initial_epoch = self.group.broadcast(model._initial_epoch or 0)  # From BackupAndRestore.

    def begin_pass(self, *, training: bool) -> None:
        self.passes += 1
        self.current = Pass(self.training if training else self.testing, self.choices.same_stream, self.passes == 1)
        if training:
            self.mend_drift()
        else:
            _replicas.take_from(self.group, self.model.weights)

    def mend_drift(self) -> None:
        """Variables drift apart if only rank 0 has a callback, or if different processors round differently."""
        if (differing := self.take_from(0)) and self.group.rank == 0:
            _core.log(
                f"{len(differing)} variables, such as {differing[0].path}, differed between the workers, "
                "so every worker takes rank 0's values"
            )

    def end_pass(self, results: Callable[[Any], Any], logs: Any) -> Any:
        current, self.current = self.current, None
        if current is not None:
            current.steps.finish(current)
            logs = current.logs
            if current.steps.training:
                self.end_epoch(current)
        return results(logs or self.model.get_metrics_result())

    def end_epoch(self, epoch: Pass) -> None:
        averager = self.training.gradients.averager
        assert averager
        averager.engine.stand_in()  # It tells the engine that all have finished.
        # A worker that ran out of batches has missed its callbacks since.
        batches = self.group.all_gather(epoch.batches)
        root, variables = int(np.argmax(batches)), self.trained_variables()
        parted = _replicas.find_parted(self.group, variables, root, is_compared=epoch.batches == batches[root])
        if parted is not None:
            raise _core.Error(
                f"{parted.path} came to differ between the workers within an epoch, so a callback or train_step() "
                "changes it differently on each; give every worker the callbacks that act on batches, seed what "
                "they draw, and change weights only through gradients or alike on all"
            )
        if len(set(batches)) > 1:
            _replicas.take_from(self.group, variables, root)
        moving = {id(weight) for layer in _batch_norm.layers_of(self.model) for weight in layer.weights}
        for weight in _replicas.average(self.group, self.model.non_trainable_weights, epoch.rows):
            if id(weight) not in moving:
                self.training.share.say_once(
                    f"each worker updates {weight.path} from its own rows, and it is averaged after each epoch; "
                    "that is not one process's value if it counts rows or keeps a range: use a keras.Metric for that"
                )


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
            if (averager := self.trainer.training.gradients.averager) and isinstance(value, int | float):
                averager.engine.log(name, value)

    def on_train_end(self, logs: Any = None) -> None:
        self.trainer.mend_drift()
