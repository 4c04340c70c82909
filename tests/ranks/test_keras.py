import covey.keras
import keras
import numpy as np
import pytest
from keras import layers

group = covey.init()
RANK, SIZE = group.rank, group.size
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(25, 4)).astype(np.float32), RANDOM.integers(3, size=25)


def make(seed=0, *, batch_norm=False, optimizer=None):
    keras.utils.set_random_seed(seed)
    middle = [layers.BatchNormalization(momentum=0.5)] if batch_norm else []
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "tanh", kernel_regularizer="l2"), *middle, layers.Dense(3, "softmax")]
    )
    model.compile(
        optimizer or keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def assert_like(model, expected):
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
        assert np.array_equal(ours, group.broadcast(np.array(ours)))


class Batches(keras.utils.PyDataset):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return X[self.rows[index]], Y[self.rows[index]]


@pytest.mark.parametrize("batch_norm", [False, True])
def test_fit_and_evaluate_give_one_process_s_weights_and_history(batch_norm, tmp_path):
    options = {"batch_size": 8, "epochs": 3, "shuffle": False, "validation_data": (X[:5], Y[:5]), "verbose": 0}
    expected, model = make(batch_norm=batch_norm), covey.keras.distribute(make(RANK, batch_norm=batch_norm))
    wanted = expected.fit(X, Y, **options).history
    history = model.fit(X, Y, **options).history
    assert_like(model, expected)
    assert history == {name: pytest.approx(values, abs=1e-5) for name, values in wanted.items()}
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected.evaluate(X, Y, verbose=0), abs=1e-5)
    model.save(tmp_path / "model.keras")
    assert_like(keras.saving.load_model(tmp_path / "model.keras"), expected)


@pytest.mark.parametrize("options", [{"weight_decay": 0.2, "epsilon": 0.01}, {"amsgrad": True}, {"clipvalue": 0.05}])
def test_the_fused_adam_has_keras_s_weights_and_state(options):
    def adam():
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 9), 0.8, 0.9, **options)

    expected, model = make(optimizer=adam()), covey.keras.distribute(make(RANK, optimizer=adam()))
    for one in (expected, model):
        one.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_like(model, expected)
    for ours, theirs in zip(model.optimizer.variables, expected.optimizer.variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_reducers_give_one_process_s_weights():
    expected, model = make(), covey.keras.distribute(make(RANK), "reduction-server")
    for one in (expected, model):
        one.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_like(model, expected)
    for strategy in ("downpour", "pipeline"):
        with pytest.raises(covey.Error, match=f"{strategy} is for PyTorch"):
            covey.keras.distribute(make(), strategy)


def test_a_model_that_is_built_by_its_first_batch_and_evaluated_in_mid_epoch():
    models = []
    for seed in (0, RANK):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        models.append(covey.keras.distribute(model) if models else model)
        peek = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs, m=model: m.evaluate(X, Y, verbose=0)
        )
        model.fit(X, Y, batch_size=16, shuffle=False, verbose=0, callbacks=[peek])
    assert_like(*reversed(models))


def test_all_resume_from_rank_zero_s_backup(tmp_path):
    def interrupt(epoch, _):
        if epoch == 2:
            raise InterruptedError

    options = {"batch_size": 8, "epochs": 4, "shuffle": False, "verbose": 0}
    callbacks = [keras.callbacks.BackupAndRestore(tmp_path), keras.callbacks.LambdaCallback(interrupt)]
    with pytest.raises(InterruptedError):
        covey.keras.distribute(make()).fit(X, Y, callbacks=callbacks, **options)
    expected, model = make(), covey.keras.distribute(make(5))
    expected.fit(X, Y, **options)
    assert model.fit(X, Y, callbacks=callbacks[:1], **options).epoch == [2, 3]
    assert_like(model, expected)


def test_arrays_are_shuffled_as_on_rank_zero():
    expected = make()
    expected.fit(X, Y, batch_size=6, epochs=2, verbose=0)
    model = covey.keras.distribute(make(RANK))
    model.fit(X, Y, batch_size=6, epochs=2, verbose=0)
    assert_like(model, expected)


def test_own_data_with_five_and_six_batches():
    def rows_of(rank):
        return [
            [(7 * rank + 3 * index + row) % 25 for row in range(1 + rank)] for index in range(6 if rank == 0 else 5)
        ]

    merged = [[row for rank in range(SIZE) for rows in rows_of(rank)[index:][:1] for row in rows] for index in range(6)]
    expected, model = make(), covey.keras.distribute(make())
    wanted = expected.fit(Batches(merged), epochs=2, shuffle=False, verbose=0).history
    history = model.fit(Batches(rows_of(RANK)), epochs=2, shuffle=False, verbose=0).history
    assert_like(model, expected)
    assert history["accuracy"] == pytest.approx(wanted["accuracy"])


def test_early_stopping_on_rank_zero_alone():
    def stopper():
        return [keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2, restore_best_weights=True)]

    options = {"batch_size": 8, "epochs": 20, "shuffle": False, "verbose": 0}
    expected, model = make(), covey.keras.distribute(make())
    epochs = expected.fit(X, Y, callbacks=stopper(), **options).epoch
    assert model.fit(X, Y, callbacks=stopper() if RANK == 0 else [], **options).epoch == epochs == [0, 1, 2]
    assert_like(model, expected)


def test_a_nan_on_one_rank_makes_all_skip():
    spoiled = X[:16].copy()
    spoiled[7] = np.nan
    expected, model = make(), covey.keras.distribute(make())
    expected.fit(X[8:16], Y[8:16], batch_size=8, verbose=0)
    model.fit(spoiled, Y[:16], batch_size=8, shuffle=False, verbose=0)
    assert_like(model, expected)


def test_what_cannot_be_supported_is_refused_by_name():
    with pytest.raises(covey.Error, match="compile"):
        covey.keras.distribute(keras.Sequential([layers.Dense(1)]))
    model = covey.keras.distribute(make())
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(reduction="none"))
    with pytest.raises(covey.Error, match="reduction='none'"):
        model.fit(X, Y)
