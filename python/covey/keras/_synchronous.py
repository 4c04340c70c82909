"""`fit` with all workers in step. Each runs Keras's own optimizer on the global gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from covey import _core, _streams
from covey._averager import Averager
from covey._group import Group
from covey.keras import _batch_norm, _replicas
from covey.keras._bridge import back_end_threads, to_numpy
from covey.keras._joint_steps import JointSteps
from covey.keras._rows import arrays_of
from covey.keras._steps import Choices, Pass
from covey.keras._trainer import Trainer


class SynchronousTrainer(Trainer):
    training: JointSteps

    def __init__(self, model: Any, group: Group, options: _core.TrainingOptions, choices: Choices) -> None:
        super().__init__(model, group, options, choices)
        self.training = JointSteps(model, group, choices, training=True)
        if group._core.is_elastic and not self.training.is_custom:
            self.become_elastic(lambda: _replicas.trained_variables(model) + _replicas.moving_weights(model))
            self.training = _RedoableSteps(self)

    def engine(self) -> _core.Engine:
        return self.averager().engine

    def averager(self) -> Averager:
        model, gradients = self.model, self.training.gradients
        if gradients.averager is None:
            self.build_optimizer()
            # An elastic job has one engine for good, and a later fit() may train other layers.
            floats = [weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype)]
            variables = floats if self.elastic else model.trainable_weights
            steps = int(to_numpy(model.optimizer.iterations))
            gradients.averager = Averager(
                self.group, variables, back_end_threads(), self.options, steps, can_redo_steps=bool(self.elastic)
            )
        return gradients.averager

    def apply(self, apply: Callable[..., None], gradients: Any, variables: Any = None) -> None:
        self.training.gradients.apply(apply, gradients, variables)

    def leave_fit(self) -> None:
        if not self.elastic:
            self.training.gradients.averager = None

    def mend_drift(self) -> None:
        """Variables drift apart if only rank 0 has a callback, or if different processors round differently."""
        if (differing := self.take_from(0)) and self.group.rank == 0:
            _core.log(
                f"{len(differing)} variables, such as {differing[0].path}, differed between the workers, "
                "so every worker takes rank 0's values"
            )

    def end_epoch(self, epoch: Pass, logs: Any) -> Any:
        if not self.elastic:
            self.engine().stand_in()  # It tells the engine that all have finished.
        with self.unless_a_worker_is_lost():
            self._compare_variables(epoch)
        return logs

    def _compare_variables(self, epoch: Pass) -> None:
        # A worker that ran out of batches has missed its callbacks since.
        batches = self.group.all_gather(epoch.batches)
        root, variables = int(np.argmax(batches)), _replicas.trained_variables(self.model)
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

    def end_training(self) -> None:
        if not self.elastic:
            self.mend_drift()
            return
        # A step with no gradients regroups the survivors, so that the rest of the program has a chief.
        while self.elastic.reach(0):
            with self.unless_a_worker_is_lost():
                self.take_from(0)
                self.averager().keep_values([to_numpy(variable) for variable in self.averager().variables])
            if self.averager().finish(0)[0].committed:
                return
            self.elastic.recover()


class _RedoableSteps(JointSteps):
    """An elastic job runs a batch again when its workers change before the step is committed."""

    def __init__(self, trainer: SynchronousTrainer) -> None:
        super().__init__(trainer.model, trainer.group, trainer.choices, training=True)
        self._trainer = trainer

    def _run_batch(self, current: Pass, batch: Any) -> bool:
        trainer, elastic = self._trainer, self._trainer.elastic
        assert elastic
        while elastic.reach(current.batches, batch):
            changing = [*self.model.metrics_variables, *_replicas.moving_weights(self.model)]
            before, rows = [to_numpy(variable) for variable in changing], current.rows
            self.gradients.result = None
            with trainer.unless_a_worker_is_lost():
                if elastic.has_changed:
                    self._meet_new_workers(batch)
                    elastic.has_changed = False
                trainer.require_one_stream(current, batch)
                if not super()._run_batch(current, batch):
                    return False
            if (self.gradients.result or trainer.averager().finish(0)[0]).committed:
                break
            for variable, values in zip(changing, before, strict=True):
                variable.assign(values)
            current.rows = rows
            elastic.recover()
        return True

    def _meet_new_workers(self, batch: Any) -> None:
        self.prepare_again()
        self._trainer.testing.prepare_again()
        self._trainer.take_from(0)
        if not _streams.same_on_all(self.group, arrays_of(batch)):
            self.share.say_once(
                "a worker that has joined gets its batches in another order, so epochs now repeat some samples and "
                "miss others; give fit() arrays, or data whose order does not depend on the earlier epochs"
            )

    def finish(self, current: Pass) -> None:
        if self._call_roll(current, self._state_at_end(current), 0):
            raise _core.Error("with --min every worker needs the same batches, and this one has fewer")
