"""On one GPU: the fused pass against a copy, and a step against PyTorch's with fused AdamW."""

import statistics
import sys
import time

import covey.torch
from timing import Row, in_turn, table_header
from workloads import WORKLOADS, Gpt

import torch

RUNS, WARM_UP, STEPS, WEIGHTS = 5, 10, 50, 1 << 28


def step_ms(name: str, rows: int, *, distributed: bool) -> float:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WORKLOADS[name].model()
        inputs, labels = WORKLOADS[name].batch(rows)
    if isinstance(model, Gpt):
        model.mask = model.mask.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if distributed:
        covey.torch.distribute(model, optimizer)

    def train(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
        return loss.item()

    before = train(WARM_UP)
    began = time.perf_counter()
    assert train(STEPS) < before, "the loss did not fall"
    return 1e3 * (time.perf_counter() - began) / STEPS


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so nothing was timed.")
    print(table_header(torch.cuda.get_device_name()))
    lines = in_turn(RUNS, {"pass": ["gpu_kernels", "bench", str(WEIGHTS)]})["pass"]
    adamw, copy = ([1e6 / line[key] for line in lines] for key in ("adamw", "copy"))
    print(Row(f"AdamW against a copy at {1e6 / statistics.median(copy):.0f} GB/s", "us/GB", adamw, copy).show())
    for name, workload in WORKLOADS.items():
        for rows in (workload.rows_per_worker, 64 * workload.rows_per_worker):
            pairs = [[step_ms(name, rows, distributed=side) for side in (True, False)] for _ in range(RUNS)]
            ours, theirs = (list(side) for side in zip(*pairs, strict=True))
            print(Row(f"a step of {name} on {rows} rows against PyTorch", "ms", ours, theirs).show(), flush=True)


if __name__ == "__main__":
    main()
