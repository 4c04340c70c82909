"""Train a model on several processes and machines, with the result that one process would give.

`init()` joins the job. Each of `covey.torch`, `transformers`, `accelerate`, `lightning`, `keras` and `tensorflow`
adapts that library, and imports it.
"""

import importlib
from typing import Any

from covey._core import Error, MismatchError, PeerError, privacy_epsilon
from covey._core import version as __version__
from covey._group import Group, Work
from covey._job import init
from covey._launch import launch
from covey._metrics import Mean

__all__ = [
    "Error",
    "Group",
    "Mean",
    "MismatchError",
    "PeerError",
    "Work",
    "__version__",
    "init",
    "launch",
    "privacy_epsilon",
]


def __getattr__(name: str) -> Any:
    if name not in ("accelerate", "keras", "lightning", "tensorflow", "torch", "transformers"):
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    return importlib.import_module(f"covey.{name}")
