"""What a standing cluster does on either store."""

import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest
from chaos import Chaos
from clusters import Cluster, commits
from jobs import ROOT, free_port, is_running, run, wait_until
from safetensors.torch import load_file

import torch

QUICK = {"COVEY_TIMEOUT": 3, "COVEY_START_TIMEOUT": 120}
JOB = """
[data]
train = "table.csv"
standardize = true
[model]
layers = [{ type = "linear", units = 16 }, "tanh", { type = "linear", units = 2 }]
[optimizer]
lr = 0.01
[train]
epochs = 4
batch_size = 16
"""


@pytest.fixture(params=["embedded", "ignite"])
def cluster(request, start, tmp_path):
    url = f"{request.getfixturevalue('ignite').url}/t{os.urandom(4).hex()}" if request.param == "ignite" else None
    return Cluster(start, tmp_path, url, **QUICK)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def job_file(source):
    rows = np.random.default_rng(0).normal(size=(200, 3))
    lines = [f"{a},{b},{c},{'yes' if a > b else 'no'}" for a, b, c in rows]
    (source / "table.csv").write_text("\n".join(["a,b,c,answer", *lines]))
    (source / "job.toml").write_text(JOB)
    return source / "job.toml"


def test_the_stores_keep_their_promises(ignite):
    done = run("core_tests", "--gtest_filter=*Stores*", env={"TEST_IGNITE": f"{ignite.url}/t{os.urandom(4).hex()}"})
    assert "Ignite" in done.stdout


def test_a_job_file_is_checked_before_it_is_shipped(start, tmp_path, job_file):
    cluster = Cluster(start, tmp_path, None, **QUICK).add_agents(0)
    program = job_file.with_name("train.py")
    program.touch()
    assert "covey submit . -- python" in cluster.covey("submit", program, status=1).stderr
    assert "did you mean epochs?" in cluster.covey("submit", job_file, "--set", "train.epoch=2", status=1).stderr
    assert cluster.covey("ps", "--all", "--json").stdout == ""
    assert cluster.covey("submit", job_file, "--set", "data.folder=/on/the/nodes", "-n", 64).stdout


def test_a_job_waits_for_room_and_each_task_learns_its_place(cluster, source):
    (source / "deep" / "empty").mkdir(parents=True)
    (source / "deep" / "word with 'quotes'").write_text("shipped")
    (source / "secret.log").write_text("left out")
    script = source / "task.sh"
    script.write_text(
        '#!/bin/sh\necho "$RANK/$WORLD_SIZE $TF_CONFIG"\n'
        'echo "$1 $GREETING $(cat deep/word*) $(ls -d deep/e* *.log)" >&2\n'
        'echo result >"by $COVEY_ROLE $RANK"; [ "$COVEY_ROLE" != server ] || sleep 600'
    )
    script.chmod(0o755)
    cluster.add_agents(0, cores=2)
    options = ["-n", 3, "--servers", 1, "--own-servers", "--evaluator", "--env", "GREETING=a;b", "--exclude", "*.log"]
    job = cluster.submit(source, *options, "--name", "first", "--", "./task.sh", "$(x) [a,b]")
    attached = cluster.attach(job)
    attached.wait_for("there is room for 2 of its 3 workers")
    assert "RANK" not in attached.output
    cluster.add_agents(1)
    assert [(node["name"], node["cores"]) for node in cluster.listing("nodes")] == [("node0", 2), ("node1", 1)]
    output = attached.finish()

    tasks = {label: (rank, json.loads(text)) for label, rank, text in re.findall(r"\[(.+?)\] (\d/\d) ({.*)", output)}
    assert {label: (rank, *config["task"].values()) for label, (rank, config) in tasks.items()} == {
        "0": ("0/3", 0, "chief"),
        "1": ("1/3", 0, "worker"),
        "2": ("2/3", 1, "worker"),
        "server 0": ("0/1", 0, "ps"),
        "evaluator": ("0/1", 0, "evaluator"),
    }
    [described] = {json.dumps(config["cluster"]) for _, config in tasks.values()}
    assert len(set(re.findall(r":\d+", described))) == 5
    assert output.count("$(x) [a,b] a;b shipped deep/empty\n") == 5
    assert cluster.covey("attach", "first").stdout.count('evaluator":') == 5
    assert cluster.listing("ps") == []
    assert re.search(rf"{job} +first +finished", cluster.covey("ps", "--all").stdout)

    cluster.covey("fetch", job[:6], "results")
    names = {f"by worker {rank}" for rank in range(3)} | {"by server 0", "by evaluator 0"}
    assert {path.name for path in (cluster.folder / "results").rglob("*") if path.is_file()} == names
    wait_until(lambda: not list(cluster.folder.glob("agent*/agents/*/jobs/*")))
    cluster.covey("rm", job)
    assert "no job has the id or name" in cluster.covey("attach", job, status=1).stderr


@pytest.mark.slow
def test_failed_tasks_start_again_up_to_the_limit(cluster, source):
    cluster.add_agents(0, cores=2)
    script = 'echo try; [ $RANK = 0 ] && exec sleep 600; echo x >>tries; [ $(wc -l <tries) -ge "$0" ] || exit 7'
    failing = cluster.covey(
        "submit", source, "-n", 2, "--restarts", 2, "--attach", "--", "sh", "-c", script, 9, status=7
    )
    assert failing.stdout.count("[1] try") == 3
    assert "has failed: worker 1 (node0) failed with status 7" in failing.stderr
    second = script.replace("[ $RANK = 0 ] && exec sleep 600;", "")
    assert cluster.covey("submit", source, "--attach", "--", "sh", "-c", second, 2).stdout.count("try") == 2
    missing = cluster.covey("submit", source, "--restarts", 0, "--attach", "--", "./absent", status=127)
    assert "cannot start ./absent" in missing.stderr


def test_stop_lets_workers_save_and_leaves_no_process(cluster, source):
    cluster.add_agents(0)
    script = "trap 'echo saved >state; exit 143' TERM; setsid sleep 600 & echo up; wait"
    job, queued = (cluster.submit(source, "--", "sh", "-c", script) for _ in range(2))
    attached = cluster.attach(job)
    attached.wait_for("up")
    processes = cluster.processes_of(0)
    assert [found["state"] for found in cluster.listing("ps")] == ["running", "waiting"]
    for each in (queued, job):
        cluster.covey("stop", each)
    assert "has stopped" in attached.finish(143)
    assert not any(map(is_running, processes))
    cluster.covey("fetch", job, "results")
    assert (cluster.folder / "results" / "state").read_text() == "saved\n"


def test_another_key_can_neither_read_nor_run(cluster, source):
    cluster.add_agents(0)
    for verb, *arguments in (["ps"], ["nodes"], ["submit", source, "--", "true"]):
        assert "another" in cluster.covey(verb, *arguments, status=1, COVEY_KEY="other").stderr
    agent = ["covey", "agent", "--cluster", cluster.url]
    assert "another" in run(*agent, env=cluster.variables | {"COVEY_KEY": "other"}, status=1).stderr


def test_a_job_file_with_an_evaluator_gives_the_result_of_one_process(cluster, job_file, tmp_path):
    cluster.add_agents(0, 1, 2)
    done = cluster.covey("submit", job_file, "-n", 2, "--evaluator", "--set", "train.epochs=3", "--attach")
    assert re.search(r"\[evaluator\] step 36 .* accuracy", done.stdout)
    cluster.covey("fetch", "job", "results")
    run("covey", "train", job_file, "--set", "train.epochs=3", "--out", tmp_path / "alone")
    results = tmp_path / "results" / "runs" / "job"
    weights = [load_file(folder / "latest" / "model.safetensors") for folder in (results, tmp_path / "alone")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    best = max(json.loads(line)["test_accuracy"] for line in (results / "evaluations.jsonl").read_text().splitlines())
    assert float((results / "export" / "score.txt").read_text()) == best
    assert "yes" in run("covey", "predict", results / "export", job_file.parent / "table.csv").stdout


@pytest.mark.slow
def test_a_job_moves_to_other_nodes_and_resumes_without_the_chief_s_disk(cluster, source, tmp_path):
    (slow := tmp_path / "slow").touch()
    cluster.add_agents(0, cores=0).add_agents(1)
    attached = cluster.attach(job := cluster.submit(source, "--", "elastic_loop", 30, "out", slow))
    attached.wait_for("step 23 of 1")
    cluster.agents[1].kill()
    shutil.rmtree(cluster.home(1), ignore_errors=True)
    cluster.add_agents(2, 3)
    attached.wait_for(" of 2 rows")
    slow.unlink()
    output = attached.finish()
    assert "worker 0 (node1) was lost with its node" in output
    assert min(step for step, shares in commits(output).items() if shares[-1][0] == 2) >= 19
    cluster.covey("fetch", job, "results")
    run("elastic_loop", 30, tmp_path / "alone")
    weights = [load_file(folder / "model.safetensors") for folder in (tmp_path / "results" / "out", tmp_path / "alone")]
    torch.testing.assert_close(*weights, atol=1e-9, rtol=0)


def test_an_elastic_job_file_loses_its_chief_and_grows_onto_a_new_node(start, job_file, tmp_path):
    cluster = Cluster(start, tmp_path, COVEY_TLS=1, **QUICK).add_agents(0, cores=0).add_agents(1, 2)
    attached = cluster.attach(job := cluster.submit(job_file, "--min", 1, "--set", "train.epochs=1000000"))
    attached.wait_for("epoch 2/")
    cluster.agents[1].terminate()
    attached.wait_for("going on with 1 worker")
    cluster.add_agents(3)
    attached.wait_for("going on with 2 workers")
    cluster.covey("stop", job)
    cluster.covey("fetch", job, "results")
    results = tmp_path / "results" / "runs" / "job"
    lines = [json.loads(line) for line in (results / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == list(range(1, len(lines) + 1))
    run("covey", "train", job_file, "--set", "train.epochs=3", "--out", tmp_path / "alone")
    third = json.loads((tmp_path / "alone" / "metrics.jsonl").read_text().splitlines()[2])
    assert lines[2]["train_loss"] == pytest.approx(third["train_loss"], abs=1e-4)
    assert json.loads((results / "latest" / "manifest.json").read_text())["step"] >= lines[-1]["step"]


def test_links_that_do_not_travel_are_named(start, source, tmp_path):
    cluster = Cluster(start, tmp_path).add_agents(0)
    for name in ("data", "excluded"):
        (source / name).symlink_to("missing")
    done = cluster.covey("submit", source, "--exclude", "excluded", "--attach", "--", "ln", "-s", "step9", "latest")
    assert re.findall(r"(\w+) is not shipped, since it is a link", done.stderr) == ["data"]
    assert "node0 had latest -> step9" in cluster.covey("fetch", "source", "results").stderr


def test_fetch_takes_the_furthest_checkpoint_whole(start, source, tmp_path):
    """One node's disk has what a chief of an earlier release left when it was killed just after a commit."""
    cluster = Cluster(start, tmp_path).add_agents(0, 1)
    for name, steps in (("old", 2), ("new", 6)):
        run("probe", "save", source / name, steps, 0)
    stale = "mkdir out; for file in $(ls old); do cp old/$file out/$file.next; done"
    script = f"if [ $RANK = 0 ]; then cp -r new out; else {stale}; fi"
    cluster.covey("submit", source, "-n", 2, "--attach", "--", "sh", "-c", script)
    cluster.covey("fetch", "source", "results")
    assert run("probe", "load", tmp_path / "results" / "out").stdout == "6\n"


def test_fetch_keeps_what_it_replaces(start, source, tmp_path):
    cluster, results = Cluster(start, tmp_path).add_agents(0, 1), tmp_path / "results"
    run("probe", "save", source / "early", 2, 0)
    run("probe", "save", results / "out", 6, 0)
    (results / "log").write_text("mine\n")
    script = "echo $RANK > log; echo alike > same; cp -r early out"
    cluster.covey("submit", source, "-n", 2, "--attach", "--", "sh", "-c", script)
    assert "log.~2~" in cluster.covey("fetch", "source", "results").stderr
    assert "kept" not in cluster.covey("fetch", "source", "results").stderr
    texts = {path.name: path.read_text() for path in results.iterdir() if path.is_file()}
    assert texts == {"log": "0\n", "log.~1~": "mine\n", "log.~2~": "1\n", "same": "alike\n"}
    assert [run("probe", "load", results / name).stdout for name in ("out", "out.~1~")] == ["2\n", "6\n"]

    (tmp_path / "blocked" / "same" / "in the way").mkdir(parents=True)
    (tmp_path / "blocked" / "log").write_text("mine\n")
    assert "log.~1~" in cluster.covey("fetch", "source", "blocked", status=1).stderr


def test_a_submitted_job_gets_the_shell_s_settings_and_its_gpus(start, source, tmp_path):
    cluster = Cluster(start, tmp_path, CUDA_VISIBLE_DEVICES="5,6,7", COVEY_MEMORY=4000).add_agents(0, cores=2)
    script = "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES $NCCL_DEBUG $COVEY_SIMD $COVEY_MEMORY"
    shell = {"NCCL_DEBUG": "INFO", "COVEY_SIMD": "baseline", "COVEY_MEMORY": 1}
    for options, seen in (([], ["5", "6"]), (["--no-pin"], ["5,6"] * 2)):
        done = cluster.covey(
            "submit", source, "-n", 2, "--gpus", 1, *options, "--attach", "--", "sh", "-c", script, **shell
        )
        expected = [f"[{rank}] {rank} {gpus} INFO baseline 4000" for rank, gpus in enumerate(seen)]
        assert sorted(done.stdout.splitlines()[1:]) == expected


def test_under_nohup_an_agent_and_its_tasks_outlive_their_terminal(start, source, tmp_path):
    cluster = Cluster(lambda *words, **more: start("nohup", *words, **more), tmp_path).add_agents(0)
    script = f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.05; done; sleep 1"
    attached = cluster.attach(cluster.submit(source, "--restarts", 0, "--", "sh", "-c", script))
    attached.wait_for("up")
    for pid in [cluster.agents[0].pid, *cluster.processes_of(0)[:2]]:  # The shepherd and the task.
        os.kill(pid, signal.SIGHUP)
    (tmp_path / "go").touch()
    attached.finish()


def test_the_first_agent_needs_no_set_up(start, source, tmp_path):
    variables, port = {"HOME": tmp_path, "XDG_STATE_HOME": ""}, free_port()
    assert "no cluster key" in run("covey", "ps", env=variables, status=1).stderr
    for _ in range(2):
        start("covey", "agent", "--port", port, env=variables).wait_for("offers")
    assert (tmp_path / ".local/state/covey/key").stat().st_mode & 0o077 == 0
    variables["COVEY_CLUSTER"] = f"localhost:{port}"
    assert "[1] 2" in run("covey", "submit", source, "--attach", "--", "printenv", "WORLD_SIZE", env=variables).stdout


@pytest.mark.slow
def test_while_the_embedded_store_is_down_jobs_train_on_and_changes_wait(start, source, tmp_path):
    (slow := tmp_path / "slow").touch()
    cluster = Cluster(start, tmp_path, **QUICK).add_agents(0, cores=0).add_agents(1, 2)
    log = tmp_path / "log"
    job = cluster.submit(source, "--min", 1, "--", "sh", "-c", f'elastic_loop 60 out "{slow}" | tee -a "{log}"')
    attached = cluster.attach(job)
    attached.wait_for("step 3 of 2")
    cluster.agents[0].kill()

    def reached():
        return max(commits(log.read_text()))

    later = reached() + 90  # For longer than any lease.
    wait_until(lambda: reached() > later)
    cluster.agents[2].kill()
    assert "cannot reach the cluster's store" in cluster.covey("ps", status=1).stderr
    assert " of 1 " not in log.read_text()
    cluster.add_agents(0, cores=0)
    attached.wait_for("going on with 1 worker")
    slow.unlink()
    output = attached.finish()
    assert sorted(commits(output)) == list(range(1, 541))
    assert "done after 540 passes" in output


DDP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([[2.0 * dist.get_rank() + 1]])).backward()
print("gradient", model.module.weight.grad.item())
dist.destroy_process_group()
"""
MIRRORED = """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)
@tf.function
def step():
    def on_replica():
        rank = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
        with tf.GradientTape() as tape:
            loss = weight * (2 * rank + 1)
        weight.assign_sub(tape.gradient(loss, weight))
    strategy.run(on_replica)
for _ in range(4):
    step()
print("gradient", -float(weight.numpy()) / 4)
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [DDP, MIRRORED], ids=["DDP", "MultiWorkerMirroredStrategy"])
def test_other_frameworks_own_strategies_across_hosts(start, make_hosts, source, tmp_path, script):
    cluster = Cluster(start, tmp_path, hosts=make_hosts(2)).add_agents(0, 1)
    (source / "train.py").write_text(script)
    output = cluster.covey("submit", source, "--restarts", 0, "--attach", "--", sys.executable, "train.py").stdout
    assert output.count("gradient 2.0") == 2


@pytest.mark.slow
def test_a_python_evaluator_exports_the_best_checkpoint(start, source, tmp_path):
    (source / "train.py").write_text(f"""
import covey.torch, pathlib, time, torch
model = torch.nn.Linear(1, 1, bias=False)
seen = pathlib.Path("{tmp_path}")
def score():
    (seen / str(round(model.weight.item()))).touch()
    return -abs(model.weight.item() - 2)
if covey.init().role == "evaluator":
    print(covey.torch.evaluate("out", model, score, "best"))
else:
    model.weight.data.zero_()
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1))
    for step in "123":
        optimizer.zero_grad()
        (-model.weight).backward()
        optimizer.step()
        covey.torch.save("out", model, optimizer)
        while step < "3" and not (seen / step).exists():
            time.sleep(0.05)
""")
    cluster = Cluster(start, tmp_path).add_agents(0, 1)
    done = cluster.covey("submit", source, "-n", 1, "--evaluator", "--attach", "--", "python", "train.py")
    assert "{1: -1.0, 2: -0.0, 3: -1.0}" in done.stdout
    cluster.covey("fetch", "source", "results")
    assert load_file(tmp_path / "results" / "best" / "model.safetensors")["weight"].item() == 2


def test_a_store_of_version_1_opens_whole(start, tmp_path):
    cluster = Cluster(start, tmp_path)
    cluster.home(0).mkdir()
    shutil.copy(ROOT / "tests" / "fixtures" / "cluster-v1.sqlite", cluster.home(0) / "cluster.sqlite")
    cluster.add_agents(0)
    assert cluster.covey("attach", "ended").stdout == "[0] hello\n"
    cluster.covey("fetch", "ended", "results")
    assert (tmp_path / "results" / "result").read_text() == "shipped\n"
    assert cluster.covey("attach", "waiting").stdout == "[0] shipped\n"


def test_a_short_chaos_run(start, make_hosts, tmp_path):
    Chaos(start, make_hosts, tmp_path, seed=1).run(faults=10, epochs=120)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["data parallel", "pipeline"])
def test_a_long_chaos_run(kind, start, make_hosts, tmp_path):
    """CHAOS_FAULTS and CHAOS_SEED choose another."""
    faults = int(os.environ.get("CHAOS_FAULTS", 40))
    chaos = Chaos(start, make_hosts, tmp_path, int(os.environ.get("CHAOS_SEED", 2)), closed=(0, 3))
    output = chaos.run(faults, epochs=6 * faults, pipelined=kind == "pipeline")
    (tmp_path / "output").write_text(output)
    assert output.count("going on with") > faults / 4
    assert ("has lost a stage" in output) == (kind == "pipeline")
