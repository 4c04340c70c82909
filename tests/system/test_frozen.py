"""What frozen weights cost on the link, and what a limit of memory does to a plan."""

import json
import re
import textwrap

import pytest
from jobs import free_port, run
from marks import slow_but

MODEL = """
import os, pathlib, torch, covey.torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2048, 2048).requires_grad_(False), nn.Linear(2048, 1))
optimizer = torch.optim.AdamW(model[1].parameters())
"""
BASE_BYTES = 4 * 2048 * 2048


def python(*parts):
    return ["python", "-c", "".join(map(textwrap.dedent, parts))]


def test_neither_the_start_nor_a_resume_sends_what_all_hosts_have(make_hosts, start, tmp_path):
    script = f"""
    covey.torch.distribute(model, optimizer)
    model(torch.randn(2, 2048)).sum().backward()
    optimizer.step()
    covey.torch.save("{tmp_path}/whole", model, optimizer)
    trained = model[1].weight.detach().clone()
    model[1].weight.data.zero_()
    covey.torch.load("{tmp_path}/whole", model, optimizer)
    assert torch.equal(model[1].weight, trained)
    [counter] = pathlib.Path("/sys/class/net").glob("[ew]*/statistics/tx_bytes")
    print("sent", counter.read_text())
    """
    for process in make_hosts(2).start_ranks(start, *python(MODEL, script)):
        assert int(process.finish().split("sent")[1].split()[0]) < BASE_BYTES / 100


@pytest.mark.slow
def test_a_newcomer_gets_only_what_trains(tmp_path):
    script = """
    import time
    covey.torch.distribute(model, optimizer, "allreduce", out="run")
    loader = covey.torch.Loader(torch.randn(4000, 2048), 4)
    for x in loader:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if optimizer.steps == 2 and covey.init().rank == 1:
            os._exit(9)
        time.sleep(0.1)
        if optimizer.steps > 3 and covey.init().size == 2:
            break
    print("read", pathlib.Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
    """
    isolated = [
        "unshare",
        "--net",
        "--mount",
        "sh",
        "-c",
        'mount -t sysfs none /sys; ip link set lo up; exec "$@"',
        "sh",
    ]
    launcher = ["covey", "run", "-n", 2, "--min", 1, "--"]
    done = run(*isolated, *launcher, *python(MODEL, script), cwd=tmp_path, env={"COVEY_TRANSPORT": "tcp"})
    assert "1 of them new" in done.stderr
    assert int(done.stdout.split("read")[1].split()[0]) < BASE_BYTES / 4


SERVED = """
import json, sys
def held():
    status = dict(line.split(":") for line in open("/proc/self/status"))
    return sum(int(status[kind].split()[0]) << 10 for kind in ("RssAnon", "RssShmem"))
model(torch.randn(2, 2048)).sum().backward()
optimizer.step()
model.insert(0, nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(7))).requires_grad_(False))
covey.init()
before = held()
covey.torch.distribute(model, optimizer, **json.loads(sys.argv[1]))
for _ in range(3):
    model(torch.randn(2, 2048)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
optimizer.join()
[counter] = pathlib.Path("/sys/class/net").glob("[ew]*/statistics/tx_bytes")
print("figures", held() - before, counter.read_text())
"""


@pytest.mark.parametrize(
    "options",
    slow_but(
        {"strategy": "local-sgd"},
        every=[
            *({"strategy": name} for name in ("local-sgd", "federated", "downpour", "distributed-hogwild")),
            *({"strategy": name} for name in ("parameter-server", "reduction-server")),
            {"strategy": "parameter-server", "staleness": 1},
        ],
    ),
    ids=str,
)
def test_servers_neither_copy_nor_send_the_base(options, make_hosts, start):
    base_bytes = 8 * BASE_BYTES
    for rank, process in enumerate(make_hosts(2).start_ranks(start, *python(MODEL, SERVED), json.dumps(options))):
        output = process.finish()
        held, sent = map(int, output.split("figures")[1].split()[:2])
        is_federated_chief = options["strategy"] == "federated" and rank == 0
        assert ("holds frozen weights twice" in output) == is_federated_chief
        assert held < (1.5 if is_federated_chief else 0.5) * base_bytes
        assert sent < base_bytes / 50


def test_a_federated_client_that_dials_in_gets_the_chief_s_base(start):
    script = """
    import sys
    port, seed = map(int, sys.argv[1:])
    expected = model[0].weight.clone()
    model[0].weight.data[-1] += seed
    role = {"chief": f"127.0.0.1:{port}"} if seed else {"listen": port, "clients": 2}
    covey.torch.distribute(model, optimizer, "federated", local_steps=1, **role)
    for _ in range(3):
        model(torch.randn(2, 2048)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.join()
    assert torch.equal(model[0].weight, expected)
    """
    port = free_port()
    for process in [start(*python(MODEL, script), port, seed) for seed in (0, 1)]:
        process.finish()


@pytest.mark.slow
def test_a_plan_keeps_to_covey_memory_or_says_that_it_cannot(make_hosts, start):
    script = """
    import json, os, resource, torch, covey.torch
    from torch import nn
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6)))
    _, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters()))
    for _ in range(5):
        model(torch.randn(8, 2048)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    choices = [layer.choice for layer in optimizer.plan().layers]
    print("figures", json.dumps([choices.count("factors"), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10]))
    """
    hosts = make_hosts(2)
    for index in range(2):
        hosts.cap(index, "1gbit")

    def train(**variables):
        ranks = hosts.start_ranks(start, *python(script), env={"OMP_NUM_THREADS": 1, **variables})
        output, _ = (process.finish() for process in ranks)
        return *json.loads(output.split("figures")[1].splitlines()[0]), output

    mirrored, peak, _ = train()
    assert mirrored == 6
    fewer, lower, output = train(COVEY_MEMORY=peak - 20)
    assert fewer < mirrored
    assert lower <= peak - 20
    assert "needs about" not in output
    assert re.search(r"rank 0 \(host0\) needs about \d+ MB .* and may have 105 MB", train(COVEY_MEMORY=100)[2])
