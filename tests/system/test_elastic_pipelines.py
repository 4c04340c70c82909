"""Under --min, a pipeline that loses a stage goes back, plans again, and ends as an undisturbed run does."""

import re

import numpy as np
import pytest
from jobs import run
from marks import slow_but
from safetensors.torch import load_file
from test_elastic import assert_as_one_process, launch

import torch

# An epoch has 30 steps, so that copies are made in the background within it.
SETTINGS = {"strategy": "pipeline", "batch": 2, "epochs": 2}


def redone(output):
    return [int(count) for count in re.findall(r"the pipeline has lost a stage, so it redoes (\d+) step", output)]


@pytest.mark.parametrize(
    ("task", "step", "when"),
    slow_but((1, 28, "forward"), every=[(1, 28, "forward"), (0, 28, "update"), (2, 5, "update"), (0, 31, "forward")]),
)
def test_a_lost_stage_sends_the_others_back_to_the_last_copy(task, step, when, start, tmp_path):
    options = ["-n", 3, "--min", 1, "--restarts", 0]
    output = launch(start, tmp_path, *options, faults=[[task, step, when, "SIGKILL"]], **SETTINGS).finish()
    assert "pipeline for 3 workers" in output
    assert "pipeline for 2 workers" in output
    assert redone(output) == {5: [4], 31: []}.get(step, redone(output))
    assert step != 28 or 0 < redone(output)[0] < 27
    assert_as_one_process(tmp_path, output, 60, **SETTINGS)


@pytest.mark.slow
def test_a_newcomer_costs_no_step(start, tmp_path):
    settings = {"faults": [[1, 3, "update", "SIGKILL"]], "hold": [4, 3], **SETTINGS}
    output = launch(start, tmp_path, "-n", 3, "--min", 2, **settings).finish()
    assert output.count("pipeline for 3 workers") == 2
    assert redone(output) == [2]
    assert_as_one_process(tmp_path, output, 60, **SETTINGS)


JOB = """
[data]
train = "x.npy"
train_labels = "y.npy"
holdout = 0.1
[model]
layers = [{ type = "linear", units = 300 }, "relu", { type = "linear", units = 300 }, "tanh",
  { type = "linear", units = 300 }, "relu", { type = "linear", units = 3 }]
[optimizer]
type = "sgd"
lr = 0.01
momentum = 0.9
[train]
batch_size = 8
epochs = 2
strategy = "pipeline"
"""


@pytest.mark.parametrize("fault", slow_but("", every=["", "applied:1:20", "voting:0:29", "applied:2:30"]))
def test_a_job_file_gets_a_pipeline_and_outlives_a_stage(fault, tmp_path):
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.normal(size=(266, 20)).astype(np.float32))
    np.save(tmp_path / "y.npy", random.integers(3, size=266))
    (tmp_path / "job.toml").write_text(JOB)
    train = ["covey", "train", tmp_path / "job.toml", "--out"]
    alone = run(*train, tmp_path / "alone")
    options = ["--min", 1, "--restarts", 0] if fault else []
    staged = run(
        *train, tmp_path / "staged", "-n", 3, *options, env={"COVEY_FAULT": f"step-{fault}:kill"} if fault else {}
    )
    assert "pipeline for 3 workers" in staged.stderr
    assert bool(fault) == ("pipeline for 2 workers" in staged.stderr)
    results = [load_file(tmp_path / name / "latest" / "model.safetensors") for name in ("staged", "alone")]
    torch.testing.assert_close(*results)
    losses = [re.findall(r"epoch 2/2  loss \d\.\d{3}", done.stdout + done.stderr) for done in (staged, alone)]
    assert losses[0] == losses[1] != []
    run("covey", "report", tmp_path / "staged")
    assert "stage 2" in (tmp_path / "staged" / "report.html").read_text() or fault


LOOP = """
import os, sys, covey.torch, torch
from torch import nn
habit, is_plain = sys.argv[1], "COVEY_TASK" not in os.environ
torch.manual_seed(0)
x = torch.randn(28, 6).double()
model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6))).double()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
fresh, schedule = optimizer.state_dict(), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
covey.torch.distribute(model, optimizer, "auto" if is_plain else "pipeline")
optimizer.track(schedule)
loader = covey.torch.Loader(x, 4)
def die_after(steps):
    if os.environ.get("COVEY_TASK") == "1" and optimizer.steps == steps:
        os._exit(9)
for epoch in loader.epochs(2):
    for rows in loader:
        optimizer.forward_backward(lambda rows: model(rows).square().mean(), rows)
        if habit != "leftover" or loader.index % 2:
            optimizer.step()
            optimizer.zero_grad()
        if habit == "leftover":
            die_after(6)
        if habit == "reset" and optimizer.steps == 3:
            optimizer.load_state_dict(fresh)
            model[:5].requires_grad_(False)
        if habit == "break" and optimizer.steps == 3:
            break
    if habit == "break":
        die_after(3)
        break
    if habit == "leftover":
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
covey.torch.save("checkpoint", model, optimizer)
if habit != "break":
    print(f"steps {optimizer.steps} sum {sum(parameter.abs().sum() for parameter in model.parameters()):.8f}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["leftover", "reset"])
def test_a_step_after_the_loop_and_a_reset_of_the_optimizer_stay_exact(habit, tmp_path):
    expected = run("python", "-c", LOOP, habit, cwd=tmp_path).stdout
    done = run("covey", "run", "-n", 2, "--min", 1, "--restarts", 0, "--", "python", "-c", LOOP, habit, cwd=tmp_path)
    assert done.stdout.count(expected) == (1 if habit == "leftover" else 2)


def test_steps_that_are_lost_after_a_break_fail_the_job(tmp_path):
    command = ["covey", "run", "-n", 2, "--min", 1, "--restarts", 0, "--", "python", "-c", LOOP, "break"]
    done = run(*command, cwd=tmp_path, status=None)
    assert done.returncode != 0
    assert "a stage of the pipeline was lost after its loop had ended" in done.stderr
