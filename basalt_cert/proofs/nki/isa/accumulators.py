"""The registers in which the Scalar and Vector Engines carry a reduction from one instruction to the next.

We keep each engine's registers as a tile of one column, so that reading them too early is found as usual.
"""

from enum import Enum
from typing import Any

from basalt_cert.proofs.nki import tiles, views
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.isa.rules import choice
from basalt_cert.proofs.nki.machine import Flow, Storage, Tensor, current
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.tiles import FLOAT32, like, per_partition, placed


class ReduceCommand(Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


def _registers(engine: Engine, result: Tensor) -> Tensor:
    machine = current()
    if engine not in machine.core.accumulators:
        shape = (machine.limits.partitions, 1)
        storage = Storage(f"the accumulator of {engine}", "registers", FLOAT32, machine.place, shape)
        machine.core.accumulators[engine] = Tensor(storage, shape, shape)
    return views.subscript(machine.core.accumulators[engine], slice(0, result.shape[0]))


def accumulate(
    engine: Engine, result: Tensor, cmd: Any, out: Any, mask: Any = None, initial: Any = None
) -> None:
    """Follow `reduce_cmd=cmd` with the rows of `result`, then read the registers into `reduce_res=out`."""
    command = choice(cmd, ReduceCommand)
    if (command is ReduceCommand.load_reduce) != (initial is not None):
        raise Unmodelled("`reduce_cmd.load_reduce` without a value to load, or the reverse, is not modelled")
    if command is ReduceCommand.idle and out is None and engine is Engine.scalar:
        return
    free_axes = [*range(1, len(result.shape))]
    if mask is not None:
        if command is not ReduceCommand.reset_reduce or out is None:
            raise Unmodelled(f"a mask with `reduce_cmd.{command.name}` is not modelled")
        tiles.reduction(placed(out, "`reduce_res`"), result, free_axes, False, None, mask)
    registers = _registers(engine, result)
    rows = Flow(tiles.summarised(result, 1))
    match command:
        case ReduceCommand.idle if engine is Engine.vector:  # It may change them all the same.
            tiles.write(registers, [Flow(tiles.scratch("an accumulator left idle", registers.shape))])
        case ReduceCommand.reset:
            tiles.write(registers, [])
        case ReduceCommand.reduce:
            tiles.write(registers, [rows, Flow(registers)])
        case ReduceCommand.reset_reduce | ReduceCommand.load_reduce:
            tiles.write(
                registers, [rows, *map(Flow, per_partition(initial, registers.shape, "`reduce_init`"))]
            )
    if out is not None and mask is None:
        # After a reset the rows say it all, which spares the solver a detour through the registers.
        flow = rows if command is ReduceCommand.reset_reduce else Flow(registers)
        tiles.write(like(placed(out, "`reduce_res`"), registers.shape, "`reduce_res`"), [flow])
