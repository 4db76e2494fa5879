"""Finds tiles that are far wider than anything put in them. That wastes SBUF, and is no violation."""

from collections import defaultdict
from contextlib import suppress

from basalt_cert.proofs.model import Finding
from basalt_cert.proofs.nki.dataflow import Write, any_lane, reached
from basalt_cert.proofs.nki.machine import Storage
from basalt_cert.proofs.nki.run import run
from basalt_cert.proofs.nki.solver import Solver
from basalt_cert.proofs.nki.spec import Spec, symbolic
from basalt_cert.proofs.nki.stops import Stop
from basalt_cert.proofs.nki.symbolic import Symbolic
from basalt_cert.proofs.nki.terms import every


def oversized_tiles(spec: Spec, deadline: float) -> list[Finding]:
    """Only where one path serves all inputs, so that no other could fill the tile."""
    machine = Symbolic(spec.limits, deadline, Solver(deadline), [], set())
    with suppress(Stop):
        run(spec, machine, {name: symbolic(members) for name, members in spec.ranges.items()})
        by_tile: defaultdict[Storage, list[Write]] = defaultdict(list)
        for write in machine.writes if not machine.other_paths else ():
            by_tile[write.target.storage].append(write)
        return [
            Finding(
                kind="oversized_tile",
                message=f"This tile is {writes[0].target.layout[-1]} wide; no input fills over half of it.",
                where=str(tile.place),
            )
            for tile, writes in by_tile.items()
            if tile.memory == "SBUF"
            and all(_stays_in_first_half(machine, write, writes[0]) for write in writes)
        ]
    return []


def _stays_in_first_half(machine: Symbolic, write: Write, first: Write) -> bool:
    target, width = write.target, write.target.layout[-1]
    if not isinstance(width, int) or width < 2 or target.layout is not first.target.layout:
        return False
    at, inside = any_lane(target.shape)
    return not machine.is_possible(every(reached(write.scopes), inside, target.locate(at)[-1] >= width // 2))
