"""Training steps of the published architectures in real_workloads.py, on two test hosts."""

import sys
from collections.abc import Iterator, Sequence

from timing import Row, column, in_turn, on_hosts

# The names are repeated here because importing real_workloads.py would load PyTorch and transformers into the runner.
WORKLOADS = ("llama", "distilgpt2", "distilbert", "vit", "resnet18")
SLOW_LINK_WORKLOADS = ("llama", "resnet18")
COMPRESSION_RANK = "compression_rank=8"

Side = tuple[str, ...]  # A side is real_step.py's mode, followed by its settings.
AUTO: Side = ("auto",)
ALONE: Side = ("alone",)
DDP: Side = ("ddp",)
POWERSGD: Side = ("auto", "compression=powersgd", COMPRESSION_RANK)
POWERSGD_HOOK: Side = ("ddp-hook", COMPRESSION_RANK)
NAMES = {
    AUTO: "auto",
    ALONE: "one host alone",
    DDP: "DDP",
    POWERSGD: "auto with PowerSGD",
    POWERSGD_HOOK: "DDP's PowerSGD hook",
}


def command(workload: str, rate: str, side: Side) -> list[str]:
    step = [sys.executable, "real_step.py", workload, *side]
    return on_hosts(1, "local", *step) if side == ALONE else on_hosts(2, rate, *step)


def compare(runs: int, workloads: Sequence[str], rate: str, covey: Side, peers: Sequence[Side]) -> Iterator[Row]:
    for workload in workloads:
        lines = in_turn(runs, {NAMES[side]: command(workload, rate, side) for side in (covey, *peers)})
        for peer in peers:
            name = f"{workload}, {rate}, {NAMES[covey]} against {NAMES[peer]}"
            ours, theirs = lines[NAMES[covey]], lines[NAMES[peer]]
            yield Row(name, "ms", column(ours, "ms"), column(theirs, "ms"), decimals=0)
            if peer != ALONE:
                yield Row(name, "MB", column(ours, "bytes", 1e6), column(theirs, "bytes", 1e6))


def gigabit(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    return compare(runs, workloads or WORKLOADS, "1gbit", AUTO, [DDP, ALONE])


def slow_link(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    return compare(runs, workloads or SLOW_LINK_WORKLOADS, "100mbit", AUTO, [DDP, ALONE])


def powersgd(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    return compare(runs, workloads or SLOW_LINK_WORKLOADS, "100mbit", POWERSGD, [POWERSGD_HOOK, ALONE])
