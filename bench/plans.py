"""Training steps from Python, under each strategy and on each kind of link."""

import statistics
import sys
from collections.abc import Iterator, Sequence

from timing import HERE, Lines, Row, column, in_turn, on_hosts, step_times

Pairs = Sequence[tuple[str, str]]  # Each pair is Covey's mode and the peer's, as step.py names them.
AGAINST_DDP = [("auto", "ddp"), ("hybrid", "ddp")]
AGAINST_ALLREDUCE = [("auto", "allreduce"), ("hybrid", "allreduce")]


def measure(
    runs: int, workload: str, modes: list[str], rate: str, hosts: int = 2, setting: str = ""
) -> dict[str, Lines]:
    def command(mode: str) -> list[str]:
        step = [sys.executable, "step.py", workload, mode]
        if mode == "alone":
            return on_hosts(1, "local", *step, str(hosts))
        return ["env", *filter(None, [setting]), *on_hosts(hosts, rate, *step)]

    return in_turn(runs, {mode: command(mode) for mode in modes})


def compare(runs: int, workload: str, pairs: Pairs, rate: str, hosts: int = 2, setting: str = "") -> Iterator[Row]:
    lines = measure(runs, workload, list(dict.fromkeys(mode for pair in pairs for mode in pair)), rate, hosts, setting)
    place = f"{workload}, {'one host' if rate == 'local' else rate} {setting}".strip()
    for mode, peer in pairs:
        yield Row(f"{place}, {mode} against {peer}", "ms", column(lines[mode], "ms"), column(lines[peer], "ms"))
    for mode in ("auto", "hybrid"):
        if rate != "local" and (own := lines.get(mode)):
            name = f"{place}, {mode} against its plan"
            yield Row(name, "ms", column(own, "ms"), column(own, "planned_ms"))
            yield Row(name, "MB", column(own, "bytes", 1e6), column(own, "planned_bytes", 1e6))


def one_host(runs: int) -> Iterator[Row]:
    for workload in ("mlp", "convnet", "gpt"):
        yield from compare(runs, workload, [("auto", "ddp"), ("backend", "ddp"), *AGAINST_ALLREDUCE], "local")


def threads(runs: int) -> Iterator[Row]:
    step = ["env", "OMP_NUM_THREADS=2", *on_hosts(1, "local", sys.executable, "step.py", "mlp")]
    ms = step_times(runs, {mode: [*step, mode] for mode in ("auto", "alone")})
    yield Row("mlp, one worker with 2 threads, auto against plain PyTorch", "ms", ms["auto"], ms["alone"])


def gigabit(runs: int) -> Iterator[Row]:
    variants = [("overlap", "ddp"), ("backend", "ddp")]
    yield from compare(runs, "mlp", [*AGAINST_DDP, ("auto", "alone"), ("hybrid", "alone"), *variants], "1gbit")
    yield from compare(runs, "convnet", [*AGAINST_DDP, *variants], "1gbit")
    yield from compare(runs, "gpt", [("auto", "ddp"), *variants, *AGAINST_ALLREDUCE], "1gbit")


def hundred_megabit(runs: int) -> Iterator[Row]:
    yield from compare(runs, "mlp", AGAINST_DDP, "100mbit")
    yield from compare(runs, "gpt", AGAINST_ALLREDUCE, "100mbit")


def unequal_hosts(runs: int) -> Iterator[Row]:
    yield from compare(runs, "convnet", [("hybrid", "ddp"), ("hybrid", "alone")], "1gbit", 3, "SPEEDS=100 50 25")


def delays(runs: int) -> Iterator[Row]:
    for delay in ("0.3", "5+2"):
        yield from compare(runs, "mlp", [("hybrid", "auto")], "1gbit", setting=f"DELAY={delay}")


def plot(runs: int) -> Iterator[Row]:
    """Times mlp at four link rates, and redraws docs/speed.png."""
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
