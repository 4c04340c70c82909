"""Each cell of docs/combinations.md works, is refused or is logged, as the page says."""

import shutil
import sys
from pathlib import Path

import pytest
from jobs import PYTEST, ROOT, run
from marks import slow_but

sys.path.append(str(ROOT / "tools"))
import combinations


def walk(cells, *options, env=None):
    variables = {"TEST_CELLS": " ".join(map(":".join, cells)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, **(env or {})}
    tests = [*PYTEST, ROOT / "tests" / "ranks" / "test_combinations.py"]
    done = run("covey", "run", "-n", combinations.WORKERS, *options, "--", "python", *tests, env=variables)
    assert done.stdout.count(f" {len(cells)} passed") == combinations.WORKERS, done.stdout + done.stderr


def test_the_page_is_what_the_tool_generates():
    assert combinations.PAGE.read_text() == combinations.page(), "run ./dev exec python tools/combinations.py"


def test_the_cells_of_an_ordinary_job():
    walk([(row, column) for row, column in combinations.CELLS if column not in ("min", "gpu")])


@pytest.mark.slow
def test_the_cells_on_emulated_gpus():
    library = Path(shutil.which("covey")).parents[1] / "lib" / "libemulated_gpu.so"
    variables = {"COVEY_GPU_LIBRARY": library, "EMULATED_GPUS": "0,1"}
    walk([(row, "gpu") for row in combinations.ROWS], "--no-pin", env=variables)


@pytest.mark.parametrize("row", slow_but("hybrid", "powersgd", every=combinations.ROWS))
def test_a_cell_of_an_elastic_job(row):
    """Each needs a job of its own, since an elastic job has one optimizer."""
    walk([(row, "min")], "--min", 1, "--restarts", 0)
