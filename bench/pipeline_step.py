"""Times the steps of a loop that takes its batches from a loader, and prints one JSON line. Run it under on-hosts.

alone       one plain process on the whole batch
zb-v        PyTorch's own pipeline on llama, cut by hand for two hosts, under its ZB-V schedule
a strategy  covey.torch.distribute, and optimizer.forward_backward
"""

import argparse
import atexit
import itertools
import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from typing import Any

import covey.torch
import library_loops
import torch.distributed as dist
import workloads
from real_workloads import WORKLOADS, Batch
from torch.distributed import pipelining

import torch
from torch import Tensor, nn

Step = Callable[[Batch], float]
RANK = int(os.environ["RANK"])


class Rows(torch.utils.data.Dataset[Batch]):
    """The data are random, so the loss falls within a few steps only if every step has the same batch."""

    def __init__(self, batch: Batch, steps: int) -> None:
        self.batch, self.rows, self.steps = batch, len(batch["labels"]), steps

    def __len__(self) -> int:
        return self.rows * self.steps

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = torch.tensor(indices) % self.rows
        return {name: values[rows] for name, values in self.batch.items()}


def build(name: str, rows: int | None) -> tuple[nn.Module, Batch, Callable[[Batch], Tensor]]:
    if name == "mlp":
        model, (inputs, labels) = workloads.mlp(), workloads.WORKLOADS[name].batch(rows or 128)
        return model, {"x": inputs, "labels": labels}, lambda b: nn.functional.cross_entropy(model(b["x"]), b["labels"])
    model = WORKLOADS[name].model()
    return model, WORKLOADS[name].batch(rows or WORKLOADS[name].rows), lambda batch: model(**batch).loss


def adamw(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-5, fused=True)


def finishing(optimizer: torch.optim.Optimizer, passes: Callable[[Batch], Tensor]) -> Step:
    def step(batch: Batch) -> float:
        loss = passes(batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def alone(model: nn.Module, loss_of: Callable[[Batch], Tensor]) -> Step:
    def passes(batch: Batch) -> Tensor:
        (loss := loss_of(batch)).backward()
        return loss

    return finishing(adamw(model.parameters()), passes)


def with_covey(model: nn.Module, loss_of: Callable[[Batch], Tensor], strategy: str) -> Step:
    _, optimizer = covey.torch.distribute(model, adamw(model.parameters()), strategy)
    return finishing(optimizer, lambda batch: optimizer.forward_backward(loss_of, batch))


class LlamaStage(nn.Module):
    def __init__(self, model: Any, first: int, end: int) -> None:
        super().__init__()
        body = model.model
        self.embed = body.embed_tokens if first == 0 else nn.Identity()
        self.blocks, self.rotary = body.layers[first:end], body.rotary_emb
        self.head = nn.Sequential(body.norm, model.lm_head) if end == len(body.layers) else nn.Identity()

    def forward(self, x: Tensor) -> Any:
        x = self.embed(x)
        positions = self.rotary(x, torch.arange(x.shape[1])[None])
        for block in self.blocks:
            x = block(x, position_embeddings=positions)
        return self.head(x)


def with_zb_v(model: nn.Module, micro_batches: int) -> Step:
    """The first host has both ends of the model, so the embedding stays tied."""

    def next_token_loss(scores: Tensor, ids: Tensor) -> Tensor:
        following = nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        return nn.functional.cross_entropy(scores.flatten(0, 1), following.flatten())

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    cuts, own = [0, 2, 4, 7, 8], [RANK, 3 - RANK]
    modules = nn.ModuleList(LlamaStage(model, cuts[index], cuts[index + 1]) for index in own)
    stages: Any = [pipelining.PipelineStage(*pair, 4, torch.device("cpu")) for pair in zip(modules, own, strict=True)]
    schedule = pipelining.ScheduleZBVZeroBubble(stages, micro_batches, next_token_loss)

    def passes(batch: Batch) -> Tensor:
        losses: list[Tensor] = []
        schedule.step(batch["input_ids"], target=batch["labels"], losses=losses) if RANK == 0 else schedule.step()
        return torch.stack(losses).mean() if losses else torch.zeros(())

    return finishing(adamw(modules.parameters()), passes)


def halve_speed() -> None:
    """Another process takes half of this worker's core."""
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    atexit.register(rival.kill)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[*WORKLOADS, "mlp"])
    parser.add_argument("mode")
    parser.add_argument("--loop", choices=library_loops.LOOPS, help="a library that runs the loop (default: none)")
    parser.add_argument("--rows", type=int, help="the global batch (default: the workload's)")
    parser.add_argument("--steps", type=int, default=10, help="how many steps to take (default: 10)")
    parser.add_argument("--timed", type=int, default=5, help="how many of the last steps count (default: 5)")
    parser.add_argument("--micro-batches", type=int, default=4, help="for zb-v (default: 4)")
    parser.add_argument("--slow-from", type=int, metavar="STEP", help="from then on, or -1, rank 1 has half a core")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    torch.manual_seed(0)
    model, batch, loss_of = build(arguments.workload, arguments.rows)
    data, is_peer = Rows(batch, arguments.steps), arguments.mode in ("alone", "zb-v")
    loader = (torch.utils.data.DataLoader if is_peer else covey.torch.Loader)(data, data.rows, collate_fn=dict)
    if arguments.slow_from is not None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[RANK % len(cores)]})
        if arguments.slow_from < 0 and RANK == 1:
            halve_speed()

    if not is_peer:
        covey.init().barrier()  # The clock starts when all hosts have built the model.
    clock = [time.perf_counter()]
    losses: list[float] = []
    if arguments.loop:
        library_loops.LOOPS[arguments.loop](model, data, data.rows, arguments.mode, clock, losses)
        return report(clock, losses, arguments.timed)
    if is_peer:
        step = alone(model, loss_of) if arguments.mode == "alone" else with_zb_v(model, arguments.micro_batches)
    else:
        step = with_covey(model, loss_of, arguments.mode)
    for index, rows in enumerate(loader):
        if index == arguments.slow_from and RANK == 1:
            halve_speed()
        losses.append(step(rows))
        clock.append(time.perf_counter())
    return report(clock, losses, arguments.timed)


def report(clock: list[float], losses: list[float], timed: int) -> None:
    if RANK == 0:
        assert all(map(math.isfinite, losses)), f"a loss is not finite: {losses}"
        assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
        ms = [1e3 * (end - start) for start, end in itertools.pairwise(clock)]
        line = {"ms": statistics.median(ms[-timed:]), "all_ms": sum(ms), "first_loss": losses[0]}
        print(json.dumps(line | {"steps_ms": [round(one) for one in ms]}))


if __name__ == "__main__":
    main()
