"""On a GPU where PyTorch sees one, and otherwise on the emulator. tools/gpu-check runs this file alone."""

import re
import shutil
from pathlib import Path

import pytest
from jobs import ROOT, find_conda, run
from rank_tests import PytestFiles, per_test

import torch

LIBRARIES = Path(shutil.which("covey")).parents[1] / "lib"
GPUS = torch.cuda.device_count()
# With too few GPUs, NCCL is told that each place is on another host. It then joins them through sockets.
ON_A_HOST_OF_ITS_OWN = ["bash", "-c", 'places=(${TEST_GPUS//,/ }); NCCL_HOSTID=host${places[RANK]} exec "$@"', "bash"]
LOOP = """
import os, sys, torch, covey.torch
device = os.environ["TEST_DEVICES"].split(",")[int(os.environ["RANK"])]
torch.manual_seed(0)
model, rows = torch.nn.Linear(4, 3).double().to(device), torch.randn(120, 4).double()
_, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters(), lr=0.1))
for x in covey.torch.Loader(rows, 12):
    model(x.to(device)).square().mean().backward()
    if optimizer.steps == 4 and os.environ["RANK"] == sys.argv[1]:
        os._exit(7)
    optimizer.step()
    optimizer.zero_grad()
    model.weight.sum().item()
print(f"{model.weight.sum().item():.9f}")
"""
TWO_OPTIMIZERS = """
import gc, covey.torch
from reference import RANK, Pair, batch, loss, own, sgd

def train_with_two():
    pair = Pair(make_optimizer=lambda parameters: sgd(list(parameters)[:2]))
    _, second = covey.torch.distribute(pair.model, sgd(pair.model[2:].parameters()))
    theirs = sgd(pair.expected[2:].parameters())
    for index in range(4):
        pair.backward(*batch(index, 4))
        pair.step()
        for optimizer in (second, theirs):
            optimizer.step()
            optimizer.zero_grad()
    pair.check()

train_with_two()
# With those gone, the next sends during the backward pass again. Another then starts in the midst of that.
first = Pair().train(1)
gc.collect()
if RANK == 0:
    loss(first.model, *own(*batch(0))).backward()
Pair().train(2).check()
"""


def job(gpus, *command, options=(), env=None, runner=run, **keywords):
    """`gpus` has each rank's number, or - for none."""
    places = gpus.split(",")
    variables = {
        "TEST_GPUS": gpus,
        "TEST_DEVICES": ",".join(f"cuda:{int(place) % GPUS}" if GPUS and place != "-" else "cpu" for place in places),
    }
    if 0 < GPUS <= max(int(place) for place in places if place != "-"):
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        command = [*ON_A_HOST_OF_ITS_OWN, *command]
    if not GPUS:
        variables |= {"COVEY_GPU_LIBRARY": LIBRARIES / "libemulated_gpu.so", "EMULATED_GPUS": gpus}
    command = [variables["TEST_DEVICES"].split(",") if word is ... else [word] for word in command]
    words = [
        "covey",
        "run",
        "-n",
        len(places),
        "--no-pin",
        *options,
        "--",
        *(word for part in command for word in part),
    ]
    return runner(*words, env=variables | (env or {}), **keywords)


def test_the_kernels_give_the_bits_of_the_cpu_s():
    assert "the kernels agree" in job("0", "gpu_kernels").stdout


@pytest.fixture
def check_on_gpus(gpus, check_on_ranks, start):
    def launch(command, variables):
        return [job(gpus, *command, env=variables, runner=start)]

    return lambda: check_on_ranks(len(gpus.split(",")), launch)


ON_GPUS = PytestFiles("ranks", folder="gpu", python="python3")


@pytest.mark.parametrize(("rank_test", "gpus"), per_test(ON_GPUS, [("0",), ("0,1",), ("0,-",)], [("0,0",), ("0,1,2",)]))
def test_python_on_every_rank(check_on_gpus):
    check_on_gpus()


@pytest.mark.parametrize(("gpus", "reason"), [("0", ""), ("0,1", ""), ("0,0", "share a GPU"), ("0,-", "have no GPU")])
def test_libtorch_matches_one_process(gpus, reason, tmp_path):
    done = job(gpus, "gpu_loop", tmp_path, ...)
    assert done.stdout.count("the weights agree") == len(gpus.split(","))
    assert reason in done.stderr
    assert ("hosts' memory" in done.stderr) == bool(reason)


@pytest.mark.skipif(GPUS > 0, reason="these tests keep their tensors on the CPU")
@pytest.mark.parametrize(("rank_test", "gpus"), per_test(PytestFiles("training"), slow=[("0,1",), ("0,0",)]))
def test_all_that_the_cpu_s_training_must_do(check_on_gpus):
    check_on_gpus()


def test_a_job_file(tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"{row % 7},{row % 5},{row % 7 > 3:d}\n" for row in range(200)))
    layers = '[{ type = "linear", units = 8 }, "batch_norm", "relu", { type = "linear", units = 2 }]'
    (tmp_path / "job.toml").write_text(f'[data]\ntrain = "rows.csv"\n[model]\nlayers = {layers}\n[train]\nepochs = 3\n')
    train = ["covey", "train", tmp_path / "job.toml", "--out"]
    run(*train, tmp_path / "cpu")
    job("0,0", *train, tmp_path / "gpu", "--set", f"train.device={'cuda' if GPUS else 'auto'}")
    answers = [
        run("covey", "predict", tmp_path / name / "latest", tmp_path / "rows.csv").stdout for name in ("cpu", "gpu")
    ]
    on_cpu, on_gpu = ([float(line.split(",")[1]) for line in text.splitlines()[1:]] for text in answers)
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)
    refused = run(*train, tmp_path / "none", "--set", "train.device=cuda", env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "LibTorch finds no GPU" in refused.stderr


def test_a_rank_that_dies_is_named():
    errors = job("0,1", "python3", "-c", LOOP, "1", status=7).stderr
    assert "PeerError" in errors
    assert "rank 1 " in errors


@pytest.mark.slow
def test_an_elastic_job_outlives_a_gpu():
    elastic = job("0,0", "python3", "-c", LOOP, "0", options=["--min", 1, "--restarts", 0])
    assert elastic.stdout.split()[-1] == job("0", "python3", "-c", LOOP, "none").stdout.split()[-1]


@pytest.mark.skipif(GPUS > 0, reason="only the emulator stalls on request")
def test_an_exchange_that_stalls_ends_in_an_error():
    variables = {"EMULATED_STALL": 7, "COVEY_TIMEOUT": 2, "COVEY_START_TIMEOUT": 60}
    assert "has not moved for 2 s" in job("0,1", "python3", "-c", LOOP, "none", env=variables, status=1).stderr


@pytest.mark.skipif(GPUS > 0, reason="only the emulator fails on request")
@pytest.mark.parametrize(
    ("rank", "setting", "reason"),
    [
        (0, "EMULATED_FAULT=address", r"NCCL cannot connect on rank 0 .*no interface was found"),
        (1, "EMULATED_FAULT=connect", r"NCCL cannot connect on rank 1 .*the connection was refused"),
        (1, "EMULATED_FAULT=exchange", r"NCCL cannot connect on rank 1 .*the peer was not reached"),
        pytest.param(1, "EMULATED_FAULT=silence", r"on rank 1 .*no answer came in 20 s", marks=pytest.mark.slow),
        (1, "EMULATED_NCCL=22705", r"rank 0 .* has NCCL 2\.29\.3 and rank 1 .* has NCCL 2\.27\.5"),
        (1, "EMULATED_NCCL=0", r"rank 1 .* cannot load NCCL"),
    ],
)
def test_a_job_whose_nccl_cannot_connect_says_so_and_stages(rank, setting, reason, tmp_path):
    on_that_rank = ["sh", "-c", f'[ $RANK != {rank} ] || export {setting}; exec "$@"', "sh"]
    done = job("0,1", *on_that_rank, "gpu_loop", tmp_path, ..., env={"COVEY_TIMEOUT": 5, "COVEY_START_TIMEOUT": 60})
    assert done.stdout.count("the weights agree") == 2
    assert re.search(f"pass through the hosts' memory, since .*{reason}", done.stderr)


def test_two_optimizers_on_one_backward_pass_launch_their_exchanges_in_one_order():
    """On the emulator each rank is late with another of the two, and exchanges in unlike orders stall."""
    late = ["sh", "-c", 'EMULATED_LATE_FABRIC=$RANK exec "$@"', "sh"]
    errors = job("0,1", *late, "python3", "-c", TWO_OPTIMIZERS, cwd=ROOT / "tests" / "support").stderr
    assert "several optimizers share a GPU" in errors
    assert errors.count("hosts' memory") == 1
    assert "hosts' memory, since another optimizer's gradients are on their way" in errors


@pytest.mark.skipif(GPUS > 0 or not find_conda(), reason="./dev builds it with conda")
def test_the_cuda_library_loads_and_says_that_there_is_no_gpu():
    assert "the GPU failed: CUDA driver version is insufficient" in run("gpu_kernels", status=1).stderr


def test_a_missing_library_is_named():
    errors = run("gpu_kernels", env={"COVEY_GPU_LIBRARY": "libnone.so"}, status=1).stderr
    assert "docs/gpus.md" in errors
    assert "libnone.so" in errors


@pytest.mark.parametrize(("options", "seen"), [([], ["4", "GPU-x", "4"]), (["--no-pin"], ["4,GPU-x"] * 3)])
def test_each_local_worker_gets_its_own_gpu(options, seen):
    done = run(
        "covey",
        "run",
        "-n",
        3,
        *options,
        "--",
        "printenv",
        "CUDA_VISIBLE_DEVICES",
        env={"CUDA_VISIBLE_DEVICES": "4,GPU-x"},
    )
    assert [line.split()[1] for line in sorted(done.stdout.splitlines())] == seen
