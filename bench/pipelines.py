"""Loops that call forward_backward, against one host alone and against PyTorch's own pipeline."""

import statistics
import sys
from collections.abc import Iterator, Sequence

from timing import HERE, Row, column, in_turn, on_hosts

WORKLOADS = ("llama", "distilgpt2", "distilbert", "vit")
RATES = {"100mbit": "100 Mbit/s", "1gbit": "1 Gbit/s"}
# One host's steps are steady from the third on, and a pipeline's from the second.
SHORT = ("--steps", "5", "--timed", "3")


def step(hosts: int, rate: str, workload: str, mode: str, *options: str, env: Sequence[str] = ()) -> list[str]:
    return ["env", *env, *on_hosts(hosts, rate, sys.executable, "pipeline_step.py", workload, mode, *options)]


def alone(workload: str, *options: str) -> list[str]:
    return step(1, "local", workload, "alone", *options)


def against_alone(runs: int, baseline: list[str], sides: dict[str, list[str]]) -> Iterator[Row]:
    lines = in_turn(runs, {"alone": baseline, **sides})
    for name in sides:
        yield Row(
            f"{name}, against one host", "ms", column(lines[name], "ms"), column(lines["alone"], "ms"), decimals=0
        )


def transformers(runs: int, workloads: Sequence[str]) -> Iterator[Row]:
    """With all its workloads, it also redraws docs/pipelines.png."""
    speeds: dict[str, dict[str, float]] = {}
    for workload in workloads or WORKLOADS:
        # The first ten steps of llama are timed as a whole too.
        options = () if workload == "llama" else SHORT
        sides = {"alone": alone(workload, *options)} | {
            rate: step(2, rate, workload, "auto", *options) for rate in RATES
        }
        if workload == "llama":
            sides |= {f"zb-v {rate}": step(2, rate, workload, "zb-v", *SHORT) for rate in RATES}
        lines = in_turn(runs, sides)
        ms = {name: column(own, "ms") for name, own in lines.items()}
        first_losses = [line["first_loss"] for own in lines.values() for line in own]
        assert max(first_losses) - min(first_losses) < 1e-3, f"the sides' first losses differ: {first_losses}"
        speeds[workload] = {name: statistics.median(ms["alone"]) / statistics.median(own) for name, own in ms.items()}
        for rate in RATES:
            yield Row(f"{workload}, {rate}, against one host", "ms", ms[rate], ms["alone"], decimals=0)
            if peer := ms.get(f"zb-v {rate}"):
                yield Row(f"{workload}, {rate}, against ZB-V cut by hand", "ms", ms[rate], peer, decimals=0)
        if workload == "llama":
            ours, theirs = (column(lines[name], "all_ms", 1e3) for name in ("100mbit", "alone"))
            yield Row("llama, 100mbit, from distribute() to the end of step 10, against one host", "s", ours, theirs)
    if not workloads:
        draw(speeds)


def draw(speeds: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.6, 3.3), layout="constrained")
    for axes, (rate, words) in zip(figure.subplots(1, 2, sharey=True), RATES.items(), strict=True):
        places = range(len(speeds))
        ours = axes.bar(places, [one[rate] for one in speeds.values()], 0.42, label="Covey")
        peer = axes.bar([0.44], [speeds["llama"][f"zb-v {rate}"]], 0.42, label="PyTorch's ZB-V, cut by hand")
        for bars in (ours, peer):
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.axhline(1, color="grey", linestyle="--", label="one host alone")
        axes.set(title=f"two hosts at {words}", xticks=places, xticklabels=list(speeds), ylim=(0, 2.2))
    figure.axes[0].set_ylabel("speed, where one host is 1")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(HERE.parent / "docs" / "pipelines.png", dpi=110)


def other_hosts(runs: int) -> Iterator[Row]:
    options = ("--rows", "16", "--steps", "4", "--timed", "2")
    halves = step(4, "100mbit", "llama", "auto", *options, env=["SPEEDS=50 50 50 50"])
    one_half = step(1, "100mbit", "llama", "alone", *options, env=["SPEEDS=50"])
    yield from against_alone(runs, one_half, {"llama, 16 rows, 4 hosts of half a core, 100mbit": halves})
    unequal = step(3, "100mbit", "llama", "auto", "--steps", "12", env=["SPEEDS=100 50 25"])
    yield from against_alone(runs, alone("llama", *SHORT), {"llama, hosts of speeds 1, 0.5 and 0.25, 100mbit": unequal})


def floor(runs: int) -> Iterator[Row]:
    """These are the cases in which a second host has the least to give."""
    for workload, options in (
        ("resnet18", ("--steps", "7", "--timed", "3")),
        ("mlp", ("--steps", "150", "--timed", "100")),
    ):
        sides = {f"{workload}, {rate}": step(2, rate, workload, "auto", *options) for rate in RATES}
        yield from against_alone(runs, alone(workload, *options), sides)
    sides = {
        "llama, 100mbit, 5 ms of delay": step(2, "100mbit", "llama", "auto", *SHORT, env=["DELAY=5"]),
        "llama, 10mbit": step(2, "10mbit", "llama", "auto", *SHORT),
    }
    yield from against_alone(runs, alone("llama", *SHORT), sides)


def slowdown(runs: int) -> Iterator[Row]:
    sides = {
        "later": step(2, "100mbit", "llama", "auto", "--slow-from", "4", "--steps", "34"),
        "fresh": step(2, "100mbit", "llama", "auto", "--slow-from", "-1", "--steps", "8"),
    }
    lines = in_turn(runs, sides)
    name = "llama, 100mbit, 30 steps after a host falls to half its speed, against a fresh plan"
    yield Row(name, "ms", column(lines["later"], "ms"), column(lines["fresh"], "ms"), decimals=0)


def libraries(runs: int) -> Iterator[Row]:
    sides = {loop: step(2, "100mbit", "llama", "auto", "--loop", loop, *SHORT) for loop in ("trainer", "lightning")}
    sides |= {"own": step(2, "100mbit", "llama", "auto", *SHORT), "alone": alone("llama", "--loop", "trainer", *SHORT)}
    ms = {name: column(lines, "ms") for name, lines in in_turn(runs, sides).items()}
    for loop in ("trainer", "lightning"):
        yield Row(f"llama, 100mbit, {loop}, against a loop of one's own", "ms", ms[loop], ms["own"], decimals=0)
    yield Row("llama, 100mbit, trainer, against Trainer on one host", "ms", ms["trainer"], ms["alone"], decimals=0)
