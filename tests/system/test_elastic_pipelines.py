"""Under --min, a pipeline that loses a stage goes back, plans again, and ends with the weights of an undisturbed run."""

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
