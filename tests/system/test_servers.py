"""Servers and clients as real processes."""

import json
import signal
import textwrap

import numpy as np
import pytest
from jobs import ROOT, free_port, run
from marks import slow_but
from rank_tests import PytestFiles, per_test
from safetensors.numpy import load_file

LOOP = """
import json, os, sys, time, torch, covey.torch
options = json.loads(sys.argv[1])
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1), **options)
rank = covey.init().rank

def step(update=1):
    (-update * model.weight.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
FOREVER = "step()\nprint('training', os.getpid(), os.environ.get('COVEY_SERVERS'), flush=True)\nwhile True: step()"
JOB = """
[data]
train = "x.npy"
train_labels = "y.npy"
[model]
layers = [{ type = "linear", units = 16 }, "relu", { type = "linear", units = 3 }]
[optimizer]
lr = 0.01
[train]
epochs = 6
batch_size = 20
"""


def script(body, **options):
    return ["python", "-c", LOOP + textwrap.dedent(body), json.dumps(options)]


@pytest.fixture
def job(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 4)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x[:, :3].argmax(1))
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


@pytest.mark.parametrize(
    ("rank_test", "workers", "servers"), per_test(PytestFiles("servers"), fast=[(3, 2)], slow=[(2, 0)])
)
def test_on_every_rank(workers, servers, check_on_ranks, start):
    job = ["covey", "run", "-n", workers, "--servers", servers, "--"]
    check_on_ranks(workers, lambda command, variables: [start(*job, *command, env=variables)])


@pytest.mark.slow
def test_ps_tasks_wait_for_a_late_worker_and_exit_with_0(start):
    cluster = {job: [f"localhost:{free_port()}" for _ in range(2)] for job in ("worker", "ps")}
    command = script(
        "time.sleep(2 * rank)\nstep()\nstep()\noptimizer.join()\nprint('weight', model.weight.item())",
        strategy="parameter-server",
        staleness="unbounded",
    )

    def task(kind, index, *words):
        return start(
            *words, env={"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}
        )

    workers = [task("worker", index, *command) for index in range(2)]
    servers = [task("ps", 0, *command), task("ps", 1, "covey", "server")]
    assert all("weight 4.0" in worker.finish() for worker in workers)
    assert all("weight" not in server.finish() for server in servers)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "is frozen")])
def test_a_lost_server_is_named(start, number, words):
    port = free_port()
    variables = {
        "COVEY_KEY": "secret",
        "COVEY_TIMEOUT": 3,
        "COVEY_START_TIMEOUT": 60,
        "COVEY_SERVERS": f"localhost:{port}",
    }
    server = start("covey", "server", "--port", port, env=variables)
    workers = start("covey", "run", "-n", 2, "--", *script(FOREVER, strategy="downpour"), env=variables)
    workers.wait_for("training", 2)
    server.send_signal(number)
    assert f"server 0 (localhost:{port}) {words}" in workers.finish(1)


def test_federated_clients_dial_out_and_may_drop_out(start, make_hosts):
    hosts = make_hosts(3)
    for client in (1, 2):
        hosts.filter(client, "tcp flags & (syn | ack) == syn drop")
    body = """
        for index in range(6):
            if index == 3 and os.environ["UPDATE"] == "6":
                os._exit(9)
            step(int(os.environ["UPDATE"]))
        optimizer.join()
        print("weight", round(model.weight.item(), 3))
    """
    roles = [{"listen": 7000, "clients": 3}, {"chief": "host0:7000"}, {"chief": "host0:7000"}]
    chief, client, lost = (
        start(
            *hosts.on(index, *script(body, strategy="federated", local_steps=2, **role)),
            env={"COVEY_KEY": "secret", "UPDATE": 3 * index},
        )
        for index, role in enumerate(roles)
    )
    lost.finish(9)
    assert "weight 12.0" in client.finish()
    assert "weight 12.0" in chief.finish()
    assert "a client on host2 has died" in chief.output


@pytest.mark.slow
def test_a_loop_that_evaluates_saves_on_sigterm(start, tmp_path):
    body = f"""
        loader = covey.torch.Loader(range(8), 2)
        covey.torch.save_on_sigterm("{tmp_path}", model, optimizer, loader)
        for epoch in loader.epochs(100_000):
            for _ in loader:
                time.sleep(0.05 * rank)
                step()
            print("epoch", covey.init().all_reduce(epoch, "max"))
    """
    job = start("covey", "run", "-n", 2, "--", *script(body, strategy="downpour"))
    job.wait_for("epoch 1")
    job.terminate()
    job.finish(143)
    assert json.loads((tmp_path / "manifest.json").read_text())["step"] >= 8


@pytest.mark.slow
def test_min_lets_a_job_outlive_a_client():
    body = "step(rank)\nrank == 2 and os._exit(3)\nstep(rank)\noptimizer.join()\nprint(round(model.weight.item(), 3))"
    done = run("covey", "run", "-n", 3, "--min", 2, "--", *script(body, strategy="federated", local_steps=1))
    assert "[0] 1.5" in done.stdout
    assert "failed with status 3; 2 workers are left" in done.stderr


@pytest.mark.slow
def test_an_embedding_sends_its_touched_rows_alone(start, make_hosts):
    code = """
import pathlib, torch, covey.torch
def sent():
    covey.init().barrier()
    return sum(int(path.read_text()) for path in pathlib.Path("/sys/class/net").glob("e*/statistics/tx_bytes"))
for options in ({}, {"staleness": 1}):
    model = torch.nn.Embedding(100_000, 32)
    optimizer = torch.optim.Adagrad(model.parameters())
    covey.torch.distribute(model, optimizer, "parameter-server", **options)
    for step in range(6):
        before = sent() if step == 2 else step > 2 and before
        model(torch.randint(100_000, (50,))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0 < (sent() - before) / 4 < model.weight.nbytes / 50
    optimizer.join()
"""
    for process in make_hosts(2).start_ranks(start, "python", "-c", code):
        process.finish()


def test_hogwild_after_the_parent_ran_a_backward_pass():
    code = f"""
import os, torch, covey.torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
model.weight.sum().backward()
def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="{free_port()}")
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1), "hogwild")
    for turn in range(6):
        if turn % 2 == rank:
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
        covey.init().barrier()
    optimizer.join()
    assert model.weight.item() == -6
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""
    run("python", "-c", code)


def test_job_files_with_synchronous_servers_match_one_process(job, tmp_path):
    run("covey", "train", job, "--out", tmp_path / "alone")
    expected = load_file(tmp_path / "alone/latest/model.safetensors")
    for strategy in ("reduction-server", "parameter-server"):
        run("covey", "train", job, "-n", 3, "--servers", 2, "--strategy", strategy, "--out", tmp_path / strategy)
        for name, weights in load_file(tmp_path / strategy / "latest/model.safetensors").items():
            np.testing.assert_allclose(weights, expected[name], atol=1e-4)


@pytest.mark.parametrize(
    "words",
    slow_but(
        "federated",
        every=[
            "parameter-server staleness=inf",
            "downpour server_lr=0.1",
            "hogwild",
            "distributed-hogwild",
            "local-sgd",
            "federated",
        ],
    ),
)
def test_job_files_learn_stop_on_sigterm_and_resume(words, job, tmp_path, start):
    strategy, *settings = words.split()
    command = ["covey", "train", job, "-n", 2, "--servers", 1, "--strategy", strategy, "--out", tmp_path / "run"]
    command += [word for setting in settings for word in ("--set", f"train.{setting}")]
    endless = start(*command, "--set", "train.epochs=100000")
    endless.wait_for("epoch 6/")
    endless.terminate()
    assert "stopped after step" in endless.finish(143)
    epochs = len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) + 2
    assert "resuming after step" in run(*command, "--set", f"train.epochs={epochs}").stdout
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["epoch"] == epochs
    assert last["test_accuracy"] > 0.85


def test_a_job_file_resumes_a_stored_privacy_record_and_stops_at_its_budget(job, tmp_path):
    settings = ["local_steps=9", "dp_clip=1", "dp_noise=4", "dp_epsilon=5"]
    command = ["covey", "train", job, "-n", 2, "--strategy", "federated", "--out", tmp_path / "run"]
    command += [word for setting in settings for word in ("--set", f"train.{setting}")]
    assert "epsilon 1.8" in run(*command, "--set", "train.epochs=1").stdout
    (tmp_path / "run/latest/privacy.json").write_bytes((ROOT / "tests/fixtures/privacy-1.json").read_bytes())
    assert "the privacy budget is spent at epsilon 4.896" in run(*command, "--set", "train.epochs=9").stderr
