"""An entry, decoded into steps: calls inlined, predicates applied, and each branch told where it rejoins."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

from basalt_cert.proofs.ptx.feasibility import decided_in_a_loop
from basalt_cert.proofs.ptx.hazards import Reach, Signals
from basalt_cert.proofs.ptx.isa.decoding import BUILDERS, Op, is_float
from basalt_cert.proofs.ptx.isa.transfers import BLOCK_SCOPES, trap
from basalt_cert.proofs.ptx.layout import Frame, Layout
from basalt_cert.proofs.ptx.ranges import decided
from basalt_cert.proofs.ptx.retries import is_wait, retrying_wait, shorten_swap_loop
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import Function, Module
from basalt_cert.proofs.ptx.thread import PAUSE, Registers, Step, Thread

_MAX_INSTRUCTIONS = 500_000


@dataclass(frozen=True)
class Program:
    ops: list[Op]
    steps: list[Step]  # one for each op, then one at which threads end
    layout: Layout
    refusals: dict[int, str]  # by position; one counts only if a thread gets there
    successors: list[list[int]]  # by position
    joins: dict[int, int]  # where the ways from each position meet again

    def goes_round(self, choice: tuple[int, int], barrier: int) -> bool:
        """Whether a thread that so chooses at a branch leaves out the barrier, and goes on to other work."""
        branch, way = choice
        if branch == barrier:  # It has a predicate.
            return not self.is_the_end(way)
        join = self.joins[branch]
        is_left_out = barrier in self._reachable(branch, join) - self._reachable(way, join)
        return is_left_out and not self.is_the_end(join)

    def is_the_end(self, at: int) -> bool:
        return not any(_is_work(self.ops[later]) for later in self._reachable(at))

    def _reachable(self, start: int, stop: int | None = None) -> set[int]:
        found, stack = set[int](), [start]
        while stack:
            if (at := stack.pop()) not in found and at not in (stop, len(self.ops)):
                found.add(at)
                stack += self.successors[at]
        return found

    @cached_property
    def signals(self) -> Signals:
        """Without a barrier, it takes a fence and a flag that some thread reads to order accesses."""
        read = {slot for op in self.ops for slot in op.reads}
        flags = [op for op in self.ops if _may_read_flag(op) and op.writes & read]
        fences = [op for op in self.ops if flags and _is_fence(op)]
        reach = max(
            (Reach.BLOCK if op.choice(BLOCK_SCOPES, "") else Reach.DEVICE for op in fences),
            default=Reach.NONE,
        )
        return Signals(
            reach, any("cas" in op.modifiers for op in flags), cache(partial(_loads_into, self.ops))
        )


def _is_work(op: Op) -> bool:
    return op.name in ("bar", "barrier") or (
        op.name in ("st", "atom", "red") and op.module.keeps_returns_apart
    )


def _loads_into(ops: list[Op], at: int) -> frozenset[int]:
    writers = defaultdict[int, list[Op]](list)
    for op in ops:
        for slot in op.writes:
            writers[slot].append(op)
    stack, found = [ops[at]], set[Op]()
    while stack:
        if (op := stack.pop()) not in found:
            found.add(op)
            stack += [writer for slot in op.reads if op.name != "ld" for writer in writers[slot]]
    return frozenset(op.position for op in found if op.name == "ld")


def _may_read_flag(op: Op) -> bool:
    return op.name == "atom" or (op.name == "ld" and bool(op.choice("volatile relaxed acquire cv cg", "")))


def _is_fence(op: Op) -> bool:
    if op.name in ("membar", "fence"):
        return not op.choice("proxy mbarrier_init", "")
    return op.name in ("ld", "st", "atom", "red") and bool(op.choice("acquire release acq_rel", ""))


def decode(module: Module, entry: Function, layout: Layout) -> Program:
    ops = list[Op]()
    inlined = _inline(module, Frame(entry), layout, ops)
    targets = {at: _target(op, inlined.get(at), at) for at, op in enumerate(ops) if _jumps(op, at in inlined)}
    successors = [
        [at + 1] if at not in targets else [targets[at], at + 1] if op.written.predicate else [targets[at]]
        for at, op in enumerate(ops)
    ]
    joins, refusals = _joins(successors), dict[int, str]()

    def built(at: int, build: Callable[[], Step]) -> Step:
        try:
            return build()
        except Refused as refusal:
            refusals[at] = str(refusal)
            return _refusing(refusals[at])

    steps = [
        _branch(op, targets[at], at, joins[at]) if at in targets else built(at, partial(_build, op))
        for at, op in enumerate(ops)
    ]
    for op in ops:
        if op.written.predicate:
            op.predicate(op.written.predicate)  # Gives it its slot, before any registers are copied.
    for at, op in enumerate(ops):
        if is_wait(op) and at not in refusals:
            steps[at] = built(at, partial(retrying_wait, ops, steps, targets, at))
    steps = [
        _predicated(op, step, at) if op.written.predicate and at not in targets else step
        for at, (op, step) in enumerate(zip(ops, steps, strict=True))
    ]
    for at, op in enumerate(ops):
        if op.name == "atom" and "cas" in op.modifiers and at not in refusals:
            shorten_swap_loop(ops, steps, targets, at)
    steps.append(lambda thread, registers: PAUSE)
    for join in {joins[at] for at in targets if ops[at].written.predicate}:
        steps[join] = _joining(steps[join], join)
    return Program(ops, steps, layout, refusals, successors, joins)


def _inline(module: Module, frame: Frame, layout: Layout, ops: list[Op]) -> dict[int, Frame]:
    """Append a function's instructions, each call followed by its callee. Returns the calls, by position."""
    calls = {}
    for written in frame.function.body:
        frame.positions.append(len(ops))
        ops.append(Op(written, frame, module, layout, len(ops)))
        if ops[-1].name == "call" and len(ops) < _MAX_INSTRUCTIONS and (callee := _callee(ops[-1])):
            calls[len(ops) - 1] = callee
            calls |= _inline(module, callee, layout, ops)
    frame.positions.append(len(ops))
    return calls


def _callee(op: Op) -> Frame | None:
    names = [operand for operand in op.written.operands if isinstance(operand, str)]
    function = op.module.functions.get(names[0]) if len(names) == 1 else None
    outer: Frame | None = op.frame
    while outer and outer.function is not function:
        outer = outer.caller
    if function is None or outer:  # Defined elsewhere, or recursive.
        return None
    formal = function.results + function.parameters
    actual = [str(item) for items in op.written.operands if isinstance(items, tuple) for item in items]
    if len(formal) != len(actual):
        raise op.malformed(f"{function.name} takes {len(formal)} results and arguments, not {len(actual)}")
    if any(variable.space != "param" for variable in formal) or op.written.predicate:
        return None
    arguments = {variable.name: name for variable, name in zip(formal, actual, strict=True)}
    return Frame(function, op.frame, op.written.scope, arguments)


def _jumps(op: Op, is_inlined_call: bool) -> bool:
    return is_inlined_call or op.name in ("bra", "ret", "exit")


def _target(op: Op, callee: Frame | None, at: int) -> int:
    if callee:
        return at + 1
    frame = op.frame
    if op.name == "bra":
        (label,) = op.operands(1)
        if (target := frame.label(op.written.scope, str(label))) is None:
            raise op.malformed(f"there is no label {label}")
        return target
    while op.name == "exit" and frame.caller:
        frame = frame.caller
    return frame.positions[-1]


def _joins(successors: list[list[int]]) -> dict[int, int]:
    """For each position, the first that every path from it to the end passes: its immediate post-dominator.

    The method is Cooper, Harvey and Kennedy's. Positions that never reach the end get the end.
    """
    end = len(successors)
    predecessors: list[list[int]] = [[] for _ in range(end + 1)]
    for at, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(at)
    order, rank = [end], {end: 0}
    for at in order:  # Breadth first, so that a post-dominator ranks before all that it dominates.
        for earlier in predecessors[at]:
            if earlier not in rank:
                rank[earlier] = len(order)
                order.append(earlier)
    joins, changed = {end: end}, True
    while changed:
        changed = False
        for at in order[1:]:
            ready = sorted((s for s in successors[at] if s in joins), key=rank.__getitem__)
            a, b = ready[0], ready[-1]
            while a != b:
                a, b = (joins[a], b) if rank[a] > rank[b] else (a, joins[b])
            changed |= joins.get(at) != a
            joins[at] = a
    return dict.fromkeys(range(end), end) | joins


def _build(op: Op) -> Step:
    if op.name == "call":
        name = next((operand for operand in op.written.operands if isinstance(operand, str)), "a function")
        if name == "__assertfail":
            return trap(op, "fails an assertion")
        if name == "vprintf":  # Printing changes nothing that we judge.
            return lambda thread, registers: None
        raise Refused(f"{name} is called indirectly or recursively, or is not defined in this file")
    builder = BUILDERS.get((op.name, bool(op.types) and is_float(op.types[-1])))
    if builder is None:
        raise Refused("this instruction is not modelled")
    return builder(op)


def _refusing(reason: str) -> Step:
    def step(thread: Thread, registers: Registers) -> None:
        raise Refused(reason)

    return step


def _branch(op: Op, target: int, at: int, join: int) -> Step:
    if not op.written.predicate:
        return lambda thread, registers: target
    read, choices = op.predicate(op.written.predicate), ((at, at + 1), (at, target))

    def step(thread: Thread, registers: Registers) -> int | None:
        taken = read(registers)
        if not isinstance(taken, int):
            is_in_a_loop = any(fork.other_side == at + 1 for fork in thread.forks)
            taken = (decided_in_a_loop if is_in_a_loop else decided)(taken, thread.guard)
        if isinstance(taken, int):
            thread.choices.add(choices[taken])
            return target if taken else None
        thread.fork(taken, at + 1, join)
        return target

    return step


def _predicated(op: Op, action: Step, at: int) -> Step:
    read, is_barrier = op.predicate(op.written.predicate), op.name in ("bar", "barrier")

    def step(thread: Thread, registers: Registers) -> int | None:
        holds = read(registers)
        if isinstance(holds, int):
            if is_barrier and not holds:
                thread.choices.add((at, at + 1))
            return action(thread, registers) if holds else None
        join = -at - 1  # Not a position, so that no other fork closes with this one.
        thread.fork(holds, at, join)
        if action(thread, registers) == PAUSE:
            raise Refused("its predicate depends on the data")
        thread.reach(join)  # The other side is empty.
        return thread.reach(join)

    return step


def _joining(action: Step, join: int) -> Step:
    def step(thread: Thread, registers: Registers) -> int | None:
        if thread.forks and (other_side := thread.reach(join)) is not None:
            return other_side
        return action(thread, registers)

    return step
