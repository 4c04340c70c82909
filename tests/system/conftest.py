import os

import pytest
from hosts import Hosts
from ignite_nodes import Ignite
from jobs import BUILD_SECONDS, ROOT, Processes, find_conda, run


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("COVEY_", "MASTER_", "OMP_", "SLURM_")) or name in ("RANK", "WORLD_SIZE", "TF_CONFIG"):
            monkeypatch.delenv(name)
    # No test may reach a cluster that the developer's own machine has joined.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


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


@pytest.fixture(scope="session")
def portable_wheel():
    if not find_conda():
        pytest.skip("./dev wheel builds with conda")
    run(ROOT / "dev", "wheel", timeout=BUILD_SECONDS)
    return max((ROOT / "dist").glob("covey-*.whl"), key=os.path.getmtime)
