import pytest
from rank_tests import PytestFiles, per_test


@pytest.mark.parametrize(("rank_test", "workers"), per_test(PytestFiles("late_weights"), fast=[(2,)]))
def test_weights_that_really_are_late(workers, check_on_ranks, make_hosts, start):
    """Within one host, new weights are in place when step() returns, and nothing is left to wait for."""

    def launch(command, variables):
        hosts = make_hosts(workers)
        for index in range(workers):
            hosts.cap(index, "20mbit")
        return hosts.start_ranks(start, *command, env=variables | {"OMP_NUM_THREADS": 1})

    check_on_ranks(workers, launch)
