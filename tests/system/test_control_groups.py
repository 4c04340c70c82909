"""Each process sees control groups that the test has written, in a mount namespace of its own."""

import os

import pytest
from jobs import free_port, rank_variables, run

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")

ENTER = 'mount --bind "$1/mount" /sys/fs/cgroup && mount --bind "$1/own" /proc/$$/cgroup && shift && exec "$@"'


def container(folder, limits):
    """Its first process is in /job/step/task. The limits at the top hold for that one's children too."""
    (folder / "mount/job/step/task").mkdir(parents=True)
    (folder / "mount/job/step/task/memory.max").write_text("max\n")
    (folder / "own").write_text("0::/job/step/task\n")
    for name, text in limits.items():
        (folder / "mount" / name).write_text(f"{text}\n")
    return ["unshare", "--mount", "sh", "-c", ENTER, "sh", folder]


def test_workers_divide_the_limit_of_a_group_above_theirs(start, tmp_path):
    """A split layer that fits nowhere is dealt in proportion to the workers' memory."""
    script = """
import torch, covey.torch
from torch.utils.flop_counter import FlopCounterMode
model = torch.nn.Linear(512, 512)
_, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()), "hybrid", layout={"weight": "rows"})
with FlopCounterMode(display=False) as counter:
    model(torch.ones(1, 512))
work = covey.init().all_gather(counter.get_total_flops())
print("shares", (work / work.sum()).round(2).tolist())
"""
    shared, apart = (container(tmp_path / name, {"job/memory.max": 1 << 20}) for name in ("shared", "apart"))
    port = free_port()
    workers = [
        start(*place, "python", "-c", script, env=rank_variables(rank, 3, port))
        for rank, place in enumerate([shared, shared, apart])
    ]
    for worker in workers:
        assert "shares [0.25, 0.25, 0.5]" in worker.finish()


def test_a_worker_gets_no_more_threads_than_the_cpu_quota_can_run(tmp_path):
    place = container(tmp_path, {"cpu.max": "100000 100000"})
    assert run(*place, "covey", "run", "-n", 1, "--", "printenv", "OMP_NUM_THREADS").stdout.split()[-1] == "1"
