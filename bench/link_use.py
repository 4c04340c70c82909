"""How much of its link distributed Hogwild uses from 7 to 10 s after each change of rate, and what queue it builds.

link_use.py MBIT...      under on-hosts, whose own rate must be the highest
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import covey
from pace import stepper
from workloads import mlp


def tc(*words: str) -> str:
    return subprocess.run(["tc", *words], check=True, capture_output=True, text=True).stdout


def bytes_sent() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def main(*rates: str) -> None:
    steps = stepper("mlp", mlp(), "distributed-hogwild")
    next(steps)
    for phase, mbit in enumerate(map(int, rates)):
        tc("qdisc", "change", "dev", "eth0", "root", "tbf", "rate", f"{mbit}mbit", "burst", "128kb", "latency", "50ms")
        changed = time.perf_counter()
        while time.perf_counter() - changed < 7:
            next(steps)
        start, before = time.perf_counter(), bytes_sent()
        while time.perf_counter() - changed < 10:
            next(steps)
        rate = mbit * 1e6 / 8
        used = (bytes_sent() - before) / (time.perf_counter() - start) / rate
        [queue] = json.loads(tc("-s", "-j", "qdisc", "show", "dev", "eth0"))
        if covey.init().rank == 0:
            print(json.dumps({"phase": phase, "percent": 100 * used, "queue_ms": 1e3 * queue["backlog"] / rate}))


if __name__ == "__main__":
    main(*sys.argv[1:])
