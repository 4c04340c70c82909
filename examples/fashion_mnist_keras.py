"""Trains a Keras classifier on Fashion-MNIST: covey run -n 2 -- python fashion_mnist_keras.py FOLDER

You can also start it once on each host, with TF_CONFIG and COVEY_KEY set.
"""

import covey.keras
import fashion_mnist_data as data
import keras
from keras import layers

options = data.arguments(__doc__)
model = keras.Sequential(
    [keras.Input((28, 28)), layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.AdamW(2e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
covey.keras.distribute(model)

model.fit(*data.read(options.folder, "train", options.samples), batch_size=128, epochs=options.epochs, verbose=2)
_, accuracy = model.evaluate(*data.read(options.folder, "t10k", options.samples), batch_size=1000, verbose=0)
if covey.init().rank == 0:
    print(f"accuracy {accuracy:.4f}")
