"""Each architecture's latencies and queues, read from `data/`."""

import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass.architectures import DATA
from basalt_cert.sass.cubin import arch_name

FILES = ("R", "UR", "P", "UP")
RELATIONS = ("read_after_write", "write_after_write", "write_after_read")
READ_AFTER_WRITE, WRITE_AFTER_WRITE, WRITE_AFTER_READ = range(3)

# Pipes that an operand's position selects, beside those that the unit selects.
_OPERAND_PIPES = ("guard", "wide_low", "wide_high", "wide_addend_high", "mma_sum")

Source = Literal["published", "mined", "measured"]


class Unit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    instructions: str
    pipe: str | None = None
    scoreboarded: bool = False
    results_precede: tuple[str, ...] = ()
    reads_precede: tuple[str, ...] = ()


class _Block(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A matrix of cycles. A row or a column may name several pipes; the column `other` sets a whole row."""

    relation: str
    file: str
    source: Source
    later: list[str]
    earlier: dict[str, list[int]]


class _Layer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    extends: str | None = None
    inherited: Source | None = None  # The evidence that the numbers taken over hold here too.
    scoreboarded: tuple[str, ...] | None = None
    barriers_wait: bool | None = None
    constants_pad: bool = False
    latencies: tuple[_Block, ...] = ()


@dataclass(frozen=True)
class Table:
    arch: int
    scoreboarded: frozenset[str]  # Units.
    barriers_wait: bool  # BAR holds a warp until its memory instructions have left their queue.
    constants_pad: bool  # Shipped code counts the wait for an LDC towards a stall. Not inherited.
    pipes: tuple[str, ...]
    cycles: NDArray[np.uint8]  # By relation, register file, earlier pipe and later pipe.
    sources: NDArray[np.object_]  # Of each of those numbers.

    def times(self, file: str, pipe: str) -> bool:
        """Whether it says when such a result is ready."""
        return pipe in self.pipes and bool(
            self.cycles[READ_AFTER_WRITE, FILES.index(file), self.pipes.index(pipe)].any()
        )


@cache
def units() -> dict[str, Unit]:
    return msgspec.convert(tomllib.loads((DATA / "units.toml").read_text()), dict[str, Unit])


@cache
def unit_bits(names: tuple[str, ...]) -> int:
    return sum(1 << list(units()).index(name) for name in names)


def _layers(name: str) -> list[_Layer]:
    layer = msgspec.convert(tomllib.loads((DATA / f"{name}.toml").read_text()), _Layer)
    return [*(_layers(layer.extends) if layer.extends else ()), layer]


@cache
def load_table(arch: int) -> Table:
    layers = _layers(arch_name(arch))
    named = [unit.pipe or name for name, unit in units().items()]
    rows = [row for layer in layers for block in layer.latencies for row in block.earlier]
    pipes = tuple(dict.fromkeys([*named, *_OPERAND_PIPES, *" ".join(rows).split()]))
    cycles = np.zeros((len(RELATIONS), len(FILES), len(pipes), len(pipes)), np.uint8)
    sources = np.full(cycles.shape, None, object)
    for layer in layers:
        if layer.inherited:
            sources[:] = layer.inherited
        for block in layer.latencies:
            matrix = RELATIONS.index(block.relation), FILES.index(block.file)
            for earlier, values in block.earlier.items():
                for later, value in zip(block.later, values, strict=True):
                    cells = np.ix_(_indices(earlier, pipes), _indices(later, pipes))
                    cycles[matrix][cells], sources[matrix][cells] = value, block.source
    awaited = [layer.scoreboarded for layer in layers if layer.scoreboarded is not None][-1]
    always = {name for name, unit in units().items() if unit.scoreboarded}
    barriers_wait = [False, *(layer.barriers_wait for layer in layers if layer.barriers_wait is not None)][-1]
    scoreboarded = frozenset(always.union(awaited))
    return Table(arch, scoreboarded, barriers_wait, layers[-1].constants_pad, pipes, cycles, sources)


def _indices(names: str, pipes: tuple[str, ...]) -> list[int]:
    return [pipes.index(name) for name in (pipes if names == "other" else names.split())]
