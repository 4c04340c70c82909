"""A standing cluster and elastic training."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import HERE, Row, column

sys.path.append(str(HERE.parent / "tests" / "support"))
from clusters import Cluster  # type: ignore[import-not-found]
from hosts import Hosts  # type: ignore[import-not-found]
from ignite_nodes import Ignite  # type: ignore[import-not-found]
from jobs import Processes  # type: ignore[import-not-found]

AGENTS = 32
JOB = """
[data]
train = "t10k-images-idx3-ubyte.gz"
train_labels = "t10k-labels-idx1-ubyte.gz"
divide_by = 255
[model]
layers = ["flatten", { type = "linear", units = 32 }, "relu", { type = "linear", units = 10 }]
[optimizer]
lr = 0.01
[train]
batch_size = 256
"""


def train(*words: str | int) -> dict[str, float]:
    """`words` are covey run's options, "--", and elastic_step.py's."""
    options, _, arguments = " ".join(map(str, words)).partition("-- ")
    command = ["covey", "run", "-n", "2", "--no-pin", *options.split(), "--", sys.executable, "elastic_step.py"]
    output = subprocess.run([*command, *arguments.split()], cwd=HERE, capture_output=True, text=True, check=True).stdout
    line: dict[str, float] = json.loads(re.findall("{.*}", output)[0])
    return line


def elastic_cost(runs: int) -> Iterator[Row]:
    for workload in ("gpt", "mlp"):
        pairs = [(train("--min", 1, "--", workload, 8), train("--", workload, 8)) for _ in range(runs)]
        ours, theirs = (column(list(side), "ms") for side in zip(*pairs, strict=True))
        yield Row(f"{workload} with --min against without, when nothing fails", "ms", ours, theirs)


def kills(runs: int) -> Iterator[Row]:
    killed = [train("--min", 1, "--restarts", 100, "--", "gpt", 60, 60) for _ in range(runs)]
    yield Row(
        "gpt's mean step with a kill every 60 s against the 30 s before the first",
        "ms",
        column(killed, "mean_ms"),
        column(killed, "calm_ms"),
    )
    yield Row("from a kill to the next committed step of gpt", "ms", column(killed, "resumed_ms"))


@contextlib.contextmanager
def standing(store: str) -> Iterator[Cluster]:
    processes = Processes()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        hosts = Hosts(AGENTS, folder / "hosts")
        try:
            hosts.create()
            url = Ignite(processes.start, folder, range(2), hosts).start_nodes().url if store == "Ignite" else None
            yield Cluster(processes.start, folder, url, hosts).add_agents(0).add_agents(*range(1, AGENTS))
        finally:
            processes.end()
            hosts.remove()


def processor_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # Linux derives the id of a process's CPU clock in this way.


def idle_percent(cluster: Cluster) -> float:
    """Returns the percentage of a core that the busiest agent uses while no job runs."""
    seconds = 20
    before = [processor_seconds(agent.pid) for agent in cluster.agents.values()]
    time.sleep(seconds)
    used = [processor_seconds(agent.pid) - then for agent, then in zip(cluster.agents.values(), before, strict=True)]
    return 100 * max(used) / seconds


def start_ms(cluster: Cluster, workers: int) -> float:
    """Returns the time from `covey submit` until the last worker has started."""
    time.sleep(1)
    began = time.time()
    output = cluster.covey("submit", "empty", "-n", workers, "--attach", "--", "date", "+%s.%N").stdout
    return 1e3 * (max(map(float, re.findall(r"\] (\S+)", output))) - began)


def agents(runs: int) -> Iterator[Row]:
    for store in ("the embedded store", "Ignite"):
        with standing(store) as cluster:
            for name in ("empty", "job"):
                (cluster.folder / name).mkdir()
            (cluster.folder / "job" / "job.toml").write_text(JOB)
            for path in Path(os.environ["FASHION_MNIST"]).glob("t10k-*"):
                (cluster.folder / "job" / path.name).symlink_to(path)
            for workers in (2, AGENTS):
                times = [start_ms(cluster, workers) for _ in range(runs)]
                yield Row(f"from submit to {workers} commands on {store}", "ms", times)
            yield Row(
                f"the busiest of {AGENTS} idle agents on {store}", "% of a core", [idle_percent(cluster)], decimals=2
            )
            began = time.monotonic()
            output = cluster.covey("submit", "job/job.toml", "--restarts", 0, "--attach").stdout
            assert f"{AGENTS} workers" in output, output
            accuracy = float(re.findall(r"accuracy ([\d.]+)%", output)[0])
            seconds = [time.monotonic() - began]
            yield Row(f"a job on {AGENTS} agents and {store}, to {accuracy}% accuracy", "s", seconds)
