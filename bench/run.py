"""Covey against its peers. The sides of each comparison run in turn, and the ratios are of medians."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import demo
import memory
import pipelines
import plans
import real
import recording
import strategies
from timing import Row, in_turn, on_hosts, output_of, python_step, step_times, table_header

import cluster

MIB = 1 << 20
SIZES = {"4 KiB": 4 << 10, "1 MiB": MIB, "64 MiB": 64 * MIB}
# Covey gives malloc these settings when it distributes a model, so one comparison gives them to DDP too.
KEPT_MEMORY = "GLIBC_TUNABLES=glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824"


def cpp_step(runs: int) -> Iterator[Row]:
    for workload in ("mlp", "convnet"):
        ms = step_times(
            runs,
            {
                "ddp": python_step("local", workload, "ddp"),
                "covey": on_hosts(2, "local", "bench-step", workload, "covey"),
                "compute": python_step("local", workload, "compute"),
                "kept": python_step("local", workload, "ddp", KEPT_MEMORY),
            },
        )
        yield Row(f"C++ {workload} against DDP", "ms", ms["covey"], ms["ddp"])
        yield Row(f"C++ {workload} against DDP with Covey's malloc settings", "ms", ms["covey"], ms["kept"])
        yield Row(f"C++ {workload} against forward and backward alone", "ms", ms["covey"], ms["compute"])


def proportional_sets(_runs: int) -> Iterator[Row]:
    for workload in ("mlp", "convnet"):
        for workers in (2, 4):
            [line] = output_of(on_hosts(workers, "local", "bench-step", workload, "memory"))
            name = f"memory of each of {workers} workers, {workload} with {line['model_mib']:.1f} MiB of weights"
            yield Row(name, "MiB", [line["mib"]])


def keras_fit(runs: int) -> Iterator[Row]:
    def step(back_end: str, mode: str) -> list[str]:
        return on_hosts(2, "local", "env", f"KERAS_BACKEND={back_end}", sys.executable, "keras_step.py", mode)

    sides = {back_end: step(back_end, "covey") for back_end in ("tensorflow", "torch")}
    ms = step_times(runs, sides | {"mirrored": step("tensorflow", "mirrored")})
    for back_end in sides:
        yield Row(
            f"Keras's fit on {back_end}, mlp, against MultiWorkerMirroredStrategy", "ms", ms[back_end], ms["mirrored"]
        )


def by_size(name: str, runs: int, sides: dict[str, list[str]]) -> Iterator[Row]:
    lines = in_turn(runs, sides)
    for label, size in SIZES.items():
        ours, theirs = ([line["us"] for line in lines[side] if line["bytes"] == size] for side in sides)
        yield Row(f"all-reduce of {label}, {name}", "us", ours, theirs)


def shared_memory(runs: int) -> Iterator[Row]:
    sides = {
        "covey": ["covey", "bench", "allreduce", "-n", "2", "--json"],
        "mpi": ["mpirun", "--allow-run-as-root", "--bind-to", "core", "--mca", "btl", "^tcp", "-n", "2", "bench-mpi"],
    }
    yield from by_size("one host, against Open MPI", 3 * runs, sides)


def ethernet(runs: int) -> Iterator[Row]:
    for hosts in (2, 4):
        sides = {
            "covey": on_hosts(hosts, "1gbit", "covey", "bench", "allreduce", "--json"),
            "gloo": on_hosts(hosts, "1gbit", sys.executable, "peer_allreduce.py"),
        }
        yield from by_size(f"{hosts} hosts at 1 Gbit/s, against Gloo", runs, sides)


SUITES: dict[str, Callable[[int], Iterator[Row]]] = {
    "cpp-step": cpp_step,
    "python": plans.one_host,
    "threads": plans.threads,
    "python-ethernet": plans.gigabit,
    "slow-ethernet": plans.hundred_megabit,
    "unequal": plans.unequal_hosts,
    "delay": plans.delays,
    "plot": plans.plot,
    "pipeline-hosts": pipelines.other_hosts,
    "pipeline-floor": pipelines.floor,
    "pipeline-slowdown": pipelines.slowdown,
    "libraries": pipelines.libraries,
    "reducers": strategies.reducers,
    "hogwild": strategies.hogwild,
    "downpour": strategies.downpour,
    "local-sgd": strategies.local_sgd,
    "tuner": strategies.tuner,
    "hogwild-loss": strategies.hogwild_loss,
    "accuracy": strategies.accuracy,
    "powersgd-accuracy": demo.powersgd_accuracy,
    "elastic": cluster.elastic_cost,
    "kills": cluster.kills,
    "agents": cluster.agents,
    "recording": recording.overhead,
    "memory": proportional_sets,
    "keras": keras_fit,
    "shared-memory": shared_memory,
    "ethernet": ethernet,
}
# These suites also take the workloads that the user chose, if any.
REAL_SUITES: dict[str, Callable[[int, Sequence[str]], Iterator[Row]]] = {
    "pipeline": pipelines.transformers,
    "real": real.gigabit,
    "real-slow-link": real.slow_link,
    "powersgd": real.powersgd,
    "peak-memory": memory.peaks,
    "frozen-memory": memory.frozen_peaks,
}
WITHOUT_TEST_HOSTS = {
    "cpp-step",
    "python",
    "threads",
    "hogwild",
    "powersgd-accuracy",
    "elastic",
    "kills",
    "recording",
    "memory",
    "keras",
    "shared-memory",
}


def main() -> None:
    names = [*SUITES, *REAL_SUITES]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"from {', '.join(names)}; all by default")
    parser.add_argument("--runs", type=int, default=5, help="how many times each side runs (default: 5)")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=real.WORKLOADS,
        default=(),
        metavar="NAME",
        help=f"from {', '.join(real.WORKLOADS)}; the suites {', '.join(REAL_SUITES)} run these in place of their own",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no suite named {', '.join(unknown)}")
    if arguments.runs < 1:
        parser.error(f"--runs is {arguments.runs}; it must be at least 1")
    print(table_header())
    for name in arguments.suites or names:
        if name not in WITHOUT_TEST_HOSTS and os.geteuid() != 0:
            print(f"| {name}: not run, since test hosts need root | | | |")
            continue
        runs = arguments.runs
        for row in REAL_SUITES[name](runs, arguments.workloads) if name in REAL_SUITES else SUITES[name](runs):
            print(row.show(), flush=True)


if __name__ == "__main__":
    main()
