"""Keras under compression and the asynchronous strategies, against plain Keras."""

import os
import shutil
import tempfile
from pathlib import Path

import covey.keras
import keras
import numpy as np
import pytest
from keras import layers, optimizers

group = covey.init()
RANK, SIZE = group.rank, group.size
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
QUIET = {"shuffle": False, "verbose": 0}


def make(optimizer=None, *, seed=0, width=8, batch_norm=False):
    keras.utils.set_random_seed(seed)
    middle = [layers.BatchNormalization(momentum=0.5)] if batch_norm else []
    model = keras.Sequential([keras.Input((4,)), layers.Dense(width, "tanh"), *middle, layers.Dense(3, "softmax")])
    model.compile(optimizer or optimizers.SGD(0.2), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def assert_like(model, weights, tolerance=2e-5):
    for ours, theirs in zip(model.get_weights(), weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def assert_same_on_all(model):
    assert all(np.array_equal(weights, group.broadcast(np.array(weights))) for weights in model.get_weights())


def own_rows(rank):
    return X[rank::SIZE], Y[rank::SIZE]


def federated_averaging(rounds, steps):
    """Each client takes `steps` batches of 2 rows in a round."""
    weights, model = make().get_weights(), make()
    for first in range(0, rounds * steps * 2, steps * 2):
        results = []
        for x, y in map(own_rows, range(SIZE)):
            model.set_weights(weights)
            model.fit(x[first : first + 2 * steps], y[first : first + 2 * steps], batch_size=2, **QUIET)
            results.append(model.get_weights())
        weights = [np.mean(each, axis=0) for each in zip(*results, strict=True)]
    return weights


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("federated", {}), ("local-sgd", {"fragments": 1, "overlap_steps": 0, "outer_lr": 1, "outer_momentum": 0})],
)
def test_rounds_average_the_workers_changes(strategy, settings):
    model = covey.keras.distribute(make(seed=RANK), strategy, local_steps=4, **settings)
    x, y = own_rows(RANK)
    model.fit(x[:16], y[:16], batch_size=2, **QUIET)
    assert_like(model, federated_averaging(rounds=2, steps=4))


@pytest.mark.parametrize(
    ("make_optimizer", "tolerance"),
    [
        (lambda: optimizers.SGD(0.1, 0.9, nesterov=True, global_clipnorm=0.3), 2e-5),
        (lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.02, 9), weight_decay=0.3, epsilon=1e-2), 2e-5),
        (lambda: optimizers.Adagrad(0.1), 2e-5),
        (lambda: optimizers.RMSprop(0.001, epsilon=1e-14), 2e-5),
    ],
    ids=["sgd", "adamw", "adagrad", "rmsprop"],
)
def test_a_server_with_one_worker_runs_keras_s_optimizer(make_optimizer, tolerance):
    expected, alone = make(make_optimizer()), group.subgroup([RANK])
    model = covey.keras.distribute(make(make_optimizer()), "parameter-server", staleness=2, group=alone)
    for one in (expected, model):
        one.fit(X, Y, batch_size=12, epochs=2, **QUIET)
    assert_like(model, expected.get_weights(), tolerance)
    assert int(model.optimizer.iterations) == 8


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("parameter-server", {"staleness": 2}),
        ("parameter-server", {"backup_workers": 1}),
        ("local-sgd", {"local_steps": 4, "compression": "int8"}),
        ("federated", {"local_steps": 3}),
    ],
    ids=["stale", "backup", "local-sgd", "federated"],
)
def test_workers_learn_and_end_alike(strategy, settings):
    """The last batch has one row, so some workers have none, and one batch has a NaN."""
    model = covey.keras.distribute(make(optimizers.Adam(0.03), seed=RANK, batch_norm=True), strategy, **settings)
    x = X[:37].copy()
    x[3] = np.nan
    before = model.evaluate(X, Y, verbose=0)[0]
    for _ in range(2):
        history = model.fit(x, Y[:37], batch_size=12, epochs=3, validation_data=(X, Y), verbose=0).history
    assert history["val_loss"][-1] < 0.7 * before
    assert_same_on_all(model)
    if strategy != "federated":
        assert history["accuracy"][-1] == group.broadcast(history["accuracy"][-1])


def test_weights_that_are_set_between_two_fits_are_the_new_start():
    model = covey.keras.distribute(make(), "local-sgd", local_steps=2, outer_momentum=0)
    model.fit(X, Y, batch_size=12, **QUIET)
    model.set_weights(weights := make(seed=7).get_weights())
    model.optimizer.learning_rate = 0.0
    model.fit(X[:12], Y[:12], batch_size=12, **QUIET)
    assert_like(model, weights)


def test_private_training_ends_with_its_budget_and_remembers_it():
    folder = Path(tempfile.gettempdir(), f"covey-privacy-{group.broadcast(os.getpid())}")
    settings = {"local_steps": 2, "dp_clip": 1e-3, "dp_noise": 4, "dp_epsilon": 3, "privacy_record": folder}
    spent = []
    for _ in range(2):
        model = covey.keras.distribute(make(), "federated", **settings)
        history = model.fit(*own_rows(RANK), batch_size=4, epochs=50, **QUIET).history
        spent.append((len(history["epsilon"]), history["epsilon"][-1]))
        assert_same_on_all(model)
        assert_like(model, make().get_weights(), 0.1 if len(spent) == 1 else 0)  # No change has passed unclipped.
    rounds = max(count for count in range(1, 99) if covey.privacy_epsilon(1, 4, count, 1e-5) <= 3)
    assert 1 < spent[0][0] < 50
    assert spent[0][1] == pytest.approx(covey.privacy_epsilon(1, 4, rounds, 1e-5))
    assert spent[1] == (1, spent[0][1])
    group.barrier()
    if RANK == 0:
        shutil.rmtree(folder)


@pytest.mark.parametrize(("compression", "tolerance"), [("bfloat16", 3e-3), ("int8", 5e-3), ("powersgd", 1e-4)])
def test_compression_stays_close_to_one_process(compression, tolerance):
    """The gradient of a batch of 6 rows has the rank 6 at most, which PowerSGD keeps."""
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        body = [layers.Dense(256, "tanh"), layers.Reshape((4, 64)), layers.Conv1D(96, 4), layers.Flatten()]
        models.append(keras.Sequential([keras.Input((4,)), *body, layers.Dense(3, "softmax")]))
        models[-1].compile(optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    expected, model = models[0], covey.keras.distribute(models[1], compression=compression)
    for one in models:
        one.fit(X[:24], Y[:24], batch_size=6, **QUIET)
    assert_like(model, expected.get_weights(), tolerance)
    assert_same_on_all(model)
    assert compression == "powersgd" or np.abs(model.get_weights()[2] - expected.get_weights()[2]).max() > 1e-6


@pytest.mark.parametrize(
    ("make_optimizer", "cause"),
    [(optimizers.Lion, "Lion, but only SGD"), (lambda: optimizers.Adam(use_ema=True), "use_ema")],
)
def test_what_servers_cannot_run_is_refused_by_name(make_optimizer, cause):
    with pytest.raises(covey.Error, match=cause):
        covey.keras.distribute(make(make_optimizer()), "parameter-server", staleness=1).fit(X, Y)


def test_wrong_settings_are_refused_at_once():
    with pytest.raises(covey.Error, match="staleness is a setting of"):
        covey.keras.distribute(make(), "local-sgd", staleness=1)
    with pytest.raises(TypeError, match="did you mean 'local_steps'"):
        covey.keras.distribute(make(), "local-sgd", local_step=1)
    with pytest.raises(covey.Error, match="privacy_record is for"):
        covey.keras.distribute(make(), "federated", privacy_record="folder")
