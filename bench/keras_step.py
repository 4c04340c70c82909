"""Times a step of mlp in Keras, and prints the median as one JSON line. Run it under on-hosts.

covey       covey.keras.distribute, and fit()
mirrored    a loop under TensorFlow's MultiWorkerMirroredStrategy, which Keras 3's fit() does not support
"""

import itertools
import json
import os
import statistics
import sys
import time
from typing import Any

import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ROWS, WARM_UP, STEPS = 64 * SIZE, 10, 60
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(ROWS, 784)).astype(np.float32), RANDOM.integers(10, size=ROWS)


def build() -> tuple[Any, Any]:
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(2048, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)]), keras.optimizers.AdamW(1e-4)


def with_covey(clock: list[float], losses: list[float]) -> None:
    import covey.keras
    import keras

    def note(_: int, logs: dict[str, float]) -> None:
        losses.append(logs["loss"])
        clock.append(time.perf_counter())

    model, optimizer = build()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    covey.keras.distribute(model)
    x, y = np.tile(X, (WARM_UP + STEPS, 1)), np.tile(Y, WARM_UP + STEPS)
    model.fit(x, y, ROWS, shuffle=False, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)])


def with_mirrored_strategy(clock: list[float], losses: list[float]) -> None:
    import tensorflow as tf

    workers = [f"127.0.0.1:{int(os.environ['MASTER_PORT']) + 1 + rank}" for rank in range(SIZE)]
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": RANK}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = build()
        optimizer.build(model.trainable_variables)
    x, y = (tf.constant(np.array_split(array, SIZE)[RANK]) for array in (X, Y))

    def step() -> Any:
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(each, global_batch_size=ROWS)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    compiled = tf.function(lambda: strategy.run(step))
    for _ in range(WARM_UP + STEPS):
        losses.append(float(compiled()))
        clock.append(time.perf_counter())


def main() -> None:
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # It halves the passes' time, and is the default only on some processors.
    clock: list[float] = []
    losses: list[float] = []
    {"covey": with_covey, "mirrored": with_mirrored_strategy}[sys.argv[1]](clock, losses)
    assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
    if RANK == 0:
        print(json.dumps({"ms": 1e3 * statistics.median(b - a for a, b in itertools.pairwise(clock[WARM_UP:]))}))


if __name__ == "__main__":
    main()
