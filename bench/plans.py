"""Training steps from Python, under each strategy and on each kind of link."""

import statistics
import sys
from collections.abc import Iterator, Mapping

from timing import HERE, Lines, Row, in_turn, on_hosts

Targets = Mapping[tuple[str, str], float | None]  # By Covey's mode and the peer's.
NO_WORSE: Targets = {("auto", "allreduce"): 1 / 1.05, ("hybrid", "allreduce"): 1 / 1.05}


def measure(
    runs: int, workload: str, modes: list[str], rate: str, hosts: int = 2, setting: str = ""
) -> dict[str, Lines]:
    def command(mode: str) -> list[str]:
        step = [sys.executable, "step.py", workload, mode]
        if mode == "alone":
            return on_hosts(1, "local", *step, str(hosts))
        return ["env", *filter(None, [setting]), *on_hosts(hosts, rate, *step)]

    return in_turn(runs, {mode: command(mode) for mode in modes})


def column(lines: Lines, name: str, unit: float = 1) -> list[float]:
    return [line[name] / unit for line in lines]


def compare(runs: int, workload: str, targets: Targets, rate: str, hosts: int = 2, setting: str = "") -> Iterator[Row]:
    lines = measure(
        runs, workload, list(dict.fromkeys(mode for pair in targets for mode in pair)), rate, hosts, setting
    )
    place = f"{workload}, {'one host' if rate == 'local' else rate} {setting}".strip()
    for (mode, peer), target in targets.items():
        yield Row(f"{place}, {mode} against {peer}", "ms", column(lines[mode], "ms"), column(lines[peer], "ms"), target)
    for mode in ("auto", "hybrid"):
        if rate != "local" and (own := lines.get(mode)):
            yield Row(
                f"{place}, {mode} against its plan", "ms", column(own, "ms"), column(own, "planned_ms"), within=0.25
            )
            yield Row(
                f"{place}, {mode} against its plan",
                "MB",
                column(own, "bytes", 1e6),
                column(own, "planned_bytes", 1e6),
                within=0.1,
            )


def one_host(runs: int) -> Iterator[Row]:
    for workload, (ours, back_end) in {"mlp": (1.5, 1.3), "convnet": (1.25, 1), "gpt": (1.1, 1)}.items():
        yield from compare(runs, workload, {("auto", "ddp"): ours, ("backend", "ddp"): back_end, **NO_WORSE}, "local")


def gigabit(runs: int) -> Iterator[Row]:
    no_slower: Targets = {("overlap", "ddp"): 1, ("backend", "ddp"): 1}
    mlp = {("auto", "ddp"): 4, ("hybrid", "ddp"): 4.5, ("auto", "alone"): 1.1, ("hybrid", "alone"): 1.3}
    yield from compare(runs, "mlp", {**mlp, **no_slower}, "1gbit")
    yield from compare(runs, "convnet", {("auto", "ddp"): 2, ("hybrid", "ddp"): 2.3, **no_slower}, "1gbit")
    yield from compare(runs, "gpt", {("auto", "ddp"): 1.2, **no_slower, ("overlap", "ddp"): 1.35, **NO_WORSE}, "1gbit")


def hundred_megabit(runs: int) -> Iterator[Row]:
    yield from compare(runs, "mlp", {("auto", "ddp"): 10, ("hybrid", "ddp"): 14}, "100mbit")
    yield from compare(runs, "gpt", NO_WORSE, "100mbit")


def unequal_hosts(runs: int) -> Iterator[Row]:
    yield from compare(
        runs, "convnet", {("hybrid", "ddp"): 2.5, ("hybrid", "alone"): 1.3}, "1gbit", 3, "SPEEDS=100 50 25"
    )


def delays(runs: int) -> Iterator[Row]:
    for delay in ("0.3", "5+2"):
        yield from compare(runs, "mlp", {("hybrid", "auto"): None}, "1gbit", setting=f"DELAY={delay}")


def plot(runs: int) -> Iterator[Row]:
    """Also redraws the README's picture."""
    from matplotlib.figure import Figure

    names = {"hybrid": "Covey, hybrid", "auto": "Covey, auto", "ddp": "PyTorch DDP"}
    rates = (100, 300, 1000, 10000)
    speeds: dict[str, list[float]] = {mode: [] for mode in names}
    for rate in rates:
        lines = measure(runs, "mlp", ["alone", *names], f"{rate}mbit")
        alone = column(lines["alone"], "ms")
        for mode in names:
            speeds[mode].append(statistics.median(alone) / statistics.median(column(lines[mode], "ms")))
            yield Row(f"mlp, {rate}mbit, {mode} against alone", "ms", column(lines[mode], "ms"), alone)

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for mode, name in names.items():
        axes.plot(rates, speeds[mode], marker="o", label=name)
    axes.axhline(1, color="grey", linestyle="--", label="one host alone")
    axes.set(xscale="log", ylim=0, xlabel="link rate", ylabel="speed, where one host is 1", title="mlp on two hosts")
    axes.set_xticks(rates, ["100 Mbit/s", "300 Mbit/s", "1 Gbit/s", "10 Gbit/s"])
    axes.legend()
    figure.savefig(HERE.parent / "docs" / "speed.png", dpi=110)
