"""Keras under --min. The program is tests/support/keras_loop.py."""

import json

import numpy as np
import pytest
from jobs import ROOT, run
from marks import slow_but

LOOP = ROOT / "tests" / "support" / "keras_loop.py"


def train(folder, back_end, *launcher, **settings):
    folder.mkdir()
    words = ["covey", "run", *launcher, "--", "python", LOOP, json.dumps(settings)]
    errors = run(*words, cwd=folder, env={"KERAS_BACKEND": back_end, "OMP_NUM_THREADS": 1}).stderr
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))], errors


def assert_like(results, expected):
    weights, history, steps = expected
    for result in results:
        np.testing.assert_allclose(result[0], weights, atol=1e-4)
        assert result[2] == steps
        assert not result[1] or result[1] == pytest.approx(history, abs=1e-4)


def logged_epochs(folder):
    return [line.split(",")[0] for line in (folder / "log.csv").read_text().splitlines()]


CASES = {
    "step": [[0, "on_train_batch_begin", 8]],
    "validation and last epoch": [[0, "on_test_batch_end", 3], [2, "on_epoch_end", 5]],
}


@pytest.mark.parametrize(
    ("back_end", "case"),
    slow_but(("torch", "step"), every=[(back_end, case) for back_end in ("torch", "tensorflow") for case in CASES]),
)
def test_the_survivors_end_as_one_process(back_end, case, tmp_path):
    [expected], _ = train(tmp_path / "plain", back_end, "-n", 1, plain=True)
    launcher = ["-n", len(CASES[case]) + 1, "--min", 1, "--restarts", 0]
    results, errors = train(tmp_path / "job", back_end, *launcher, faults=CASES[case])
    assert len(results) == 1
    assert "going on with 1 worker" in errors
    assert_like(results, expected)
    if case == "step":  # The new chief has taken the log over.
        assert logged_epochs(tmp_path / "job") == logged_epochs(tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize(("back_end", "batch"), [("torch", 12), ("tensorflow", 3)])
def test_a_replacement_joins_a_shuffled_epoch(back_end, batch, tmp_path):
    [expected, _], _ = train(tmp_path / "calm", back_end, "-n", 2, "--min", 1, shuffle=True)
    faults = [[0, "on_train_batch_begin", batch]]
    results, errors = train(tmp_path / "job", back_end, "-n", 2, "--min", 1, shuffle=True, faults=faults, awaited=2)
    assert "1 of them new" in errors
    assert "another order" not in errors
    assert len(results) == 2
    assert_like(results, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("back_end", "options"),
    [
        ("torch", {"strategy": "local-sgd", "local_steps": 2}),
        ("tensorflow", {"strategy": "parameter-server", "staleness": 1}),
    ],
)
def test_an_asynchronous_job_outlives_a_worker_and_takes_its_replacement(back_end, options, tmp_path):
    settings = {"faults": [[1, "on_train_batch_begin", 7]], "awaited": 2, "options": options}
    (first, second), errors = train(tmp_path / "job", back_end, "-n", 2, "--min", 1, **settings)
    assert "1 of them new" in errors
    assert first[0] == second[0]
    assert first[1]["loss"] < 0.8  # It begins at 1.3.


@pytest.mark.slow
def test_a_federated_job_outlives_a_client(tmp_path):
    settings = {"faults": [[1, "on_train_batch_begin", 7]], "options": {"strategy": "federated", "local_steps": 2}}
    [chief], _ = train(tmp_path / "job", "torch", "-n", 2, "--min", 1, **settings)
    assert chief[1]["loss"] < 0.8  # It begins at 1.3.
