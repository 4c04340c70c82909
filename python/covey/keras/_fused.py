"""Keras's Adam makes about ten passes through memory, and every worker repeats them. The back ends can do it in one."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from covey.keras._bridge import ON_TENSORFLOW, is_keras_own, wrap


def fuse(optimizer: Any) -> None:
    """The optimizer keeps its variables, and its result up to rounding. It must be given dense gradients."""
    if not (isinstance(optimizer, keras.optimizers.Adam) and is_keras_own(type(optimizer))) or optimizer.amsgrad:
        return

    def update(unfused: Callable[..., None], gradients: list[Any], variables: list[Any], rate: Any) -> None:
        are_dense = all(variable.value.is_contiguous() for variable in variables if not ON_TENSORFLOW)
        if not are_dense or any(variable.dtype not in ("float32", "float64") for variable in variables):
            unfused(gradients, variables, rate)
            return
        places = [optimizer._get_variable_index(variable) for variable in variables]
        moments = [[slots[place].value for place in places] for slots in (optimizer._momentums, optimizer._velocities)]
        run = _on_tensorflow if ON_TENSORFLOW else _on_torch
        run(optimizer, rate, gradients, [variable.value for variable in variables], *moments)

    wrap(optimizer, "_backend_update_step", update)


def _on_tensorflow(optimizer: Any, rate: Any, *tensors: list[Any]) -> None:
    import tensorflow as tf

    for gradient, weight, first, second in zip(*tensors, strict=True):
        values = optimizer.iterations + 1, rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
        step, lr, beta1, beta2, epsilon = (ops.cast(value, weight.dtype) for value in values)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle, m=first.handle, v=second.handle, grad=gradient, lr=lr, epsilon=epsilon,
            beta1=beta1, beta2=beta2, beta1_power=beta1**step, beta2_power=beta2**step,
        )  # fmt: skip


def _on_torch(optimizer: Any, rate: Any, *tensors: list[Any]) -> None:
    from torch.optim.adam import adam

    import torch

    gradients, weights, firsts, seconds = tensors
    taken = int(optimizer.iterations)
    steps = [torch.tensor(float(taken), device=weight.device) for weight in weights]
    epsilon = optimizer.epsilon / math.sqrt(1 - optimizer.beta_2 ** (taken + 1))  # Keras adds it before the correction.
    with torch.no_grad():
        adam(
            weights, gradients, firsts, seconds, [], steps, fused=True, amsgrad=False, maximize=False, weight_decay=0,
            lr=float(ops.convert_to_numpy(rate)), beta1=optimizer.beta_1, beta2=optimizer.beta_2, eps=epsilon,
        )  # fmt: skip
