"""Runs the sides of a comparison in turn, and formats the rows of the report."""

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
    covey: Sequence[float]
    peer: Sequence[float] = ()  # A figure that stands alone has no peer.
    decimals: int = 1

    def show(self) -> str:
        if not self.peer:
            return f"| {self.name} | {self._summary(self.covey)} | | |"
        ratio = statistics.median(self.peer) / statistics.median(self.covey)
        return f"| {self.name} | {self._summary(self.covey)} | {self._summary(self.peer)} | {ratio:.2f} |"

    def _summary(self, values: Sequence[float]) -> str:
        median, low, high = (f"{pick(values):.{self.decimals}f}" for pick in (statistics.median, min, max))
        return f"{median} {self.unit}" + (f" ({low} to {high})" if len(values) > 1 else "")


def table_header(title: str = "") -> str:
    return f"| {title} | Covey (range) | peer (range) | peer / Covey |\n|---|---|---|---|"


def text_of(command: Sequence[str]) -> str:
    variables = {**os.environ, "COVEY_KEY": os.urandom(16).hex()}
    done = subprocess.run(command, cwd=HERE, env=variables, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def output_of(command: Sequence[str]) -> Lines:
    return [json.loads(line) for line in text_of(command).splitlines() if line.startswith("{")]


def column(lines: Lines, name: str, unit: float = 1) -> list[float]:
    return [line[name] / unit for line in lines]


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
    return {name: column(lines, "ms") for name, lines in in_turn(runs, sides).items()}
