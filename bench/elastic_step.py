"""Trains a workload in the ordinary loop for SECONDS, and prints rank 0's times as one JSON line.

    elastic_step.py WORKLOAD SECONDS [EVERY]      under covey run

With EVERY, the newest worker is killed every EVERY seconds. The first kill comes after half of that time.
"""

import itertools
import json
import os
import signal
import statistics
import sys
import time

import covey.torch
from workloads import WORKLOADS

import torch

WARM_UP, BATCHES, WORKERS = 5, 16, 2


def main(name: str, seconds: str, every: str = "inf") -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    group, workload = covey.init(), WORKLOADS[name]
    model = workload.model()
    _, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
    inputs, labels = workload.batch(BATCHES * WORKERS * workload.rows_per_worker)
    labels = labels.view(len(inputs), -1)
    loader = covey.torch.Loader(range(len(inputs)), WORKERS * workload.rows_per_worker)
    commits: list[float] = []
    clock = torch.zeros(3, dtype=torch.float64)  # It holds rank 0's times: the start, the next kill, the present.
    pauses = []
    for rows in itertools.chain.from_iterable(loader for _ in loader.epochs(1 << 30)):
        torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows].flatten()).backward()
        size = group.size
        optimizer.step()
        optimizer.zero_grad()
        if group.size < size:
            pauses.append(len(commits))
        if not optimizer.committed or optimizer.steps < WARM_UP:
            continue
        commits.append(time.time())
        if len(commits) == 1:
            clock[:2] = torch.tensor([commits[0], commits[0] + float(every) / 2], dtype=torch.float64)
        clock[2] = commits[-1]
        start, kill, now = group.all_reduce(clock * (group.rank == 0)).tolist()
        if now - start > float(seconds):
            break
        if now > kill:
            clock[1] += float(every)
            if group.rank == group.size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
    if group.rank == 0:
        gaps = [later - earlier for earlier, later in itertools.pairwise(commits)]
        line = {"ms": 1e3 * statistics.median(gaps), "mean_ms": 1e3 * statistics.mean(gaps)}
        line["calm_ms"] = 1e3 * statistics.mean(gaps[: pauses[0] - 1] if pauses else gaps)
        print(json.dumps(line | {"resumed_ms": 1e3 * max((gaps[index - 1] for index in pauses), default=0)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
