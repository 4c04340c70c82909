"""Mean milliseconds per step of each worker, as JSON lines. Unlike a median, a mean shows waits that are rare.

pace.py WORKLOAD MODE LENGTH [NAME=VALUE]...      under on-hosts; LENGTH is a number of steps, or seconds as in 5s

a strategy      covey.torch.distribute, with those settings
ring            DistributedDataParallel over the covey back end, whose all-reduce is a ring
unconnected     plain PyTorch on each worker, with no network
share_memory    PyTorch's own Hogwild: this one process forks two workers
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator

import covey.torch
from workloads import WORKLOADS

import torch

WARM_UP = 3


def stepper(name: str, model: torch.nn.Module, strategy: str = "", *settings: str) -> Iterator[float]:
    """Trains without end, and yields the loss of each step."""
    torch.set_num_threads(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if strategy:
        given: dict[str, str] = dict(setting.split("=") for setting in settings)
        covey.torch.distribute(model, optimizer, strategy, **given)  # type: ignore[arg-type]
    workload = WORKLOADS[name]
    for inputs, labels in itertools.cycle([workload.batch(workload.rows_per_worker) for _ in range(8)]):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels % 5)
        loss.backward()
        optimizer.step()
        yield loss.item()


def measure(steps: Iterator[float], length: str, rank: int, meet: Callable[[], object]) -> None:
    losses = list(itertools.islice(steps, WARM_UP))
    meet()
    start = time.perf_counter()
    while time.perf_counter() - start < float(length[:-1]) if "s" in length else len(losses) - WARM_UP < int(length):
        losses.append(next(steps))
    ms = 1e3 * (time.perf_counter() - start) / (len(losses) - WARM_UP)
    assert len(losses) < 30 or min(losses[-8:]) < losses[0], "the loss did not fall"
    sys.stdout.write(json.dumps({"rank": rank, "ms": ms}) + "\n")
    sys.stdout.flush()


def main(name: str, mode: str, length: str, *settings: str) -> None:
    model = WORKLOADS[name].model()
    if mode == "ring":
        torch.distributed.init_process_group("covey")
        model, mode = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), "unconnected"
    if mode != "share_memory":
        group = covey.init()
        measure(
            stepper(name, model, "" if mode == "unconnected" else mode, *settings), length, group.rank, group.barrier
        )
        return
    context = torch.multiprocessing.get_context("fork")
    steps, meet = stepper(name, model.share_memory()), context.Barrier(2).wait
    workers = [context.Process(target=measure, args=(steps, length, rank, meet)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
