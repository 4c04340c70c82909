"""Hosts behind firewalls and routers."""

import re
import shutil
import sys

import pytest
from clusters import Cluster
from jobs import run, wait_until
from safetensors.torch import load_file

import torch

PORT = 29500


@pytest.fixture
def network(make_hosts, start, tmp_path):
    """The launcher's host and host1 accept nothing but ssh."""
    hosts = make_hosts(3)
    variables = hosts.start_sshd(start) | {"COVEY_PORTS": PORT}
    hosts.close(0)
    hosts.close(1)

    def launch(*words, **more):
        return start(*hosts.on(0, "covey", "run", "--env", "PATH", *words), env=variables | more, cwd=tmp_path)

    launch.hosts = hosts
    return launch


def assert_as_alone(folder, epochs, tmp_path):
    run("elastic_loop", epochs, tmp_path / "alone")
    weights = [load_file(one / "model.safetensors") for one in (folder, tmp_path / "alone")]
    torch.testing.assert_close(*weights, atol=1e-9, rtol=0)


def test_one_open_port_on_one_host_is_enough(network):
    network.hosts.close(2, but=[PORT])
    output = network("--hosts", "localhost:2,host1,host2:2", "--tls", "--", "probe", "sum", 3_000_000).finish()
    assert output.count("ready: rank") == 5
    assert "host0 and host1 through host2" in output


def test_a_host_announces_its_router_s_port(network):
    network.hosts.close(2, but=[40000], to=PORT)
    words = ["--hosts", "localhost,host2", "--announce", "host2=10.78.0.3:40000", "--", "probe", "sum", 8]
    assert network(*words).finish().count("ready: rank") == 2


def test_hosts_that_cannot_connect_are_named_with_the_port_to_open(network):
    job = network("--hosts", "localhost,host1", "--min", 1, "--", "probe", "sum", 8, COVEY_START_TIMEOUT=1)
    output = job.finish(1)
    assert re.match(f"covey: host0 and host1 cannot connect: host1 .* at host1:{PORT} .*let that TCP port in", output)
    assert "start again" not in output


def test_a_closed_chief_is_lost_and_replaced(network, tmp_path):
    network.hosts.close(2, but=[PORT])
    (slow := tmp_path / "slow").touch()
    words = ["--hosts", "host1,localhost,host2", "--min", 2, "--", "elastic_loop", 12, "out", slow]
    job = network(
        *words, COVEY_FAULT="step-agreed:0:20:kill", COVEY_TIMEOUT=600
    )  # Only a probe finds the loss in time.
    job.wait_for("1 of them new")
    slow.unlink()
    job.finish()
    assert_as_alone(tmp_path / "out", 12, tmp_path)


SERVED = """
import sys, torch, covey.torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
_, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1), sys.argv[1])
for _ in range(4):
    (-model.weight.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
optimizer.join()
print(f"weight {model.weight.item():.3f}")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "servers"), [("parameter-server", 0), ("reduction-server", 2), ("federated", 0)])
def test_servers_on_closed_hosts(network, strategy, servers):
    network.hosts.close(2, but=[PORT])
    words = ["--hosts", "host1,localhost,host2", "--servers", servers, "--env", "PYTHONPATH"]
    assert network(*words, "--", sys.executable, "-c", SERVED, strategy).finish().count("weight 4.000") == 3


PLANNED = """
import torch, covey.torch
model = torch.nn.Linear(64, 64)
_, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0))
for _ in range(5):
    model(torch.ones(64)).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_the_planner_sees_that_a_relay_halves_the_rate(network):
    network.hosts.cap(2, "40mbit")
    for index in (0, 1):
        network.hosts.cap(index, "40mbit")
    words = ["--hosts", "localhost,host2,host1", "--env", "PYTHONPATH", "--", sys.executable, "-c", PLANNED]
    rate = re.search(r"plan for 3 workers at ([\d.]+) Mbit/s", network(*words).finish())[1]
    assert 10 < float(rate) < 26


@pytest.mark.parametrize("end", ["kill", pytest.param("terminate", marks=pytest.mark.slow)])
def test_a_cluster_needs_one_open_port_and_notices_at_once_that_a_closed_node_has_gone(
    end, start, make_hosts, tmp_path
):
    hosts = make_hosts(3)
    cluster = Cluster(start, tmp_path, hosts=hosts, COVEY_TIMEOUT=600)
    for index in range(3):
        hosts.close(index, but=[cluster.port] if index == 0 else [])
    cluster.add_agents(0, cores=0).add_agents(1, 2)
    (source := tmp_path / "source").mkdir()
    (slow := tmp_path / "slow").touch()
    attached = cluster.attach(job := cluster.submit(source, "--min", 1, "--", "elastic_loop", 20, "out", slow))
    attached.wait_for("step 12 of 2")
    getattr(cluster.agents[2], end)()
    attached.wait_for("going on with 1 worker")
    cluster.add_agents(2)
    attached.wait_for("going on with 2 workers")
    slow.unlink()
    attached.finish()
    cluster.covey("fetch", job, "results")
    assert_as_alone(tmp_path / "results" / "out", 20, tmp_path)


def test_the_first_agent_s_line_joins_another_machine(start, make_hosts, tmp_path):
    hosts = make_hosts(2)
    first, second = ({"COVEY_HOME": tmp_path / name} for name in ("first", "second"))
    founder = start(*hosts.on(0, "covey", "agent"), env=first)
    founder.wait_for("offers")
    line = re.search("COVEY_JOIN=.*", founder.output)[0]
    start(*hosts.on(1, "sh", "-c", f"exec env {line}"), env=second).wait_for("host1 offers")
    wait_until(lambda: run(*hosts.on(1, "covey", "nodes"), env=second).stdout.count("10.78.0.") == 2)
    assert "has 2 agents" in run(*hosts.on(1, "covey", "doctor"), env=second).stdout
    assert (tmp_path / "second" / "key").stat().st_mode & 0o077 == 0

    shutil.copytree(tmp_path / "second", other := tmp_path / "other", ignore=shutil.ignore_patterns("agents"))
    (other / "key").write_text("its own")
    assert "key of another cluster" in run(*hosts.on(1, "sh", "-c", line), env={"COVEY_HOME": other}, status=1).stderr
    assert (other / "key").read_text() == "its own"
