"""Keras 3, on its TensorFlow and PyTorch back ends."""

from typing import TypeVar

import keras

from covey import _core, _job
from covey._averager import Averager
from covey._group import Group
from covey.keras._bridge import back_end_threads
from covey.keras._steps import Choices
from covey.keras._trainer import Trainer

__all__ = ["distribute"]

Model = TypeVar("Model")


def distribute(
    model: Model,
    strategy: str = "allreduce",
    *,
    sync_batch_norm: bool = True,
    same_stream: bool | None = None,
    exact: bool = True,
    group: Group | None = None,
) -> Model:
    """Makes `fit` and `evaluate` of a compiled model collective. It changes the model in place, and returns it.

    Give every worker the same data, as you would give one machine: each takes its share of every batch. If the workers'
    first batches differ, each uses the whole of its own. `same_stream` settles which.

    With `exact=False`, each worker computes losses and metrics from its own rows. Covey then takes a loss of yours to
    be a mean over rows, and a metric's state to be a sum, and checks neither.

    With `strategy` "reduction-server" or "parameter-server", servers sum the gradients.
    """
    if keras.backend.backend() not in ("tensorflow", "torch"):
        raise _core.Error(f"Keras's {keras.backend.backend()} back end is not supported; use tensorflow or torch")
    if not getattr(model, "compiled", False):
        raise _core.Error("compile() the model before covey.keras.distribute()")
    if "fit" in vars(model):
        raise _core.Error("this model is distributed already")
    if not _core.training_options(strategy, "mean", 0, False, [], "", [], "none").is_synchronous:
        raise _core.Error(f"Keras needs a synchronous strategy, so {strategy} is for PyTorch, LibTorch and job files")
    group = group or _job.init()
    if group.role == "server" and strategy != "allreduce":
        Averager(group, [], back_end_threads(), strategy)  # It serves until the workers have finished, and exits.
    Trainer(model, group, strategy, Choices(sync_batch_norm, same_stream, exact)).take_over()
    return model
