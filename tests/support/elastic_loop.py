"""The ordinary loop, with faults that are scripted by task and step: elastic_loop.py FOLDER SETTINGS

`faults` lists [task, step, when, signal]. Each strikes once. From step `hold[0]` on, it crawls until it has had
`hold[1]` workers. With `plain`, it is one PyTorch process with no Covey optimizer: the reference.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import covey.torch

import torch
from torch import nn

SAMPLES, BATCH, EPOCHS = 60, 8, 12


class Count:
    def __init__(self):
        self.passes = torch.zeros(())

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def train(folder, faults=(), hold=None, plain=False, kind="AdamW", loop="epochs", accumulate=1, norm=False, **options):
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 6).double()
    labels = inputs[:, :3].argmax(1)
    first = [nn.Linear(6, 400, bias=False), nn.BatchNorm1d(400)] if norm else [nn.Linear(6, 400)]
    model = nn.Sequential(*first, nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 3)).double()
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=1e-3)
    schedule, count = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), Count()
    group, loader = covey.init(), covey.torch.Loader(range(SAMPLES), options.pop("batch", BATCH), shuffle=True)
    epochs = options.pop("epochs", EPOCHS)
    if not plain:
        covey.torch.distribute(model, optimizer, sync_batch_norm=norm, **options)
        optimizer.track(schedule), optimizer.track(count)
        covey.torch.resume(folder / "checkpoint", model, optimizer, loader)

    def loss_of(rows):
        return nn.functional.cross_entropy(model(inputs[rows]), labels[rows])

    def strike(when):
        for fault in faults:
            mark = folder.parent / "-".join(map(str, fault))
            if fault[:3] == [int(os.environ["COVEY_TASK"]), optimizer.steps + 1, when] and not mark.exists():
                mark.write_text(str(os.getpid()))
                os.kill(os.getpid(), getattr(signal, fault[3]))

    for _ in loader.epochs(epochs) if loop == "epochs" else range(epochs):
        taken = []
        for rows in loader:
            strike("forward")
            if options.get("strategy") == "pipeline" and not plain:
                loss = optimizer.forward_backward(loss_of, rows)
            else:
                (loss := loss_of(rows)).backward()
            taken += rows.tolist()
            if (loader.index + 1) % accumulate:
                continue
            if accumulate > 1:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            strike("update")
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            count.passes += 1
            if not plain and optimizer.committed:
                print("step", optimizer.steps, "of", group.size, "rows", *taken)
            taken = []
            if options.get("strategy", "auto") == "auto":
                group.all_reduce(loss.detach(), "mean")
            while_held(hold, optimizer, group, folder)
        if not plain:
            covey.torch.save(folder / "checkpoint", model, optimizer, loader)
    if not plain:
        covey.torch.save(folder / "checkpoint", model, optimizer, loader)
        with torch.no_grad():
            print(f"done after {count.passes:.0f} passes, loss {nn.functional.cross_entropy(model(inputs), labels)}")
    return model


def while_held(hold, optimizer, group, folder):
    released, shrunk = folder.parent / "released", folder.parent / "shrunk"
    if hold and group.size < hold[1]:
        shrunk.touch()
    if hold and optimizer.steps >= hold[0] and not released.exists():
        released.touch() if group.size >= hold[1] and shrunk.exists() else time.sleep(0.5)


if __name__ == "__main__":
    train(Path(sys.argv[1]), **json.loads(sys.argv[2]))
