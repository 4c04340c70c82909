"""Which of a model's modules make up each unit that the core's planner places."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from covey import _core
from covey.torch._pipeline.blocks import Blocks
from torch import nn


@dataclass
class Outline:
    """It is plain data, so that rank 0 can send its own to the others. Modules are known by their numbers."""

    units: list[dict[str, Any]] = field(default_factory=list)  # These have the fields of the core's `Unit`.
    blocks: list[int | None] = field(default_factory=list)  # The block of each unit, if that is movable.
    layers: list[list[int]] = field(default_factory=list)  # Its layers that have weights, if it is half a block.
    eager: list[int] = field(default_factory=list)  # Blocks whose outputs cannot be placeholders.
    uses: list[tuple[float, float, float]] = field(default_factory=list)
    couples_rows: bool = False
    obstacle: str = ""

    def add(self, block: int | None = None, layers: list[int] | None = None, **unit: Any) -> None:
        self.units.append({"is_movable": block is not None, **unit})
        self.blocks.append(block)
        self.layers.append(layers or [])

    def for_core(self, trained: list[bool]) -> _core.Rehearsal:
        rehearsal, units = _core.Rehearsal(), [_core.Unit() for _ in self.units]
        for unit, fields in zip(units, self.units, strict=True):
            for name, value in fields.items():
                setattr(unit, name, value)
        uses = self.uses or [(0, 0, 0)] * len(trained)
        rehearsal.units, rehearsal.couples_rows, rehearsal.obstacle = units, self.couples_rows, self.obstacle
        rehearsal.uses = [_core.Use(*use, is_trained) for use, is_trained in zip(uses, trained, strict=True)]
        return rehearsal


def by_sizes(model: nn.Module, blocks: Blocks) -> Outline:
    """For a model that no worker can run. A unit's `seconds` is the number of weights that it multiplies."""

    def weights(module: nn.Module) -> int:
        parts = [part for part in module.modules() if not isinstance(part, nn.Embedding)]
        return sum(parameter.numel() for part in parts for parameter in part.parameters(recurse=False))

    outline = Outline()
    movable = [block for block in blocks.all if not blocks.obstacle_of(block)]
    outline.add(name="the start", seconds=1)
    for block in movable:
        name, parameters = blocks.names[block], blocks.parameters_of(block)
        outline.add(blocks.numbers[block], name=name, parameters=parameters, seconds=weights(block))
    outline.add(name="the end", seconds=max(1, weights(model) - sum(map(weights, movable))))
    return outline


class Layout:
    """The rank that runs each block of one pipeline."""

    def __init__(self, blocks: Blocks, outline: Outline, stages: _core.Stages, rank: int) -> None:
        self.ranks = stages.pipelines[stages.pipeline_of(rank)]
        self.driver = self.ranks[0]
        self.eager = {blocks.modules[number] for number in outline.eager}
        self.held: dict[nn.Module, int] = {}
        self.halved: dict[nn.Module, dict[nn.Module, int]] = {}  # The ranks of the layers of a block that is cut.
        halves: dict[nn.Module, list[tuple[int, list[int]]]] = {}
        for number, layers, stage in zip(outline.blocks, outline.layers, stages.of_unit, strict=True):
            if number is not None:
                halves.setdefault(blocks.modules[number], []).append((self.ranks[stage], layers))
        for block, parts in halves.items():
            if parts[0][0] != parts[-1][0]:
                self.halved[block] = {blocks.modules[layer]: rank for rank, layers in parts for layer in layers}
            elif parts[0][0] != self.driver:
                self.held[block] = parts[0][0]
