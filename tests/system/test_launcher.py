import json
import os
import re
import signal

import pytest
from jobs import free_port, is_running, run, wait_until

# Behind a shell, with a child that has left its session and ignores polite signals.
NESTED = ["sh", "-c", "setsid sh -c 'trap \"\" INT TERM HUP; echo pid $$; exec sleep 600' & probe loop 1000; exit $?"]


def covey_run(*options, script, status=0, **more):
    return run("covey", "run", *options, "--", "sh", "-c", script, status=status, **more)


def wait_until_gone(job):
    pids = re.findall(r"pid (\d+)", job.output)
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_running, pids)), lambda: job.output)


def test_output_is_prefixed_by_rank_and_keeps_its_stream():
    done = covey_run("-n", 2, script='printf "$RANK/$WORLD_SIZE"; echo "oh $LOCAL_RANK" >&2')
    assert sorted(done.stdout.splitlines()) == ["[0] 0/2", "[1] 1/2"]
    assert sorted(done.stderr.splitlines()) == ["[0] oh 0", "[1] oh 1"]


def test_cores_and_threads_are_divided():
    cores = os.sched_getaffinity(0)
    script = "import os; print(os.environ['OMP_NUM_THREADS'], *os.sched_getaffinity(0))"
    lines = run("covey", "run", "-n", min(2, len(cores)), "--", "python", "-c", script).stdout.splitlines()
    shares = [[int(word) for word in line.split()[1:]] for line in lines]
    assert sorted(core for _, *own in shares for core in own) == sorted(cores)
    assert all(threads == len(own) for threads, *own in shares)


def test_the_first_real_failure_is_shown_last_and_gives_the_status():
    script = 'if [ $RANK = 1 ]; then probe sum 8; sleep 1; echo "the real cause" >&2; exit 7; fi; exec probe loop 8'
    errors = covey_run("-n", 3, script=script, status=7).stderr
    assert "has left the job" in errors
    assert errors.splitlines()[-1] == "[1] the real cause"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-n", 2, "--", "no-such-program"], 127, "no-such-program"),
        (["-n", 2, "--", "sh", "-c", "kill -SEGV $$"], 139, "Segmentation fault"),
        (["-n", 2, "python"], 1, "must follow --"),
        (["-n", 0, "--", "true"], 2, "--workers"),
        (["-n", 1, "--hosts", "a,b", "--", "true"], 1, "at least 2 workers"),
        (["--hosts=-oProxyCommand=x", "--", "true"], 1, "not a host's name"),
    ],
)
def test_failures_name_their_cause(arguments, status, words):
    assert words in run("covey", "run", *arguments, status=status).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_the_launcher(start, number):
    port = free_port()
    job = start("covey", "run", "-n", 2, "--port", port, "--grace", 1, "--", *NESTED)
    job.wait_for("pid", 4)
    job.send_signal(number)
    job.finish(-number if number == signal.SIGKILL else 128 + number)
    wait_until_gone(job)
    run("covey", "run", "-n", 2, "--port", port, "--", "probe", "sum", 8)


def test_bench_lists_each_size():
    lines = run("covey", "bench", "allreduce", "-n", 2, "--sizes", "4KiB,1MiB", "--json").stdout.splitlines()
    assert [(line["ranks"], line["bytes"]) for line in map(json.loads, lines)] == [(2, 4096), (2, 1 << 20)]


@pytest.fixture
def cluster(make_hosts, start):
    hosts = make_hosts(3)
    return hosts, hosts.start_sshd(start)


@pytest.mark.parametrize("names", ["host1:2,host2", "localhost:2,host2"])
def test_a_synced_folder_runs_over_ssh(cluster, tmp_path, names):
    hosts, variables = cluster
    folder = tmp_path / "it's here"
    folder.mkdir()
    (folder / "job.sh").write_text('echo "$(hostname) got $1"; probe sum 1000000\n')
    words = "$(touch pwned) 'a b' [c,d]"
    command = ["covey", "run", "--hosts", names, "--sync", folder, "--env", "PATH", "--", "sh", "job.sh", words]
    output = run(*hosts.on(0, *command), env=variables).stdout
    first = "host1" if names.startswith("host1") else "host0"
    for rank, host in enumerate([first, first, "host2"]):
        assert f"[{rank}] {host} got {words}\n" in output
        assert f"[{rank}] ready: rank {rank} of 3" in output
    assert [path.name for path in hosts.home(2).glob(".cache/covey/sync/*/*")] == ["job.sh"]


@pytest.mark.parametrize("fault", ["interrupt", "kill", "cut"])
def test_remote_workers_end_with_the_launcher(cluster, start, fault):
    hosts, variables = cluster
    command = ["covey", "run", "--hosts", "host1,host2", "--env", "PATH", "--", *NESTED]
    job = start(*hosts.on(0, *command), env=variables | {"COVEY_TIMEOUT": 2, "COVEY_START_TIMEOUT": 60})
    job.wait_for("pid", 4)
    if fault == "cut":
        hosts.filter(2, "drop")
    else:
        job.send_signal(signal.SIGINT if fault == "interrupt" else signal.SIGKILL)
    assert job.wait(60) != 0
    wait_until_gone(job)


def test_a_host_that_refuses_ssh_is_named(cluster):
    hosts, variables = cluster
    hosts.filter(2, "tcp dport 22 reject with tcp reset")
    command = ["covey", "run", "--hosts", "host1,host2", "--env", "PATH", "--", "probe", "sum", 8]
    errors = run(*hosts.on(0, *command), env=variables, status=255).stderr
    assert "rank 1 (host2) failed first" in errors
    assert "Connection refused" in errors.splitlines()[-1]
