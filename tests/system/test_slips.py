"""What a new user gets for a slip."""

import pytest
from jobs import run

LOOP = """
import sys, torch, covey.torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
if sys.argv[1] == "distributed":
    covey.torch.distribute(model, optimizer)
for x in covey.torch.Loader(torch.ones(8, 2), 4):
    model(x).mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 2, "predict"),
        ("help", 0, "predict"),
        ("trian", 2, "unknown command 'trian'; did you mean train?"),
        ("serve --help", 2, "did you mean server?"),
        ("learn", 2, "choose from train, plan"),
        ("run --np 2 -- true", 1, "'--np' is not an option of covey run; --help"),
        ("run --restarts 2 -- true", 0, "no effect without --min"),
    ],
)
def test_on_the_command_line(words, status, said):
    done = run("covey", *words.split(), status=status)
    assert said in done.stdout + done.stderr


def test_help_gives_plain_types():
    assert "--workers INT " in " ".join(run("covey", "run", "--help").stdout.split())


def test_a_report_on_the_folder_above_the_run(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "run.jsonl").touch()
    assert f"such as {tmp_path / 'mine'}" in run("covey", "report", tmp_path, status=1).stderr


@pytest.mark.parametrize(("form", "reminders"), [("distributed", 0), ("plain", 1)])
def test_a_loader_without_distribute(form, reminders):
    errors = run("covey", "run", "-n", 2, "--", "python", "-c", LOOP, form).stderr
    assert errors.count("each worker trains a model of its own") == reminders
