"""PyTorch Lightning: pass `strategy=CoveyStrategy()` to its `Trainer`."""

from covey._libraries.versions import require

require("lightning")

from covey.lightning._strategy import CoveyStrategy  # noqa: E402

__all__ = ["CoveyStrategy"]
