"""Times a training step of one of real_workloads.py, and prints the median as one JSON line. Run it under on-hosts.

alone       one plain process on the whole batch
ddp         DistributedDataParallel over Gloo
ddp-hook    the same with PyTorch's PowerSGD hook, at the rank that the setting compression_rank gives
a strategy  covey.torch.distribute with the settings, as in: auto compression=powersgd compression_rank=8
"""

import argparse
import itertools
import json
import math
import os
import resource
import statistics
import time
import zlib

import covey.torch
import torch.distributed as dist
from real_workloads import WORKLOADS, Batch
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import torch
from step import bytes_sent
from torch import nn

# The optimizer allocates its state in the first step, and DDP rebuilds its buckets in the second. The hook allocates
# its own state in the third, which is the first that it can compress.
PEER_WARM_UP = {"alone": 1, "ddp": 2, "ddp-hook": 3}
# Covey plans after its third step, and the fourth is the first under that plan.
COVEY_WARM_UP = 4


def with_ddp(model: nn.Module, bucket_cap_mb: int | None = None) -> DistributedDataParallel:
    # All ranks build the model from one seed, so DDP can skip a broadcast that takes many seconds on a slow link.
    return DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False, bucket_cap_mb=bucket_cap_mb)


def with_powersgd_hook(model: nn.Module, compression_rank: int) -> DistributedDataParallel:
    # The hook's callbacks wait for further all-reduces on Gloo's own two threads, so it hangs with several buckets.
    wrapped = with_ddp(model, bucket_cap_mb=sum(parameter.nbytes for parameter in model.parameters()) // 2**20 + 1)
    state = PowerSGDState(
        None,
        matrix_approximation_rank=compression_rank,
        start_powerSGD_iter=2,  # Error feedback and warm start allow no earlier step.
        use_error_feedback=True,
        warm_start=True,
        batch_tensors_with_same_shape=False,  # Batching copies the gradients twice more, which is slower on a CPU.
    )
    wrapped.register_comm_hook(state, powerSGD_hook)
    return wrapped


def prepare(model: nn.Module, mode: str, settings: dict[str, str]) -> tuple[nn.Module, torch.optim.Optimizer]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if mode == "ddp":
        model = with_ddp(model)
    elif mode == "ddp-hook":
        model = with_powersgd_hook(model, int(settings["compression_rank"]))
    elif mode != "alone":
        covey.torch.distribute(model, optimizer, mode, **settings)  # type: ignore[arg-type]
    return model, optimizer


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, steps: int
) -> tuple[list[float], list[float]]:
    """Returns each step's loss and seconds. The steps' times leave no gaps in which background work could hide."""
    losses, clock = [], [time.perf_counter()]
    for _ in range(steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        clock.append(time.perf_counter())
    return losses, [end - start for start, end in itertools.pairwise(clock)]


def mean_over_ranks(values: list[float]) -> list[float]:
    sums = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(sums)
    return (sums / dist.get_world_size()).tolist()


def ranks_agree(model: nn.Module) -> bool:
    own = [zlib.crc32(parameter.detach().contiguous().numpy().data) for parameter in model.parameters()]
    checksums: list[list[int]] = [[]] * dist.get_world_size()
    dist.all_gather_object(checksums, own)
    return all(other == own for other in checksums)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("mode")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--steps", type=int, default=4, help="how many steps to time after the warm-up (default: 4)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    workload, rank, size = WORKLOADS[arguments.workload], dist.get_rank(), dist.get_world_size()
    # The data are random, so the loss falls within a few steps only if every step has the same batch.
    batch = {name: values.tensor_split(size)[rank] for name, values in workload.batch(workload.rows).items()}
    settings = dict(setting.split("=") for setting in arguments.settings)
    model, optimizer = prepare(workload.model(), arguments.mode, settings)

    first_losses, _ = train(model, optimizer, batch, PEER_WARM_UP.get(arguments.mode, COVEY_WARM_UP))
    sent_before = bytes_sent()
    timed_losses, seconds = train(model, optimizer, batch, arguments.steps)
    sent = bytes_sent() - sent_before
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    losses = mean_over_ranks(first_losses + timed_losses)
    assert all(map(math.isfinite, losses)), f"a loss is not finite: {losses}"
    assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
    assert ranks_agree(model), "the ranks ended with different weights"
    if rank == 0:
        line = {"ms": 1e3 * statistics.median(seconds), "bytes": sent / arguments.steps, "peak_mib": peak_mib}
        print(json.dumps(line | {"steps_ms": [round(1e3 * step) for step in seconds], "losses": losses}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
