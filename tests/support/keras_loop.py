"""Two calls of `fit` with faults on the way. Its argument is JSON: the strategy's settings, and the faults.

A fault is [RANK, the callback's hook, how often that hook has run]. Each happens once in a folder.
"""

import json
import os
import sys
import time
from pathlib import Path

import covey.keras
import keras
import numpy as np

SETTINGS = json.loads(sys.argv[1])
FAULTS, AWAITED = SETTINGS.pop("faults", []), SETTINGS.pop("awaited", 0)
X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
IS_NEW = os.environ.get("COVEY_JOINS") == "1"
HOOKS = ("on_train_batch_begin", "on_test_batch_end", "on_epoch_end", "on_train_end")


class Faults(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = dict.fromkeys(HOOKS, 0)
        for hook in HOOKS:
            setattr(self, hook, lambda *_, hook=hook, **__: self.count(hook))

    def count(self, hook):
        self.calls[hook] += 1
        fault = [int(os.environ["RANK"]), hook, self.calls[hook]]
        if fault in FAULTS and not Path(f"fault {fault}").exists():
            Path(f"fault {fault}").touch()
            os._exit(9)
        is_waiting = covey.init().size < AWAITED and not IS_NEW
        if is_waiting and hook == "on_train_batch_begin":  # The replacement must come before the job ends.
            while not Path("replacement").exists():
                time.sleep(0.05)
            time.sleep(0.3)


keras.utils.set_random_seed(0)
layers = [
    keras.layers.Dense(8, "tanh"),
    keras.layers.BatchNormalization(momentum=0.5),
    keras.layers.Dense(3, "softmax"),
]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile(keras.optimizers.Adam(0.02, epsilon=1e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
if not SETTINGS.pop("plain", False):
    covey.keras.distribute(model, **SETTINGS.pop("options", {}))
if IS_NEW:
    model.evaluate(X, Y, verbose=0)  # It loads the rest of the back end, which would otherwise delay the join.
    Path("replacement").touch()
callbacks = [Faults(), keras.callbacks.CSVLogger("log.csv", append=True)]
history = {}
for epochs in (2, 3):
    fitted = model.fit(
        X, Y, 8, epochs, 0, callbacks, validation_split=0.2, shuffle=SETTINGS.get("shuffle", False)
    ).history
    history = {name: values[-1] for name, values in fitted.items()}
weights = np.concatenate([values.ravel() for values in model.get_weights()]).tolist()
Path(f"result-{os.environ['RANK']}.json").write_text(json.dumps([weights, history, int(model.optimizer.iterations)]))
