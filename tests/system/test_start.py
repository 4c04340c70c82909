import json
import re
import socket

import pytest
from hosts import PORT
from jobs import free_port, rank_variables, run

SUM = ("probe", "sum", 1 << 20)


@pytest.mark.parametrize("families", [(4,), (6,), (4, 6)], ids=["ipv4", "ipv6", "both"])
def test_hosts_whose_own_names_are_loopback_and_whose_interfaces_differ(make_hosts, start, families):
    for rank, process in enumerate(make_hosts(3, families=families).start_ranks(start, *SUM)):
        assert f"rank {rank} of 3" in process.finish()


def test_a_name_with_two_families_of_which_one_is_blocked(make_hosts, start):
    hosts = make_hosts(2, families=(4, 6))
    hosts.filter(0, "meta nfproto ipv6 meta l4proto tcp reject")
    for process in hosts.start_ranks(start, *SUM):
        assert "ready" in process.finish()


def test_an_unreachable_chief_lists_the_addresses_tried(make_hosts):
    hosts = make_hosts(2, families=(4, 6))
    variables = rank_variables(1, 2, PORT, "host0") | {"COVEY_KEY": "k", "COVEY_TIMEOUT": 0.5}
    errors = run(*hosts.on(1, *SUM), env=variables, status=1).stderr
    assert f"10.78.0.1:{PORT}" in errors
    assert f"[fd78::1]:{PORT}" in errors


def test_a_job_across_hosts_without_a_key_is_refused(make_hosts, start):
    for process in make_hosts(2).start_ranks(start, *SUM, address="10.78.0.1", env={"COVEY_KEY": ""}):
        assert "set COVEY_KEY" in process.finish(1)


def test_a_firewall_that_opens_one_range(make_hosts, start):
    hosts = make_hosts(3)
    for index in range(3):
        hosts.filter(index, f"tcp flags & (syn|ack) == syn tcp dport != {PORT}-{PORT + 3} drop")
    for process in hosts.start_ranks(start, *SUM, env={"COVEY_PORTS": f"{PORT}-{PORT + 3}"}):
        assert "ready" in process.finish()
    assert "COVEY_PORTS" in hosts.start_ranks(start, *SUM, env={"COVEY_TIMEOUT": 2})[1].finish(1)


def test_shared_memory_needs_no_room_in_dev_shm(make_hosts):
    script = f"covey run -n 3 -- probe sum {16 << 20} && ls -A /dev/shm && cat /sys/class/net/lo/statistics/tx_bytes"
    *ready, loopback_bytes = run(*make_hosts(1).on(0, "sh", "-c", script)).stdout.splitlines()
    assert ["ready" in line for line in ready] == [True] * 3
    assert int(loopback_bytes) < 1 << 20


def test_tf_config_on_ipv6_loopback_with_an_evaluator(make_hosts, start):
    hosts = make_hosts(1)
    cluster = {"master": [f"[::1]:{PORT}"], "worker": [f"[::1]:{PORT + 1}"]}
    tasks = {"master": "rank 0 of 2", "worker": "rank 1 of 2", "evaluator": "rank 0 of 1"}
    configs = [json.dumps({"cluster": cluster, "task": {"type": task, "index": "0"}}) for task in tasks]
    processes = [start(*hosts.on(0, *SUM), env={"TF_CONFIG": config}) for config in configs]
    for process, expected in zip(processes, tasks.values(), strict=True):
        assert expected in process.finish()


def test_local_jobs_that_start_at_once_stay_apart(start):
    jobs = {size: start("covey", "run", "-n", size, "--", *SUM) for size in (2, 3, 8)}
    for size, job in jobs.items():
        assert sorted(re.findall(r"rank (\d) of (\d)", job.finish())) == [(str(r), str(size)) for r in range(size)]


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        errors = run("covey", "run", "-n", 2, "--port", port, "--", *SUM, status=1).stderr
    assert f"port {port} " in errors.splitlines()[-1]


def test_a_rank_that_never_comes_is_named(start):
    port = free_port()
    processes = [start(*SUM, env=rank_variables(rank, 3, port) | {"COVEY_TIMEOUT": 2}) for rank in (0, 2)]
    for process in processes:
        assert "rank 1 never came" in process.finish(1)


def test_ranks_that_mpirun_starts():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]
    done = run(*mpirun, *SUM, env={"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()})
    assert sorted(re.findall(r"rank (\d) of 3", done.stdout)) == ["0", "1", "2"]


def test_the_variables_of_srun_with_pmi2(start):
    """The slow tests have the real srun."""
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "PMI_SIZE": 2, "MASTER_PORT": free_port()}
    tasks = [start(*SUM, env=step | {"SLURM_PROCID": rank, "PMI_RANK": rank}) for rank in range(2)]
    for rank, task in enumerate(tasks):
        assert f"rank {rank} of 2" in task.finish()


@pytest.mark.slow
@pytest.mark.parametrize("excess", [-1, 0, 1])
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_buffers_around_two_gibibytes(excess, transport):
    done = run("covey", "run", "-n", 2, "--", "probe", "sum", 2**31 + excess, env={"COVEY_TRANSPORT": transport})
    assert done.stdout.count("ready") == 2
