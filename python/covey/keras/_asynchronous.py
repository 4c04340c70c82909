"""`fit` under the strategies whose workers do not step together. They come to rest at the end of each epoch."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from covey import _core, _job
from covey._group import Group
from covey.keras import _draws, _metrics, _replicas, _rules
from covey.keras._bridge import call_numpy, to_numpy
from covey.keras._gradients import with_gradients
from covey.keras._replica import Replica
from covey.keras._rows import take_rows
from covey.keras._steps import Choices, Pass, Steps
from covey.keras._trainer import Trainer


class AsynchronousTrainer(Trainer):
    training: _OwnSteps

    def __init__(
        self,
        model: Any,
        group: Group,
        options: _core.TrainingOptions,
        choices: Choices,
        privacy_record: str | os.PathLike[str] | None,
    ) -> None:
        super().__init__(model, group, options, choices)
        self.training = _OwnSteps(self)
        self._privacy_record = privacy_record
        self._replica: Replica | None = None
        if group._core.is_elastic and not options.is_federated:
            self.become_elastic(lambda: _replicas.trained_variables(model) + model.non_trainable_weights)

    def refuse_the_unsupported(self) -> None:
        super().refuse_the_unsupported()
        if self.options.pushes_gradients:
            _rules.refuse_what_servers_cannot_run(self.model)

    def may_talk(self) -> bool:
        """Once federated training has begun, any client may leave."""
        if self.options.is_federated:
            return self._replica is None
        return self.current is None or not self.current.steps.training

    def engine(self) -> _core.Engine:
        return self.replica().engine

    def replica(self) -> Replica:
        if self._replica is None:
            self.build_optimizer()
            self._replica = Replica(self.model, self.group, self.options)
            if self.options.pushes_gradients:
                self.give_optimizer_to_servers(self._replica)
            if self._privacy_record is not None:
                self._replica.keep_privacy_record(self._privacy_record, self.group)
            _job.stand_in_at_exit(self._replica.engine)
        return self._replica

    def give_optimizer_to_servers(self, replica: Replica) -> None:
        update = replica.engine.steps() * self.group.size + 1
        replica.engine.set_rules(_rules.rules_of(self.model.optimizer, replica.variables, update))

    def begin_training(self) -> None:
        if self._replica and list(self._replica.places) != [id(weight) for weight in self.model.trainable_weights]:
            if self.elastic or self.options.is_federated:
                raise _core.Error("with --min, and under federated, every fit() must train the same layers")
            self._replica = None
        if self.may_talk():
            with self.unless_a_worker_is_lost():
                self.training.separate_draws()
        super().begin_training()

    def apply(self, apply: Callable[..., None], gradients: Any, variables: Any = None) -> None:
        self.training.apply(apply, *with_gradients(self.model, gradients, variables))

    def mend_drift(self) -> None:
        """The optimizers' moments differ by design, but the weights and the learning rate must not."""
        if self.may_talk():
            rates = [o._learning_rate for o in _replicas.optimizers_of(self.model)]
            _replicas.take_from(self.group, [*self.model.weights, *(r for r in rates if isinstance(r, keras.Variable))])

    def end_epoch(self, epoch: Pass, logs: Any) -> Any:
        if self.options.is_federated:
            self.same_stream = epoch.same_stream
            return logs if math.isnan(epsilon := self.engine().epsilon()) else logs | {"epsilon": epsilon}
        names = sorted(name for name, value in logs.items() if _metrics.is_number(value))
        own = np.array([1, *(float(to_numpy(logs[name])) for name in names)])
        sums = self.group.all_reduce(own * epoch.rows if epoch.rows else np.zeros_like(own))
        return logs | dict(zip(names, (sums[1:] / sums[0]).tolist(), strict=True)) if sums[0] > 0 else logs

    def end_training(self) -> None:
        with self.unless_a_worker_is_lost():
            self.mend_drift()

    def leave_fit(self) -> None:
        """The engine stays, since its servers hold an optimizer's state and the privacy that is spent."""


class _OwnSteps(Steps):
    """Each worker runs Keras's step on its own rows, and then lets the strategy exchange what it will."""

    def __init__(self, trainer: AsynchronousTrainer) -> None:
        super().__init__(trainer.model, trainer.group, training=True)
        self._trainer = trainer
        self._is_resting = True
        self._is_finite = True
        self._has_applied = False

    def separate_draws(self) -> None:
        if self.group.size > 1:
            self._draws = self._draws or _draws.OwnDraws(self.group.rank)
            _draws.separate_layers(self.group, self.model)

    def apply(self, apply: Callable[..., None], gradients: list[Any], variables: list[Any]) -> None:
        optimizer, self._has_applied = self.model.optimizer, True
        if self._trainer.options.pushes_gradients:
            places = [self._trainer.replica().places[id(variable)] for variable in variables]

            def put(*arrays: Any) -> list[int]:
                for place, array in zip(places, arrays, strict=True):
                    self._trainer.replica().put_gradient(place, array)
                return [1]

            dense = [ops.convert_to_tensor(gradient, sparse=False) for gradient in gradients]
            [one] = call_numpy(put, optimizer._clip_gradients(dense), [optimizer._iterations])
            optimizer._iterations.assign_add(one)
        elif isinstance(optimizer, keras.optimizers.LossScaleOptimizer):  # It skips by itself.
            apply(gradients, variables)
        else:

            def decide(*sums: Any) -> list[bool]:
                self._is_finite = self._is_finite and bool(np.isfinite(sums).all())
                return [self._is_finite]

            sums = [ops.sum(ops.convert_to_tensor(gradient, "float32", sparse=False)) for gradient in gradients]
            ops.cond(call_numpy(decide, sums, [np.bool_()])[0], lambda: apply(gradients, variables), lambda: None)

    def _step(self, data: Any) -> Any:
        self._has_applied = False
        with self._draws.in_step() if self._draws else contextlib.nullcontext():
            logs = self._own_step(data)
        if self._trainer.options.pushes_gradients and not self._has_applied:
            raise _core.Error("the servers run the optimizer, so train_step() must update through model.optimizer")
        return logs

    def _run_batch(self, current: Pass, batch: Any) -> bool:
        trainer, elastic, replica = self._trainer, self._trainer.elastic, self._trainer.replica()
        if elastic:
            if not elastic.reach(current.batches, batch):
                return True
            if elastic.has_changed:
                replica.write_model()
                elastic.has_changed = False
            with trainer.unless_a_worker_is_lost():
                trainer.require_one_stream(current, batch)
        if not (rows := self._own_rows(current, batch)):
            return True
        self._compute(current, replica, take_rows(batch, rows))
        current.rows += len(rows)
        result = replica.step(len(rows))
        if elastic and not result.committed:
            elastic.recover()
        replica.write_model()
        return not (result.stop or result.exhausted)

    def _compute(self, current: Pass, replica: Replica, rows: Any) -> None:
        assert self._function
        if self._is_resting:  # The core takes what was changed at rest for the job's new weights.
            replica.read_model()
        self._is_resting, self._is_finite = False, True
        if not self._trainer.options.pushes_gradients:
            current.logs = self._function([rows])
            replica.put_changes(is_finite=self._is_finite)
            return
        self._trainer.give_optimizer_to_servers(replica)
        current.logs = self._function([rows])
        replica.read_model()  # The core refuses a change that the servers would undo.

    def finish(self, current: Pass) -> None:
        elastic, replica = self._trainer.elastic, self._trainer.replica()
        if elastic and elastic.is_apart:
            return
        if not elastic:
            self._reads_one_stream(current, None)
        if self._is_resting:
            replica.read_model()
        while replica.engine.stand_in():
            continue
        self._is_resting = True
        replica.write_model()
