"""PyTorch: `distribute` the model and its optimizer, and take batches from a `Loader`."""

from covey.torch import _requirement, backend  # noqa: F401
from covey.torch._checkpoint import load, resume, save, save_on_sigterm
from covey.torch._distribute import distribute
from covey.torch._evaluator import evaluate
from covey.torch._loader import Loader
from covey.torch._metrics import gather
from covey.torch._optimizer import Optimizer

__all__ = ["Loader", "Optimizer", "distribute", "evaluate", "gather", "load", "resume", "save", "save_on_sigterm"]

backend.register()
