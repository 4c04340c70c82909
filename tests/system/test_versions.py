"""Which releases of PyTorch Covey takes."""

from jobs import run

SCRIPT = """
import torch
for torch.__version__ in ("1.13.1", "2.4.1+cu121", "2.5.0a0+git1234"):
    try:
        import covey.torch
        print("accepted", torch.__version__)
    except ImportError as error:
        print(error)
"""


def test_too_old_a_pytorch_is_refused_at_import():
    first, second, third = run("python", "-c", SCRIPT).stdout.splitlines()
    assert first.startswith("Covey needs PyTorch 2.5 or newer, and this is 1.13.1")
    assert second.startswith("Covey needs PyTorch 2.5 or newer, and this is 2.4.1+cu121")
    assert third == "accepted 2.5.0a0+git1234"
