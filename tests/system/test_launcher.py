import json
import os
import re
import signal

import pytest
from hosts import LoopbackHosts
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


def test_sixteen_workers_get_past_sshd_s_default_limit(make_hosts, start):
    hosts = make_hosts(2)
    command = ["covey", "run", "--hosts", "host1:16", "--", "printenv", "RANK"]
    output = run(*hosts.on(0, *command), env=hosts.start_sshd(start)).stdout
    assert sorted(int(line.split()[1]) for line in output.splitlines()) == [*range(16)]


def test_a_login_that_a_busy_sshd_drops_is_tried_again(tmp_path):
    hosts = LoopbackHosts(tmp_path / "hosts")
    drop = "echo 'kex_exchange_identification: read: Connection reset by peer' >&2; exit 255"
    (tmp_path / "busy").write_text(f'case "$*" in *shepherd*) mkdir dropped 2>&- && {{ {drop}; }}; esac; exec "$@"')
    variables = {"COVEY_SSH": f"sh busy {hosts.variables['COVEY_SSH']}"}
    done = covey_run("--hosts", "desk", script="echo ran", env=variables, cwd=tmp_path)
    assert (done.stdout.count("ran"), done.stderr) == (1, "")
    assert (tmp_path / "dropped").exists()


MPI = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_under_nohup_a_job_outlives_its_terminal(start, tmp_path, transport):
    script = "echo up; until [ -e go ]; do sleep 0.05; done; sleep 1; echo survived"
    words = ["nohup", "covey", "run", "-n", 2, "--transport", transport, "--", "sh", "-c", script]
    job = start(*words, env=MPI, cwd=tmp_path)
    job.wait_for("up", 2)
    job.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()
    assert job.finish().count("survived") == 2


def test_settings_reach_remote_workers(tmp_path):
    hosts = LoopbackHosts(tmp_path / "hosts")
    hosts.set_own("laptop", "COVEY_MEMORY=7 COVEY_TIMEOUT=8")
    shared = ["NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "COVEY_GPU_LIBRARY", "COVEY_SIMD", "COVEY_MEMORY", "COVEY_TIMEOUT"]
    shared.append("COVEY_OF_A_LATER_RELEASE")
    own = ["COVEY_HOST", "COVEY_HOME", "NCCL_HOSTID", "UNRELATED"]
    variables = hosts.variables | dict.fromkeys(shared + own, 99)
    output = covey_run("--hosts", "desk,laptop", "--env", "NCCL_DEBUG=INFO", script="env", env=variables).stdout
    desk, laptop = (dict(re.findall(rf"\[{rank}\] (\w+)=(.*)", output)) for rank in range(2))
    expected = dict.fromkeys(shared, "99") | dict.fromkeys(own) | {"NCCL_DEBUG": "INFO"}
    assert {name: desk.get(name) for name in expected} == expected
    assert {name: laptop.get(name) for name in expected} == expected | {"COVEY_MEMORY": "7"}


@pytest.mark.parametrize(("options", "seen"), [([], ["0:4", "1:GPU-x"]), (["--no-pin"], ["0:4,GPU-x", "1:4,GPU-x"])])
def test_gpus_are_divided_under_mpirun(options, seen):
    script, variables = 'echo "$LOCAL_RANK:$CUDA_VISIBLE_DEVICES"', MPI | {"CUDA_VISIBLE_DEVICES": "4,GPU-x"}
    done = covey_run("-n", 2, "--transport", "mpi", *options, script=script, env=variables)
    assert sorted(done.stdout.split()) == seen


def test_a_worker_that_asks_for_a_hidden_gpu_is_told_the_cure():
    script = "[ $RANK = 0 ] || { echo 'CUDA error: invalid device ordinal' >&2; exit 1; }"
    errors = covey_run("-n", 2, script=script, env={"CUDA_VISIBLE_DEVICES": "0,1"}, status=1).stderr
    assert errors.endswith("cuda:LOCAL_RANK needs --no-pin\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_gpus_are_found_under_wsl(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\nfor n in 0 1; do echo "GPU $n: RTX (UUID: GPU-$n)"; done\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    script = "mount -t tmpfs dev /dev && touch /dev/null /dev/dxg && covey run -n 2 -- printenv CUDA_VISIBLE_DEVICES"
    done = run("unshare", "--mount", "sh", "-c", script, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert sorted(done.stdout.splitlines()) == ["[0] 0", "[1] 1"]
