"""Plans on real hosts, under real limits, and from the command line."""

import json
import os
import re
import textwrap

import covey.torch
import numpy as np
import pytest
from jobs import ROOT, free_port, rank_variables, run
from marks import slow_but
from safetensors.torch import load_file

import torch

JOB = """
[data]
train = "x.npy"
train_labels = "y.npy"
holdout = 0.01
[model]
layers = [{ type = "linear", units = 1025 }, "relu", { type = "linear", units = 513 }, "tanh",
  { type = "linear", units = 3 }]
[optimizer]
type = "sgd"
lr = 0.05
momentum = 0.9
[train]
batch_size = 16
"""


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.normal(size=(130, 300)).astype(np.float32))
    np.save(tmp_path / "y.npy", random.integers(3, size=130))
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def train(job, out, *options):
    return ["covey", "train", job, "--out", job.parent / out, *options]


def weights(job, out):
    return load_file(job.parent / out / "latest" / "model.safetensors")


def python(script):
    return ["python", "-c", "import covey, covey.torch, torch\nfrom torch import nn\n" + textwrap.dedent(script)]


def test_a_job_file_gives_a_mesh_and_a_layout(job):
    run(*train(job, "alone"))
    job.write_text(JOB + 'mesh = "data:2,model:2"\nlayout = { 0 = "columns", 2 = "rows", 4 = "factors" }\n')
    plan = 'split by rows: layer "2"; split by columns: layers "0", "0.bias"; sufficient factors: layer "4"; sharded: 2'
    assert plan in run(*train(job, "mesh", "-n", 4)).stderr
    torch.testing.assert_close(weights(job, "mesh"), weights(job, "alone"))
    assert "job.toml:13: train: mesh 'data:2,model:2' has 4 places" in run(*train(job, "two", "-n", 2), status=1).stderr


@pytest.mark.parametrize(("clips", "choice"), [(False, "sliced-factors"), (True, "gradient")])
def test_a_worker_alone_updates_a_wide_layer_from_its_factors_unless_the_loop_reads_gradients(clips, choice):
    def train(distributes):
        torch.manual_seed(0)
        model = torch.nn.Linear(700, 900).double()
        optimizer = torch.optim.AdamW(model.parameters())
        if distributes:
            covey.torch.distribute(model, optimizer)
        for step in range(7):
            optimizer.zero_grad()
            model(torch.randn(5, 700).double()).square().mean().backward()
            if clips or step == 5:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return optimizer, [model.weight, model.weight.grad.clone()]

    (optimizer, actual), (_, expected) = train(distributes=True), train(distributes=False)
    assert optimizer.plan().layers[0].choice == choice
    torch.testing.assert_close(actual, expected)


def test_a_job_file_gives_powersgd_its_rank(job):
    """A batch of 16 rows has gradients of rank 16 at most, which a rank above that loses nothing of."""
    smooth = JOB.replace('"relu"', '"tanh"')  # Rounding can switch a ReLU on, which changes a whole row of weights.
    job.write_text(smooth)
    run(*train(job, "alone"))
    job.write_text(smooth + 'strategy = "allreduce"\ncompression = "powersgd"\ncompression_rank = 18\n')
    run(*train(job, "enough", "-n", 2))
    torch.testing.assert_close(weights(job, "enough"), weights(job, "alone"), atol=1e-4, rtol=0)
    run(*train(job, "few", "-n", 2, "--set", "train.compression_rank=1"))
    assert not torch.allclose(weights(job, "few")["0.weight"], weights(job, "alone")["0.weight"], atol=1e-3)


def test_a_variable_batch_changes_the_split_layers_steps_alone(job):
    job.write_text(JOB + 'accumulate = 4\nvariable_batch = true\nlayout = { 2 = "columns" }\n')
    run(*train(job, "out", "-n", 2))
    updates = json.loads((job.parent / "out" / "latest" / "manifest.json").read_text())["updates"]
    assert (updates["0.weight"], updates["2.weight"]) == (3, 9)


def test_plan_answers_for_machines_that_are_not_there(job):
    table = run("covey", "plan", job).stdout
    assert table.startswith("2 workers at 1000 Mbit/s with 0.1 ms of delay should be ")
    assert ["layer", "choice", "bytes", "time", "memory"] in [line.split() for line in table.splitlines()]
    slow, fast = (
        json.loads(run("covey", "plan", job, "--workers", 32, "--link", link, "--json").stdout)
        for link in ("1mbit", "100gbit")
    )
    assert (slow["workers"], slow["best_workers"]) == (32, 1)
    assert slow["seconds"] > max(slow["seconds_alone"], fast["seconds"])
    plain = json.loads(run("covey", "plan", job, "--strategy", "allreduce", "--json").stdout)
    assert plain["bytes"] == pytest.approx(2 * 4 * (301 * 1025 + 1026 * 513 + 514 * 3), rel=0.06)
    local = json.loads(run("covey", "plan", job, "--strategy", "local-sgd", "--json").stdout)
    assert local["bytes"] == pytest.approx(plain["bytes"] / 16, rel=0.02)
    assert "no link rate" in run("covey", "plan", job, "--link", "fast", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_train_leaves_out_a_host_that_slows_it_down(has_batch_norm, job, make_hosts, start):
    """The host sits idle. But synchronised batch norm keeps the job data parallel, and the host is then dropped."""
    job.write_text(JOB.replace('"tanh",', '"tanh", "batch_norm",') if has_batch_norm else JOB)
    run(*train(job, "alone"))
    hosts = make_hosts(2)
    hosts.cap(1, "20mbit")
    first, second = hosts.start_ranks(start, *train(job, "two"))
    output = first.finish()
    assert ("faster without rank 1 (host1): a step should take" if has_batch_norm else "sits idle") in output
    # Only what reaches host 1 is capped, and that direction is the one that counts.
    assert 10 < float(re.search(r"workers at (\S+) Mbit/s", output)[1]) < 30
    second.finish()
    assert json.loads((job.parent / "two" / "metrics.jsonl").read_text())["workers"] == (1 if has_batch_norm else 2)
    torch.testing.assert_close(weights(job, "two"), weights(job, "alone"))


@pytest.mark.parametrize("strategy", slow_but("hybrid", every=["auto", "hybrid"]))
def test_the_interfaces_carry_the_bytes_of_the_plan(strategy, make_hosts, start):
    script = f"""
    import pathlib
    group = covey.init()
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 4))
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.01), "{strategy}")
    for steps in (4, 5):
        group.barrier()
        [counter] = pathlib.Path("/sys/class/net").glob("[ew]*/statistics/tx_bytes")
        before = int(counter.read_text())
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(32, 512)).square().mean().backward()
            optimizer.step()
    print("ratio", group.all_reduce(int(counter.read_text()) - before) / steps / optimizer.plan().bytes)
    """
    hosts = make_hosts(2)
    for index in range(2):
        hosts.cap(index, "200mbit")
    output, _ = (process.finish() for process in hosts.start_ranks(start, *python(script), env={"OMP_NUM_THREADS": 1}))
    assert output.count("covey: plan for 2 workers") == 1
    assert "sufficient factors" in output or "split by rows" in output
    assert float(output.split("ratio")[1].split()[0]) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_hybrid_splits_no_layer_whose_gradient_the_loop_has_read(make_hosts, start):
    script = """
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.01), "hybrid")
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randn(16, 256)).square().mean().backward()
        optimizer.step()
        assert step % 5 or all(parameter.grad.norm() > 0 for parameter in model.parameters())
    """
    hosts = make_hosts(2)
    hosts.cap(1, "100mbit")
    output, _ = (process.finish() for process in hosts.start_ranks(start, *python(script), env={"OMP_NUM_THREADS": 1}))
    assert 'sufficient factors: layers "0", "2"' in output


@pytest.mark.slow
def test_local_sgd_sends_a_quarter_of_the_bytes_with_int8(make_hosts, start):
    script = """
    import pathlib
    [counter] = pathlib.Path("/sys/class/net").glob("[ew]*/statistics/tx_bytes")
    sent = []
    for compression in (None, "bfloat16", "int8"):
        model = nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        covey.torch.distribute(model, optimizer, "local-sgd", local_steps=1, overlap_steps=0, compression=compression)
        for steps in (2, 8):
            before = int(counter.read_text())
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.randn(32, 512)).square().mean().backward()
                optimizer.step()
        sent.append(int(counter.read_text()) - before)
        optimizer.join()
    print("ratios", sent[1] / sent[0], sent[2] / sent[0])
    """
    ranks = make_hosts(2).start_ranks(start, *python(script), env={"OMP_NUM_THREADS": 1})
    for process in ranks:
        ratios = [float(word) for word in process.finish().split("ratios")[1].split()[:2]]
        assert ratios == pytest.approx([0.5, 0.25], abs=0.06)


def start_two(start, script, *variables):
    port = free_port()
    return [start(*python(script), env=rank_variables(rank, 2, port) | own) for rank, own in enumerate(variables)]


@pytest.mark.slow
def test_unlike_processors_keep_the_same_bits(start):
    script = """
    model = nn.Sequential(nn.Linear(50, 70), nn.Tanh(), nn.Linear(70, 9))
    optimizer = torch.optim.AdamW(model.parameters())
    covey.torch.distribute(model, optimizer, layout={"0": "factors", "2": "mirrored"})
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(13, 50)).square().mean().backward()
        optimizer.step()
    for parameter in model.parameters():
        assert torch.equal(parameter, covey.init().broadcast(parameter.detach().clone()))
    """
    old = {"COVEY_SIMD": "baseline", "ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    first, _ = (process.finish() for process in start_two(start, script, {}, old))
    assert "round products differently" in first or os.uname().machine != "x86_64"


def test_a_rank_that_runs_a_split_layer_alone_gets_an_error(start):
    script = """
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    covey.torch.distribute(model, optimizer, "hybrid", layout={"weight": "rows"})
    model(torch.ones(1, 4)) if covey.init().rank == 0 else optimizer.step()
    """
    for process in start_two(start, script, {}, {}):
        assert "every rank must run every forward and backward pass" in process.finish(1)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make control groups")
def test_four_workers_train_under_a_cap_that_one_cannot_meet():
    """The weights alone are 384 MiB, and with gradients and AdamW's state four times that."""
    script = """
    torch.manual_seed(0)
    with torch.device("meta"):
        model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(4096, 4096), nn.Tanh())))
    _, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters(), 1e-4), "hybrid")
    x, losses = torch.randn(4, 4096), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append((model(x) - 0.5).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0], losses
    """
    capped = [ROOT / "tools" / "limit", "memory", 700, *python(script)]
    run("covey", "run", "-n", 4, "--", *capped)
    run(*capped, status=128 + 9)


@pytest.mark.slow
def test_compression_keeps_the_accuracy(tmp_path):
    def accuracy(form):
        settings = {"data.folder": os.environ["FASHION_MNIST"], "train.compression": form, "train.shares": "[1,1]"}
        words = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        run(
            "covey",
            "train",
            ROOT / "examples" / "fashion_mnist.toml",
            "-n",
            2,
            "--strategy",
            "allreduce",
            "--out",
            tmp_path / form,
            *words,
        )
        return json.loads((tmp_path / form / "metrics.jsonl").read_text().splitlines()[-1])["test_accuracy"]

    accuracies = {form: accuracy(form) for form in ("none", "bfloat16", "int8", "powersgd")}
    print(accuracies)
    assert accuracies == pytest.approx(dict.fromkeys(accuracies, accuracies["none"]), abs=0.005)
