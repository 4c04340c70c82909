"""Starts the tests of tests/ranks on every rank of a job, and tests what needs whole scripts."""

import json
import signal
import textwrap

import covey.torch
import pytest
from jobs import ROOT, free_port, rank_variables, run
from rank_tests import PytestFiles, per_test
from safetensors.torch import load_file

import torch


@pytest.mark.parametrize(
    ("rank_test", "workers", "transport"),
    [
        *per_test(PytestFiles("training", "habits", "data", "frozen"), fast=[(2, "auto")], slow=[(3, "tcp")]),
        *per_test(PytestFiles("layouts", "tuning", "powersgd"), fast=[(2, "auto")], slow=[(3, "tcp")]),
        *per_test(PytestFiles("layouts"), slow=[(4, "tcp"), (4, "auto")]),
        *per_test(
            PytestFiles("pipelines", "pipeline_loops", "weight_files"),
            fast=[(2, "auto")],
            slow=[(3, "auto"), (4, "auto")],
        ),
        *per_test(PytestFiles("collectives"), fast=[(3, "auto")]),
        *per_test(PytestFiles("models"), slow=[(2, "tcp"), (3, "auto")]),
        *per_test(PytestFiles("data"), slow=[(8, "auto")]),
    ],
)
def test_on_every_rank(workers, transport, check_on_ranks, start):
    def launch(command, variables):
        return [start("covey", "run", "-n", workers, "--", *command, env=variables | {"COVEY_TRANSPORT": transport})]

    check_on_ranks(workers, launch)


@pytest.mark.parametrize(
    ("rank_test", "back_end", "workers"),
    per_test(
        PytestFiles("keras", "keras_strategies"),
        fast=[("torch", 2)],
        slow=[("torch", 3), ("tensorflow", 2), ("tensorflow", 3)],
    ),
)
def test_keras_under_tf_config(back_end, workers, check_on_ranks, start):
    def launch(command, variables):
        cluster = {"worker": [f"localhost:{free_port()}" for _ in range(workers)]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(workers)]
        variables |= {"KERAS_BACKEND": back_end, "OMP_NUM_THREADS": 1}
        return [start(*command, env=variables | {"TF_CONFIG": json.dumps(config)}) for config in configs]

    check_on_ranks(workers, launch)


def torchrun(workers):
    return ["torchrun", "--nproc-per-node", workers, "--master-addr", "127.0.0.1", "--master-port", free_port()]


@pytest.mark.parametrize(("rank_test", "workers"), per_test(PytestFiles("backend"), fast=[(3,)]))
def test_the_back_end_under_torchrun(workers, check_on_ranks, start):
    # torchrun starts Python itself, so it gets only the arguments.
    check_on_ranks(workers, lambda command, variables: [start(*torchrun(workers), *command[1:], env=variables)])


def test_the_back_end_across_hosts_gets_its_key_from_the_store(make_hosts, start):
    script = "import torch; d = torch.distributed; d.init_process_group('covey')\n"
    script += "d.all_reduce(x := torch.ones(1)); print(x)"
    for process in make_hosts(2).start_ranks(start, "python", "-c", script, address="10.78.0.1", env={"COVEY_KEY": ""}):
        assert "tensor([2.])" in process.finish()


@pytest.fixture
def script(tmp_path):
    def write(text, *, with_model=False):
        start = "import sys, time, covey\ngroup = covey.init()\n"
        model = """
            import torch, covey.torch
            model = torch.nn.Sequential(torch.nn.Linear(2, 300), torch.nn.BatchNorm1d(300))
            model, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters()))
            def step():
                model(torch.randn(4, 2)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        """
        (tmp_path / "script.py").write_text(start + textwrap.dedent(model) * with_model + textwrap.dedent(text))
        return tmp_path / "script.py"

    return write


def test_init_under_torchrun(script):
    assert run(*torchrun(2), script("print('sum', group.all_reduce(1))")).stdout.count("sum") == 2


def test_a_rank_whose_script_has_ended_still_does_its_part(script):
    path = script(
        """
        for _ in range(6 if group.rank == 0 else 2):
            step()
        if group.rank == 0:
            time.sleep(1)
            state = optimizer.state_dict()["state"][0]
            print(state["step"].item(), state["exp_avg_sq"].gt(0).all().item())
        """,
        with_model=True,
    )
    assert run("covey", "run", "-n", 2, "--", "python", path).stdout == "[0] 6.0 True\n"


@pytest.mark.parametrize(("failure", "status"), [("sys.exit(3)", 3), ("raise KeyError('mine')", 1)])
def test_a_rank_that_fails_does_not_stand_in(script, failure, status):
    path = script(f"while True:\n  step()\n  if group.rank == 1: {failure}", with_model=True)
    errors = run("covey", "run", "-n", 2, "--", "python", path, status=status).stderr
    assert "PeerError" in errors
    assert "failed first" in errors.split("covey: rank 1 ")[-1]


def test_a_wait_lets_threads_run_and_ends_on_ctrl_c(script, start):
    path = script(
        """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, print, ["a thread ran"], {"flush": True}).start()
        group.barrier() if group.rank == 0 else time.sleep(600)
        """
    )
    port = free_port()
    waiting, _ = (start("python", path, env=rank_variables(rank, 2, port)) for rank in range(2))
    waiting.wait_for("a thread ran")
    waiting.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in waiting.finish(-signal.SIGINT)


def test_ranks_that_disagree_get_a_python_exception(script):
    path = script(
        """
        import numpy
        try:
            group.all_reduce(numpy.ones(100 * (1 + group.rank)))
        except covey.MismatchError as error:
            print(error)
        """
    )
    lines = run("covey", "run", "-n", 2, "--", "python", path).stdout.splitlines()
    assert ["100 float64" in line and "200 float64" in line for line in lines] == [True, True]


def test_sigterm_saves(script, start, tmp_path):
    path = script(
        """
        loader = covey.torch.Loader(range(10**6), 2)
        covey.torch.save_on_sigterm("saved", model, optimizer, loader)
        print("ready")
        for _ in loader:
            step()
        """,
        with_model=True,
    )
    job = start("covey", "run", "-n", 2, "--out", "run", "--", "python", path, cwd=tmp_path)
    job.wait_for("ready", 2)
    job.send_signal(signal.SIGTERM)
    job.finish(143)
    manifest = json.loads((tmp_path / "saved" / "manifest.json").read_text())
    assert manifest["data"]["offset"] == 2 * manifest["step"] > 0
    assert job.output.count(f"stopped on request after step {manifest['step']}; saved to saved") == 1
    assert "failed" not in run("covey", "report", tmp_path / "run").stdout


def stored_model():
    layers = [torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3), torch.nn.Tanh(), torch.nn.Linear(3, 2)]
    return torch.nn.Sequential(*layers)


def test_python_reads_a_checkpoint_from_cpp():
    stored = ROOT / "tests" / "fixtures" / "run-v1" / "run" / "latest"
    model = stored_model()
    _, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters()))
    loader = covey.torch.Loader(range(12), 4, True)
    covey.torch.load(stored, model, optimizer, loader)
    assert (optimizer.steps, loader.epoch) == (6, 2)
    torch.testing.assert_close(dict(model.state_dict()), load_file(stored / "model.safetensors"))
    assert torch.equal(
        optimizer.state[model[3].bias]["exp_avg"], load_file(stored / "optimizer.safetensors")["3.bias/exp_avg"]
    )


def test_a_stored_checkpoint_of_what_trains_still_opens():
    model = stored_model()
    torch.nn.init.ones_(model[0].weight).requires_grad_(False)
    covey.torch.load(ROOT / "tests" / "fixtures" / "only-trained-v2", model)
    assert model[3].bias.tolist() == [3, 3]
    model[0].weight[0, 0] = 2
    with pytest.raises(covey.Error, match=r"0\.weight differs"):
        covey.torch.load(ROOT / "tests" / "fixtures" / "only-trained-v2", model)


@pytest.mark.parametrize("version", [1])
def test_stored_python_checkpoints_still_open(version):
    model = stored_model()
    _, optimizer = covey.torch.distribute(model, torch.optim.NAdam(model.parameters()))
    schedule = optimizer.track(torch.optim.lr_scheduler.MultiStepLR(optimizer, [9]))
    covey.torch.load(ROOT / "tests" / "fixtures" / f"python-v{version}", model, optimizer)
    assert (optimizer.steps, optimizer.param_groups[0]["lr"], schedule.milestones) == (2, 0.05, {1: 1})
    assert optimizer.state[model[3].bias]["exp_avg"].tolist() == pytest.approx([0.76, 0.76])
