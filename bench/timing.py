"""Running the sides of a comparison in turn."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
Lines = list[dict[str, float]]


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    covey: list[float]
    peer: list[float]
    target: float | None = None
    within: float | None = None  # For a peer that is a prediction.

    def show(self) -> str:
        ours, theirs = statistics.median(self.covey), statistics.median(self.peer)
        verdict = (
            "" if self.target is None else f"{self.target:.2f} {'met' if theirs / ours >= self.target else 'MISSED'}"
        )
        if self.within:
            verdict = f"within {self.within:.0%} {'met' if abs(theirs / ours - 1) <= self.within else 'MISSED'}"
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
