"""Trains one of real_workloads.py in a plain loop, and prints the workers' highest peak of memory as one JSON line.

Run it under on-hosts. The modes are those of real_step.py.
"""

import argparse
import json
import math
import os
import resource
import warnings

import covey.torch
import torch.distributed as dist
from real_step import prepare, train
from real_workloads import WORKLOADS

import torch
from step import bytes_sent
from torch import nn

STEPS = 5  # Covey applies its plan after the third.


def with_lora(model: nn.Module) -> nn.Module:
    import peft

    with warnings.catch_warnings(action="ignore"):  # PEFT remarks on Conv1D's layout.
        return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules="all-linear"), model)  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("mode")
    parser.add_argument("--lora", action="store_true", help="freezes the model, and trains adapters")
    arguments = parser.parse_args()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    covey.init()
    workload, rank, size = WORKLOADS[arguments.workload], dist.get_rank(), dist.get_world_size()
    batch = {name: values.tensor_split(size)[rank] for name, values in workload.batch(workload.rows).items()}
    model = with_lora(workload.model()) if arguments.lora else workload.model()
    model_bytes, sent_before = sum(parameter.nbytes for parameter in model.parameters()), bytes_sent()
    model, optimizer = prepare(model, arguments.mode, {})
    start_bytes = bytes_sent() - sent_before

    losses, _ = train(model, optimizer, batch, STEPS)
    assert all(map(math.isfinite, losses)), f"a loss is not finite: {losses}"
    assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps({"peak_mib": peak.item(), "start_bytes": start_bytes, "model_bytes": model_bytes}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
