"""Finds out how a step's values depend on the rows of its batch, by trying it on a few rows and on two parts of them.

Covey weights each worker's gradient by its rows, which is right only for a loss that is a mean over rows. Nothing but
running a user's code tells whether it is one.
"""

from __future__ import annotations

import contextlib
import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops

from covey.keras import _gradients, _losses, _metrics
from covey.keras._bridge import ON_TENSORFLOW, is_keras_own, to_numpy, wrapped
from covey.keras._share import INEXACT, RULES

_MOST_ROWS = 8
_RUNS_IF_RANDOM = 4
_DEVIATIONS = 8  # A step that draws random numbers is refused only if it is this far off.
_LOSS, _UPDATE = "the loss", "the update"

Values = dict[str, list[float]]


@dataclass
class Verdict:
    rules: dict[str, str | None] = field(default_factory=dict)
    refusal: str = ""
    is_per_example: bool = False
    """The step takes a gradient for each row, as in DP-SGD, so only what it gives the optimizer can be averaged."""


def name_of_result(key: str) -> str:
    return f"the step's result {key!r}"


def has_own_code(model: Any, step: str) -> bool:
    methods = [getattr(type(model), name) for name in (step, "compute_loss", "compute_metrics")]
    return not all(map(is_keras_own, methods)) or any(map(_is_users, model._flatten_layers()))


def _is_users(layer: Any) -> bool:
    return not is_keras_own(type(layer).call) or isinstance(layer, keras.layers.Lambda)


def probe(model: Any, step: Callable[[Any], Any], take: Callable[[Sequence[int]], Any], rows: int) -> Verdict:
    """`take` gives some of the `rows` of a batch. The model and the random generators end as they were."""
    everything = [row % rows for row in range(min(max(rows, 3), _MOST_ROWS))]
    cut = len(everything) // 3
    picks = [everything, everything[:cut], everything[cut:]]
    try:
        with _generators_kept(model):
            whole = [_run(model, step, take(everything)) for _ in range(2)]
            count = 1 if whole[0] == whole[1] else _RUNS_IF_RANDOM
            whole += [_run(model, step, take(everything)) for _ in range(count - 2)]
            parts = [[_run(model, step, take(pick)) for _ in range(count)] for pick in picks[1:]]
    except Exception as error:  # Such as a step for one size of batch. A real fault comes again in the real step.
        raise Inconclusive(f"{type(error).__name__}: {str(error).strip().splitlines()[:1]}") from error
    is_coarse = any("16" in layer.compute_dtype for layer in model._flatten_layers())
    runs, sizes = [whole, *parts], [len(pick) for pick in picks[1:]]
    rules = {name: _find_rule(name, runs, sizes, 3e-2 if is_coarse else 1e-3) for name in whole[0]}
    verdict = Verdict(rules)
    counts = {len(run[0].get(_LOSS, [])) for run in runs}
    verdict.is_per_example = len(counts) > 1 or "vectorised" in whole[0]
    verdict.refusal = _refusal(rules, _UPDATE if verdict.is_per_example else _LOSS)
    return verdict


class Inconclusive(Exception):
    pass


def _find_rule(name: str, runs: Sequence[Sequence[Values]], sizes: Sequence[int], tolerance: float) -> str | None:
    samples = [[values.get(name, []) for values in run] for run in runs]
    if len({len(sample) for run in samples for sample in run}) > 1:
        return None
    whole, *parts = means = np.array([np.mean(run, axis=0) for run in samples])
    if not np.isfinite(means).all():
        return "mean"
    noise = np.sqrt(np.mean([np.var(run, axis=0) for run in samples], axis=0))
    allowed = tolerance * np.abs(means).max(axis=0) + _DEVIATIONS * noise / 2
    return next((rule for rule, join in RULES.items() if (abs(join(parts, sizes) - whole) <= allowed).all()), None)


def _refusal(rules: dict[str, str | None], subject: str) -> str:
    if rules.get(subject, "mean") == "mean":
        return ""
    for name, rule in rules.items():
        if name.startswith("layer") and rule != "mean":
            return f"{name}, so the workers' parts do not give one process's loss; make it a mean over rows, {INEXACT}"
    problem = "a sum over the batch's rows" if rules[subject] == "sum" else "not a mean over the batch's rows"
    return (
        f"{subject} that train_step() or compute_loss() makes is {problem}, as one divided by the global batch size or "
        "by a count of tokens is, so the workers' parts do not give one process's; take a plain mean, or give the loss "
        f"to compile() and call self.compute_loss(), {INEXACT}"
    )


def _total(tensors: Any) -> float:
    return sum(float(to_numpy(tensor).astype(np.float64).sum()) for tensor in keras.tree.flatten(tensors))


def _a_mean_over_rows(outputs: Any) -> Any:
    """Bounded, and far from zero, so that any scaling of it shows."""
    floats = [t for t in keras.tree.flatten(outputs) if ops.is_tensor(t) and keras.backend.is_float_dtype(t.dtype)]
    return sum((ops.mean(ops.square(ops.tanh(ops.cast(tensor, "float32")))) for tensor in floats), ops.ones(()))


def _run(model: Any, step: Callable[[Any], Any], data: Any) -> Values:
    values: Values = defaultdict(list)

    def differentiated(loss: Any, gradients: list[Any], _: list[Any]) -> list[Any]:
        if _is_eager():
            values[_LOSS].append(_total(loss))
        else:
            values["vectorised"] = []
        return gradients

    def apply(_: Any, optimizer: Any, gradients: Sequence[Any], *__: Any, **___: Any) -> None:
        dense = [ops.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
        flat = np.concatenate([np.float64(to_numpy(gradient)).ravel()[:4096] for gradient in dense])
        values[_UPDATE].append(float(flat @ np.sin(np.arange(len(flat)))))

    def update(original: Callable[..., None], metric: Any, call: inspect.BoundArguments) -> None:
        for argument, value in call.arguments.items():
            if _metrics.is_number(value):
                values[_metrics.name_of_argument(metric, argument)].append(_total(value))
        if metric is model._loss_tracker and call.arguments.get("sample_weight") is not None:
            values[_LOSS].append(_total(call.arguments["values"]))  # A test step has no gradient to show its loss.
        # The update may build the metric. Undoing it at once keeps the metric's result the same in every run.
        earlier = {id(variable): to_numpy(variable) for variable in metric.variables}
        original(*call.args, **call.kwargs)
        for variable in metric.variables:
            variable.assign(earlier.get(id(variable), np.zeros(variable.shape, variable.dtype)))

    def watching(layer: Any) -> Callable[..., Any]:
        def call(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            outputs = original(*arguments, **keywords)
            if _is_eager():
                values[f"layer {layer.name!r} gives each row an output that depends on the other rows"].append(
                    _total(_a_mean_over_rows(outputs))
                )
                if layer._losses:
                    name = f"layer {layer.name!r} gives add_loss() a value that is not a mean over the batch's rows"
                    values[name].append(_total(list(layer._losses)))
            return outputs

        return call

    def at_inference(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return original(*arguments, **keywords | {"training": False})

    with contextlib.ExitStack() as stack:
        stack.enter_context(_state_kept(model))
        for layer in model._flatten_layers():
            if _is_users(layer):
                stack.enter_context(wrapped(layer, "call", watching(layer)))
            elif layer._call_has_training_arg and not isinstance(layer, keras.Model):
                # This switches off dropout, and batch norm, which is synchronised in the real step.
                stack.enter_context(wrapped(layer, "call", at_inference))
        # Compiled losses are right whatever they compute. What counts is what the step does with them.
        stack.enter_context(_losses.compiled_losses_wrapped(model, lambda *given: _a_mean_over_rows(given[3])))
        stack.enter_context(_metrics.updates_wrapped(update))
        stack.enter_context(_gradients.intercepted(model.trainable_weights, differentiated))
        stack.enter_context(wrapped(keras.optimizers.Optimizer, "apply", apply))
        if model.optimizer is not None:
            stack.enter_context(wrapped(model.optimizer, "apply", lambda _, *given, **__: apply(_, None, *given)))
        logs = step(data)
        for key, value in logs.items() if isinstance(logs, dict) else ():
            if _metrics.is_number(value):
                values[name_of_result(key)].append(_total(value))
    return dict(values)


def _is_eager() -> bool:
    if not ON_TENSORFLOW:
        return True
    import tensorflow as tf

    return bool(tf.executing_eagerly())


@contextlib.contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Restores the weights afterwards, and what a step keeps in the layers' attributes, such as counters."""
    with contextlib.ExitStack() as undo:
        for weight in model.weights:
            undo.callback(weight.assign, to_numpy(weight))
        held: list[Any] = []
        for layer in model._flatten_layers():
            public = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
            plain = {name: v for name, v in vars(layer).items() if type(v) in (int, float) or ops.is_tensor(v)}
            undo.callback(vars(layer).update, plain)
            for value in public.values():
                if isinstance(value, list):
                    undo.callback(list.__setitem__, value, slice(None), list(value))
                held += value if isinstance(value, list | tuple) else [value]
        if ON_TENSORFLOW:
            import tensorflow as tf

            for variable in [value for value in held if isinstance(value, tf.Variable)]:
                undo.callback(variable.assign, variable.numpy())
            undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
        else:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            import torch

            for tensor in filter(torch.is_tensor, held):
                undo.callback(tensor.data.copy_, tensor.detach().clone())
            for weight in model.trainable_weights:
                undo.callback(setattr, weight.value, "grad", weight.value.grad)
                weight.value.grad = None
            # PyTorch's own optimizers do nothing without gradients.
            undo.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()))
        yield


@contextlib.contextmanager
def _generators_kept(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for layer in model._flatten_layers():
            for generator in layer._seed_generators:
                undo.callback(generator.state.assign, to_numpy(generator.state))
        yield
