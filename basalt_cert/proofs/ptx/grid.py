"""One launch, ready to run: its program, its memory, and the threads of each block."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from basalt_cert.proofs.ptx.layout import DYNAMIC
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.ordering import WARP, Moment
from basalt_cert.proofs.ptx.program import Program
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.scheduler import run_block
from basalt_cert.proofs.ptx.spreads import Numbers, spread_of
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.thread import Block, Thread

FIRST_BLOCKS = 8  # After a bug, a few more may show other bugs. All would only take time.


@dataclass
class Grid:
    program: Program
    extent: tuple[int, ...]
    block: tuple[int, ...]
    regions: list[Region]  # those that all blocks share
    shared: dict[object, Callable[[object], Region]]  # makes each of a block's own
    private: dict[int, Callable[[object], Region]]  # likewise for a thread, by slot
    dynamic_bytes: int | None
    dynamic_bytes_used: int = 0
    suspects: Sequence[int] = ()  # blocks that are known to touch each other's cells

    @property
    def blocks(self) -> int:
        return math.prod(self.extent)

    def one_by_one(self) -> Iterator[int]:
        """Every block, with those first that are the likeliest to show a bug."""
        early = dict.fromkeys([*self.suspects, *range(min(FIRST_BLOCKS, self.blocks)), self.blocks - 1])
        return chain(early, (number for number in range(self.blocks) if number not in early))

    def run(self, numbers: Numbers, memory: Memory, regions: list[Region], deadline: Deadline) -> None:
        """Run the first of these blocks, with a `%ctaid` that stands for them all."""
        indices = (
            np.unravel_index(numbers, self.extent[::-1])[::-1] if self.blocks > self.extent[0] else (numbers,)
        )
        ctaid = [*(spread_of(axis, 32) for axis in indices), 0, 0][:3]
        position = (*(int(axis[0]) for axis in indices), 0, 0)[:3]
        own = {key: make((self.program.layout.owner, position)) for key, make in self.shared.items()}
        memory.begin_block([*regions, *own.values()])
        run_block(self.program, self._threads(position, ctaid, memory), deadline)
        if (dynamic := own.get(DYNAMIC)) and dynamic.cells:
            self.dynamic_bytes_used = max(self.dynamic_bytes_used, max(dynamic.cells) + dynamic.unit)
        for region in own.values():  # The collector is off, and these form cycles with the threads.
            region.histories.clear()
            region.cells.clear()

    def _threads(self, position: tuple[int, ...], ctaid: list[Value], memory: Memory) -> list[Thread]:
        layout, block, seen = self.program.layout, Block(), [0] * math.prod(self.block)

        def with_special(registers: list[Value], values: dict[str, Value]) -> list[Value]:
            registers = registers.copy()
            for name in values.keys() & layout.slots.keys():
                registers[layout.slots[name]] = values[name]
            return registers

        def by_axis(name: str, xyz: Sequence[Value]) -> dict[str, Value]:
            return {f"%{name}.{axis}": value for axis, value in zip("xyz", xyz, strict=True)}

        sizes = by_axis("ntid", self.block) | by_axis("nctaid", self.extent) | by_axis("ctaid", ctaid)
        common = with_special(layout.registers, sizes | {"%dynamic_smem_size": self.dynamic_bytes or 0})
        for index, (z, y, x) in enumerate(product(*map(range, self.block[::-1]))):
            bit = 1 << index % WARP
            masks = {
                "eq": bit,
                "lt": bit - 1,
                "le": 2 * bit - 1,
                "ge": 2**WARP - bit,
                "gt": 2**WARP - 2 * bit,
            }
            own = by_axis("tid", (x, y, z)) | {f"%lanemask_{order}": mask for order, mask in masks.items()}
            registers = with_special(common, own | {"%laneid": index % WARP})
            now = Moment(position, (x, y, z), index, 0)
            block.threads.append(Thread(now, seen, block, registers, layout.widths, memory))
        return block.threads
