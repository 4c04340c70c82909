"""Writes small training programs from a seed. Each is a whole script, which compares itself with one process.

covey run -n 2 -- python tests/support/programs.py FIRST COUNT      runs so many, and prints the first that fails
python tests/support/programs.py SEED --workers 2                   prints one
"""

import argparse
import gc
import random
import sys
import textwrap
import traceback
from dataclasses import dataclass, field

OPTIMIZERS = [
    "SGD({}, 0.05)",
    "SGD({}, 0.05, momentum=0.9, weight_decay=0.1)",
    "SGD({}, 0.05, momentum=0.8, nesterov=True)",
    "Adam({}, 0.01, eps=1e-5, amsgrad=True)",
    "AdamW({}, 0.01, eps=1e-5, weight_decay=0.3)",
    "Adagrad({}, 0.05, eps=1e-5, weight_decay=0.1)",
    "RMSprop({}, 0.003, eps=1e-5, momentum=0.5)",
    "NAdam({}, 0.01, eps=1e-5, weight_decay=0.1)",
    "Adadelta({}, weight_decay=0.1)",
]
UNFUSED = ("NAdam", "Adadelta")
EACH = "for p in model.parameters():\n    if p.grad is not None:\n        "
GRADIENTS = "for p in model.parameters() if p.grad is not None"
# clip_norm= leaves .grad as it is, and a tensor that is assigned to .grad is copied. A kept gradient would show both.
KEEPS = "clip-norm assigns"


@dataclass
class Habit:
    """Code for one place in the loop. `bars` are the traits of programs that it does not fit."""

    place: str
    code: str
    bars: str = ""
    is_once: bool = False


HABITS = [
    Habit("before", "model.{layer}.requires_grad_(True)"),
    Habit("before", "model.{layer}.requires_grad_(False)"),
    Habit("before", "optimizer.add_param_group({{'params': model.out.parameters(), 'lr': 0.02}})", "all-trained", True),
    Habit("before", "optimizer.param_groups[0]['lr'] *= 0.7"),
    Habit("before", "with torch.no_grad():\n    model.{layer}.weight.clamp_(-0.3, 0.3)"),
    Habit("before", "model.{layer}.weight.data[1].mul_(0.5)"),
    Habit("before", "model.{layer}.weight.data = model.{layer}.weight.data * 0.9"),
    Habit("before", "model.load_state_dict({{k: v.clone() for k, v in model.state_dict().items()}})"),
    Habit("before", "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))"),
    Habit("before", "model.double()"),
    Habit("before", "if rank == 0:\n    model.to('cpu')"),
    Habit("before", "with torch.no_grad():\n    seen.append(model.eval()(X))\nmodel.train()"),
    Habit("before", "with torch.inference_mode():\n    seen.append(model.eval()(X).clone())\nmodel.train()"),
    Habit("before", "seen.append(copy.deepcopy(model).eval()(X).detach())"),
    Habit("before", "model.{layer}.requires_grad_().weight.register_hook(lambda g: g * 0.5)", "split", True),
    Habit("before", "if step < last - 1:\n    continue", "clip-norm"),
    Habit("backward", "seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))", "idle"),
    Habit("backward", "nn.utils.clip_grad_norm_(model.parameters(), 0.2)"),
    Habit("backward", "nn.utils.clip_grad_norm_(model.a.parameters(), 0.05)", "idle"),
    Habit("backward", f"seen.append([p.grad.norm().item() {GRADIENTS}])", "idle"),
    Habit("backward", "seen.append([p.grad is None for p in model.parameters()])", "idle accumulates skips"),
    Habit("backward", "seen.append([p.grad for p in model.parameters()])", "idle accumulates skips " + KEEPS),
    Habit("backward", f"seen.append([p.grad.detach() {GRADIENTS}])", "idle " + KEEPS),
    Habit("backward", f"seen.append([p.grad.data.view(-1)[1:] {GRADIENTS}])", "idle " + KEEPS),
    Habit(
        "backward", f"seen.append([p.grad.numpy() {GRADIENTS}])", "idle uncleared accumulates edits penalty clip-norm"
    ),
    Habit("backward", f"if rank == 0:\n    sum(p.grad.sum() {GRADIENTS})", "accumulates twice skips"),
    Habit("backward", EACH + "p.grad.data.clamp_(-0.02, 0.02)"),
    Habit("backward", EACH + "p.grad = p.grad.tanh() / 2"),
    Habit("backward", EACH + "p.grad.view(-1)[0] = 0.1"),
    Habit("backward", EACH + "p.grad.numpy()[...] *= 0.5", "penalty"),
    Habit("backward", EACH + "p.grad.add_(p.detach(), alpha=0.1)"),
    Habit("backward", "model.{layer}.weight.grad = None"),
    Habit("backward", "if step < last - 1:\n    model.zero_grad()\n    continue", "idle"),
    Habit("after", f"seen.append([p.grad.clone() {GRADIENTS}])", "clip-norm"),
    Habit("after", "seen.append([p.grad for p in model.parameters()])", "uncleared idle clip-norm"),
    Habit("after", "seen.append(optimizer.state[model.a.weight].copy())", "stateless"),
    Habit("after", "optimizer.state.clear()", "adagrad"),
    Habit("after", "optimizer.state.pop(model.b.weight, None)", "adagrad"),
    Habit("after", "for k, v in optimizer.state[model.a.weight].items():\n    v.mul_(1 if k == 'step' else 0.5)"),
    Habit("after", "seen.append([p.detach().clone() for p in model.parameters()])"),
    Habit(
        "after",
        "if spread:\n    covey.torch.save(folder, model, optimizer)\n    nn.init.zeros_(model.a.weight)\n"
        "    covey.torch.load(folder, model, optimizer)",
        "reads-state",
    ),
]
SCRIPT = """\
# Program {seed}: covey run -n {workers} -- python THIS_FILE
import copy, tempfile, torch, covey.torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, x):
{forward}

def train(spread, folder):
    torch.manual_seed({seed})
    rank, seen, last = covey.init().rank, [], {last}
    X, Y = torch.randn({samples}, 4).double(), torch.randn({samples}, 5).double()
    model = Net().double()
{set_up}
    for step, (x, y) in enumerate(batches):
{loop}
    return seen, dict(model.state_dict()), [dict(optimizer.state[p]) for p in model.a.parameters()]

with tempfile.TemporaryDirectory() as folder:
    got, want = train(True, folder), train(False, folder)
torch.testing.assert_close(got, want, atol=1e-6, rtol=1e-5, check_dtype=False)
"""


@dataclass
class Program:
    seed: int
    workers: int
    traits: set = field(default_factory=set)
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.random = random.Random(f"{self.seed} on {self.workers}")

    def has(self, trait, chance, bars=""):
        """Draws whether it has a trait."""
        if self.random.random() < chance and self.traits.isdisjoint(bars.split()):
            self.traits.add(trait)
        return trait in self.traits

    def text(self):
        self.choose_layout()
        layers, forward = self.model()
        set_up = [*self.optimizer(), *self.batches()]
        loop = self.loop()
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        set_up.insert(-1, f"if spread:\n    covey.torch.distribute(model, optimizer{options})")
        parts = {"layers": (layers, 8), "forward": (forward, 8), "set_up": (set_up, 4), "loop": (loop, 8)}
        blocks = {name: textwrap.indent("\n".join(lines), " " * depth) for name, (lines, depth) in parts.items()}
        return SCRIPT.format(seed=self.seed, workers=self.workers, last=self.last, samples=self.samples, **blocks)

    def choose_layout(self):
        draw = self.random
        whole = ["gradient", "mirrored", "factors", "sliced-factors"]
        kind = draw.choices(["whole", "split", "allreduce", "auto", "servers"], [45, 25, 22, 3, 5])[0]
        self.traits.add(kind)
        if kind == "whole":
            self.options["layout"] = {layer: draw.choice(whole) for layer in ("a", "b", "out")}
        elif kind == "split":
            choices = {layer: draw.choice([*whole, "columns", "rows"]) for layer in ("a", "b", "out")}
            self.options |= {"strategy": "hybrid", "layout": choices | draw.choice([{}, {"a": "columns", "b": "rows"}])}
        else:
            servers = draw.choice(["reduction-server", "parameter-server"])
            self.options |= {"strategy": servers, "servers": "beside"} if kind == "servers" else {"strategy": kind}
        if self.has("overlap", 0.15):
            self.options["overlap_forward"] = True

    def model(self):
        width = 130 if self.has("wide", 0.1) else 7  # Wide layers write their gradient straight into the arena.
        layers = [
            f"self.a, self.b, self.out = nn.Linear(4, {width}), nn.Linear({width}, {width}), nn.Linear({width}, 5)"
        ]
        block = "self.b(self.a(x).tanh())"
        if self.has("recomputed", 0.2):
            reentrant = self.has("reentrant", 0.5)
            inputs = "x.clone().requires_grad_(self.training)" if reentrant else "x"
            block = f"checkpoint(lambda x: {block}, {inputs}, use_reentrant={reentrant})"
        forward = [f"h = {block}.tanh() * self.gain"]
        layers.append("self.gain = nn.Parameter(torch.ones(1))")
        if self.has("unused", 0.3):
            layers.append("self.unused = nn.Linear(2, 2)")
        if self.has("shared", 0.2):
            forward.append("h = self.b(h).tanh()")
        if self.has("embedding", 0.35):
            layers.append(f"self.table = nn.Embedding(5, {width}, padding_idx={self.random.choice([None, 2])})")
            forward.append("h = h + self.table((x[:, 0] * 9).long() % 5)")
            if self.has("tied", 0.4):
                layers.append("self.table.weight = self.out.weight")
                self.options.get("layout", {}).pop("out", None)
            if "layout" in self.options:
                self.options["layout"]["table"] = self.random.choice(["gradient", "factors", "sliced-factors"])
            self.has("sparse", 0.5)
        # Some workers, or all, leave this layer out of a pass. All must make the same use of a split layer's output.
        if self.has("routed", 0.4, "shared" * ("split" in self.traits)):
            layers.append(f"self.expert = nn.Linear({width}, {width})")
            forward += ["if (chosen := x[:, 1:2] > 1.1).any():", "    h = h + self.expert(h).tanh() * chosen"]
        if self.has("batch-norm", 0.15):
            layers.append(f"self.norm = nn.BatchNorm1d({width})")
            forward.append("h = self.norm(h)")
            self.options["sync_batch_norm"] = True
        if self.has("counts", 0.15):
            layers.append("self.register_buffer('count', torch.zeros(4))\nself.register_buffer('top', torch.zeros(4))")
            forward += ["if self.training and len(x):", "    self.count += (x > 0).sum(0)"]
            forward.append("    self.top = torch.maximum(self.top, x.amax(0))")
            self.options["buffers"] = {"count": "sum", "top": "max"}
        return layers, [*forward, "return self.out(h)"]

    def optimizer(self):
        lines = ["model.table.sparse = spread"] * ("sparse" in self.traits)
        if self.has("frozen", 0.35):
            lines.append(f"model.{self.random.choice(['a', 'b', 'out'])}.requires_grad_(False)")
        call = self.random.choice(OPTIMIZERS)
        self.traits |= {"unfused"} if call.startswith(UNFUSED) else set()
        self.traits |= {"adagrad"} if call.startswith("Adagrad") else set()
        self.traits |= {"stateless"} if call == OPTIMIZERS[0] else set()
        parameters = "[p for name, p in model.named_parameters() if not name.startswith('out')]"
        if not self.has("partly-trained", 0.25, "tied"):
            parameters = "model.parameters()"
            self.traits.add("all-trained")
        if self.has("clip-norm", 0.15):
            self.options["clip_norm"] = 0.15
        return [*lines, f"optimizer = torch.optim.{call.format(parameters)}"]

    def batches(self):
        draw = self.random
        least = 2 if "batch-norm" in self.traits else 1
        self.passes = draw.choice([2, 3]) if self.has("accumulates", 0.3) else 1
        self.last = self.passes * draw.randint(3, 6 if self.passes == 1 else 3) - 1
        kind = draw.choices(["loader", "counted", "equal"], [6, 2, 2])[0]
        self.traits.add(kind)
        size = self.workers * draw.randint(least, 3) if kind == "equal" else draw.randint(least, 7)
        self.samples = self.last * size + (size if kind == "equal" else draw.randint(least, size))
        whole = f"zip(X.split({size}), Y.split({size}))"
        if kind == "loader":
            # Shares that follow the workers' speeds would give a failure that does not repeat.
            shares = draw.choice([[1] * self.workers, [draw.randint(1, 4) for _ in range(self.workers)]])
            loader = f"covey.torch.Loader(torch.utils.data.TensorDataset(X, Y), {size}, shares={shares})"
            self.has("idle", 0.3, "split batch-norm")  # A worker skips the pass over an empty share.
            return [f"batches = {loader} if spread else {whole}"]
        share = f"[rows.tensor_split({self.workers})[rank] for rows in batch]"
        return [f"batches = [{share} if spread else batch for batch in {whole}]"]

    def loop(self):
        draw = self.random
        # With counts by hand, Covey refuses gradients that are left over from a step with other counts.
        is_counted = "counted" in self.traits
        who = "model" if is_counted else draw.choice(["model", "optimizer"])
        clear = f"{who}.zero_grad({draw.choice(['', '', 'set_to_none=False'])})"
        clear = "for p in model.parameters():\n    p.grad = None" if draw.random() < 0.1 else clear
        if draw.random() < 0.1 and not is_counted and "clip-norm" not in self.traits:
            clear = "pass"
        if clear == "pass" or ("partly-trained" in self.traits and "optimizer" in clear):
            self.traits |= {"uncleared", "leftovers"}
        if "False" in clear:
            self.traits.add("uncleared")
        clears_first = draw.random() < 0.5

        loss = "(model(x) - y).square().mean()"
        backward = [f"{loss}.backward()"]
        # PyTorch has no second derivative of an embedding over no rows.
        bars = "split batch-norm reentrant accumulates idle uncleared" + " embedding" * ("equal" not in self.traits)
        if self.has("penalty", 0.15, bars):
            backward = [f"{loss}.backward(create_graph=True)", f"sum(p.grad.square().sum() {GRADIENTS}).backward()"]
            self.traits.add("twice")
        elif self.has("twice", 0.1):
            backward = [f"(loss := {loss}).backward(retain_graph=True)", "(loss / 2).backward()"]
        if "accumulates" in self.traits and draw.random() < 0.3:
            backward = ["with model.no_sync() if spread else torch.enable_grad():", *("    " + one for one in backward)]
        if "idle" in self.traits:
            backward = ["if len(x):", *("    " + line for line in backward)]
        if is_counted:
            backward.insert(0, "if spread:\n    optimizer.set_samples(len(x))")

        habits = self.habits()
        first, final = f"step % {self.passes} == 0", f"step % {self.passes} == {self.passes - 1}"
        step = ["optimizer.step()", *habits["after"], *[clear] * (not clears_first)]
        if "clip-norm" in self.traits:
            trained = "[p for group in optimizer.param_groups for p in group['params']]"
            step.insert(0, f"if not spread:\n    nn.utils.clip_grad_norm_({trained}, 0.15)")
        start = [*habits["before"], *[clear] * clears_first]
        if self.passes == 1:
            return [*start, *backward, *habits["backward"], *step]
        # A worker that has skipped a pass cannot join a look at the gradients between it and the next.
        between = "idle" not in self.traits and draw.random() < 0.4
        lines = [_under(first, start), *backward, *habits["backward"] * between]
        return [*lines, _under(final, [*habits["backward"] * (not between), *step])]

    def habits(self):
        draw, places = self.random, {"before": [], "backward": [], "after": []}
        for habit in draw.sample(HABITS, draw.randint(1, 5)):
            implied = {"edits"} if habit.place == "backward" and not habit.code.startswith("seen.append([") else set()
            implied |= {trait for trait, sign in (("skips", "continue"), ("assigns", "grad = p")) if sign in habit.code}
            implied |= {"reads-state"} if "optimizer.state[" in habit.code and "seen" in habit.code else set()
            bars = set(habit.bars.split())
            if habit.place == "backward" and "idle" in self.traits:  # That worker would ask for the last step's.
                bars.add("leftovers")
            if not self.traits.isdisjoint(bars) or any(f"no-{trait}" in self.traits for trait in implied):
                continue
            self.traits |= implied | {f"no-{trait}" for trait in bars}
            code = habit.code.format(layer=draw.choice(["a", "b", "out"]))
            at = draw.randint(0, self.last // self.passes)
            update = "step" if self.passes == 1 else f"step // {self.passes}"
            when = f"{update} == {at}"
            if not (habit.is_once or "continue" in code):
                when = draw.choice([when, f"{update} % 2 == {at % 2}", None])
            places[habit.place].append(_under(when, [code]) if when else code)
        return places


def _under(condition, lines):
    return f"if {condition}:\n" + textwrap.indent("\n".join(lines) or "pass", "    ")


def run_programs(seeds):
    import warnings

    import covey.torch

    group = covey.init()
    warnings.simplefilter("ignore")
    gc.freeze()  # So that collecting a program's cycles, and with them its shared memory, is quick.
    for seed in seeds:
        text = Program(seed, group.size).text()
        try:
            exec(compile(text, f"program {seed}", "exec"), {})
            gc.collect()
            group.barrier()
        except Exception as error:
            if not isinstance(error, covey.PeerError):
                print(text, traceback.format_exc(), sep="\n", file=sys.stderr)
            sys.exit(1)
    print(f"{len(seeds)} programs gave the result of one process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.count is None:
        print(Program(arguments.first, arguments.workers).text())
    else:
        run_programs(range(arguments.first, arguments.first + arguments.count))
