"""`covey.launch`, and `breakpoint()` in a worker."""

import json
import os
import subprocess
import sys

import covey
import numpy as np
import pytest
from hosts import LoopbackHosts
from jobs import PATIENCE, descendants, environment, is_running, run, wait_until

SCRIPT = """
import covey, numpy
scale = 10
def work(offset, *, sign):
    group = covey.init()
    print("I am", group.rank)
    return group.rank, group.all_reduce(numpy.array([sign * (scale * group.rank + offset)])).item()
print(covey.launch(work, 1, sign=1), covey.launch(work, 2, workers=3, sign=-1))
"""


def test_a_script_launches_twice_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = run("python", tmp_path / "script.py").stdout
    assert output.splitlines()[-1] == "[(0, 12), (1, 12)] [(0, -36), (1, -36), (2, -36)]"
    assert output.count("[1] I am 1") == 2


def test_the_error_is_that_of_the_worker_at_fault():
    def work():
        if covey.init().rank == 1:
            raise KeyError("the real cause")
        covey.init().all_reduce(np.ones(1))

    with pytest.raises(covey.Error, match=r"(?s)rank 1 failed:.*in work.*KeyError: 'the real cause'"):
        covey.launch(work)
    with pytest.raises(covey.Error, match="status 7 before every worker's function had returned"):
        covey.launch(lambda: os._exit(7))


def test_bad_arguments_are_refused_before_anything_starts():
    group = covey.init()
    with pytest.raises(covey.Error, match=r"cannot be sent to the workers.*make that object inside the function"):
        covey.launch(lambda: group.rank)
    with pytest.raises(covey.Error, match="workers is 0"):
        covey.launch(print, workers=0)
    with pytest.raises(TypeError, match="takes a function, not a NoneType"):
        covey.launch(None)


CELL = """
import covey, torch
class Model(torch.nn.Linear):
    pass
def train(distributed):
    import covey.torch
    torch.manual_seed(0)
    model, data = Model(3, 1), torch.randn(20, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if distributed:
        covey.torch.distribute(model, optimizer)
    for rows in (covey.torch.Loader if distributed else torch.utils.data.DataLoader)(data, 5):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print("trained")
    return model
expected = train(False)
"""


@pytest.mark.slow
def test_a_jupyter_kernel_launches_again_after_an_error_and_an_interrupt():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()

    def execute(code, on_output=lambda _: None):
        texts = []

        def note(message):
            texts.append(message["content"].get("text", ""))
            on_output("".join(texts))

        reply = client.execute_interactive(code, timeout=PATIENCE, output_hook=note)["content"]
        return reply.get("ename", reply["status"]), "".join(texts)

    try:
        assert execute(CELL)[0] == "ok"
        check = "for model in covey.launch(train, True, workers={}):\n    assert type(model) is Model\n"
        check += "    torch.testing.assert_close(model.state_dict(), expected.state_dict())"
        status, output = execute(check.format(2))
        assert (status, output.count("] trained")) == ("ok", 2), output
        assert execute("covey.launch(lambda: 1 / 0)")[0] == "Error"

        workers = []

        def interrupt(output):
            if output.count("waiting") == 2 and not workers:
                workers.extend(descendants(manager.provisioner.pid))
                manager.interrupt_kernel()

        waiting = "import time\ncovey.launch(lambda: print('waiting') or time.sleep(600))"
        assert execute(waiting, interrupt)[0] == "KeyboardInterrupt"
        assert len(workers) >= 3
        wait_until(lambda: not any(map(is_running, workers)))
        assert execute(check.format(3))[0] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


STOPPING = """
import covey
group = covey.init()
secret = 100 + group.rank
if group.rank == 0:
    breakpoint()
group.barrier()
if group.rank == 1:
    breakpoint()
    secret += 1
print("ends with", secret)
"""


def debug(tmp_path, typed, *options, env=None, script=STOPPING):
    (tmp_path / "script.py").write_text(script)
    command = ["covey", "run", *options, "--env", "PYTHONPATH", "--", sys.executable, "script.py"]
    return subprocess.run(
        command, input=typed, cwd=tmp_path, env=environment(env), capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize("is_remote", [False, True])
def test_breakpoint_gives_the_keyboard_to_the_worker_that_stops(is_remote, tmp_path):
    options = ["--hosts", "localhost,desk", "--sync", "."] if is_remote else ["-n", "2"]
    variables = LoopbackHosts(tmp_path / "homes").variables
    (tmp_path / "job").mkdir()
    typed = "p secret\r\nsecret = 7\ncontinue\np secret\nnext\nnext\np secret * 2\ncontinue\n"
    done = debug(tmp_path / "job", typed, *options, env=variables)
    assert done.returncode == 0, done.stderr
    shown = ["[0] (Pdb) p secret", "[0] 100", "[0] ends with 7", "[1] (Pdb) next", "[1] 101", "[1] 204"]
    assert [line for line in shown if line not in done.stdout.splitlines()] == [], done.stdout


def test_a_worker_that_steps_into_a_collective_call_passes_the_keyboard_on(tmp_path):
    script = "import covey\ngroup = covey.init()\nbreakpoint()\ngroup.barrier()\nprint('done')"
    done = debug(tmp_path, "until 5\ncontinue\ncontinue\n", "-n", "2", script=script)
    assert (done.returncode, done.stdout.count("] done")) == (0, 2), done.stdout


def test_a_breakpoint_with_no_keyboard_ends_the_job(tmp_path):
    done = debug(tmp_path, "", "-n", "2")
    assert done.returncode != 0
    assert "[0] (Pdb) EOF" in done.stdout
    assert debug(tmp_path, "", "-n", "2", env={"PYTHONBREAKPOINT": 0}).returncode == 0


RAY = """
import json, os, covey.torch, ray, ray.train.torch, torch
def loop(distributed=True):
    torch.manual_seed(0)
    model, data = torch.nn.Linear(3, 1).double(), torch.randn(21, 3).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    if distributed:
        covey.torch.distribute(model, optimizer)
    for rows in (covey.torch.Loader if distributed else torch.utils.data.DataLoader)(data, 5):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with open(f"{folder}/{covey.init().rank if distributed else 'plain'}.json", "w") as file:
        json.dump([distributed and covey.init().size, *model.weight[0].tolist()], file)
folder = os.getcwd()
loop(False)
ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100_000_000, _node_ip_address="127.0.0.1")
scaling, storage = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=folder)
ray.train.torch.TorchTrainer(lambda: loop(), scaling_config=scaling, run_config=storage).fit()
"""


@pytest.mark.slow
def test_a_loop_runs_under_ray_train(make_hosts, tmp_path):
    """Ray gets a host of its own, since it would otherwise look for clouds' addresses."""
    (tmp_path / "script.py").write_text(RAY)
    run(*make_hosts(1).on(0, "python", "script.py"), cwd=tmp_path, env={"RAY_USAGE_STATS_ENABLED": 0})
    plain, *ranks = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("plain", 0, 1))
    assert ranks[0] == ranks[1] == pytest.approx([2, *plain[1:]], abs=1e-12)
