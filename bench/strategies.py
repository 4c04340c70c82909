"""The strategies that use servers, or that do not step together."""

import statistics
import sys
from collections.abc import Iterator
from typing import Any

from timing import HERE, Row, column, in_turn, on_hosts

ASYNCHRONOUS = {
    "parameter-server, staleness 2": ["parameter-server", "staleness=2"],
    "parameter-server, unbounded": ["parameter-server", "staleness=unbounded"],
    "parameter-server, 1 backup": ["parameter-server", "backup_workers=1"],
    "downpour": ["downpour"],
    "hogwild": ["hogwild"],
    "distributed-hogwild": ["distributed-hogwild"],
    "local-sgd": ["local-sgd"],
    "federated": ["federated"],
}


def job(workers: int, servers: int, rate: str, *script: str) -> list[str]:
    return on_hosts(workers + servers, rate, "./with-servers", str(servers), sys.executable, *script)


def paces(runs: int, sides: dict[str, list[str]], rank: int | None = None) -> dict[str, list[float]]:
    lines = in_turn(runs, sides)
    return {side: [line["ms"] for line in lines[side] if rank in (None, line["rank"])] for side in sides}


def reducers(runs: int) -> Iterator[Row]:
    sides = {
        "reducers": job(4, 4, "100mbit", "pace.py", "mlp", "reduction-server", "3"),
        "ring": job(4, 0, "100mbit", "pace.py", "mlp", "ring", "3"),
    }
    ms = paces(runs, sides, 0)
    yield Row("reduction-server against Covey's ring, mlp, 4 + 4 hosts, 100mbit", "ms", ms["reducers"], ms["ring"])


def hogwild(runs: int) -> Iterator[Row]:
    ms = paces(
        runs,
        {mode: job(n, 0, "local", "pace.py", "mlp", mode, "3s") for mode, n in (("hogwild", 2), ("share_memory", 1))},
    )
    yield Row("hogwild against share_memory, mlp, 2 workers", "ms", ms["hogwild"], ms["share_memory"])


def downpour(runs: int) -> Iterator[Row]:
    command = job(2, 1, "10gbit", "pace.py", "convnet", "downpour", "5s")
    sides = {
        "slow": ["env", "SPEEDS=100 33", *command],
        "even": command,
        "alone": job(1, 1, "10gbit", "pace.py", "convnet", "downpour", "5s"),
    }
    ms = paces(runs, sides, 0)
    yield Row("downpour, convnet, beside a slow worker against a fast one", "ms", ms["slow"], ms["even"])
    yield Row("downpour, convnet, beside a slow worker against none", "ms", ms["slow"], ms["alone"])


def local_sgd(runs: int) -> Iterator[Row]:
    ms = paces(
        runs, {mode: job(2, 0, "100mbit", "pace.py", "gpt", mode, "40") for mode in ("local-sgd", "unconnected")}, 0
    )
    yield Row("local-sgd against no network, gpt, 2 hosts, 100mbit", "ms", ms["local-sgd"], ms["unconnected"])


def tuner(runs: int) -> Iterator[Row]:
    rates = ["500", "50", "500"]
    lines = in_turn(runs, {"covey": job(2, 0, "1gbit", "link_use.py", *rates)})["covey"]
    for phase, rate in enumerate(rates):
        own = [line for line in lines if line["phase"] == phase]
        queue = statistics.median(line["queue_ms"] for line in own)
        name = f"distributed-hogwild's use of {rate}mbit (queue {queue:.0f} ms)"
        yield Row(name, "%", column(own, "percent"))


def learning(model: str, epochs: int, workers: int, rate: str, words: list[str]) -> list[str]:
    return job(workers, 0, "local" if words == ["hogwild"] else rate, "learn.py", model, str(epochs), *words)


def hogwild_loss(runs: int) -> Iterator[Row]:
    for workers in (2, 4):
        lines = in_turn(
            runs, {mode: learning("mlp", 1, workers, "1gbit", [mode]) for mode in ("distributed-hogwild", "hogwild")}
        )
        ours, theirs = ([1e3 * line["loss"] for line in side] for side in lines.values())
        yield Row(f"distributed-hogwild's loss against hogwild's, mlp, {workers} hosts, 1gbit", "/ 1000", ours, theirs)


def accuracy(runs: int) -> Iterator[Row]:
    """Trains with every strategy, and redraws docs/strategies.png."""
    from matplotlib.figure import Figure

    synchronous = {name: [name] for name in ("allreduce", "auto", "reduction-server", "parameter-server")}
    sides = {name: learning("small", 2, 4, "1gbit", words) for name, words in (synchronous | ASYNCHRONOUS).items()}
    sides["reduction-server"] = job(4, 4, "1gbit", "learn.py", "small", "2", "reduction-server")
    lines: dict[str, Any] = in_turn(runs, sides)
    figure = Figure(figsize=(8.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in sides:
        ours, theirs = ([100 - line["accuracy"] for line in lines[side]] for side in (name, "allreduce"))
        seconds = statistics.median(line["seconds"] for line in lines[name])
        yield Row(f"{name} ({seconds:.1f} s), test error against allreduce", "%", ours, theirs)
        curve = sorted(lines[name], key=lambda line: line["seconds"])[runs // 2]["curve"]
        axes.plot(*zip(*curve, strict=True), label=name, linestyle="--" if name in synchronous else "-")
    axes.set(xlabel="seconds", ylabel="training loss", ylim=(0.25, 0.8), title="Fashion-MNIST, 4 hosts at 1 Gbit/s")
    figure.legend(loc="outside right center")
    figure.savefig(HERE.parent / "docs" / "strategies.png", dpi=110)
