from jobs import PYTEST, ROOT


def test_weights_that_really_are_late(make_hosts, start):
    """Within one host, new weights are in place when step() returns, and nothing is left to wait for."""
    hosts = make_hosts(2)
    for index in range(2):
        hosts.cap(index, "20mbit")
    tests = [*PYTEST, ROOT / "tests" / "ranks" / "test_late_weights.py"]
    for process in hosts.start_ranks(start, "python", *tests, env={"OMP_NUM_THREADS": 1}):
        assert " passed" in process.finish()
