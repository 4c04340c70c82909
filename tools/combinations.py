"""Writes docs/combinations.md by asking the core's resolve() about each pair of features.

./dev exec python tools/combinations.py
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey import _core

PAGE = Path(__file__).parents[1] / "docs" / "combinations.md"
WORKERS = 2
INTRODUCTION = """\
# Which features combine

Most of Covey's features work together. Where two do not, Covey either raises an error, or trains without part of what
you asked for and says so. Find one feature in the rows and the other in the columns.

| Cell | What happens |
|---|---|
| yes | The two work together. |
| partly | Training runs, but gives something up. Rank 0 logs the line with that number, once. |
| no | `distribute()` raises the error with that number on every rank. Under `torch.compile`, the first steps do. |
| blank | The two are values of the same option. |

Rows that name no strategy are for the default, `auto`. The loop of the `pipeline` row calls `forward_backward`.
[Strategies](strategies.md), [layouts](planning.md) and the
[other options](training.md) are arguments of `distribute()`. Of the columns, `--min` is [elastic training](elastic.md),
and *GPU* means that each worker has [a GPU](gpus.md) of its own. *Other optimizer* is any but SGD, Adam, AdamW, Adagrad
and RMSprop, which Covey runs itself. `clip_grad_norm_` stands for any code that reads `.grad` before `step()`.

`./dev exec python tools/combinations.py` generates this page from `resolve()` in `src/config/resolve.cpp`, the function
that makes these decisions in every job. A test runs each cell with PyTorch on two workers, whose GPUs are emulated.
"""


@dataclass(frozen=True)
class Feature:
    title: str
    options: dict[str, Any] = field(default_factory=dict)  # Keywords of distribute().
    facts: dict[str, int] = field(default_factory=dict)  # Fields of the core's Facts.


@dataclass(frozen=True)
class Outcome:
    refusal: str = ""
    notes: tuple[str, ...] = ()


def strategy(name: str) -> dict[str, Feature]:
    return {name: Feature(f"`{name}`", {"strategy": name})}


INT8 = Feature("`int8` compression", {"compression": "int8"})
POWERSGD = Feature("`powersgd` compression", {"compression": "powersgd"})
OVERLAP = Feature("`overlap_forward`", {"overlap_forward": True})
MAX = Feature('`combine="max"`', {"combine": "max"})
ROWS = {
    **strategy("auto"),
    **strategy("allreduce"),
    **strategy("hybrid"),
    **strategy("pipeline"),
    **strategy("reduction-server"),
    **strategy("parameter-server"),
    "staleness": Feature("`parameter-server` with `staleness`", {"strategy": "parameter-server", "staleness": 1}),
    **strategy("downpour"),
    **strategy("hogwild"),
    **strategy("distributed-hogwild"),
    **strategy("local-sgd"),
    **strategy("federated"),
    "int8": INT8,
    "powersgd": POWERSGD,
    "overlap": OVERLAP,
    "factors": Feature("A `layout` with `factors`", {"layout": {"fc2": "factors"}}),
    "split": Feature(
        "A `layout` that splits, under `hybrid`", {"strategy": "hybrid", "layout": {"fc1": "columns", "fc2": "rows"}}
    ),
    "shares": Feature("`shares`", {"shares": [1, 3]}),
    "max": MAX,
    "batch-norm": Feature("`sync_batch_norm`", {"sync_batch_norm": True}),
}
COLUMNS = {
    "min": Feature("`--min`", facts={"is_elastic": True}),
    "gpu": Feature("GPU", facts={"gpu_workers": WORKERS}),
    "unfused": Feature("Other optimizer", facts={"has_own_optimizer": True}),
    "autocast": Feature("Autocast", facts={"autocast": True}),
    "compile": Feature("`torch.compile`", facts={"compiled": True}),
    "clip": Feature("`clip_grad_norm_`", facts={"reads_gradients": True}),
    "int8": INT8,
    "powersgd": POWERSGD,
    "overlap": OVERLAP,
    "max": MAX,
}
CELLS = [(row, column) for row in ROWS for column in COLUMNS if not ROWS[row].options.keys() & COLUMNS[column].options]


def options_of(row: str, column: str) -> dict[str, Any]:
    return {"strategy": "auto", **ROWS[row].options, **COLUMNS[column].options}


def outcome_of(row: str, column: str) -> Outcome:
    given = options_of(row, column)
    facts = _core.Facts()
    facts.workers, facts.overlap_forward = WORKERS, given.pop("overlap_forward", False)
    for name, value in COLUMNS[column].facts.items():
        setattr(facts, name, value)
    options = _core.training_options(
        given.pop("strategy"),
        given.pop("combine", "mean"),
        0,
        given.pop("sync_batch_norm", False),
        given.pop("shares", []),
        "",
        list(given.pop("layout", {}).items()),
        given.pop("compression", "none"),
    )
    for name, value in given.items():
        options.set(name, str(value))
    try:
        return Outcome(notes=tuple(_core.resolve(options, facts)))
    except _core.Error as error:
        return Outcome(refusal=str(error))


def page() -> str:
    outcomes = {cell: outcome_of(*cell) for cell in CELLS}
    refusals = {
        cell: re.sub(rf"(strategy (is )?){options_of(*cell)['strategy']}", r"\1NAME", outcome.refusal)
        for cell, outcome in outcomes.items()
        if outcome.refusal
    }
    notes = list(dict.fromkeys(note for outcome in outcomes.values() for note in outcome.notes))
    errors = list(dict.fromkeys(refusals.values()))
    numbers = {text: number for number, text in enumerate(notes + errors, 1)}

    def show(cell: tuple[str, str]) -> str:
        if cell in refusals:
            return f"no ({numbers[refusals[cell]]})"
        if cell not in outcomes:
            return ""
        pointers = ", ".join(map(str, sorted(numbers[note] for note in outcomes[cell].notes)))
        return f"partly ({pointers})" if pointers else "yes"

    lines = [INTRODUCTION, f"| | {' | '.join(column.title for column in COLUMNS.values())} |"]
    lines.append("|---" * (1 + len(COLUMNS)) + "|")
    lines += [f"| {ROWS[row].title} | {' | '.join(show((row, column)) for column in COLUMNS)} |" for row in ROWS]
    lines += ["", "## Logged lines", "", *(f"{numbers[text]}. `{text}`" for text in notes)]
    lines += [
        "",
        "## Errors",
        "",
        "`NAME` stands for your strategy, and `fc1` and `fc2` for layers of your layout.",
        "",
    ]
    lines += [f"{numbers[text]}. `{text}`" for text in errors]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
