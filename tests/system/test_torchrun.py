"""Workers meet again after torchrun has restarted them, though its store still holds what the earlier ones left."""

import pytest
from jobs import free_port, rank_variables
from marks import slow_but

from torch import distributed

WORKER = """
import os, pathlib, sys, time, covey
if sys.argv[1] == "torch.distributed":
    import covey.torch, torch
    torch.distributed.init_process_group("covey")
group = covey.init()
failed = pathlib.Path("failed")
is_first_life = not failed.exists()
group.barrier()
if is_first_life and group.rank == 0:
    time.sleep(600)  # Its agent stops it, and does not count that as a restart.
if is_first_life:
    failed.touch()
    os._exit(1)
print(f"sum {group.all_reduce(21)} after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts")
"""


@pytest.mark.parametrize("way", slow_but("covey.init", every=["covey.init", "torch.distributed"]))
def test_two_agents_of_which_only_one_counts_a_restart(way, start, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    command = ["torchrun", "--nnodes", 2, "--max-restarts", 1, *meeting, "worker.py", way]
    agents = [start(*command, cwd=tmp_path, env={"COVEY_START_TIMEOUT": 60}) for _ in range(2)]
    output = "".join(agent.finish() for agent in agents)
    assert "sum 42 after 0 restarts" in output
    assert "sum 42 after 1 restarts" in output


@pytest.fixture
def start_worker(start):
    """With the store and the variables of an agent."""
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def start_worker(rank, timeout=60):
        variables = {"TORCHELASTIC_USE_AGENT_STORE": True, "COVEY_START_TIMEOUT": timeout}
        return start("probe", "sum", 64, env=rank_variables(rank, 3, store.port) | variables)

    return start_worker


@pytest.mark.parametrize("absent", [0, 2])
def test_a_worker_that_died_before_it_had_joined(absent, start_worker):
    for process in [start_worker(rank) for rank in range(3)]:
        process.finish()
    for process in [start_worker(rank, timeout=2) for rank in range(3) if rank != absent]:
        assert f"rank {absent} never came" in process.finish(1)
    for process in [start_worker(rank) for rank in (2, 1, 0)]:
        assert "of 3" in process.finish()
