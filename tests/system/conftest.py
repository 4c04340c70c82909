import os

import pytest
from hosts import Hosts
from ignite_nodes import Ignite
from jobs import Processes


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("COVEY_", "MASTER_", "OMP_", "SLURM_")) or name in ("RANK", "WORLD_SIZE", "TF_CONFIG"):
            monkeypatch.delenv(name)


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


@pytest.fixture(scope="session")
def ignite(tmp_path_factory):
    """Two nodes on loopback, which tests share."""
    processes = Processes()
    try:
        yield Ignite(processes.start, tmp_path_factory.mktemp("ignite"), range(2)).start_nodes()
    finally:
        processes.end()


@pytest.fixture
def make_hosts(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("test hosts are network namespaces, which only root can make")
    made = []

    def make(count, **options):
        made.append(Hosts(count, tmp_path / f"hosts{len(made)}", **options))
        made[-1].create()
        return made[-1]

    yield make
    for hosts in made:
        hosts.remove()
