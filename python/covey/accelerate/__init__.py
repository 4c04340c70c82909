"""Hugging Face Accelerate: use `Accelerator` in place of its own."""

from covey._libraries.versions import require

require("accelerate")

from covey.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
