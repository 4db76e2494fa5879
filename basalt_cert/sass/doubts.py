"""Hazards that matter only if something holds that the code does not show. They are warnings.

Each rule describes a shape of code, and is kept narrow: whatever it fits is no longer an error.
"""

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.program import Program
from basalt_cert.sass.tables import unit_bits

_LOOK_BACK, _FAR, _SHORT_BLOCK = 32, 128, 8  # In instructions.


def doubt_about_wait(program: Program, earlier: int, later: int) -> str | None:
    """The condition under which a missing wait matters, if there is one."""
    steps = program.steps
    if program.forms["chains"][steps["form"][earlier]] and _is_cleared_on_condition(program, later):
        return "if the guard of the second instruction holds on a path that skips the wait"
    if later - earlier >= _FAR and _is_switched_by_parameter(program, earlier):
        return "in launches whose parameters switch the first instruction on"
    if _is_in_uniform_detour(program, earlier, later):
        return "in launches that take the warp-uniform branch to the first instruction"
    return None


def awaits_constant_between(program: Program, earlier: int, later: int) -> bool:
    """Whether a constant is loaded and awaited between the two, which takes longer than its stall says."""
    steps, load = program.steps, later - 1
    return bool(
        earlier < load
        and not steps["is_target"][earlier + 1 : later + 1].any()
        and program.forms["unit"][steps["form"][load]] == unit_bits(("constant",))
        and steps["guard"][load] == layout.ALWAYS
        and steps["waits"][later] >> steps["write_scoreboard"][load] & 1
    )


def _is_cleared_on_condition(program: Program, index: int) -> bool:
    """fp8 products are drained and zeroed every few rounds, and one counter decides both."""
    uses = program.uses_of(index)
    is_general = uses["low"] >> layout.FILE_SHIFT == layout.GENERAL_FILE
    return bool(program.steps["guard"][index] >= 0 and uses["writes"][is_general].all())


def _is_switched_by_parameter(program: Program, index: int) -> bool:
    """Whether its guard was set, in the same block, by comparing zero with a kernel parameter."""
    steps, predicate = program.steps, int(program.steps["guard"][index]) >> 1
    for at in range(index - 1, max(-1, index - _LOOK_BACK), -1):
        if predicate < 0 or steps["is_target"][at + 1] or not steps["falls_through"][at]:
            break
        uses = program.uses_of(at)
        if (uses["writes"] & (uses["low"] == predicate)).any():
            return bool(uses["writes"].all()) and encoding.compares_constant(program.words, at)
    return False


def _is_in_uniform_detour(program: Program, earlier: int, later: int) -> bool:
    """Whether `earlier` ends a short block behind `@P BRA.U`, which jumps straight to `later`."""
    steps, jump = program.steps, earlier + 1
    if jump == len(steps) or steps["flow"][jump] != layout.BRANCH or steps["falls_through"][jump]:
        return False
    if later not in program.edges[steps["first_edge"][jump] : steps["end_edge"][jump]]:
        return False
    for at in range(earlier - 1, max(-1, earlier - _SHORT_BLOCK), -1):
        if steps["is_target"][at + 1]:
            break
        if steps["flow"][at] != layout.NEXT:
            return bool(program.forms["uniform_branch"][steps["form"][at]] and steps["guard"][at] >= 0)
    return False
