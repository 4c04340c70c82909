"""Starts tests/ranks/test_keras_habits.py on every rank of a job."""

import pytest
from jobs import PYTEST, ROOT, run
from marks import slow_but


@pytest.mark.parametrize(("back_end", "workers"), slow_but(("torch", 2), every=[("torch", 2), ("tensorflow", 3)]))
def test_keras_s_habits(back_end, workers):
    tests = [*PYTEST, ROOT / "tests" / "ranks" / "test_keras_habits.py"]
    variables = {"KERAS_BACKEND": back_end, "OMP_NUM_THREADS": 1}
    done = run("covey", "run", "-n", workers, "--", "python", *tests, env=variables)
    assert done.stdout.count(" passed") == workers
