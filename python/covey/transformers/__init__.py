"""Hugging Face's `Trainer` and its subclasses: call `distribute(trainer)`, and then `trainer.train()`."""

from covey._libraries.versions import require

require("transformers")
require("accelerate")

from covey.transformers._trainer import distribute  # noqa: E402

__all__ = ["distribute"]
