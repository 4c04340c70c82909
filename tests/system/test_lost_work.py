"""Status 0 means that the work is safe: checkpoints under rival writers, lost chiefs and bad batches."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import covey.torch
import pytest
from jobs import ROOT, descendants, free_port, run, wait_until
from marks import slow_but
from safetensors.torch import load_file

import torch

FILES = ["manifest.json", "model.safetensors", "optimizer.safetensors"]
FIXTURES = ROOT / "tests" / "fixtures"

PROGRAM = """
import os, pathlib, signal, sys, time, torch, covey.torch
torch.manual_seed(0)
x = torch.randn(24, 4).double()
model = torch.nn.Linear(4, 2).double()
model.register_buffer("mask", torch.tensor([True, False]))
optimizer = torch.optim.{kind}(model.parameters(), lr=0.1)
covey.torch.distribute(model, optimizer, {strategy!r})
schedule = optimizer.track(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
loader = covey.torch.Loader(x, 6, shuffle=True)

def epoch():
    for rows in loader:
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

def save():
    covey.torch.save("checkpoint", model, optimizer, loader)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def program(body, kind="AdamW", strategy="auto"):
    return ["python", "-c", PROGRAM.format(kind=kind, strategy=strategy) + body]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def visible_files(folder):
    return sorted(set(os.listdir(folder)) - {".lock"})


def masked_linear():
    model = torch.nn.Linear(64, 64)
    model.register_buffer("mask", torch.tensor([True, False, True]))
    return covey.torch.distribute(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))


def take_step(model, optimizer):
    model(torch.ones(1, 64)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_checkpoint_that_has_lost_its_manifest_is_not_taken_for_none(tmp_path):
    model, optimizer = masked_linear()
    assert not covey.torch.resume(tmp_path, model, optimizer)
    covey.torch.save(tmp_path, model, optimizer)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(covey.Error, match=r"has lost its manifest\.json"):
        covey.torch.resume(tmp_path, model, optimizer)


def test_a_save_that_fills_the_disk_leaves_the_old_checkpoint_and_nothing_else(tmp_path):
    model, optimizer = masked_linear()
    covey.torch.save(tmp_path, model, optimizer)
    take_step(model, optimizer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(covey.Error, match="cannot write"):
            covey.torch.save(tmp_path, model, optimizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert visible_files(tmp_path) == FILES
    covey.torch.load(tmp_path, model, optimizer)
    assert optimizer.steps == 0


def test_boolean_buffers_are_saved_as_booleans(tmp_path):
    model, optimizer = masked_linear()
    covey.torch.save(tmp_path, model, optimizer)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors")["mask"], torch.tensor([True, False, True]))
    model.mask.fill_(False)
    covey.torch.load(tmp_path, model, optimizer)
    assert model.mask.tolist() == [True, False, True]


@pytest.mark.parametrize("version", [1, 2])
def test_a_save_that_was_cut_short_after_its_commit_opens_and_is_cleared_up(tmp_path, version):
    """Each fixture has moved its model of step 2 over that of step 1. Version 1 has its booleans as U8."""
    folder = shutil.copytree(FIXTURES / f"half-moved-v{version}", tmp_path / "checkpoint")
    model = torch.nn.Linear(2, 1)
    model.register_buffer("mask", torch.tensor([False, False]))
    covey.torch.distribute(model, optimizer := torch.optim.SGD(model.parameters(), lr=1, momentum=1))
    assert covey.torch.resume(folder, model, optimizer)
    assert (optimizer.steps, model.bias.item(), model.mask.tolist()) == (2, -3, [True, False])
    assert optimizer.state[model.bias]["momentum_buffer"].item() == 2
    covey.torch.save(folder, model, optimizer)
    assert visible_files(folder) == FILES


def test_a_folder_has_one_job_at_a_time(start, tmp_path):
    first = start(*program("epoch(); save(); print('saved', flush=True); wait_for('end')"), cwd=tmp_path)
    first.wait_for("saved")
    model, optimizer = masked_linear()
    with pytest.raises(covey.Error, match=rf"another run is using .* \(process {first.pid}\)"):
        covey.torch.save(tmp_path / "checkpoint", model, optimizer)
    assert manifest_of(tmp_path / "checkpoint")["step"] == 4
    (tmp_path / "end").touch()
    first.finish()
    covey.torch.save(tmp_path / "checkpoint", model, optimizer)
    assert manifest_of(tmp_path / "checkpoint")["step"] == 0
    # This process owns the folder now, and what it starts may save there too.
    run("probe", "save", tmp_path / "checkpoint", 2, 0)


@pytest.mark.slow
def test_a_second_job_cannot_erase_a_privacy_record(start, tmp_path):
    script = """
import sys, time, torch, covey.torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
covey.torch.distribute(model, optimizer, "federated", local_steps=1, dp_clip=1, dp_noise=1)
for _ in range(int(sys.argv[1])):
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
optimizer.join()
covey.torch.save("checkpoint", model, optimizer)
print("saved", flush=True)
time.sleep(200 * int(sys.argv[1]))
"""
    start("python", "-c", script, 3, cwd=tmp_path).wait_for("saved")
    spent = (tmp_path / "checkpoint" / "privacy.json").read_text()
    assert "another run is using" in run("python", "-c", script, 0, cwd=tmp_path, status=1).stderr
    assert (tmp_path / "checkpoint" / "privacy.json").read_text() == spent


CHIEF_DIES = """
for _ in loader.epochs(2):
    epoch()
if os.environ["RANK"] == "0":
    os._exit(9)
torch.save(model.state_dict(), "expected.pt")
"""


def launch(start, folder, command, **variables):
    return start("covey", "run", "-n", 2, "--min", 1, "--restarts", 0, "--", *command, cwd=folder, env=variables)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    slow_but(("Adamax", "auto"), every=[("Adamax", "auto"), ("AdamW", "auto"), ("AdamW", "local-sgd")]),
)
def test_the_last_save_happens_though_the_chief_dies_first(start, tmp_path, kind, strategy):
    launch(start, tmp_path, program(CHIEF_DIES + "save(); model.mask.fill_(False)", kind, strategy)).finish()
    weights = load_file(tmp_path / "checkpoint" / "model.safetensors")
    torch.testing.assert_close(weights, torch.load(tmp_path / "expected.pt"), atol=0, rtol=0, check_dtype=False)
    model = torch.nn.Linear(4, 2).double()
    model.register_buffer("mask", torch.tensor([False, False]))
    covey.torch.distribute(model, optimizer := getattr(torch.optim, kind)(model.parameters()))
    schedule = optimizer.track(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    covey.torch.load(tmp_path / "checkpoint", model, optimizer, loader := covey.torch.Loader(range(24), 6))
    assert (optimizer.steps, schedule.last_epoch, loader.epoch) == (8, 8, 2)
    if strategy == "auto":
        assert optimizer.state[model.weight]["exp_avg"].abs().min() > 0


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("if covey.init().rank == 0: save()", "no other worker had called save()"),
        pytest.param("save(); model.bias.data += 1", "has changed its weights", marks=pytest.mark.slow),
    ],
)
def test_a_last_save_that_cannot_be_made_fails_the_job(start, tmp_path, ending, words):
    assert words in launch(start, tmp_path, program(CHIEF_DIES + ending)).finish(1)
    assert not (tmp_path / "checkpoint" / "manifest.json").exists()
    rescued = load_file(tmp_path / "rescued-step-8" / "model.safetensors")
    assert torch.equal(rescued["weight"], torch.load(tmp_path / "expected.pt")["weight"])


@pytest.mark.slow
def test_a_chief_that_wakes_does_not_write_over_its_successor(start, tmp_path):
    body = """
epoch()
if os.environ["RANK"] == "0":
    pathlib.Path("pid").write_text(str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)
    save()
    pathlib.Path("woke").touch()
    os._exit(0)
epoch()
save()
print("saved", flush=True)
wait_for("woke")
"""
    job = launch(start, tmp_path, program(body), COVEY_TIMEOUT=3, COVEY_START_TIMEOUT=120)
    job.wait_for("[1] saved")
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    output = job.finish()
    assert manifest_of(tmp_path / "checkpoint")["step"] == 8
    assert "since a new chief has replaced it" in output


def test_a_libtorch_loop_saves_though_its_chief_dies_inside_the_last_save(start, tmp_path):
    job = launch(start, tmp_path, ["elastic_loop", 2, "out"], COVEY_FAULT="save-model-written:0:2:kill")
    assert "has saved step 18" in job.finish()
    run("elastic_loop", 2, tmp_path / "undisturbed")
    assert visible_files(tmp_path / "out") == FILES
    for name in FILES[1:]:
        torch.testing.assert_close(*(load_file(tmp_path / one / name) for one in ("out", "undisturbed")))


@pytest.mark.parametrize("fault", slow_but("step-applied:0:4", every=["step-applied:0:4", "save-written:0:1"]))
def test_covey_train_completes_its_folder_though_the_chief_dies_at_the_end(tmp_path, fault):
    rows = [f"{index % 7},{index % 5},{'ab'[index % 7 > 3]}\n" for index in range(40)]
    (tmp_path / "data.csv").write_text("".join(["x,y,label\n", *rows]))
    (tmp_path / "job.toml").write_text("""
[data]
train = "data.csv"
holdout = 0.2
[model]
layers = [{ type = "linear", units = 2 }]
[train]
epochs = 1
batch_size = 8
""")
    command = ["covey", "train", "job.toml", "-n", 2, "--min", 1, "--restarts", 0, "--out"]
    assert "COVEY_FAULT kills" in run(*command, "out", env={"COVEY_FAULT": f"{fault}:kill"}, cwd=tmp_path).stderr
    run("covey", "train", "job.toml", "--out", "undisturbed", cwd=tmp_path)
    folders = [tmp_path / "out", tmp_path / "undisturbed"]
    for name in ("latest", "best"):
        torch.testing.assert_close(*(load_file(folder / name / "model.safetensors") for folder in folders))
    actual, expected = (json.loads((folder / "metrics.jsonl").read_text()) for folder in folders)
    assert actual["test_loss"] == pytest.approx(expected["test_loss"], abs=1e-5)


def test_one_workers_nan_batch_does_not_reach_the_others_statistics():
    script = """
import torch, covey.torch
rank = covey.init().rank
for strategy, settings in {
    "federated": {"local_steps": 2},
    "local-sgd": {"local_steps": 2},
    "downpour": {},
    "distributed-hogwild": {},
    "hogwild": {},
    "parameter-server": {"staleness": 2},
}.items():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2, momentum=0.5), torch.nn.Linear(2, 1))
    model.register_buffer("mask", torch.zeros(2))
    covey.torch.distribute(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), strategy, **settings)
    model.mask[0] = -torch.inf
    for step in range(24):
        x = torch.tensor([[1.0, 2], [3, 6]])
        if rank == 1 and step in (3, 10):
            x[0, 0] = torch.nan if step == 3 else 1e30
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 5:
            optimizer.join()
            assert model[0].running_mean.isfinite().all(), strategy
    optimizer.join()
    assert all(value.isfinite().all() for name, value in model.state_dict().items() if name != "mask"), strategy
    torch.testing.assert_close(model[0].running_var[1], torch.tensor(8.0), atol=0.01, rtol=0)
    assert strategy == "federated" or model.mask[0] == -torch.inf
    print(strategy, "is finite")
"""
    assert run("covey", "run", "-n", 2, "--", "python", "-c", script).stdout.count("is finite") == 12


@pytest.mark.slow
def test_a_worker_joins_an_optimizer_with_over_a_gibibyte_of_state(start, tmp_path):
    body = """
group = covey.init()
if os.environ["COVEY_JOINS"] == "0":
    optimizer.state["history"] = torch.arange(2**27 + 2**20)
for _ in loader.epochs(100_000):
    epoch()
    if os.environ["COVEY_JOINS"] == "0" and group.rank == 1:
        os._exit(9)
    if group.all_reduce(torch.tensor(float(os.environ["COVEY_JOINS"]))) == 1 and group.size == 2:
        break
print("the history ends with", optimizer.state["history"][-1].item())
"""
    job = start("covey", "run", "-n", 2, "--min", 2, "--restarts", 1, "--", *program(body, "Adamax"), cwd=tmp_path)
    assert job.finish().count(f"the history ends with {2**27 + 2**20 - 1}") == 2


def test_replacements_on_the_dead_workers_ports_do_not_wait_for_them(start, tmp_path):
    (slow := tmp_path / "slow").touch()
    first = 20000 + os.getpid() % 100 * 100  # Below the ports that the kernel hands out.
    variables = {"COVEY_PORTS": f"{first}-{first + 99}", "COVEY_TIMEOUT": 600}
    job = start("covey", "run", "-n", 2, "--min", 2, "--", "elastic_loop", 8, "out", slow, cwd=tmp_path, env=variables)
    job.wait_for("step 12 of")
    workers = [pid for pid in descendants(job.pid) if Path(f"/proc/{pid}/comm").read_text() == "elastic_loop\n"]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in workers:
            os.kill(pid, number)
    slow.unlink()
    job.wait_for("going on with 2 workers")  # It gives up long before the timeout.
    assert job.finish().count("done after 72 passes") == 2


UNWINDS = """
import torch, covey.torch
log = open("log", "w")
try:
    model = torch.nn.Linear(1, 1)
    covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.1), {settings})
    next(iter(covey.torch.Loader(range(4))))
except SystemExit as request:
    log.write(f"status {{request.code}}")
    raise
finally:
    log.write(", finally")
"""


def test_a_worker_that_comes_too_late_unwinds_its_program(start, tmp_path):
    script = "elastic_loop 1 out; until [ -e end ]; do sleep 0.05; done"
    job = start("covey", "run", "-n", 1, "--min", 1, "--", "sh", "-c", script, cwd=tmp_path, env={"COVEY_KEY": "k"})
    job.wait_for("done after")
    port = wait_until(lambda: re.search(r"COVEY_STORE=\S+:(\d+)", job.output))[1]
    variables = {"COVEY_KEY": "k", "COVEY_JOINS": 1, "COVEY_STORE": f"localhost:{port}"}
    run(sys.executable, "-c", UNWINDS.format(settings=""), env=variables, cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "status 0, finally"
    # A C++ program exits there.
    assert "done after" not in run("elastic_loop", 2, "late", env=variables, cwd=tmp_path).stdout
    (tmp_path / "end").touch()
    job.finish()


@pytest.mark.slow
def test_a_ps_task_unwinds_its_program(start, tmp_path):
    cluster = {job: [f"localhost:{free_port()}"] for job in ("worker", "ps")}
    tasks = []
    for kind in cluster:
        (tmp_path / kind).mkdir()
        variables = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}})}
        tasks.append(start("python", "-c", UNWINDS.format(settings="'downpour'"), env=variables, cwd=tmp_path / kind))
    for task in tasks:
        task.finish()
    assert (tmp_path / "ps" / "log").read_text() == "status 0, finally"
