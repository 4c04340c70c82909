"""What the planner makes of real links, speeds and limits of memory, for a loop that calls forward_backward."""

import json
import os
import re
import textwrap

import pytest
import transformers as hf
from jobs import ROOT, run

import torch

# Its 4 million weights take 1.3 s to cross a link of 100 Mbit/s, and a step's activations 0.08 s.
LOOP = """
import copy, itertools, json, pathlib, sys, time, covey.torch, torch
from torch import nn
torch.manual_seed(0)
group = covey.init()
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 2048), nn.Linear(2048, 128)
    def forward(self, x):
        if group.rank == 1 and pathlib.Path("slow").exists():
            time.sleep(0.0002 * x.shape[0] * x.shape[1])
        return x + self.down(self.up(x).tanh())
model = nn.Sequential(*(Block() for _ in range(8)))
expected, x = copy.deepcopy(model), torch.randn(8, 128, 128)
theirs = torch.optim.SGD(expected.parameters(), 0.01, momentum=0.9)
[counter] = pathlib.Path("/sys/class/net").glob("[ew]*/statistics/tx_bytes")
before = int(counter.read_text())
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
covey.torch.distribute(model, optimizer, out="run", trace=True)
batches = iter(covey.torch.Loader(x.repeat(100, 1, 1), len(x)))
def train(steps):
    for rows in itertools.islice(batches, steps):
        optimizer.forward_backward(lambda rows: model(rows).square().mean(), rows)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        print("step", optimizer.steps, flush=True)
def held():
    return sum(layer.choice == "stage 1" for layer in optimizer.plan().layers)
def check():
    for _ in range(optimizer.steps if group.rank == 0 else 0):
        expected(x).square().mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        theirs.step()
        theirs.zero_grad()
    if group.rank == 0:
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
"""


@pytest.fixture
def on_two_hosts(make_hosts, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def launch(rate, script):
        hosts = make_hosts(2)
        for index in range(2) if rate else ():
            hosts.cap(index, rate)
        command = ["python", "-c", LOOP + textwrap.dedent(script)]
        return hosts, hosts.start_ranks(start, *command, env={"OMP_NUM_THREADS": 1})

    return launch


def test_auto_takes_a_pipeline_on_a_slow_link_and_never_sends_the_weights_or_gradients(on_two_hosts, tmp_path):
    script = """
    train(2)
    first = int(counter.read_text())
    train(3)
    sent = group.all_reduce(int(counter.read_text()) - first) / 3
    print("figures", json.dumps([first - before, sent / optimizer.plan().bytes, held()]))
    print(optimizer.plan(workers=4, link="1gbit"))
    check()
    """
    _, ranks = on_two_hosts("100mbit", script)
    output, _ = (process.finish() for process in ranks)
    assert re.search(
        r"pipeline for 2 workers at .* on rank 1 \(host1\); the rest on rank 0|on rank 0 \(host0\); the rest", output
    )
    at_first, ratio, held = json.loads(output.split("figures")[1].splitlines()[0])
    assert at_first < 8 * 2 * 128 * 2048 * 4 / 3
    assert 0.7 < ratio < 1.4
    assert held > 0
    assert "4 workers at 1000 Mbit/s" in output
    run("covey", "report", tmp_path / "run")
    assert "stage 1" in (tmp_path / "run" / "report.html").read_text()
    assert "a pipeline's pass" in (tmp_path / "run" / "trace.json").read_text()


@pytest.mark.slow
def test_a_host_that_does_not_pay_sits_idle_and_gets_no_rows(on_two_hosts):
    script = """
    train(3)
    first = int(counter.read_text())
    train(4)
    assert int(counter.read_text()) - first < x.nbytes / 2
    """
    _, ranks = on_two_hosts("8mbit", script)
    output, _ = (process.finish() for process in ranks)
    assert re.search(r"rank \d \(host\d\) sits idle, since a step would be no faster", output)


@pytest.mark.slow
def test_a_driver_that_is_alone_updates_from_factors_whatever_the_loop_does(on_two_hosts):
    script = """
    model = nn.Sequential(nn.Linear(600, 700), nn.Tanh(), nn.Linear(700, 600)).double()
    expected = copy.deepcopy(model)
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.1))
    theirs = torch.optim.SGD(expected.parameters(), 0.1)
    def by_rows(model, x):
        return model(x).square().mean()
    def by_counts(model, x):
        return model(x).square().mean(), len(x) * (2 + optimizer.steps)
    for step in range(10):
        for x in torch.randn(1 + step % 2, 2, 16, 600).double():
            counted, plain = lambda x: by_counts(model, x), lambda x: by_rows(model, x)
            optimizer.forward_backward(counted if step in (5, 6) else plain, x[group.rank])
            by_rows(expected, x).backward()
        if step == 4:
            assert optimizer._binding.engine.gradient_is_in_arena(0) is False
        for one, stepper in ((model, optimizer), (expected, theirs)):
            if step == 7:
                by_rows(one, x[0]).backward()
            if step >= 8:
                nn.utils.clip_grad_norm_(one.parameters(), 0.01)
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-12, rtol=0)
    """
    _, ranks = on_two_hosts("50mbit", script)
    output, _ = (process.finish() for process in ranks)
    assert "the whole model on rank" in output


@pytest.mark.slow
@pytest.mark.parametrize("change", ["host", "link"])
def test_the_job_plans_again_when_a_host_or_a_link_slows_down(change, on_two_hosts, tmp_path):
    script = """
    train(2)
    first = [layer.choice for layer in optimizer.plan().layers]
    while first == [layer.choice for layer in optimizer.plan().layers] or optimizer.steps < 4:
        train(1)
        assert optimizer.steps < 90
    train(2)
    if sys.argv[-1] != "link":
        check()
    """
    hosts, ranks = on_two_hosts("200mbit", script.replace("sys.argv[-1]", repr(change)))
    ranks[0].wait_for("step 2")
    if change == "host":
        (tmp_path / "slow").touch()
    for index in range(2) if change == "link" else ():
        hosts.cap(index, "5mbit")
    output, _ = (process.finish() for process in ranks)
    assert "not as the plan assumed, so the job plans again" in output
    assert change == "host" or "sits idle" in output


def test_a_worker_that_leaves_its_loop_is_named(tmp_path):
    script = """
    import covey.torch, torch
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()), "pipeline")
    for _ in range(3 - covey.init().rank):
        optimizer.forward_backward(lambda x: model(x).mean(), torch.ones(2, 4))
        optimizer.step()
    """
    done = run("covey", "run", "-n", 2, "--", "python", "-c", textwrap.dedent(script), status=1)
    assert re.search(r"rank 1 \S+ has left its loop, and the pipeline needs it", done.stderr)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make control groups")
def test_four_workers_train_a_model_whose_weights_alone_exceed_each_ones_cap(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 8}
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    cap_mib, ids = 1250, torch.arange(32).view(4, 8)
    assert sum(parameter.nbytes for parameter in model.parameters()) > cap_mib << 20
    model.save_pretrained(tmp_path / "weights", max_shard_size="200MB")
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(3):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    script = """
    import covey.torch, torch, transformers as hf
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained("weights"))
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1e-3), weights="weights")
    for ids in covey.torch.Loader(torch.arange(32).view(4, 8).repeat(3, 1), 4):
        print("loss", optimizer.forward_backward(lambda ids: model(ids, labels=ids).loss, ids).item())
        optimizer.step()
        optimizer.zero_grad()
    covey.torch.save("run", model, optimizer)
    """
    capped = [ROOT / "tools" / "limit", "memory", cap_mib, "python", "-c", textwrap.dedent(script)]
    output = run("covey", "run", "-n", 4, "--", *capped, cwd=tmp_path).stdout
    actual = [float(loss) for loss in re.findall(r"\[3\] loss (\S+)", output)]
    assert actual == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    model.config.save_pretrained(tmp_path / "run")
    torch.testing.assert_close(hf.LlamaForCausalLM.from_pretrained(tmp_path / "run").state_dict(), model.state_dict())
    refusal = run("covey", "run", "-n", 2, "--", *capped, cwd=tmp_path, status=1).stderr
    assert "the model needs 2.7 GB for its weights, gradients and optimizer state" in refusal


@pytest.mark.slow
def test_an_ordinary_loop_plans_again_when_its_link_slows_down_and_keeps_the_gradients_it_left(on_two_hosts, tmp_path):
    script = """
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.Tanh()))).double()
    expected, rows = copy.deepcopy(model), torch.randn(2, 70, 512).double()
    _, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters(), 1e-5))
    theirs = torch.optim.Adam(expected.parameters(), 1e-5)
    for step in range(16):
        while step == 3 and not pathlib.Path("capped").exists():
            time.sleep(0.01)
        model(rows[group.rank]).square().mean().backward()
        expected(rows).square().mean().backward()
        optimizer.step()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-12, rtol=0)
    """
    hosts, ranks = on_two_hosts("", script)
    ranks[0].wait_for("plan for 2 workers")
    for index in range(2):
        hosts.cap(index, "100mbit")
    (tmp_path / "capped").touch()
    output, _ = (process.finish() for process in ranks)
    assert "so the job plans again" in output
