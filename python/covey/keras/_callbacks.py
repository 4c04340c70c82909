"""The callbacks that write files, which only the chief may run."""

from collections.abc import Callable
from typing import Any

import keras

CHIEF_ONLY = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.CSVLogger,
    keras.callbacks.TensorBoard,
)


class WhileChief(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs a callback on whichever worker is an elastic job's chief."""

    def __init__(self, callback: Any, is_chief: Callable[[], bool]) -> None:
        super().__init__()
        self._callback, self._is_chief = callback, is_chief
        self._has_begun, self._epoch = False, 0
        for part in ("train_batch", "test", "test_batch"):
            for name in (f"on_{part}_begin", f"on_{part}_end"):
                setattr(self, name, self._forwarding(name))
        self.on_epoch_end, self.on_train_end = self._forwarding("on_epoch_end"), self._forwarding("on_train_end")
        self.on_batch_end = self.on_train_batch_end  # Keras would otherwise call it from another thread.

    def on_train_begin(self, logs: Any = None) -> None:
        if self._is_chief():
            self._begin()
            self._callback.on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._forwarding("on_epoch_begin")(epoch, logs)

    def _begin(self) -> None:
        self._has_begun = True
        self._callback.set_model(self.model)
        self._callback.set_params(self.params)

    def _succeed(self) -> None:
        """The new chief must neither go back to the last backup, nor empty the old chief's log."""
        self._begin()
        if isinstance(self._callback, keras.callbacks.CSVLogger):
            self._callback.append = True
        if not isinstance(self._callback, keras.callbacks.BackupAndRestore):
            self._callback.on_train_begin()
        self._callback.on_epoch_begin(self._epoch)

    def _forwarding(self, name: str) -> Callable[..., None]:
        def forward(*arguments: Any, **keywords: Any) -> None:
            if not self._is_chief():
                return
            if not self._has_begun:
                self._succeed()
            getattr(self._callback, name)(*arguments, **keywords)

        return forward
