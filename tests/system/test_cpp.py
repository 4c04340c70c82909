"""The GoogleTest programs, and the installed package."""

import subprocess
from itertools import product

import covey.torch
import pytest
from jobs import ROOT, run
from marks import slow_but
from rank_tests import GoogleTests, per_test

import torch
from torch import nn


@pytest.mark.parametrize("preset", slow_but("release", every=["release", "asan", "tsan"]))
def test_core(preset):
    subprocess.run([ROOT / "dev", "build", preset], check=True)  # With no time limit: from cold it takes many minutes.
    variables = {"TSAN_OPTIONS": f"suppressions={ROOT / 'tests' / 'core' / 'tsan.supp'}"}
    # The sanitizers' shadow memory needs a fixed layout on kernels with much address randomisation.
    done = run("setarch", "-R", ROOT / "build" / preset / "bin" / "core_tests", "--gtest_brief=1", env=variables)
    assert "[  PASSED  ]" in done.stdout


FAST = [(1, "auto"), (2, "auto"), (3, "tcp")]
SLOW = [case for case in product(range(1, 6), ["auto", "tcp"]) if case not in FAST]


@pytest.mark.parametrize(("rank_test", "workers", "transport"), per_test(GoogleTests("torch_tests"), FAST, SLOW))
def test_training_matches_one_libtorch_process(workers, transport, check_on_ranks, start):
    def launch(command, variables):
        return [start("covey", "run", "-n", workers, "--", *command, env=variables | {"COVEY_TRANSPORT": transport})]

    check_on_ranks(workers, launch)


def test_an_outside_project_builds_against_the_installed_package(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", ROOT / "build" / "release", "--prefix", prefix)
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    job = [prefix / "bin" / "covey", "run", "-n", 2, "--", build / "train"]
    losses = [float(line.split()[-1]) for line in run(*job, cwd=tmp_path).stdout.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 2

    # The example takes up a checkpoint from Python, of a run with one epoch to go.
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    _, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters()))
    loader = covey.torch.Loader(range(2048), 128)
    covey.torch.load(tmp_path / "checkpoint", model, optimizer, loader)
    loader.set_epoch(4)
    covey.torch.save(tmp_path / "from python" / "checkpoint", model, optimizer, loader)
    [line] = run(*job, cwd=tmp_path / "from python").stdout.splitlines()
    assert "epoch 5" in line
    assert float(line.split()[-1]) < losses[0] / 2
