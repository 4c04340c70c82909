"""Train a model on several processes and machines, with the result that one process would give.

`init()` joins the job. `covey.torch`, `covey.keras` and `covey.tensorflow` adapt a framework, and import it.
"""

from covey._core import Error, MismatchError, PeerError, privacy_epsilon
from covey._core import version as __version__
from covey._group import Group, Work
from covey._job import init
from covey._metrics import Mean

__all__ = ["Error", "Group", "Mean", "MismatchError", "PeerError", "Work", "__version__", "init", "privacy_epsilon"]
