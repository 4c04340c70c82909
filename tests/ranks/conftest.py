"""Every rank of a real job runs the tests in this folder; tests/system/test_python.py starts them."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def folder(request):
    """The same on all ranks."""
    return Path(os.environ["TEST_FOLDER"], request.node.name)
