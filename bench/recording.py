"""What recording adds to a step. A real model's noise would hide that cost, so the model has one weight."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator

from timing import Row, in_turn, on_hosts, python_step, step_times

STEPS = 10_000
MODES = {"plain": [], "recorded": ["COVEY_OUT={}"], "traced": ["COVEY_OUT={}", "COVEY_TRACE=1"]}


def overhead(runs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {mode: [setting.format(folder) for setting in MODES[mode]] for mode in MODES}
        tiny = in_turn(
            runs, {mode: on_hosts(2, "local", "env", *settings[mode], sys.executable, __file__) for mode in MODES}
        )
    mlp_us = 1e3 * statistics.median(step_times(runs, {"mlp": python_step("local", "mlp", "auto")})["mlp"])
    us = {mode: [line["us"] for line in lines] for mode, lines in tiny.items()}
    for mode in ("recorded", "traced"):
        yield Row(f"a step of one weight, {mode} against not", "us", us[mode], us["plain"])
        added = statistics.median(us[mode]) - statistics.median(us["plain"])
        yield Row(f"what that adds, which is {added / mlp_us:.2%} of mlp's step", "us", [added])


def main() -> None:
    import covey.torch

    import torch

    model = torch.nn.Linear(1, 1, bias=False)
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()), "allreduce")
    began = time.perf_counter()
    for _ in range(STEPS):
        model.weight.sum().backward()
        optimizer.set_loss(1.0)
        optimizer.step()
        optimizer.zero_grad()
    if covey.init().rank == 0:
        print(json.dumps({"us": 1e6 * (time.perf_counter() - began) / STEPS}))


if __name__ == "__main__":
    main()
