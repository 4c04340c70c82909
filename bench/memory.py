"""Peak memory in a plain loop against one process and against DDP, and the traffic of the start."""

import sys
from collections.abc import Iterator, Sequence

from real import WORKLOADS
from timing import Row, column, in_turn, on_hosts

FROZEN_WORKLOADS = ("llama", "distilgpt2")


def run(hosts: int, workload: str, mode: str, *options: str) -> list[str]:
    return on_hosts(
        hosts, "1gbit" if hosts > 1 else "local", sys.executable, "memory_step.py", workload, mode, *options
    )


def peaks(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    for workload in workloads or (*WORKLOADS, "smollm2"):
        lines = in_turn(runs, {"covey": run(2, workload, "auto"), "alone": run(1, workload, "alone")})
        ours, theirs = (column(own, "peak_mib") for own in lines.values())
        yield Row(f"{workload}, a worker's peak against one process's", "MiB", ours, theirs, decimals=0)
        shares = [100 * line["start_bytes"] / line["model_bytes"] for line in lines["covey"]]
        yield Row(f"{workload}, bytes sent in distribute(), as a share of the model", "%", shares, decimals=3)


def frozen_peaks(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    for workload in workloads or FROZEN_WORKLOADS:
        lines = in_turn(runs, {mode: run(2, workload, mode, "--lora") for mode in ("auto", "ddp")})
        ours, theirs = (column(own, "peak_mib") for own in lines.values())
        yield Row(f"{workload} with LoRA, a worker's peak against DDP's", "MiB", ours, theirs, decimals=0)
