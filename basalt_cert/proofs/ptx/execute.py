"""Launches, one after the other, on symbolic buffers."""

import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from basalt_cert.proofs.ptx.arguments import parameter_bytes
from basalt_cert.proofs.ptx.buffers import region_of, regions_of
from basalt_cert.proofs.ptx.folding import run_folded
from basalt_cert.proofs.ptx.grid import FIRST_BLOCKS, Grid
from basalt_cert.proofs.ptx.isa.decoding import literal
from basalt_cert.proofs.ptx.layout import DYNAMIC, Layout
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.names import full_name, variable_name
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.program import Program, decode
from basalt_cert.proofs.ptx.regions import MOST_ALIGNED, Moved, Region, base_address, slot_of, unwritten
from basalt_cert.proofs.ptx.spec import MAX_SHARED_BYTES, Buffer, Launch
from basalt_cert.proofs.ptx.stops import Deadline, LaunchError, LimitReached, Refused, Stuck
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Function, Module, Variable
from basalt_cert.proofs.ptx.terms import Term, Value
from basalt_cert.proofs.ptx.values import as_kind, pack

# Past the numbers of a kernel's own variables, so that all launches see the same pointers.
_FIRST_VARIABLE = 1 << 19
# What no device exceeds, in KiB: static shared memory, a thread's local memory, constants and parameters.
_LIMITS = {"shared": 48, "local": 512, "const": 64, "param": 32}
_TRITON_SCRATCH = Buffer("uint32", 1 << 28, "scratch")


class Call(NamedTuple):
    key: str  # the launch's place in the proof file
    module: Module
    entry: Function
    launch: Launch


@dataclass(frozen=True)
class Purpose:
    is_safety: bool = False  # so no result will be compared
    scrambles_fragments: bool = False  # see isa/fragments.py
    # In the last launch, take each sum of products to be anything, and so too each input that is looked up by
    # an index from the data. That saves most of the memory and time, and what is safe for any values is safe.
    skips_values: bool = False


FOR_RESULTS = Purpose()


@dataclass
class Execution:
    side: str
    buffers: Mapping[str, Buffer]
    regions: dict[str, Region]
    memories: dict[str, Memory] = field(default_factory=dict)  # by the key of the launch
    assumptions: set[str] = field(default_factory=set)
    launches: list[str] = field(default_factory=list)  # described
    stop: Exception | None = None  # why it did not run to the end
    variables: dict[Hashable, Region] = field(default_factory=dict)  # of modules; they outlive a launch

    def result(self, name: str, index: int) -> Term:
        return as_kind(self.regions[name].element(index), self.buffers[name].kind)

    def moved(self, name: str, index: int) -> Moved | None:
        """If the element is another block's result at an offset, and has not been built from that yet."""
        region = self.regions[name]
        return region.moved.get(index) if region.cells.keys().isdisjoint(region.offsets(index)) else None

    def last_store(self, name: str, index: int) -> str:
        region = self.regions[name]
        return region.last_store.get(index * region.item) or region.moved.get(index, Moved(0, (), "")).where


def execute(
    calls: Sequence[Call],
    buffers: Mapping[str, Buffer],
    side: str,
    deadline: Deadline,
    purpose: Purpose = FOR_RESULTS,
    earlier: Execution | None = None,
    shows_bug: Callable[[Memory], bool] = lambda memory: memory.has_bug,
) -> Execution:
    """`earlier` is a run of the same calls, from which this one learns. `shows_bug` is asked now and then."""
    execution = Execution(side, buffers, regions_of(buffers, side))
    try:
        # All are set up first, so that a mistake in the last does not wait for the first.
        grids = [_set_up(call, execution, purpose, call is calls[-1]) for call in calls]
        execution.launches = list(map(_describe, calls, grids))
        for call, grid in zip(calls, grids, strict=True):
            signals, skips_values = grid.program.signals, grid.program.layout.skips_values
            memory = Memory(
                grid.private, signals, skips_values, assumptions=execution.assumptions, shows_bug=shows_bug
            )
            if earlier and call.key in earlier.memories:
                memory.learn_from(earlier.memories[call.key])
            execution.memories[call.key] = memory
            needs_results = not purpose.is_safety or grid is not grids[-1]
            if not run_folded(grid, memory, deadline, needs_results):
                _run_one_by_one(grid, memory, deadline)
        execution.launches = list(map(_describe, calls, grids))  # Now with the shared memory that was used.
    except (Refused, LimitReached, Stuck) as error:
        execution.stop = error
    return execution


def _run_one_by_one(grid: Grid, memory: Memory, deadline: Deadline) -> None:
    for done, number in enumerate(grid.one_by_one()):
        is_time_to_ask = done.bit_count() == 1 and FIRST_BLOCKS < done < grid.blocks // 2
        if (done >= FIRST_BLOCKS and memory.has_bug) or (is_time_to_ask and memory.shows_bug(memory)):
            raise Stuck
        grid.run(np.array([number]), memory, grid.regions, deadline)
    for region in grid.regions:
        region.histories.clear()


def _describe(call: Call, grid: Grid) -> str:
    block = call.launch.block or _without_ones(grid.block)
    text = f"the {call.key} with a grid of {list(call.launch.grid)}, a block of {list(block)}"
    if grid.dynamic_bytes is not None:
        return f"{text} and {grid.dynamic_bytes} bytes of dynamic shared memory"
    used = grid.dynamic_bytes_used
    return f"{text} and at least {used} bytes of dynamic shared memory" if used else text


def _three(extent: tuple[int, ...]) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3]


def _without_ones(extent: tuple[int, ...]) -> tuple[int, ...]:
    return extent[:1] if extent[1:] == (1, 1) else extent


def _block_of(call: Call) -> tuple[int, ...]:
    given, directives, where = (
        call.launch.block,
        call.entry.directives,
        f"{call.key}.block: {call.launch.kernel}",
    )
    required, most = directives.get("reqntid"), directives.get("maxntid")
    if not (block := given or required):
        raise LaunchError(f"{call.key}: the key 'block' is missing, and the kernel does not state its own")
    if required and _three(required) != _three(block):
        raise LaunchError(f"{where} requires a block of {list(required)}")
    if not 1 <= math.prod(block) <= (limit := min(math.prod(most or [WARP * WARP]), WARP * WARP)):
        raise LaunchError(f"{where} allows at most {limit} threads in a block")
    if math.prod(directives.get("reqnctapercluster", ())) > 1 or (
        "explicitcluster" in directives and "reqnctapercluster" not in directives
    ):
        raise Refused(
            f"The {call.key} runs in clusters of blocks, and those are not modelled", call.module.name
        )
    return _three(block)


def _check_sizes(call: Call, program: Program) -> int:
    """Returns the most dynamic shared memory that a device could add."""
    used = [declared for declared, _ in program.layout.addresses.values() if declared.space != "param"]
    sizes = {
        space: sum(v.size for v in (*used, *call.entry.parameters) if v.space == space) for space in _LIMITS
    }
    # Code for one architecture alone, such as sm_90a, may declare all of the shared memory.
    lifted = {"shared": MAX_SHARED_BYTES >> 10} if call.module.target.endswith("a") else {}
    for space, limit in (_LIMITS | lifted).items():
        if sizes[space] > limit << 10:
            raise LaunchError(
                f"{call.key}.kernel: {call.launch.kernel} declares {sizes[space]:,} bytes of .{space} "
                f"memory, and {call.module.target or 'PTX'} allows at most {limit} KiB"
            )
    if sizes["shared"] + (call.launch.shared or 0) > MAX_SHARED_BYTES:
        raise LaunchError(
            f"{call.key}.shared: with the kernel's own {sizes['shared']:,} bytes, that is more than the "
            f"{MAX_SHARED_BYTES >> 10} KiB that any device allows"
        )
    return MAX_SHARED_BYTES - sizes["shared"]


def _set_up(call: Call, execution: Execution, purpose: Purpose, is_last: bool) -> Grid:
    placed = _place_variables(call, execution)
    bases = {symbol: region.base for symbol, region in placed.items()}
    layout = Layout(call.key, purpose.scrambles_fragments, purpose.skips_values and is_last, bases)
    program = decode(call.module, call.entry, layout)
    launch, named, spare = call.launch, execution.regions, _check_sizes(call, program)
    grid = Grid(program, _three(launch.grid), _block_of(call), list(named.values()), {}, {}, launch.shared)
    arguments = _arguments(call, program, named, grid.regions)
    for key, (declared, base) in program.layout.addresses.items():
        if declared.space == "shared":
            size = (spare if launch.shared is None else launch.shared) if key == DYNAMIC else declared.size
            grid.shared[key] = partial(
                unwritten, variable_name(declared.name), "shared", base, size, _alignment(declared, layout)
            )
        elif key in arguments:
            grid.regions.append(_parameter(declared, base, arguments[declared.name]))
        elif declared.space in ("local", "param"):
            grid.private[slot_of(base)] = _private(declared, base, call.key)
        elif declared.name in placed and placed[declared.name] not in grid.regions:
            grid.regions.append(placed[declared.name])
    return grid


def _arguments(
    call: Call, program: Program, named: dict[str, Region], regions: list[Region]
) -> dict[str, list[Value]]:
    wanted, args = call.entry.parameters, call.launch.args
    # Triton appends pointers to scratch memory, which its launcher fills in. The first holds tensor maps.
    left_out = wanted[len(args) :]
    is_triton = "reqntid" in call.entry.directives or any(
        f.endswith(".py") for f in call.module.files.values()
    )
    if is_triton and 0 < len(left_out) <= 2 and all(p.size == 8 for p in left_out):
        args += (0,) * len(left_out)
        if any(op.name == "tensormap" for op in program.ops):
            name = "Triton's scratch memory"
            regions.append(region_of(name, _TRITON_SCRATCH, -1, call.key, named))
            args, named = (*call.launch.args, name, 0)[: len(args)], named | {name: regions[-1]}
    if len(args) != len(wanted):
        raise LaunchError(
            f"{call.key}.args: {call.launch.kernel} takes {len(wanted)} arguments, not {len(args)}"
        )
    return {
        parameter.name: parameter_bytes(parameter, arg, named, f"{call.key}.args[{index}]")
        for index, (parameter, arg) in enumerate(zip(wanted, args, strict=True))
    }


def _alignment(declared: Variable, layout: Layout) -> int:
    """Of a shared variable, in whichever order ptxas puts them one after the other."""
    others = [v.size for v, _ in layout.addresses.values() if v.space == "shared" and v is not declared]
    least = 16 if declared.count is None else TYPE_BITS.get(declared.type, 8) // 8
    return max(least, declared.alignment, math.gcd(MOST_ALIGNED, *others))


def _parameter(declared: Variable, base: int, held: list[Value]) -> Region:
    item = math.gcd(len(held), 8)
    elements = [pack(held[first : first + item], 8) for first in range(0, len(held), item)]
    return Region(declared.name, "param", base, len(held), item, elements.__getitem__, read_only=True)


def _private(declared: Variable, base: int, key: str) -> Callable[[object], Region]:
    return lambda thread: unwritten(
        declared.name, declared.space, base, declared.size, MOST_ALIGNED, (key, base, thread)
    )


def _place_variables(call: Call, execution: Execution) -> dict[str, Region]:
    """The regions of a module's `__constant__` and `__device__` variables, the same in all its launches."""
    placed = {}
    for symbol, declared in call.module.variables.items():
        name = variable_name(symbol)
        if declared.space not in ("global", "const"):
            continue
        if name in execution.regions and name not in call.launch.args:
            placed[symbol] = _bind(execution.regions[name], declared, call.key)
            continue
        key = os.path.normpath(call.launch.file), full_name(symbol)
        if key not in execution.variables:
            base = base_address(_FIRST_VARIABLE + len(execution.variables))
            execution.variables[key] = _module_variable(declared, name, base)
        placed[symbol] = execution.variables[key]
    return placed


def _bind(buffer: Region, declared: Variable, key: str) -> Region:
    """Let a buffer stand for the variable of its name."""
    if buffer.size > declared.size:
        raise LaunchError(
            f"buffers.{buffer.name}: the {key}'s variable of that name has only {declared.size} bytes"
        )
    buffer.space = declared.space
    return buffer


def _module_variable(declared: Variable, name: str, base: int) -> Region:
    def initial(index: int) -> int:
        if declared.initial is None:
            raise Refused(f"the host may have filled {name}; declare a buffer of that name")
        try:
            return literal(declared.initial[index], declared.type) if index < len(declared.initial) else 0
        except (ValueError, KeyError):
            raise Refused(f"the initial value of {name} is not a plain number") from None

    item = max(TYPE_BITS.get(declared.type, 64) // 8, 1)
    return Region(
        name, declared.space, base, declared.size, item, initial, declared.space == "const", is_table=True
    )
