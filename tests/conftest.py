import pytest
from jobs import Processes

pytest_plugins = ["rank_reports"]


@pytest.fixture
def start():
    """Starts a process in the background, and ends it after the test."""
    processes = Processes()
    yield processes.start
    processes.end()


@pytest.fixture
def check_on_ranks(rank_test, request, tmp_path):
    """Passes or fails as `rank_test` does on every rank. See `rank_tests.per_test`.

    It takes the number of ranks, and a function that starts a job and returns its processes. That function gets each
    rank's command and variables, and is called only if no earlier job has run the test.
    """
    return lambda ranks, launch: rank_test.check(request.session.items, ranks, launch, tmp_path)
