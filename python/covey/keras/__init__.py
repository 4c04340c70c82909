"""Keras 3, on its TensorFlow and PyTorch back ends."""

import os
from typing import TypeVar

import keras

from covey import _core, _job, _settings
from covey._averager import Averager, plain_options
from covey._group import Group
from covey.keras._asynchronous import AsynchronousTrainer
from covey.keras._bridge import back_end_threads
from covey.keras._steps import Choices
from covey.keras._synchronous import SynchronousTrainer

__all__ = ["distribute"]

Model = TypeVar("Model")

# These change the weights in the core's memory at any time, and Keras's variables cannot lie there. A pipeline
# needs forward_backward().
_UNSUPPORTED = ("downpour", "hogwild", "distributed-hogwild", "pipeline")


def distribute(
    model: Model,
    strategy: str = "allreduce",
    *,
    sync_batch_norm: bool = True,
    same_stream: bool | None = None,
    exact: bool = True,
    compression: str | None = None,
    privacy_record: str | os.PathLike[str] | None = None,
    group: Group | None = None,
    **settings: float | str | None,
) -> Model:
    """Makes `fit` and `evaluate` of a compiled model collective. It changes the model in place, and returns it.

    Give every worker the same data, as you would give one machine: each takes its share of every batch. If the workers'
    first batches differ, each uses the whole of its own. `same_stream` settles which.

    Args:
        strategy: "allreduce", "reduction-server", "parameter-server", "local-sgd" or "federated".
        sync_batch_norm: Takes batch statistics over all workers, where they step together.
        exact: With False, each worker computes losses and metrics from its own rows. Covey then takes a loss of yours
            to be a mean over rows, and a metric's state to be a sum, and checks neither.
        compression: Lossy compression of what the workers send: "bfloat16", "int8" or "powersgd".
        privacy_record: A folder in which the chief of private federated training keeps the privacy spent so far, so
            that a job that starts again goes on counting.
        settings: The strategy's own settings, such as `staleness`, `local_steps` or `dp_noise`.
    """
    if keras.backend.backend() not in ("tensorflow", "torch"):
        raise _core.Error(f"Keras's {keras.backend.backend()} back end is not supported; use tensorflow or torch")
    if not getattr(model, "compiled", False):
        raise _core.Error("compile() the model before covey.keras.distribute()")
    if "fit" in vars(model):
        raise _core.Error("this model is distributed already")
    if strategy.strip().lower().replace("_", "-") in _UNSUPPORTED:
        raise _core.Error(
            f"{strategy} is for PyTorch, LibTorch and job files; Keras has parameter-server and local-sgd"
        )
    if settings.get("group_size") not in (None, 1):
        raise _core.Error("group_size is for PyTorch, LibTorch and job files")
    if privacy_record is not None and not settings.get("dp_noise"):
        raise _core.Error("privacy_record is for strategy federated with dp_clip and dp_noise")
    options = _settings.apply(plain_options(strategy, compression=compression), settings, distribute)
    group = group or _job.init()
    if group.role == "server" and strategy != "allreduce":
        Averager(group, [], back_end_threads(), options)  # It serves until the workers have finished, and exits.
    facts = _core.Facts()
    facts.workers = _job.workers_at_launch() if _job.is_newcomer() else group.size
    _core.resolve(options, facts)  # Wrong settings are refused here, and not in fit().
    choices = Choices(sync_batch_norm, same_stream, exact)
    if options.is_synchronous:
        SynchronousTrainer(model, group, options, choices).take_over()
    else:
        AsynchronousTrainer(model, group, options, choices, privacy_record).take_over()
    return model
