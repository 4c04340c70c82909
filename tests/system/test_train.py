import csv
import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest
from jobs import ROOT, run
from safetensors.torch import load_file

import torch
from torch import nn

IMAGES = """
[data]
train = "x.npy"
train_labels = "y.npy"
test = "test_x.npy"
test_labels = "test_y.npy"
[model]
layers = [
  { type = "conv", channels = 4, kernel = 3, padding = 1, bias = false }, "batch_norm", "leaky_relu",
  { type = "residual", layers = [{ type = "conv", channels = 4, kernel = 1 }, { type = "group_norm", groups = 2 }] },
  "avg_pool", "silu", { type = "max_pool", stride = 1 }, "flatten", "layer_norm",
  { type = "linear", units = 12 }, "gelu", { type = "dropout", rate = 0 }, { type = "linear", units = 3 },
]
[optimizer]
type = "sgd"
lr = 0.05
momentum = 0.9
clip_norm = 1
[schedule]
type = "cosine"
[train]
epochs = 2
batch_size = 8
"""


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.layers(x)


def images_model():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU()),
        Residual(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)),
        *(nn.AvgPool2d(2), nn.SiLU(), nn.MaxPool2d(2, 1), nn.Flatten(), nn.LayerNorm(16)),
        *(nn.Linear(16, 12), nn.GELU(), nn.Dropout(0), nn.Linear(12, 3)),
    )


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(0)
    for prefix, count in (("", 42), ("test_", 5)):
        np.save(tmp_path / f"{prefix}x.npy", random.normal(size=(count, 2, 6, 6)).astype(np.float32))
        np.save(tmp_path / f"{prefix}y.npy", random.integers(3, size=count))
    (tmp_path / "job.toml").write_text(IMAGES)
    return tmp_path / "job.toml"


def command(job, out, *options, **settings):
    words = [word for key, value in settings.items() for word in ("--set", f"{key.replace('__', '.')}={value}")]
    return ["covey", "train", job, "--out", job.parent / out, *options, *words]


def train(job, out, *options, **settings):
    run(*command(job, out, *options, **settings))
    return job.parent / out


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights(folder, name="latest"):
    return load_file(folder / name / "model.safetensors")


def array(job, name):
    return torch.from_numpy(np.load(job.parent / f"{name}.npy"))


@pytest.mark.parametrize(("workers", "accumulate"), [(1, 1), (2, 1), (3, 2), (8, 1)])
def test_any_number_of_workers_trains_and_evaluates_as_plain_pytorch(job, workers, accumulate):
    torch.manual_seed(0)
    model = images_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12 // accumulate)
    for _ in range(2):
        for x, y in zip(array(job, "x").split(8 * accumulate), array(job, "y").split(8 * accumulate), strict=True):
            nn.functional.cross_entropy(torch.cat([model(part) for part in x.split(8)]), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    scores, labels = model.eval()(array(job, "test_x")), array(job, "test_y")

    folder = train(job, "out", "-n", workers, train__shuffle="false", train__accumulate=accumulate)
    torch.testing.assert_close(weights(folder), dict(model.state_dict()), atol=1e-4, rtol=0)
    last = metrics(folder)[-1]
    assert last["test_samples"] == 5
    assert last["test_loss"] == pytest.approx(nn.functional.cross_entropy(scores, labels).item(), abs=1e-4)
    assert last["test_accuracy"] == pytest.approx((scores.argmax(1) == labels).float().mean().item())
    answers = run("covey", "predict", folder / "latest", job.parent / "test_x.npy", "--json").stdout.splitlines()
    for answer, row in zip(map(json.loads, answers), scores.softmax(1), strict=True):
        assert answer == {"class": row.argmax().item(), "probability": pytest.approx(row.max().item(), abs=1e-4)}


def test_sigterm_saves_and_the_resumed_run_has_the_bits_of_an_unbroken_one(job, start):
    settings = {"train__epochs": 150, "train__shares": [1, 1], "model__layers__11__rate": 0.2}
    unbroken = train(job, "unbroken", "-n", 2, **settings)
    stopped = start(*command(job, "stopped", "-n", 2, **settings))
    stopped.wait_for("epoch 2/")
    stopped.send_signal(signal.SIGTERM)
    assert "stopped after step" in stopped.finish(143)
    resumed = train(job, "stopped", "-n", 2, **settings)
    for name in ("latest", "best"):
        torch.testing.assert_close(weights(resumed, name), weights(unbroken, name), atol=0, rtol=0)
    assert [line["train_loss"] for line in metrics(resumed)] == [line["train_loss"] for line in metrics(unbroken)]
    best = max(metrics(resumed), key=lambda line: line["test_accuracy"])
    assert json.loads((resumed / "best" / "manifest.json").read_text())["step"] == best["step"]


def test_two_runs_cannot_share_a_folder(job, start):
    start(*command(job, "out", train__epochs=100000)).wait_for("epoch 1/")
    assert "another run is using" in run(*command(job, "out"), status=1).stderr


def test_a_run_goes_on_with_more_epochs_and_other_workers_but_not_another_model(job):
    settings = {"schedule__type": "constant"}
    unbroken = train(job, "unbroken", train__epochs=3, **settings)
    train(job, "out", "-n", 2, **settings)
    assert "has had its 2 epochs" in run(*command(job, "out", **settings)).stdout
    longer = train(job, "out", "-n", 3, train__epochs=3, **settings)
    torch.testing.assert_close(weights(longer), weights(unbroken), atol=1e-4, rtol=0)
    assert [line["workers"] for line in metrics(longer)] == [2, 2, 3]
    assert "another model" in run(*command(job, "out", model__layers__9__units=13), status=1).stderr


@pytest.mark.slow
def test_hosts_without_a_shared_disk_train_and_resume(job, make_hosts, start, tmp_path_factory):
    hosts = make_hosts(2)
    variables = hosts.start_sshd(start)
    folder = tmp_path_factory.mktemp("synced")
    for path in [job, *job.parent.glob("*.npy")]:
        (folder / path.name).write_bytes(path.read_bytes())
    for epochs in (1, 2):
        options = ["--hosts", "localhost,host1", "--sync", ".", "--set", f"train.epochs={epochs}"]
        output = run(*hosts.on(0, "covey", "train", "job.toml", *options), env=variables, cwd=folder).stdout
    assert "resuming after step 6" in output
    assert [line["epoch"] for line in metrics(folder / "runs" / "job")] == [1, 2]


def test_regression_answers_in_the_data_s_own_units(tmp_path):
    x = np.random.default_rng(0).normal(1e4, 50, size=(400, 2))
    rows = "".join(f"{i},{3 * a - b},{a},{b}\n" for i, (a, b) in enumerate(x))
    (tmp_path / "houses.csv").write_text("id,price,area,age\n" + rows)
    (tmp_path / "new.csv").write_text("AGE;Area\n10000;10050\n")
    job = tmp_path / "job.toml"
    job.write_text(
        'data = { train = "houses.csv", target = "price", ignore = ["id"], standardize = true }\n'
        'model = { task = "regression", layers = [{ type = "linear", units = 1 }] }\n'
        'optimizer = { type = "sgd", lr = 0.2 }\ntrain = { epochs = 5, batch_size = 32 }\n'
    )
    folder = train(job, "out", "-n", 2)
    assert metrics(folder)[-1]["test_samples"] == 40
    assert metrics(folder)[-1]["test_rmse"] < 0.5
    [answer] = csv.DictReader(run("covey", "predict", folder, tmp_path / "new.csv").stdout.splitlines())
    assert float(answer["price"]) == pytest.approx(20150, abs=0.5)
    assert f"such as {folder}" in run("covey", "predict", folder.parent, tmp_path / "new.csv", status=1).stderr
    errors = run(*command(job, "wild", optimizer__lr=1e6, train__epochs=50), status=1).stderr
    assert "lower optimizer.lr" in errors


def test_an_embedding_learns_from_token_numbers(tmp_path):
    tokens = np.random.default_rng(0).integers(20, size=(600, 5))
    np.savetxt(tmp_path / "t.csv", np.column_stack([tokens, (tokens == 7).any(1)]), "%d", ",")
    job = tmp_path / "job.toml"
    layers = '{type = "embedding", vocabulary = 20, units = 8}, "global_avg_pool", "tanh", {type = "linear", units = 2}'
    job.write_text(f'data.train = "t.csv"\nmodel.layers = [{layers}]\noptimizer.lr = 0.1\ntrain.epochs = 20\n')
    assert metrics(train(job, "out", "-n", 2))[-1]["test_accuracy"] == 1
    errors = run(*command(job, "small", model__layers__0__vocabulary=17), status=1).stderr
    assert "t.csv:1: 17 is not a token number from 0 to 16" in errors


@pytest.mark.parametrize("version", [1])
def test_stored_runs_still_open(version, tmp_path):
    fixture = ROOT / "tests" / "fixtures" / f"run-v{version}"
    run("cp", "-r", f"{fixture}/.", tmp_path)
    job = tmp_path / "job.toml"
    assert run("covey", "predict", tmp_path / "run", tmp_path / "data.csv").stdout.splitlines()[1].startswith("low,")
    unbroken = train(job, "unbroken", train__epochs=4)
    resumed = train(job, "run", "-n", 2, train__epochs=4)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-5, rtol=0)


def test_the_demo_reaches_its_accuracy_with_a_live_line():
    reader, terminal = pty.openpty()
    with subprocess.Popen([ROOT / "dev", "demo"], stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal) as demo:
        os.close(terminal)
        screen = subprocess.run(["cat"], stdin=reader, capture_output=True, check=False).stdout
    os.close(reader)
    assert demo.returncode == 0, screen
    assert screen.count(b"samples/s") > 4
    assert screen.count(b"\n") < 10, "the line was not drawn over itself"
    last = metrics(ROOT / "runs" / "demo")[-1]
    assert (last["workers"], last["test_samples"]) == (2, 10000)
    assert last["test_accuracy"] >= 0.88
