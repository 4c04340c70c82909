"""`covey ps`, `nodes`, `report`, `resume` and `dashboard`, on a job that trains."""

import html
import json
import re
import shutil
import sys
import urllib.error
import urllib.request

import pytest
from clusters import Cluster
from jobs import Processes, run, wait_until
from safetensors.torch import load_file

import torch

NAME = "<img src=x onerror=\"document.title='run'\">"
SCRIPT = """
import os, sys, time, torch, covey.torch
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(x := torch.randn(200, 3).double(), x.sum(1, keepdim=True))
model = torch.nn.Linear(3, 1).double()
model, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters(), 0.001))
loader = covey.torch.Loader(data, 10, shuffle=True, shares=[1] * covey.init().size)
covey.torch.resume("out", model, optimizer, loader)
covey.torch.save_on_sigterm("out", model, optimizer, loader)
print("<b>from</b> step", optimizer.steps)
if optimizer.steps == 0:
    open("first.txt", "w").close()
for epoch in loader.epochs(100):
    for x, y in loader:
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.set_loss(loss)
        time.sleep(0.1 if os.path.exists(sys.argv[1]) and covey.init().rank == 1 else 0)
        optimizer.step()
        optimizer.zero_grad()
covey.torch.save("out", model, optimizer, loader)
"""


def start_training(start, folder):
    cluster = Cluster(start, folder).add_agents(0, 1)
    (folder / "source").mkdir()
    (folder / "source" / "train.py").write_text(SCRIPT)
    (folder / "slow").touch()
    job = cluster.submit(folder / "source", "--name", NAME, "--", sys.executable, "train.py", folder / "slow")
    wait_until(lambda: (cluster.job(job)["step"] or 0) > 25, lambda: cluster.covey("attach", job, "--no-follow"))
    return cluster, job


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The tests that use it come before the one that stops it."""
    processes = Processes()
    try:
        cluster, job = start_training(processes.start, tmp_path_factory.mktemp("cluster"))
        server = processes.start(*cluster.command("dashboard"), env=cluster.variables)
        server.wait_for("\n")
        yield cluster, job, server.output.strip()
    finally:
        processes.end()


def get(address, **more):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, **more) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_ps_and_nodes_show_progress_and_use(training, start):
    cluster, job, _ = training
    found = cluster.job(job)
    assert found["loss"] > 0
    assert found["seconds_per_step"] > 0.05
    assert found["samples_per_second"] == pytest.approx(10 / found["seconds_per_step"])
    assert found["seconds_left"] == pytest.approx((2000 - found["step"]) * found["seconds_per_step"], rel=0.01)
    assert re.search(r"running .* \d+ +[\d.]+ +[\d.]+ samples/s +[\d:]+$", cluster.covey("ps").stdout)
    start("sh", "-c", "while :; do :; done")
    wait_until(lambda: all(node["busy_cores"] > 0.2 for node in cluster.listing("nodes")))
    assert all(node["used_memory_mib"] > 100 for node in cluster.listing("nodes"))


def test_a_running_job_has_a_report(training):
    cluster, job, _ = training
    wait_until(lambda: "wait for rank 1" in cluster.covey("report", job).stdout)
    assert json.loads(cluster.covey("report", job, "--json").stdout)["steps"] > 25
    assert "<svg" in (cluster.folder / f"report-{job}.html").read_text()
    assert "no folder absent, nor such a job" in cluster.covey("report", "absent", status=1).stderr


def test_the_dashboard_needs_its_token_and_keeps_text_as_text(training):
    cluster, job, address = training
    assert address.startswith("http://127.0.0.1:")
    base, token = address.split("?token=")
    assert [get(base + rest)[0] for rest in ("", "?token=", f"?token={token[:-1]}", "body")] == [403] * 4
    assert get(address, data=b"")[0] >= 400
    wait_until(lambda: "the others wait for rank 1" in get(address)[1])
    status, page = get(f"{address}&job={job}")
    assert status == 200
    assert not re.search("<img|<b>from", page)
    assert all(words in html.unescape(page) for words in (NAME, "[1] <b>from</b> step 0", "node1", "Learning rate"))
    assert get(f"{address}&job=%3Cscript%3Ealert")[1].count("<script") == 1
    port = base.rstrip("/").rpartition(":")[2]
    assert "choose another --port" in cluster.covey("dashboard", "--port", port, status=1).stderr


@pytest.mark.slow
def test_a_browser_keeps_the_dashboard_up_to_date(training, tmp_path):
    quiet = ["--no-sandbox", "--no-first-run", "--disable-background-networking", "--no-proxy-server"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={tmp_path}"]
    page = run("chromium", "--headless", *quiet, "--virtual-time-budget=5000", "--dump-dom", training[2]).stdout
    assert re.search(r'id="state">as of \d', page)
    assert "<polyline" in page
    assert "<title>covey://" in page
    assert "<img" not in page


def test_a_stopped_job_resumes_and_ends_as_an_undisturbed_one(training, tmp_path):
    cluster, job, _ = training
    assert "is still running" in cluster.covey("resume", job, status=1).stderr
    cluster.covey("stop", job)
    stopped_at = cluster.job(job)["step"]
    (cluster.folder / "slow").unlink()
    shutil.move(cluster.folder / "source", tmp_path)
    second, *lines = cluster.covey("resume", job, "--attach").stdout.splitlines()
    assert f"[0] <b>from</b> step {stopped_at}" in lines
    cluster.covey("rm", job)
    cluster.covey("fetch", second, "results")
    assert (cluster.folder / "results" / "first.txt").exists()
    run("python", "train.py", "none", cwd=tmp_path / "source")
    folders = (cluster.folder / "results", tmp_path / "source")
    torch.testing.assert_close(*(load_file(one / "out" / "model.safetensors") for one in folders), atol=1e-9, rtol=0)
    events = json.loads(cluster.covey("report", second, "--json").stdout)["events"]
    assert [event["text"].split()[0] for event in events] == ["Started", "Resumed"]
    assert "has finished" in cluster.covey("resume", second, status=1).stderr
