"""Starts tests/ranks/test_keras_habits.py on every rank of a job."""

import pytest
from rank_tests import PytestFiles, per_test


@pytest.mark.parametrize(
    ("rank_test", "back_end", "workers"),
    per_test(PytestFiles("keras_habits"), fast=[("torch", 2)], slow=[("tensorflow", 3)]),
)
def test_keras_s_habits(back_end, workers, check_on_ranks, start):
    def launch(command, variables):
        variables |= {"KERAS_BACKEND": back_end, "OMP_NUM_THREADS": 1}
        return [start("covey", "run", "-n", workers, "--", *command, env=variables)]

    check_on_ranks(workers, launch)
