"""One launch of one kernel on symbolic buffers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

from basalt_cert.proofs.ptx.faults import Faults
from basalt_cert.proofs.ptx.isa.decoding import literal
from basalt_cert.proofs.ptx.memory import Memory, Region, base_address, slot_of, unwritten
from basalt_cert.proofs.ptx.numbers import encode
from basalt_cert.proofs.ptx.program import Program, decode
from basalt_cert.proofs.ptx.scheduler import Stuck, run_block
from basalt_cert.proofs.ptx.spec import MAX_SHARED_BYTES, Buffer, Launch
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Function, Module, Variable
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Input, Junk, Term, Value, junk, variable
from basalt_cert.proofs.ptx.thread import WARP, Moment, Thread
from basalt_cert.proofs.ptx.values import as_kind

_FIRST_BUFFER = 1 << 20  # Past the numbers of all variables, so that both kernels see the same pointers.


class LaunchError(Exception):
    """The launch does not suit the kernel. The message names the key, but not the proof file."""


@dataclass(frozen=True)
class Execution:
    side: str
    buffers: Mapping[str, Buffer]
    regions: dict[str, Region]
    faults: Faults
    stop: Exception | None  # why it did not run to the end
    has_fence: bool

    def result(self, name: str, index: int) -> Term:
        return as_kind(self.regions[name].element(index), self.buffers[name].kind)

    def last_store(self, name: str, index: int) -> str:
        return self.regions[name].last_store.get(index * self.regions[name].item, "")

    def is_unwritten(self, name: str, index: int) -> bool:
        region = self.regions[name]
        return self.buffers[name].role == "output" and region.element(index) is region.initial(index)


def execute(
    module: Module,
    entry: Function,
    launch: Launch,
    buffers: Mapping[str, Buffer],
    side: str,
    deadline: Deadline,
) -> Execution:
    grid, block = _three(launch.grid), _three(launch.block)
    if entry.required_block and _three(entry.required_block) != block:
        raise LaunchError(f"{side}.block: {entry.name} requires a block of {list(entry.required_block)}")
    program = decode(module, entry, side)
    named = {name: _buffer(name, buffers[name], number, side) for number, name in enumerate(buffers)}
    arguments = _arguments(entry, launch, named, side)
    regions, memory, shared = list(named.values()), Memory({}), []
    for key, (declared, base) in program.layout.addresses.items():
        if declared.space == "shared":
            dynamic = MAX_SHARED_BYTES if launch.shared is None else launch.shared
            shared.append(partial(unwritten, declared.name, "shared", base, declared.size or dynamic))
        elif key in arguments:
            regions.append(_parameter(declared, base, arguments[declared.name]))
        elif declared.space in ("local", "param"):
            memory.private[slot_of(base)] = _private(declared, base, side)
        elif declared.name in named and declared.name not in launch.args:
            regions.append(_bind(named[declared.name], declared, base, side))
        else:
            regions.append(_module_variable(declared, base))
    stop = None
    try:
        for number in range(math.prod(grid)):
            position = (number % grid[0], number // grid[0] % grid[1], number // grid[0] // grid[1])
            own = [make((side, position)) for make in shared]
            by_slot = {slot_of(region.base): region for region in regions + own}
            run_block(program, _threads(program, memory, by_slot, grid, block, position), deadline)
            for region in own:
                region.histories.clear()
    except (Refused, LimitReached, Stuck) as error:
        stop = error
    for region in regions:
        region.histories.clear()
    return Execution(side, buffers, named, memory.faults, stop, memory.has_fence)


def _three(extent: tuple[int, ...]) -> tuple[int, ...]:
    return (*extent, 1, 1)[:3]


def _threads(
    program: Program,
    memory: Memory,
    regions: dict[int, Region],
    grid: tuple[int, ...],
    block: tuple[int, ...],
    block_position: tuple[int, ...],
) -> list[Thread]:
    layout, threads, seen = program.layout, [], [0] * math.prod(block)

    def with_special(registers: list[Value], values: dict[str, int]) -> list[Value]:
        registers = registers.copy()
        for name in values.keys() & layout.slots.keys():
            registers[layout.slots[name]] = values[name]
        return registers

    def by_axis(name: str, xyz: tuple[int, ...]) -> dict[str, int]:
        return {f"%{name}.{axis}": value for axis, value in zip("xyz", xyz, strict=True)}

    sizes = by_axis("ntid", block) | by_axis("nctaid", grid)
    common = with_special(layout.registers, sizes | by_axis("ctaid", block_position))
    for index, (z, y, x) in enumerate(product(*map(range, block[::-1]))):
        bit = 1 << index % WARP
        masks = {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "ge": 2**WARP - bit, "gt": 2**WARP - 2 * bit}
        own = {f"%lanemask_{order}": mask for order, mask in masks.items()} | {"%laneid": index % WARP}
        registers = with_special(common, own | by_axis("tid", (x, y, z)))
        now = Moment(block_position, (x, y, z), index, 0)
        threads.append(Thread(now, seen, registers, layout.widths, memory, regions.copy()))
    return threads


def input_term(name: str, buffer: Buffer, index: int) -> Term:
    return variable(Input(name, index, *(() if buffer.kind in FLOATS else buffer.range)), buffer.kind)


def _buffer(name: str, buffer: Buffer, number: int, side: str) -> Region:
    def initial(index: int) -> Term:
        if buffer.is_given:
            return input_term(name, buffer, index)
        return junk(Junk(f"{name}[{index}]", side), buffer.kind)

    item, base = WIDTH[buffer.kind] // 8, base_address(_FIRST_BUFFER + number, "global")
    return Region(name, "global", base, buffer.count * item, item, initial, buffer.role == "input")


def _arguments(entry: Function, launch: Launch, buffers: dict[str, Region], side: str) -> dict[str, int]:
    wanted, args = entry.parameters, launch.args
    # Triton appends pointers to scratch memory that most kernels never use. They may be left out, as null.
    if (
        entry.required_block
        and all(p.type == "u64" for p in wanted[len(args) :])
        and len(wanted) <= len(args) + 2
    ):
        args += (0,) * (len(wanted) - len(args))
    if len(args) != len(wanted):
        raise LaunchError(f"{side}.args: {launch.kernel} takes {len(wanted)} arguments, not {len(args)}")
    return {
        parameter.name: _argument(parameter, arg, buffers, f"{side}.args[{index}]")
        for index, (parameter, arg) in enumerate(zip(wanted, args, strict=True))
    }


def _argument(parameter: Variable, arg: str | float, buffers: dict[str, Region], where: str) -> int:
    width = 8 * parameter.size
    if parameter.count != 1 or parameter.type not in TYPE_BITS:
        raise Refused(f"{where} is a structure passed by value, and that is not modelled")
    if isinstance(arg, str):
        if width != 64 or parameter.type in FLOATS:
            raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, not a pointer")
        return buffers[arg].base
    if parameter.type in FLOATS:
        return encode(arg, parameter.type)
    if isinstance(arg, float):
        if parameter.type not in ("b32", "b64"):  # Newer compilers declare floats as plain bits.
            raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, not {arg}")
        return encode(arg, f"f{width}")
    if not -(1 << width - 1) <= arg < 1 << width:
        raise LaunchError(f"{where}: {arg} does not fit in {width} bits")
    return arg % (1 << width)


def _parameter(declared: Variable, base: int, bits: int) -> Region:
    return Region(declared.name, "param", base, declared.size, declared.size, lambda _: bits, read_only=True)


def _private(declared: Variable, base: int, side: str) -> Callable[[object], Region]:
    return lambda thread: unwritten(declared.name, declared.space, base, declared.size, (side, base, thread))


def _bind(buffer: Region, declared: Variable, base: int, side: str) -> Region:
    """Let a buffer stand for the `__constant__` or `__device__` variable of its name."""
    if buffer.size > declared.size:
        raise LaunchError(
            f"buffers.{buffer.name}: the {side}'s variable of that name has only {declared.size} bytes"
        )
    buffer.base, buffer.space = base, declared.space
    return buffer


def _module_variable(declared: Variable, base: int) -> Region:
    def initial(index: int) -> int:
        if declared.initial is None:
            raise Refused(f"the host may have filled {declared.name}; declare a buffer of that name")
        try:
            return literal(declared.initial[index], declared.type) if index < len(declared.initial) else 0
        except (ValueError, KeyError):
            raise Refused(f"the initial value of {declared.name} is not a plain number") from None

    item = max(TYPE_BITS.get(declared.type, 64) // 8, 1)
    return Region(
        declared.name, declared.space, base, declared.size, item, initial, declared.space == "const"
    )
