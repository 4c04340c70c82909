"""On the emulator, whose NCCL connects only if it is told the right interface."""

import shutil
from pathlib import Path

import pytest
from hosts import PORT
from jobs import rank_variables, run

EMULATOR = Path(shutil.which("covey")).parents[1] / "lib" / "libemulated_gpu.so"


@pytest.mark.parametrize("choice", ["", "variable", "file"])
def test_nccl_takes_the_interface_that_covey_uses_unless_told_otherwise(choice, make_hosts, start, tmp_path):
    hosts = make_hosts(2)
    for index in range(2):
        run(*hosts.on(index, "sh", "-c", "ip link add br0 up type bridge && ip addr add 172.17.0.1/16 dev br0"))
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=br0\n" if choice == "file" else "NCCL_DEBUG=WARN\n")
    variables = {"COVEY_KEY": "secret", "COVEY_GPU_LIBRARY": EMULATOR, "HOME": tmp_path}
    variables |= {"NCCL_SOCKET_IFNAME": "br0"} if choice == "variable" else {}
    workers = [
        start(
            *hosts.on(rank, "gpu_loop", tmp_path / "saved", "cpu", "cpu"),
            env=rank_variables(rank, 2, PORT, "host0") | variables | {"EMULATED_INTERFACE": interface},
        )
        for rank, interface in enumerate(["eth0", "enp3s0"])
    ]
    chief, other = (worker.finish() for worker in workers)
    assert "the weights agree" in chief
    assert "the weights agree" in other
    assert ("hosts' memory, since NCCL cannot connect" in chief) == bool(choice)
