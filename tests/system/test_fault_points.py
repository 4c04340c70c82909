"""Kills and freezes a worker at each named point of the step's commit, of joining and of saving."""

import hashlib
import json
import os
import re
import signal

import numpy as np
import pytest
from jobs import run, wait_until
from marks import slow_but
from safetensors.numpy import load_file

POINTS = run("elastic_toy", "points").stdout.split()
FILES = ["model.safetensors", "optimizer.safetensors"]
EPOCHS, STEPS = 3, 120
# By kind of point: which rank fails there, and at which of its visits.
VICTIMS = {"step": [("0", STEPS), ("2", 2)], "join": [("0", 1), ("new", 1)], "save": [("0", 1), ("0", EPOCHS)]}
CASES = [
    (point, rank, occurrence, action)
    for point in POINTS
    for rank, occurrence in VICTIMS[point.split("-")[0]]
    for action in ("kill", "freeze")
    if (point, occurrence) != ("save-uploaded", EPOCHS)  # A save that follows soon enough replaces a waiting upload.
]
IN_CI = [
    ("step-voting", "2", 2, "freeze"),
    ("step-agreed", "0", STEPS, "kill"),
    ("join-handed-over", "0", 1, "kill"),
    ("save-called", "0", EPOCHS, "kill"),
    ("save-called", "0", 1, "freeze"),
    ("save-half-moved", "0", 1, "freeze"),
]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """One process, with no launcher and no elastic mode."""
    folder = tmp_path_factory.mktemp("undisturbed")
    run("elastic_toy", "train", "all", cwd=folder)
    return folder / "checkpoint"


def assert_same_tensors(path, expected_path):
    actual, expected = load_file(path), load_file(expected_path)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-9, rtol=0, err_msg=name)


def assert_same_checkpoint(folder, undisturbed):
    assert sorted(os.listdir(folder)) == [".lock", "manifest.json", *FILES]
    manifest, expected = (json.loads((one / "manifest.json").read_text()) for one in (folder, undisturbed))
    for field in ("step", "updates", "data", "extra"):
        assert manifest[field] == expected[field]
    for name in FILES:
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == manifest["files"][name]["sha256"]
        assert_same_tensors(folder / name, undisturbed / name)


def launch(start, folder, variables, workers=3, who_saves="all", restarts=0):
    options = ["-n", workers, "--min", 1, "--restarts", restarts]
    return start("covey", "run", *options, "--", "elastic_toy", "train", who_saves, env=variables, cwd=folder)


@pytest.mark.parametrize(("point", "rank", "occurrence", "action"), slow_but(*IN_CI, every=CASES))
def test_a_fault_at_any_point_changes_nothing(start, tmp_path, undisturbed, point, rank, occurrence, action):
    kind = point.split("-")[0]
    variables = {"COVEY_FAULT": f"{point}:{rank}:{occurrence}:{action}", "COVEY_KEY": "key", "COVEY_START_TIMEOUT": 60}
    variables["COVEY_TIMEOUT"] = 1.5 if action == "freeze" else 30
    comes_back = action == "freeze" and kind != "save" and occurrence < STEPS
    slow, hold = tmp_path / "slow", tmp_path / "hold"
    hold.touch()
    if kind == "join" or comes_back:
        slow.touch()
    job = victim = launch(start, tmp_path, variables, 2 if kind == "join" else 3)
    processes = [job]
    if kind == "join":
        job.wait_for("more workers can join")
        store = "localhost:" + re.search(r"COVEY_STORE=\S+:(\d+)", job.output)[1]
        joins = {"COVEY_JOINS": 1, "COVEY_STORE": store}
        processes.append(start("elastic_toy", "train", "all", env=variables | joins, cwd=tmp_path))
        victim = processes[-1] if rank == "new" else job

    def output():
        return "".join(process.output for process in processes)

    victim.wait_for(f" at {point}\n")
    pid = int(re.search(r"COVEY_FAULT \w+ process (\d+)", victim.output)[1])
    wait_until(lambda: "going on with 2 workers" in output(), output)
    if comes_back:
        # A chief that wakes may still announce the generation that the others have left.
        is_back = re.compile(rf"^(?!\[{rank}\]).*going on with 3 workers", re.MULTILINE)
        before = len(is_back.findall(output()))
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: len(is_back.findall(output())) > before, output)
    slow.unlink(missing_ok=True)
    wait_until(lambda: output().count("finished after") >= 2 + comes_back, output)
    if action == "freeze" and not comes_back:
        # The old chief wakes after the new chief's last save, and gets as far as it can.
        before = output().count("[0]")
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: re.search("past the save|waits for", "".join(output().split("[0]")[before + 1 :])), output)
    hold.unlink()
    job.finish()
    for newcomer in processes[1:]:
        newcomer.finish(-signal.SIGKILL if (rank, action) == ("new", "kill") else 0)

    assert_same_checkpoint(tmp_path / "checkpoint", undisturbed)
    expected = load_file(undisturbed / FILES[0])["wide"][-1]
    for passes, weight in re.findall(r"finished after (\d+) passes with weight (\S+)", output()):
        assert (int(passes), float(weight)) == (STEPS, pytest.approx(expected, abs=1e-9))


def test_a_program_in_which_only_the_chief_saves_outlives_its_chief(start, tmp_path, undisturbed):
    launch(start, tmp_path, {"COVEY_FAULT": "step-agreed:0:50:kill"}, who_saves="chief").finish()
    assert_same_checkpoint(tmp_path / "checkpoint", undisturbed)


@pytest.mark.parametrize(
    ("who_saves", "fault", "words"),
    [
        ("chief", f"save-called:0:{EPOCHS}:kill", "the chief was lost after the last step"),
        ("0", "step-agreed:0:100:kill", "has not saved since it lost its chief"),
    ],
)
def test_a_last_save_that_nobody_else_called_fails_the_job(start, tmp_path, undisturbed, who_saves, fault, words):
    output = launch(start, tmp_path, {"COVEY_FAULT": fault}, who_saves=who_saves).finish(1)
    assert words in output
    assert f"the final weights are in {tmp_path}/rescued-step-{STEPS}" in output
    for name in FILES:
        assert_same_tensors(tmp_path / f"rescued-step-{STEPS}" / name, undisturbed / name)


def test_the_replacement_of_rank_0_makes_the_last_save_that_only_it_calls(start, tmp_path, undisturbed):
    (tmp_path / "slow").touch()
    job = launch(start, tmp_path, {"COVEY_FAULT": "step-agreed:0:2:kill"}, who_saves="0", restarts=1)
    job.wait_for("1 of them new")
    (tmp_path / "slow").unlink()
    job.finish()
    assert_same_checkpoint(tmp_path / "checkpoint", undisturbed)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("save-writen:0:1:kill", "unknown point in COVEY_FAULT 'save-writen'; choose from step-summed"),
        ("save-written:0:1:stop", "choose from kill, freeze"),
        ("save-written:0:kill", "write POINT:RANK:OCCURRENCE:ACTION"),
    ],
)
def test_a_fault_that_is_misspelt_is_refused(tmp_path, fault, words):
    assert words in run("elastic_toy", "train", "all", env={"COVEY_FAULT": fault}, cwd=tmp_path, status=1).stderr
