"""What ordinary Keras programs do, on either back end. Each gives one process's result or is refused by name."""

import covey.keras
import keras
import numpy as np
import pytest
from keras import layers, ops

group = covey.init()
RANK, SIZE = group.rank, group.size
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import torch

RANDOM = np.random.default_rng(0)
# In batches of 7, the shares are unequal, and the last batch leaves all workers but one with no rows.
X, Y = RANDOM.normal(size=(15, 4)).astype(np.float32), RANDOM.normal(size=(15, 2)).astype(np.float32)
BATCH = 7


def gradients_of(model, loss_of, weights=None):
    """The loss and its gradients, as each back end's guide to a custom step takes them."""
    weights = weights or model.trainable_weights
    if ON_TENSORFLOW:
        with tf.GradientTape() as tape:
            loss = loss_of()
        return loss, tape.gradient(loss, weights)
    model.zero_grad()
    loss = loss_of()
    loss.backward()
    return loss.detach(), [weight.value.grad for weight in weights]


def squared_errors(model, data):
    return ops.sum(ops.square(model(data[0], training=True) - data[1]), axis=1)


def network(*middle, kind=keras.Model, **first):
    inputs = outputs = keras.Input((4,))
    for layer in (layers.Dense(5, "tanh", **first), *middle, layers.Dense(2)):
        outputs = layer(outputs)
    return kind(inputs, outputs)


def compiled(model, loss="mse", optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.05, 0.9), loss, **options)
    return model


def fit(model, x=X, y=Y, **options):
    options = {"batch_size": BATCH if y is not None else None, "epochs": 2, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, **options).history


def assert_like_one_process(make, run=fit, run_alone=None):
    results = []
    for is_distributed in (False, True):
        keras.utils.set_random_seed(0)
        model = covey.keras.distribute(make()) if is_distributed else make()
        results.append([(run if is_distributed else run_alone or run)(model), model.get_weights()])
    keras.tree.assert_same_structure(*results)
    for wanted, got in zip(*map(keras.tree.flatten, results), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


def fit_and_validate(model):
    return fit(model, validation_data=(X[:8], Y[:8]))


def test_a_step_that_clips_by_hand_and_returns_its_own_values():
    class Model(keras.Model):
        def train_step(self, data):
            loss, gradients = gradients_of(self, lambda: ops.mean(squared_errors(self, data)))
            norm = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
            self.optimizer.apply([g * ops.minimum(1.0, 0.3 / norm) for g in gradients], self.trainable_weights)
            return {"own": loss, "norm": norm, "largest": ops.max(data[0]), "total": ops.sum(data[1])}

        def test_step(self, data):
            errors = squared_errors(self, data)
            return {"own": ops.mean(errors), "least": ops.min(errors)}

    assert_like_one_process(
        lambda: compiled(network(kind=Model), None),
        lambda model: [fit(model, X[:14], Y[:14], validation_data=(X[:7], Y[:7])), fit(model, epochs=1)],
    )


def test_a_step_that_gives_its_loss_to_trackers():
    unlisted = keras.metrics.Mean("unlisted")

    class Model(keras.Model):
        def train_step(self, data):
            loss, gradients = gradients_of(self, lambda: ops.mean(squared_errors(self, data)))
            self.optimizer.apply(gradients, self.trainable_weights)
            for tracker in (self.tracker, unlisted):
                tracker.update_state(loss)
            self.seen.update_state(ops.shape(data[0])[0])
            return {"loss": self.tracker.result(), "unlisted": unlisted.result(), "seen": self.seen.result()}

    def make():
        model = network(kind=Model)
        model.tracker, model.seen = keras.metrics.Mean("tracked"), keras.metrics.Sum("seen")
        unlisted.reset_state()
        return compiled(model, None)

    assert_like_one_process(make)


class Extreme(keras.Metric):
    def __init__(self, pick, start, name):
        super().__init__(name=name)
        self.pick, self.start = pick, start
        self.value = self.add_variable((), keras.initializers.Constant(start))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(self.pick(ops.append(ops.abs(y_true - y_pred), self.value)))

    def reset_state(self):
        self.value.assign(self.start)

    def result(self):
        return self.value


def test_metrics_that_are_no_sums_also_as_batch_callbacks_see_them():
    def batch_rmse(y_true, y_pred):
        return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))

    def make():
        own = [Extreme(ops.max, 0.0, "worst"), Extreme(ops.min, 99.0, "best"), batch_rmse]
        return compiled(network(), metrics=[*own, "mae", keras.metrics.R2Score()])

    def run(model):
        seen = []
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(dict(logs)))
        return fit(model, callbacks=[watch], validation_data=(X[:8], Y[:8])), seen

    assert_like_one_process(make, run)


def over_the_global_batch(y_true, y_pred):
    return ops.sum(ops.square(y_true - y_pred)) / BATCH


def contrastive(y_true, y_pred):
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=1) - ops.sum(y_pred * y_true, axis=1)


@pytest.mark.parametrize(
    "loss",
    [
        over_the_global_batch,
        contrastive,
        keras.losses.Huber(reduction="sum"),
        keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
        keras.losses.Dice(),
    ],
    ids=["sum over the global batch", "contrastive", "sum", "mean with weights", "dice"],
)
def test_compiled_losses_with_sample_weights_and_regularisers(loss):
    weights = np.linspace(0, 2, len(X), dtype=np.float32)
    assert_like_one_process(
        lambda: compiled(
            network(layers.Activation("sigmoid"), kernel_regularizer="l2", activity_regularizer="l1"), loss
        ),
        lambda model: fit(model, y=abs(Y), sample_weight=weights, validation_data=(X[:8], abs(Y[:8]))),
    )


@pytest.mark.parametrize("own_loss", [False, True])
def test_a_mean_over_unmasked_tokens(own_loss):
    tokens = np.random.default_rng(1).integers(1, 6, size=(15, 5)) * (np.arange(5) <= np.arange(15)[:, None] % 5)

    def loss(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    def make():
        model = keras.Sequential(
            [keras.Input((5,)), layers.Embedding(6, 3, mask_zero=True), layers.Dense(6, "softmax")]
        )
        return compiled(model, loss if own_loss else "sparse_categorical_crossentropy", metrics=["accuracy"])

    assert_like_one_process(make, lambda model: fit(model, tokens, tokens[::-1].copy()))


def test_own_data_of_different_lengths_with_a_loss_and_a_metric_of_one_s_own():
    def per_row(y_true, y_pred):
        return ops.sum(ops.square(y_true - y_pred), axis=(1, 2))

    def make():
        layer = layers.Dense(1, use_bias=False)  # So that padding with zeros adds nothing.
        return compiled(keras.Sequential([keras.Input((None, 1)), layer]), per_row, metrics=[per_row])

    rows = [X[2 * rank : 2 * rank + 2, : rank + 2, None] for rank in range(SIZE)]
    padded = np.concatenate([np.pad(own, [(0, 0), (0, 4 - own.shape[1]), (0, 0)]) for own in rows])
    assert_like_one_process(
        make, lambda model: fit(model, rows[RANK], -rows[RANK]), lambda model: fit(model, padded, -padded)
    )


def test_class_weights_ema_accumulation_clipping_and_callbacks_that_edit():
    def make():
        optimizer = keras.optimizers.Adam(0.05, clipnorm=0.1, use_ema=True, gradient_accumulation_steps=2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return compiled(network(), loss, optimizer, weighted_metrics=["accuracy"], steps_per_execution=2)

    def run(model):
        def edit(_, logs):
            model.optimizer.learning_rate = 0.05 / (1 + logs["loss"])
            model.weights[0].assign(model.weights[0] * 0.9)

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=edit)]
        return fit(model, y=Y.argmax(1), class_weight={0: 1.0, 1: 3.0}, callbacks=callbacks)

    assert_like_one_process(make, run)


def test_a_model_of_parts_with_an_optimizer_for_each():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [network(), network()]
            self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)]
            self.built = True

        def train_step(self, data):
            for part, optimizer in zip(self.parts, self.optimizers, strict=True):
                weights = part.trainable_weights
                loss, gradients = gradients_of(self, lambda p=part: ops.mean(squared_errors(p, data)), weights)
                optimizer.apply(gradients, weights)
            return {"last": loss}

    assert_like_one_process(lambda: compiled(Pair(), None))


def test_a_step_that_clips_each_row_s_gradient():
    class Model(keras.Model):
        def train_step(self, data):
            clipped = []
            for x, y in zip(*map(ops.unstack, data), strict=True):
                _, gradients = gradients_of(self, lambda x=x, y=y: squared_errors(self, (x[None], y[None]))[0])
                clipped.append([ops.clip(gradient, -0.1, 0.1) for gradient in gradients])
            self.optimizer.apply([sum(rows) / len(rows) for rows in zip(*clipped, strict=True)], self.trainable_weights)
            return {"one": 1.0}

    assert_like_one_process(lambda: compiled(network(kind=Model), None, run_eagerly=True))


class Batches(keras.utils.PyDataset):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return X[self.rows[index]], Y[self.rows[index]]


def test_unequal_numbers_of_batches_with_batch_norm_and_a_rate_for_each_batch():
    def rows_of(rank):
        return [[(5 * rank + 2 * index + row) % 15 for row in range(3)] for index in range(4 if rank else 2)]

    def run_on(rows):
        def run(model):
            def set_rate(batch, logs):
                model.optimizer.learning_rate = 0.1 / (1 + batch)

            callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=set_rate)]
            return fit(model, Batches(rows), None, callbacks=callbacks)

        return run

    merged = [[row for rank in range(SIZE) for rows in rows_of(rank)[index:][:1] for row in rows] for index in range(4)]
    assert_like_one_process(
        lambda: compiled(network(layers.BatchNormalization(momentum=0.5))), run_on(rows_of(RANK)), run_on(merged)
    )


def test_one_worker_stops_in_mid_epoch():
    def run_with(stops):
        def run(model):
            def stop(batch, logs):
                model.stop_training = model.stop_training or (stops and batch == 0)

            return fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)])

        return run

    assert_like_one_process(lambda: compiled(network()), run_with(RANK == SIZE - 1), run_with(True))


class Noise(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.last = draw, self.add_weight((), "zeros", trainable=False)

    def call(self, inputs):
        self.last.assign(ops.sum(self.draw(ops.ones((1, 64))) * ops.arange(64.0)))
        return inputs

    def compute_output_shape(self, shape):
        return shape


def test_one_seed_on_all_workers_gives_each_its_own_draws(capfd):
    def native(ones):
        return tf.random.uniform((1, 64)) if ON_TENSORFLOW else ones.uniform_()

    keras.utils.set_random_seed(0)
    dropout = layers.Dropout(0.5, seed=1)
    noises = [
        Noise(lambda ones: dropout(ones, training=True)),
        Noise(lambda _: keras.random.normal((64,))),
        Noise(native),
    ]
    model = covey.keras.distribute(compiled(network(dropout, *noises)))
    drawn = []
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: drawn.append([float(n.last) for n in noises])
    )
    fit(model, callbacks=[look], epochs=1)
    for column in group.all_gather(np.array(drawn[0])).T:
        assert len(set(column)) == SIZE
    assert RANK or f"each worker updates {noises[0].last.path} from its own rows" in capfd.readouterr().err


class Centred(layers.Layer):
    def call(self, inputs):
        return inputs - ops.mean(inputs, axis=0)


class Penalised(layers.Layer):
    def __init__(self, reduce, **options):
        super().__init__(**options)
        self.reduce = reduce

    def call(self, inputs):
        self.add_loss(0.1 * self.reduce(ops.square(inputs)))
        return inputs


class SumsItsLoss(keras.Model):
    def train_step(self, data):
        loss, gradients = gradients_of(self, lambda: ops.sum(squared_errors(self, data)) / BATCH)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"own": loss}


class ReportsARoot(keras.Model):
    def test_step(self, data):
        return {"root": ops.sqrt(ops.mean(squared_errors(self, data)))}


def test_a_layer_that_adds_a_mean_to_the_loss():
    assert_like_one_process(lambda: compiled(network(Penalised(ops.mean))), fit_and_validate)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(layers.Dropout(0.5), kind=SumsItsLoss), "a sum over the batch's rows.*take a plain mean"),
        (lambda: network(Penalised(ops.sum, name="summed")), r"layer 'summed' gives add_loss\(\).*make it a mean"),
        (lambda: network(Centred(name="centred")), "layer 'centred' .* depends on the other rows"),
        (lambda: network(kind=ReportsARoot), "result 'root' is no mean.*keras.Metric"),
    ],
    ids=["sum in a step", "sum in add_loss", "layer that mixes rows", "root of a mean"],
)
def test_what_is_no_mean_over_rows_is_refused_by_name_unless_accepted(make, message):
    keras.utils.set_random_seed(0)
    with pytest.raises(covey.Error, match=message):
        fit_and_validate(covey.keras.distribute(compiled(make())))
    model = covey.keras.distribute(compiled(make()), exact=False)
    fit(model, epochs=1, validation_data=(X[:8], Y[:8]))
    assert int(model.optimizer.iterations) == 3


def test_a_callback_that_edits_one_worker_s_weights_within_an_epoch_is_refused():
    model = covey.keras.distribute(compiled(network(name="edited")))
    edit = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: model.weights[0].assign(model.weights[0] / 2)
    )
    with pytest.raises(covey.Error, match=r"edited/kernel came to differ.*give every worker the callbacks"):
        fit(model, callbacks=[edit] if RANK == 0 else [])


def test_a_stateful_rnn_is_refused_by_name_and_its_cure_gives_one_process_s_weights():
    def make(rows):
        keras.utils.set_random_seed(0)
        rnn = layers.SimpleRNN(2, stateful=True, name="memory")
        return compiled(keras.Sequential([keras.Input((4, 1), batch_size=rows), rnn]))

    x, y = X[: 4 * SIZE, :, None], Y[: 4 * SIZE]
    with pytest.raises(covey.Error, match=r"layer 'memory' has stateful=True.*same_stream=False"):
        fit(covey.keras.distribute(make(2 * SIZE)), x, y, batch_size=2 * SIZE)
    expected, model = make(2 * SIZE), covey.keras.distribute(make(2), same_stream=False)
    fit(expected, x, y, batch_size=2 * SIZE)
    fit(model, x[RANK::SIZE], y[RANK::SIZE], batch_size=2)
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="it is a loop in TensorFlow")
def test_a_hand_written_loop_whose_loss_is_a_sum_over_the_global_batch():
    import covey.tensorflow

    weight = tf.Variable([1.0, -1.0, 0.5, 2.0])

    def gradient(rows):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.linalg.matvec(rows, weight) ** 2, global_batch_size=BATCH)
        return tape.gradient(loss, [weight])

    reducer = covey.tensorflow.Reducer([weight], combine="sum")
    np.testing.assert_allclose(reducer(gradient(X[RANK:BATCH:SIZE])), gradient(X[:BATCH]), rtol=1e-5)


class Sampling(layers.Layer):
    def call(self, mean):
        return mean + keras.random.normal(ops.shape(mean))


def test_a_variational_autoencoder_which_draws_its_loss_is_accepted():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = network(), keras.Sequential([keras.Input((2,)), Sampling(), layers.Dense(4)])
            self.built = not ON_TENSORFLOW  # Only that back end takes a model that has no call() as it is.

        def train_step(self, x):
            loss, gradients = gradients_of(self, lambda: ops.mean(ops.square(self.decoder(self.encoder(x)) - x)))
            self.optimizer.apply([g + keras.random.normal(g.shape) / 99 for g in gradients], self.trainable_weights)
            return {"own": loss}

    model = covey.keras.distribute(compiled(Autoencoder(), None))
    data = tf.data.Dataset.from_tensor_slices(X).batch(BATCH) if ON_TENSORFLOW else X
    history = fit(model, data, None)
    for values in (history["own"], *model.get_weights()):
        assert np.array_equal(values, group.broadcast(np.array(values)))


def test_named_inputs_two_outputs_a_generator_and_fine_tuning():
    def make():
        inputs = {"x": keras.Input((4,))}
        hidden = layers.Lambda(ops.tanh, output_shape=(3,))(layers.Dense(3, trainable=False, name="base")(inputs["x"]))
        model = keras.Model(inputs, [layers.Dense(2, name=name)(hidden) for name in "ab"])
        return compiled(model, ["mse", over_the_global_batch], loss_weights=[1.0, 0.5])

    def run(model):
        def batches():
            return (({"x": X[at : at + 5]}, (Y[at : at + 5], -Y[at : at + 5])) for at in (0, 5, 10))

        first = fit(model, batches(), None, epochs=1)
        model.get_layer("base").trainable = True
        second = fit(compiled(model, ["mae", "mse"]), batches(), None, epochs=1)
        return first, second, model.test_on_batch({"x": X}, [Y, Y])

    assert_like_one_process(make, run)


def test_a_step_that_accumulates_gradients_by_hand():
    class Model(keras.Model):
        def train_step(self, data):
            loss, gradients = gradients_of(self, lambda: ops.mean(squared_errors(self, data)))
            self.count += 1
            self.pending.append(gradients)
            if self.count % 2 == 0:
                self.optimizer.apply([sum(pair) for pair in zip(*self.pending, strict=True)], self.trainable_weights)
                self.pending.clear()
            return {"own": loss}

    def make():
        model = network(kind=Model)
        model.count, model.pending = 0, []
        return compiled(model, None, run_eagerly=True)

    assert_like_one_process(make)


def test_a_penalty_on_the_weights_gradients_is_refused():
    class Model(keras.Model):
        def train_step(self, data):
            def penalty():
                if ON_TENSORFLOW:
                    _, [gradient, *_] = gradients_of(self, lambda: ops.mean(squared_errors(self, data)))
                else:
                    loss = ops.mean(squared_errors(self, data))
                    [gradient] = torch.autograd.grad(loss, self.weights[0].value, create_graph=True)
                return ops.sum(ops.square(gradient))

            self.optimizer.apply(gradients_of(self, penalty)[1], self.trainable_weights)
            return {}

    with pytest.raises(covey.Error, match="differentiates the weights' gradients again"):
        fit(covey.keras.distribute(compiled(network(kind=Model), None), exact=False))
