"""Keras's optimizers as the rules that parameter servers run, whose arithmetic is PyTorch's."""

import math
from typing import Any

import keras
from keras import optimizers

from covey import _core
from covey.keras import _replicas
from covey.keras._bridge import is_keras_own, to_numpy

_KINDS = {optimizers.SGD: "sgd", optimizers.Adam: "adamw", optimizers.RMSprop: "rmsprop", optimizers.Adagrad: "adagrad"}
_UNSUPPORTED_OPTIONS = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")


def _kind_of(optimizer: Any) -> str | None:
    kinds = [kind for base, kind in _KINDS.items() if isinstance(optimizer, base)]
    return kinds[0] if kinds and is_keras_own(type(optimizer)) else None


def refuse_what_servers_cannot_run(model: keras.Model) -> None:
    optimizer = model.optimizer
    if not (kind := _kind_of(optimizer)):
        problem = f"{type(optimizer).__name__}, but only SGD, Adam, AdamW, RMSprop and Adagrad"
    elif options := [name for name in _UNSUPPORTED_OPTIONS if getattr(optimizer, name)]:
        problem = options[0]
    elif optimizer.weight_decay and kind != "adamw":
        problem = f"the weight_decay of {type(optimizer).__name__}"
    elif constrained := [weight.path for weight in model.trainable_weights if weight.constraint]:
        problem = f"the constraint on {constrained[0]}"
    elif any(other is not optimizer for other in _replicas.optimizers_of(model)):
        problem = "a second optimizer"
    else:
        return
    raise _core.Error(
        f"with staleness or backup workers the servers run the optimizer, and they do not have {problem}; "
        "strategy local-sgd takes any optimizer"
    )


def rules_of(optimizer: Any, variables: list[Any], update: int) -> list[_core.Rule]:
    """`update` is about the number of the servers' next update, counted from 1."""
    kind = _kind_of(optimizer)
    assert kind
    settings = {"lr": float(to_numpy(optimizer.learning_rate))}
    if kind == "sgd":
        settings |= {"momentum": optimizer.momentum, "nesterov": bool(optimizer.nesterov and optimizer.momentum)}
    elif kind == "adamw":  # Keras adds epsilon before the correction of the bias.
        settings |= {"beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "amsgrad": optimizer.amsgrad}
        settings["eps"] = optimizer.epsilon / math.sqrt(1 - optimizer.beta_2**update)
    elif kind == "rmsprop":  # Keras adds epsilon under the root.
        settings |= {"alpha": optimizer.rho, "momentum": optimizer.momentum, "centered": optimizer.centered}
        settings["eps"] = math.sqrt(optimizer.epsilon)
    else:
        settings["initial_accumulator_value"] = optimizer.initial_accumulator_value + optimizer.epsilon
    plain, decaying = (
        _core.rule(kind, settings),
        _core.rule(kind, settings | {"weight_decay": optimizer.weight_decay or 0}),
    )
    return [decaying if optimizer._use_weight_decay(variable) else plain for variable in variables]
