import covey.tensorflow
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import torch

group = covey.init()
RANK, SIZE = group.rank, group.size
TOTAL = SIZE * (SIZE + 1) // 2

MUTABLE = {
    "numpy": lambda values: np.array(values, np.float32),
    "numpy int16": lambda values: np.array(values, np.int16),
    "torch": lambda values: torch.tensor(values, dtype=torch.float64, requires_grad=True),
    "torch bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
}
IMMUTABLE = {
    "tensorflow": lambda values: tf.constant(values, tf.float16),
    "tensorflow bfloat16": lambda values: tf.constant(values, tf.bfloat16),
    "jax": lambda values: jnp.array(values, jnp.int32),
}
KINDS = MUTABLE | IMMUTABLE


def listed(array):
    return array.tolist() if isinstance(array, torch.Tensor) else np.array(array).astype(float).tolist()


def test_init_gives_the_same_group_again():
    assert covey.init() is group
    assert SIZE > 1


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_on_every_kind_of_array(kind):
    make = KINDS[kind]
    array = make([RANK + 1, 1])
    result = group.all_reduce(array)
    assert listed(result) == [TOTAL, SIZE]
    assert (result is array) if kind in MUTABLE else (listed(array) == [RANK + 1, 1])
    rows = make([[10 * RANK + other] for other in range(SIZE)])
    for result, expected in (
        (group.all_gather(make([RANK])), [[rank] for rank in range(SIZE)]),
        (group.reduce_scatter(rows, op="max"), [[10 * (SIZE - 1) + RANK]]),
        (group.all_to_all_async(rows).wait(), [[10 * rank + RANK] for rank in range(SIZE)]),
        (group.broadcast(make([RANK]), 1), [1]),
    ):
        assert (type(result), result.dtype, listed(result)) == (type(array), array.dtype, expected)
    sent = group.send_async(make([RANK]), (RANK + 1) % SIZE)
    assert listed(group.receive(make([0]), (RANK - 1) % SIZE)) == [(RANK - 1) % SIZE]
    sent.wait()


def test_numbers_views_and_subgroups():
    assert group.all_reduce(RANK + 1) == TOTAL
    assert group.all_reduce(RANK + 1.0, "mean") == TOTAL / SIZE
    assert group.all_reduce(RANK == 1, "max") is True
    whole = np.ones(6)
    group.all_reduce(whole[2:4])
    assert whole.tolist() == [1, 1, SIZE, SIZE, 1, 1]
    assert group.split(RANK % 2).all_reduce(1) == len(range(RANK % 2, SIZE, 2))


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.ones((2, 3)).T, "make it contiguous"),
        (np.broadcast_to(np.ones(2), 2), "read-only"),
        (np.ones(2, complex), "not integers or floats"),
        (np.ones(2, bool), "booleans have no sum"),
        (np.array(["a"]), "DLPack"),
        ([1, 2], "a list"),
    ],
)
def test_unusable_arrays_are_refused(array, words):
    with pytest.raises(covey.Error, match=words):
        group.all_reduce(array)


def dense_model(seed):
    weights = np.random.default_rng(seed).normal(size=(5, 2))
    return [tf.Variable(weights), tf.Variable(np.zeros(2))]


def tape_loss(variables, ids):
    return tf.reduce_mean(tf.square(tf.gather(variables[0], ids) + variables[1] - 1))


IDS = [np.arange(rank, 2 * rank + 1) % 5 for rank in range(SIZE)]


def three_steps_alone():
    variables = dense_model(0)
    for _ in range(3):
        with tf.GradientTape() as tape:
            value = tape_loss(variables, np.concatenate(IDS))
        for variable, gradient in zip(variables, tape.gradient(value, variables), strict=True):
            variable.assign_sub(0.5 * tf.convert_to_tensor(gradient))
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["tf.function", "eager"])
def test_a_gradient_tape_loop(wrap):
    variables = dense_model(RANK)
    reducer = covey.tensorflow.Reducer(variables)

    @wrap
    def step(ids):
        with tf.GradientTape() as tape:
            value = tape_loss(variables, ids)
        for variable, gradient in zip(variables, reducer(tape.gradient(value, variables), tf.size(ids)), strict=True):
            variable.assign_sub(0.5 * gradient)

    for _ in range(3):
        step(tf.constant(IDS[RANK]))
    for variable, expected in zip(variables, three_steps_alone(), strict=True):
        np.testing.assert_allclose(variable, expected)


def test_a_session_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = dense_model(RANK)
        ids = tf.compat.v1.placeholder(tf.int64, [None])
        reducer = covey.tensorflow.Reducer(variables)
        gradients = reducer(tf.gradients(tape_loss(variables, ids), variables), tf.size(ids))
        step = tf.compat.v1.train.GradientDescentOptimizer(0.5).apply_gradients(zip(gradients, variables, strict=True))
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(reducer.broadcast())
        for _ in range(3):
            session.run(step, {ids: IDS[RANK]})
        results = session.run(variables)
    for result, expected in zip(results, three_steps_alone(), strict=True):
        np.testing.assert_allclose(result, expected)
