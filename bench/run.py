"""Covey against its peers. The sides of each comparison run in turn, and the ratios are of medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
MIB = 1 << 20
SIZES = {"4 KiB": 4 << 10, "1 MiB": MIB, "64 MiB": 64 * MIB}
# What Covey asks of the C library when a model is distributed. Peers are timed with it too.
KEPT_MEMORY = "GLIBC_TUNABLES=glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824"

Lines = list[dict[str, float]]


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    covey: list[float]
    peer: list[float]
    target: float | None = None

    def show(self) -> str:
        ours, theirs = statistics.median(self.covey), statistics.median(self.peer)
        verdict = (
            "" if self.target is None else f"{self.target:.2f} {'met' if theirs / ours >= self.target else 'MISSED'}"
        )
        spread = f"{min(self.covey):.1f} to {max(self.covey):.1f}"
        return f"| {self.name} | {ours:.1f} {self.unit} ({spread}) | {theirs:.1f} | {theirs / ours:.2f} | {verdict} |"


def output_of(command: Sequence[str]) -> Lines:
    variables = {**os.environ, "COVEY_KEY": os.urandom(16).hex()}
    done = subprocess.run(command, cwd=HERE, env=variables, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def in_turn(runs: int, sides: dict[str, list[str]]) -> dict[str, Lines]:
    lines: dict[str, Lines] = {name: [] for name in sides}
    for _ in range(runs):
        for name, command in sides.items():
            lines[name] += output_of(command)
    return lines


def on_hosts(count: int, rate: str, *command: str) -> list[str]:
    return [str(HERE / "on-hosts"), str(count), rate, *command]


def python_step(rate: str, workload: str, mode: str, *settings: str) -> list[str]:
    return on_hosts(2, rate, "env", *settings, sys.executable, "step.py", workload, mode)


def step_times(runs: int, sides: dict[str, list[str]]) -> dict[str, list[float]]:
    return {name: [line["ms"] for line in lines] for name, lines in in_turn(runs, sides).items()}


def cpp_step(runs: int) -> Iterator[Row]:
    for workload, target in {"mlp": 1.7, "convnet": 1.3}.items():
        ms = step_times(
            runs,
            {
                "ddp": python_step("local", workload, "ddp"),
                "covey": on_hosts(2, "local", "bench-step", workload, "covey"),
                "compute": python_step("local", workload, "compute"),
                "kept": python_step("local", workload, "ddp", KEPT_MEMORY),
            },
        )
        yield Row(f"C++ {workload} against DDP", "ms", ms["covey"], ms["ddp"], target)
        yield Row(f"C++ {workload} against DDP with Covey's malloc settings", "ms", ms["covey"], ms["kept"])
        yield Row(f"C++ {workload} against forward and backward alone", "ms", ms["covey"], ms["compute"], 1 / 1.2)


def python_steps(runs: int, rate: str, targets: dict[str, dict[str, float]]) -> Iterator[Row]:
    names = {
        "covey": "distribute",
        "overlap": "distribute with overlap_forward",
        "backend": "DDP on the covey back end",
    }
    for workload, modes in targets.items():
        ms = step_times(runs, {mode: python_step(rate, workload, mode) for mode in ("ddp", *modes)})
        for mode, target in modes.items():
            place = "one host" if rate == "local" else "1 Gbit/s"
            yield Row(f"{workload}, {names[mode]}, {place}, against DDP", "ms", ms[mode], ms["ddp"], target)


def python_one_host(runs: int) -> Iterator[Row]:
    targets = {"mlp": (1.5, 1.3), "convnet": (1.25, 1), "gpt": (1.1, 1)}
    yield from python_steps(
        runs, "local", {name: {"covey": ours, "backend": backend} for name, (ours, backend) in targets.items()}
    )


def python_ethernet(runs: int) -> Iterator[Row]:
    even: dict[str, float] = {"covey": 1, "overlap": 1, "backend": 1}
    yield from python_steps(
        runs, "1gbit", {"mlp": even, "convnet": even, "gpt": even | {"covey": 1.2, "overlap": 1.35}}
    )


def memory(_runs: int) -> Iterator[Row]:
    for workload in ("mlp", "convnet"):
        for workers in (2, 4):
            [line] = output_of(on_hosts(workers, "local", "bench-step", workload, "memory"))
            allowed = (2 + 2 / workers) * line["model_mib"] + 32
            yield Row(f"memory, {workload} on {workers}, against the allowance", "MiB", [line["mib"]], [allowed], 1)


def by_size(name: str, runs: int, sides: dict[str, list[str]], targets: Sequence[float | None]) -> Iterator[Row]:
    lines = in_turn(runs, sides)
    for (label, size), target in zip(SIZES.items(), targets, strict=True):
        ours, theirs = ([line["us"] for line in lines[side] if line["bytes"] == size] for side in sides)
        yield Row(f"all-reduce of {label}, {name}", "us", ours, theirs, target)


def shared_memory(runs: int) -> Iterator[Row]:
    sides = {
        "covey": ["covey", "bench", "allreduce", "-n", "2", "--json"],
        "mpi": ["mpirun", "--allow-run-as-root", "--bind-to", "core", "--mca", "btl", "^tcp", "-n", "2", "bench-mpi"],
    }
    yield from by_size("one host, against Open MPI", 3 * runs, sides, (1.2, 1.5, 2))


def ethernet(runs: int) -> Iterator[Row]:
    for hosts in (2, 4):
        sides = {
            "covey": on_hosts(hosts, "1gbit", "covey", "bench", "allreduce", "--json"),
            "gloo": on_hosts(hosts, "1gbit", sys.executable, "peer_allreduce.py"),
        }
        yield from by_size(f"{hosts} hosts at 1 Gbit/s, against Gloo", runs, sides, (3, None, 0.99))


SUITES: dict[str, Callable[[int], Iterator[Row]]] = {
    "cpp-step": cpp_step,
    "python": python_one_host,
    "python-ethernet": python_ethernet,
    "memory": memory,
    "shared-memory": shared_memory,
    "ethernet": ethernet,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"from {', '.join(SUITES)}; all by default")
    parser.add_argument("--runs", type=int, default=5, help="of each side (default: 5)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    print("| | Covey (range) | peer | peer / Covey | target |\n|---|---|---|---|---|")
    for name in arguments.suites or SUITES:
        if "ethernet" in name and os.geteuid() != 0:
            print(f"| {name}: not run, since test hosts need root | | | | |")
            continue
        for row in SUITES[name](arguments.runs):
            print(row.show(), flush=True)


if __name__ == "__main__":
    main()
