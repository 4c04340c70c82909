"""Where a step's gradients become the mean of all workers'."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from covey import _core, _streams
from covey._averager import Averager
from covey.keras._bridge import ON_TENSORFLOW, call_numpy, is_keras_own, view_of, without_gradients, wrapped
from covey.keras._share import Share

Handler = Callable[[Any, list[Any], list[Any]], list[Any]]
"""Gets a loss, its gradients and their weights, and returns the gradients that the step shall see."""

_SECOND_ORDER = "train_step() differentiates the weights' gradients again, which cannot be done across workers; "
_SECOND_ORDER += "train this model in one process"


@contextlib.contextmanager
def intercepted(weights: Sequence[Any], handler: Handler) -> Iterator[None]:
    """Passes each gradient of `weights` that the back end computes through `handler`."""
    known = {id(key): weight for weight in weights for key in (weight, weight.value)}
    is_nested = False  # A layer that recomputes its outputs runs a backward pass within the backward pass.

    def unless_nested(compute: Callable[[], Any], then: Callable[[Any], Any]) -> Any:
        nonlocal is_nested
        if is_nested:
            return compute()
        is_nested = True
        try:
            return then(compute())
        finally:
            is_nested = False

    def handle(loss: Any, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        results = list(gradients)
        places = [at for at, source in enumerate(sources) if id(source) in known and gradients[at] is not None]
        if places:
            handled = handler(loss, [gradients[at] for at in places], [known[id(sources[at])] for at in places])
            for at, gradient in zip(places, handled, strict=True):
                results[at] = gradient
        return results

    if ON_TENSORFLOW:
        import tensorflow as tf

        def gradient(
            original: Callable[..., Any], tape: Any, target: Any, sources: Any, *more: Any, **named: Any
        ) -> Any:
            def then(results: Any) -> Any:
                flat = handle(target, tf.nest.flatten(results), tf.nest.flatten(sources))
                return tf.nest.pack_sequence_as(results, flat)

            return unless_nested(lambda: original(tape, target, sources, *more, **named), then)

        with wrapped(tf.GradientTape, "gradient", gradient):
            yield
        return

    import torch

    def backward(original: Callable[..., None], tensors: Any, *more: Any, **named: Any) -> None:
        def then(_: None) -> None:
            values = [weight.value for weight in weights]
            for value, result in zip(values, handle(tensors, [value.grad for value in values], values), strict=True):
                value.grad = result

        unless_nested(lambda: original(tensors, *more, **named), then)

    def grad(original: Callable[..., Any], outputs: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        sources = keras.tree.flatten(inputs)
        return unless_nested(
            lambda: original(outputs, inputs, *more, **named), lambda results: tuple(handle(outputs, results, sources))
        )

    with wrapped(torch.autograd, "backward", backward), wrapped(torch.autograd, "grad", grad):
        yield


def with_gradients(model: Any, gradients: Sequence[Any], variables: Any) -> tuple[list[Any], list[Any]]:
    """Takes the arguments of the optimizer's `apply`. Returns the gradients that exist, and their variables."""
    variables = model.optimizer._trainable_variables if variables is None else variables
    pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if g is not None]
    if not {id(variable) for _, variable in pairs} <= {id(weight) for weight in model.trainable_weights}:
        raise _core.Error("the optimizer was given a variable that is not among model.trainable_weights")
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


class Gradients:
    """In Keras's own step, each gradient leaves as soon as it is computed, and the optimizer gets the means. A custom
    step may clip or read its gradients before it calls the optimizer, so they are averaged right after the pass."""

    def __init__(self, model: Any, share: Share) -> None:
        self.model, self.share = model, share
        self.averager: Averager | None = None
        self.is_finite = True
        """Whether all gradients of the running step were finite."""
        self.result: _core.StepResult | None = None
        """That of the latest exchange."""
        self.exchanges = 0
        """How many exchanges of gradients have been run or traced."""
        self._averaged: set[int] = set()
        self._is_in_step = False
        self._deferred: list[Callable[[], None]] | None = None

    @contextlib.contextmanager
    def in_custom_step(self, *, average_at_once: bool) -> Iterator[None]:
        self._averaged, self._is_in_step = set(), True
        try:
            weights = self.model.trainable_weights
            with intercepted(weights, self._average_at_once) if average_at_once else contextlib.nullcontext():
                yield
        finally:
            self._is_in_step = False

    @contextlib.contextmanager
    def in_own_step(self) -> Iterator[None]:
        """The update comes last. The gradients travel meanwhile, and a step that has failed has changed no weight."""
        deferred = self._deferred = []
        try:
            with contextlib.ExitStack() as hooks:
                for weight in [] if ON_TENSORFLOW else self.model.trainable_weights:
                    send = functools.partial(self._send_accumulated, self._place_of(weight))
                    if weight.value.requires_grad:
                        hooks.enter_context(weight.value.register_post_accumulate_grad_hook(send))
                yield
            with without_gradients():
                for update in deferred:
                    update()
        finally:
            self._deferred = None

    def apply(self, apply: Callable[..., None], gradients: Sequence[Any], variables: Any = None) -> None:
        """Replaces the optimizer's `apply`."""
        if not self._is_in_step and self._deferred is None:
            raise _core.Error("the optimizer of a distributed model works only inside fit()'s train_step()")
        own, used = with_gradients(self.model, gradients, variables)
        self.exchanges += 1
        if self._deferred is None:
            is_averaged = all(id(variable) in self._averaged for variable in used)
            self._update(apply, self._agree if is_averaged else self._averaging(used), own, used)
            return
        places = [self._place_of(variable) for variable in used]
        receipts = [self._send_in_graph(*pair) for pair in zip(places, own, strict=True)] if ON_TENSORFLOW else []
        # TensorFlow lets a variable share the memory of what is assigned to it, which only these might do.
        copies = not is_keras_own(type(self.model.optimizer)) or any(v.overwrite_with_gradient for v in used)
        self._deferred.append(lambda: self._update(apply, lambda *_: self._finish(places, copies), receipts, used))

    def _update(
        self, apply: Callable[..., None], exchange: Callable[..., list[Any]], inputs: list[Any], used: list[Any]
    ) -> None:
        # A loss scaler skips by itself, and must see the overflow.
        skips_by_itself = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)

        def decide(*arrays: Any) -> list[Any]:
            results = exchange(*arrays)
            is_committed = self.result is None or self.result.committed
            return [is_committed and (self.is_finite or skips_by_itself), *results]

        applied, *means = call_numpy(decide, inputs, [np.bool_(), *used])
        keras.ops.cond(applied, lambda: apply(means, used), lambda: None)

    def _place_of(self, weight: Any) -> int:
        assert self.averager
        return self.averager.places[id(weight)]

    def _send(self, place: int, gradient: Any) -> None:
        assert self.averager
        self.averager.put(place, gradient if self.share.rows else 0)

    def _send_accumulated(self, place: int, value: Any) -> None:
        self._send(place, view_of(value.grad))

    def _send_in_graph(self, place: int, gradient: Any) -> Any:
        """Returns a tensor on which the end of the exchange must depend."""

        def send(array: Any) -> list[int]:
            self._send(place, array)
            return [0]

        return call_numpy(send, [gradient], [np.int32(0)], in_order=False)[0]

    def _average_at_once(self, _: Any, gradients: list[Any], weights: list[Any]) -> list[Any]:
        self._averaged.update(map(id, weights))
        self.exchanges += 1
        if not ON_TENSORFLOW:
            if any(gradient.requires_grad for gradient in gradients):
                raise _core.Error(_SECOND_ORDER)
            return call_numpy(self._averaging(weights), gradients, weights)

        import tensorflow as tf

        def refuse(*_: Any) -> None:
            raise _core.Error(_SECOND_ORDER)

        average = tf.custom_gradient(lambda *dense: (call_numpy(self._averaging(weights), dense, weights), refuse))
        return list(tf.nest.flatten(average(*map(tf.convert_to_tensor, gradients))))

    def _averaging(self, weights: Sequence[Any]) -> Callable[..., list[Any]]:
        places = [self._place_of(weight) for weight in weights]

        def average(*arrays: Any) -> list[Any]:
            for place, array in zip(places, arrays, strict=True):
                self._send(place, array)
            return self._finish(places, copies=True)

        return average

    def _finish(self, places: Sequence[int], copies: bool) -> list[Any]:
        assert self.averager
        self.result, means = self.averager.finish(self.share.rows, copies=copies)
        if not {place for place, mean in enumerate(means) if mean is not None} <= set(places):
            raise _core.Error("another worker has a gradient where this one has None; use the same layers on all")
        self.model.stop_training = self.model.stop_training or self.result.stop
        self.is_finite = self.is_finite and self.result.applied
        variables = self.averager.variables
        return [np.zeros(variables[place].shape) if means[place] is None else means[place] for place in places]

    def _agree(self, *arrays: Any) -> list[Any]:
        """Makes all workers apply the same gradients, since a step that adds noise draws different noise on each."""
        group, first = self.share.group, self.share.first_with_rows
        prints = group.all_gather(_streams.fingerprint(arrays))
        if len(set(prints)) == 1:
            return list(arrays)
        if len(set(prints[self.share.rows_of_all > 0])) > 1:
            self.share.say_once(
                "train_step() changes the gradients differently on each worker, so all apply the first worker's; "
                "that is right for noise, but not for a change that depends on the batch's rows"
            )
        return [group.broadcast(np.array(array), first) for array in arrays]
