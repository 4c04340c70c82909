import itertools
import os
import signal

import pytest
from jobs import free_port, rank_variables, run

LOOP = ("probe", "loop", 1 << 20)


def start_local(start, command, **variables):
    port = free_port()
    return [start(*command, env=rank_variables(rank, 3, port) | variables) for rank in range(3)]


def all_ready(processes):
    for process in processes:
        process.wait_for("ready")
    return processes


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize(("fault", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "is frozen")])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_or_frozen_rank_is_named_by_all_others(start, transport, fault, words, victim):
    processes = all_ready(
        start_local(start, LOOP, COVEY_TRANSPORT=transport, COVEY_TIMEOUT=1.5, COVEY_START_TIMEOUT=60)
    )
    processes.pop(victim).send_signal(fault)
    for process in processes:
        output = process.finish(1)
        assert f"rank {victim} ({os.uname().nodename}) {words}" in output
        assert "all_reduce" in output


def test_a_busy_rank_is_waited_for_asleep_and_named(start):
    first, *others = start_local(start, ("probe", "late", 4), COVEY_TIMEOUT=1.5, COVEY_START_TIMEOUT=60)
    _, status, usage = os.wait4(first.pid, 0)
    assert status == 0, first.output
    assert "for rank 1 " in first.output
    assert usage.ru_utime + usage.ru_stime < 2, "it spun while it waited"
    for process in others:
        process.finish()


@pytest.mark.parametrize(
    "rule",
    ["meta l4proto tcp reject with tcp reset", "drop", "meta length > 1000 drop"],
    ids=["reset", "drops everything", "drops data and passes heartbeats"],
)
def test_a_broken_link_is_named_by_all(make_hosts, start, rule):
    hosts = make_hosts(3)
    processes = all_ready(hosts.start_ranks(start, *LOOP, env={"COVEY_TIMEOUT": 2, "COVEY_START_TIMEOUT": 60}))
    hosts.filter(2, f"ip saddr {hosts.address(1)} {rule}")
    for process in processes:
        output = process.finish(1)
        assert "rank 1 (host1)" in output or "rank 2 (host2)" in output


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_save_leaves_the_old_or_the_new_checkpoint(tmp_path):
    found = []
    for point in itertools.count(1):
        run("probe", "save", tmp_path, 1, 0)
        status = run("probe", "save", tmp_path, 2, point, status=None).returncode
        found.append(int(run("probe", "load", tmp_path).stdout))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        # The next save is killed too, while it clears up after the first.
        run("probe", "save", tmp_path, 3, 1 + point % 4, status=-signal.SIGKILL)
        assert int(run("probe", "load", tmp_path).stdout) == found[-1]
    assert found == sorted(found)
    assert found.count(1) > 5
    assert found.count(2) > 5
