"""Refuses too old a PyTorch, before any other module can trip over it."""

import torch

# Before 2.5 a backward pass cannot tell whether its graph is kept, which every linear layer asks.
_OLDEST = (2, 5)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST:
    raise ImportError(
        f"Covey needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or newer, and this is {torch.__version__}; "
        "run: pip install --upgrade torch"
    )
