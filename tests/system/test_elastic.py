import json
import os
import re
import shutil
import signal

import pytest
from clusters import commits, rows_by_step
from jobs import ROOT, descendants, run, wait_until
from safetensors.torch import load_file

import torch

LOOP = ROOT / "tests" / "support" / "elastic_loop.py"
QUICK = {"COVEY_TIMEOUT": 3, "COVEY_START_TIMEOUT": 120}


def launch(start, folder, *options, env=None, **settings):
    return start("covey", "run", *options, "--", "python", LOOP, folder / "run", json.dumps(settings), env=env)


def reference(**settings):
    script = "import elastic_loop, json, sys, safetensors.torch as s\n"
    script += "model = elastic_loop.train(elastic_loop.Path(), plain=True, **json.loads(sys.argv[2]))\n"
    return script + "s.save_file(model.state_dict(), sys.argv[1])", json.dumps(settings)


def assert_as_one_process(folder, output, steps=96, **settings):
    script, arguments = reference(**settings)
    run("python", "-c", script, folder / "expected", arguments, cwd=LOOP.parent)
    actual = load_file(folder / "run" / "checkpoint" / "model.safetensors")
    torch.testing.assert_close(actual, load_file(folder / "expected"), atol=1e-9, rtol=0)
    assert set(re.findall(r"done after (\d+) passes", output)) == {str(steps)}


def assert_each_sample_is_in_one_step(output, samples, steps_per_epoch):
    steps = rows_by_step(output)
    assert sorted(steps) == list(range(1, len(steps) + 1))
    for first in range(1, len(steps), steps_per_epoch):
        assert sorted(row for step in range(first, first + steps_per_epoch) for row in steps[step]) == [*range(samples)]


def sizes(output):
    found = [shares[0][0] for _, shares in sorted(commits(output).items())]
    return [size for size, before in zip(found, [0, *found], strict=False) if size != before]


def test_the_chief_dies_between_backward_and_update_and_is_replaced(start, tmp_path):
    faults = [[0, 8, "update", "SIGKILL"]]
    output = launch(start, tmp_path, "-n", 3, "--min", 2, faults=faults, hold=[8, 3], norm=True).finish()
    assert sizes(output) == [3, 2, 3]
    assert_each_sample_is_in_one_step(output, 60, 8)
    assert_as_one_process(tmp_path, output, norm=True)


def test_powersgd_survives_a_loss_and_a_newcomer(start, tmp_path):
    """A batch of 8 rows has gradients of rank 8 at most, so the result is still that of one process."""
    settings = {
        "faults": [[1, 8, "update", "SIGKILL"]],
        "hold": [8, 3],
        "compression": "powersgd",
        "compression_rank": 10,
    }
    output = launch(start, tmp_path, "-n", 3, "--min", 2, kind="SGD", **settings).finish()
    assert sizes(output) == [3, 2, 3]
    assert "powersgd: 1 parameter" in output
    assert_as_one_process(tmp_path, output, kind="SGD")


@pytest.mark.slow
def test_under_its_minimum_the_job_waits_for_a_fresh_worker(start, tmp_path):
    """With an optimizer that is not fused, clipping, two passes to a step, and range() for the epochs."""
    settings = {"kind": "Adamax", "accumulate": 2, "loop": "range"}
    options = ["-n", 2, "--min", 2, "--restarts", 0]
    job = launch(start, tmp_path, *options, env={"COVEY_KEY": "k"}, faults=[[1, 15, "forward", "SIGKILL"]], **settings)
    job.wait_for("the job needs 2 and has 1")
    port = re.search(r"COVEY_JOINS=1 COVEY_STORE=\S+:(\d+)", job.output)[1]
    variables = {"COVEY_KEY": "k", "COVEY_JOINS": 1, "COVEY_STORE": f"localhost:{port}"}
    fresh = start("python", LOOP, tmp_path / "elsewhere", json.dumps(settings | {"loop": "epochs"}), env=variables)
    output = job.finish() + fresh.finish()
    assert min(commits(fresh.output)) == 15
    assert_each_sample_is_in_one_step(output, 60, 4)
    assert_as_one_process(tmp_path, output, 48, **settings)


@pytest.mark.slow
def test_a_frozen_worker_is_left_out_and_comes_back(start, tmp_path):
    settings = {"faults": [[1, 7, "update", "SIGSTOP"]], "hold": [20, 3], "loop": "range"}
    job = launch(start, tmp_path, "-n", 3, "--min", 1, env=QUICK, **settings)
    job.wait_for("step 20 of 2")
    os.kill(int((tmp_path / "1-7-update-SIGSTOP").read_text()), signal.SIGCONT)
    output = job.finish()
    assert sizes(output) == [3, 2, 3]
    assert_each_sample_is_in_one_step(output, 60, 8)
    assert_as_one_process(tmp_path, output)


def workers_of(job):
    return [pid for pid in descendants(job.pid) if open(f"/proc/{pid}/comm").read() == "elastic_loop\n"]


def assert_as_undisturbed(folder, epochs, result):
    run("elastic_loop", epochs, folder / "undisturbed")
    weights = [load_file(path / "model.safetensors") for path in (result, folder / "undisturbed")]
    torch.testing.assert_close(*weights, atol=1e-9, rtol=0)


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow").touch()
    return tmp_path / "slow"


def test_after_the_loss_of_everything_and_of_the_disk_it_resumes_from_its_checkpoint(start, tmp_path, slow):
    job = start("covey", "run", "-n", 2, "--min", 2, "--", "elastic_loop", 8, "out", slow, cwd=tmp_path)
    job.wait_for("step 23 of")
    workers = workers_of(job)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in workers:
            os.kill(pid, number)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    slow.unlink()
    output = job.finish()
    assert int(re.search(r"going on with 2 workers from step (\d+)", output)[1]) in (19, 28)
    assert output.count("done after 72 passes") == 2
    assert_as_undisturbed(tmp_path, 8, tmp_path / "out")


@pytest.mark.slow
def test_a_cut_off_worker_commits_nothing_until_it_has_joined_again(start, make_hosts, tmp_path, slow):
    hosts = make_hosts(3)
    command = ["covey", "run", "--hosts", "localhost,host1,host2", "--min", 1, "--"]
    command += [shutil.which("elastic_loop"), 60, tmp_path / "out", slow]
    job = start(*hosts.on(0, *command), env=hosts.start_sshd(start) | QUICK | {"COVEY_TIMEOUT": 2})
    job.wait_for("step 5 of 3")
    hosts.filter(2, "tcp dport != 22 drop")
    job.wait_for("going on with 2 workers")
    job.wait_for("waits for the store")
    hosts.heal(2)
    job.wait_for("1 of them new")
    slow.unlink()
    output = job.finish()
    assert sizes(output) == [3, 2, 3], output
    assert_each_sample_is_in_one_step(output, 100, 9)
    assert_as_undisturbed(tmp_path, 60, tmp_path / "out")


def test_a_worker_that_keeps_failing_ends_the_job_with_its_status(tmp_path):
    script = "elastic_loop 100000 out & until [ -d out ]; do sleep 0.1; done; exit 7"
    done = run("covey", "run", "-n", 2, "--min", 1, "--restarts", 1, "--", "sh", "-c", script, cwd=tmp_path, status=7)
    assert done.stderr.count("it starts again") == 2


STRATEGIES = ["downpour", "parameter-server", "hogwild", "distributed-hogwild", "local-sgd"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_asynchronous_strategies_lose_a_worker_and_take_in_another(start, tmp_path, strategy):
    settings = {"faults": [[0, 20, "update", "SIGKILL"]], "hold": [21, 3], "strategy": strategy}
    settings |= {"staleness": 2} if strategy == "parameter-server" else {}
    output = launch(start, tmp_path, "-n", 3, "--min", 2, **settings).finish()
    assert "going on with 2 workers" in output
    assert "going on with 3 workers" in output
    losses = re.findall(r"passes, loss (\S+)", output)
    assert len(losses) == 3
    assert len(set(losses)) == 1
    assert float(losses[0]) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_lost_server_is_restored(start, tmp_path, staleness):
    settings = {"hold": [10, 99], "strategy": "parameter-server", "staleness": staleness}
    job = launch(start, tmp_path, "-n", 2, "--min", 2, "--servers", 1, **settings)
    job.wait_for("step 14 of")

    def servers():
        return [pid for pid in descendants(job.pid) if b"\0server\0" in open(f"/proc/{pid}/cmdline", "rb").read()]

    [server] = servers()
    os.kill(server, signal.SIGKILL)
    job.wait_for("going on with 2 workers", times=2)
    wait_until(servers)
    (tmp_path / "released").touch()
    output = job.finish()
    assert float(re.search(r"passes, loss (\S+)", output)[1]) < 0.3
    if staleness == 0:
        assert_as_one_process(tmp_path, output)


def test_what_cannot_survive_is_refused_by_name(tmp_path):
    (tmp_path / "refused.py").write_text("""
import covey.torch, pytest, torch
def distribute(**options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    return covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.1), **options)
for options in [{"shares": [1]}, {"strategy": "hybrid", "layout": {"0": "columns"}}]:
    with pytest.raises(covey.Error, match="cannot be used with --min"):
        distribute(**options)
kept = distribute(strategy="hybrid")
with pytest.raises(covey.Error, match="one distributed optimizer"):
    distribute()
with pytest.raises(covey.Error, match="no sampler or shares"):
    next(iter(covey.torch.Loader(range(4), sampler=range(4))))
""")
    run("covey", "run", "-n", 1, "--min", 1, "--", "python", tmp_path / "refused.py")
