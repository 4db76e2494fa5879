"""Loops that try again until another thread lets them through: round `atom.cas`, or an mbarrier's wait.

How often they go round depends on timing. If a failed round changes nothing but registers, it is enough to
run the last round, with any values at all in those registers. That there is a last round has to be shown.
"""

from collections.abc import Iterable, Mapping

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.atomics import commuting
from basalt_cert.proofs.ptx.isa.decoding import Op
from basalt_cert.proofs.ptx.isa.transfers import port_of
from basalt_cert.proofs.ptx.races import Route
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import ARBITRARY, COMMUTATIVE, FLOATS, Term, Value, arbitrary, both, negate
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import as_bits, as_float, plain, real

_ONLY_REGISTERS = {
    *("mov", "cvt", "cvta", "add", "sub", "mul", "mad", "fma", "div", "rem", "min", "max", "neg", "abs"),
    *("and", "or", "xor", "not", "shl", "shr", "shf", "bfe", "bfi", "prmt", "lop3", "setp", "set", "selp"),
    *("copysign", "rcp", "sqrt", "ex2", "lg2", "nanosleep"),
}
_MAX_LENGTH = 256
_MAX_TRIES = 4


def _forgetting(step: Step, op: Op, slots: Iterable[int]) -> Step:
    widths = {slot: op.layout.widths[slot] for slot in slots}

    def forget(thread: Thread, registers: Registers) -> int | None:
        for slot, width in widths.items():
            registers[slot] = arbitrary(
                f"a loop round {op.written.opcode}, and so on timing", op.where, width
            )
        return step(thread, registers)

    return forget


def shorten_swap_loop(ops: list[Op], steps: list[Step], targets: Mapping[int, int], at: int) -> None:
    """For the `atom.cas` at `at`. If it is in no such loop, nothing changes."""
    backward = (j for j in range(at, min(at + _MAX_LENGTH, len(ops))) if targets.get(j, len(ops)) <= at)
    if (last := next(backward, None)) is None:
        return
    body, swap = range(targets[last], last + 1), ops[at]
    exits = [j for j in body[:-1] if j in targets]
    if (
        any(ops[j].name not in (*_ONLY_REGISTERS, "ld", "bra") for j in body if j != at)
        or any(targets[j] in body or not ops[j].written.predicate for j in exits)
        or any(target in body[1:] for target in targets.values())
        or swap.written.predicate
    ):
        return
    # The way round is closed by the branch back, or if that is unconditional, by the exit just before it.
    if ops[last].written.predicate:
        closer, way_out = last, last + 1
    elif exits and exits[-1] > at:
        closer, way_out = exits[-1], targets[exits.pop()]
    else:
        return
    written, carried = set[int](), set[int]()
    for j in body:
        carried |= ops[j].reads - written
        written |= ops[j].writes
    always_ends = _ends_when_left_alone(ops, steps, targets, body, at)
    for j in _guesses(ops, body, carried & written, swap):
        steps[j] = _guess(ops[j])
    if always_ends and not exits and not any(op.written.predicate for op in ops[at:closer]):
        steps[at] = _last_swap(swap, steps[at], steps[at + 1 : closer], ops[closer], leaves_if=closer != last)

    def leave(thread: Thread, _: Registers) -> int:
        if always_ends:
            thread.memory.assumptions.add("threads do not spoil each other's compare-and-swap for ever")
        else:
            message = f"{thread.now} may never leave this loop round {swap.written.opcode}"
            doubt = "It does not try again with the value that it found, and locks are not modelled."
            thread.memory.faults.add(
                Fault("deadlock", message, swap.where, thread.coordinates, thread.guard, doubt=doubt)
            )
        return way_out

    steps[closer] = leave
    steps[body[0]] = _forgetting(steps[body[0]], swap, written)


def _ends_when_left_alone(
    ops: list[Op], steps: list[Step], targets: Mapping[int, int], body: range, at: int
) -> bool:
    """Whether the loop is sure to end, from any state, once no other thread writes. That of a lock is not."""
    swap, layout = ops[at], ops[at].layout
    address = swap.address(swap.written.operands[1])
    expected, new = (swap.source(operand, swap.type) for operand in swap.written.operands[2:4])

    def forget(registers: Registers, slots: Iterable[int]) -> Registers:
        for slot in slots:
            registers[slot] = arbitrary("any value", "", layout.widths[slot])
        return registers

    def ends(pc: int, registers: Registers, place: Value, held: Value, tries: int) -> bool:
        """`held` is what the memory at `place` holds."""
        for j in (*range(pc, body.stop), *range(body.start, at)) if pc > at else range(pc, at):
            op = ops[j]
            runs = _surely(op.predicate(op.written.predicate)(registers)) if op.written.predicate else 1
            if j in targets:
                if runs == int(targets[j] not in body):
                    return True
            elif (
                runs == 1
                and _reads_afresh(op, swap)
                and op.address(op.written.operands[1])(registers) == place
            ):
                registers[min(op.writes)] = held
            elif op.name != "ld" and not op.written.predicate:
                steps[j](None, registers)  # type: ignore[arg-type]  # These never look at the thread.
            elif runs != 0:
                forget(registers, op.writes)
        if not tries:
            return False
        if address(registers) != place:
            place, held = address(registers), arbitrary("any value", "", swap.width)
        guess, wanted = registers[expected], registers[new]
        failed = [held if slot in swap.writes else value for slot, value in enumerate(registers)]
        succeeded = [held if value is guess else value for value in failed]
        is_right = as_bits(guess, swap.width) is as_bits(held, swap.width)
        return (is_right or ends(at + 1, failed, place, held, tries - 1)) and ends(
            at + 1, succeeded, place, wanted, tries - 1
        )

    variables = [slot for key, slot in layout.slots.items() if isinstance(key, str)]
    registers = forget(layout.registers.copy(), {*variables, *(slot for j in body for slot in ops[j].reads)})
    try:
        return ends(body.start, registers, 0, 0, _MAX_TRIES)
    except Refused:
        return False


def _reads_afresh(op: Op, swap: Op) -> bool:
    if op.name != "ld" or [op.layout.widths[slot] for slot in op.writes] != [swap.width]:
        return False
    return op.width == swap.width and port_of(op).route is not Route.NON_COHERENT


def _surely(condition: Value) -> Value:
    """With each comparison of a float with itself decided. Inputs are finite."""
    if isinstance(condition, int):
        return condition
    if condition.op == "not":
        return negate(_surely(condition.args[0]))
    if condition.op == "both":
        return both(*map(_surely, condition.args))
    is_with_itself = condition.op in ("eq", "le", "lt") and condition.args[0] is condition.args[1]
    return int(condition.op != "lt") if is_with_itself else condition


def _guesses(ops: list[Op], body: range, carried: set[int], swap: Op) -> Iterable[int]:
    """The plain loads that only give the loop a value to try. They race with other threads, to no harm."""
    loads = [
        j for j in body if ops[j].name == "ld" and ops[j].written.operands[1:2] == swap.written.operands[1:2]
    ]
    for j in range(body[0] - 1, max(body[0] - _MAX_LENGTH, -1), -1):
        if ops[j].writes & carried:
            loads += [j] if ops[j].name == "ld" and "param" not in ops[j].modifiers else []
            carried = carried - ops[j].writes | (ops[j].reads if ops[j].name in ("mov", "cvt") else set())
    return [j for j in loads if len(ops[j].writes) == 1 and not ops[j].written.predicate]


def _guess(load: Op) -> Step:
    port, address = port_of(load), load.address(load.written.operands[1])
    forget = _forgetting(lambda thread, registers: None, load, load.writes)

    def step(thread: Thread, registers: Registers) -> None:
        thread.memory.check(thread, port, address(registers))
        forget(thread, registers)

    return step


def _last_swap(op: Op, general: Step, rest: list[Step], closer: Op, leaves_if: bool) -> Step:
    """If the loop ends just when the swap succeeds, and adds to the old value, say, it is one atomic add."""
    to, at, *given = op.written.operands
    target, address, port = op.target(to, op.type), op.address(at), port_of(op)
    expected_slot, new_slot = (op.source(operand, op.type) for operand in given[:2])
    is_taken = closer.predicate(closer.written.predicate)

    def ends_on_success(thread: Thread, registers: Registers, expected: Term) -> bool:
        trial = registers.copy()
        found = trial[target] = arbitrary("what the swap found", op.where, op.width)
        for step in rest:
            step(thread, trial)
        ends = is_taken(trial) if leaves_if else negate(is_taken(trial))
        if not isinstance(ends, Term) or ends.op not in ("ieq", "eq"):
            return False
        return {as_bits(arg, op.width) for arg in ends.args} == {found, as_bits(expected, op.width)}

    def step(thread: Thread, registers: Registers) -> int | None:
        expected, new = registers[expected_slot], registers[new_slot]
        if isinstance(expected, int) or not expected.flags & ARBITRARY or isinstance(new, int):
            return general(thread, registers)
        if not (update := _as_update(expected, new, op.width)) or not ends_on_success(
            thread, registers, expected
        ):
            return general(thread, registers)
        name, kind, operand = update
        label, combine = commuting(name, kind)
        thread.memory.update(thread, port, address(registers), label, combine, operand)
        registers[target] = expected
        return None

    return step


def _as_update(old: Term, new: Term, width: int) -> tuple[str, str, Value] | None:
    """The operation, kind and operand that make `new` of `old`, if threads can apply them in any order."""
    if new.op == "select" and new.args[0].op in ("lt", "le"):
        new = as_float(new, f"f{width}")
    old = as_float(old, new.kind) if new.kind in FLOATS else as_bits(old, width)
    name, args = new.op, list[Value](new.args)
    if name == "select" and new.kind in FLOATS and (test := new.args[0]).op in ("lt", "le"):
        name, args = {test.args: "min", test.args[::-1]: "max"}.get(new.args[1:], name), args[1:]
    elif name == "fma":
        name, args = "add", [real("mul", new.kind, *args[:2]), args[2]]
    if name not in COMMUTATIVE or old not in args or new.data is not None:
        return None
    operand = args[args[0] is old]
    if isinstance(operand, Term) and operand.flags & ARBITRARY:
        return None
    return name, new.kind, plain(operand) if isinstance(operand, Term) else operand


def retrying_wait(ops: list[Op], steps: list[Step], targets: Mapping[int, int], at: int) -> Step:
    """The step for the wait at `at`, which never fails. Refused unless failure would only lead to a retry."""
    wait, unset = ops[at], ops[at].layout.registers
    failed = [0 if slot in wait.writes else value for slot, value in enumerate(unset)]
    stack, visited, on_failure = [(at + 1, failed)], set[tuple[int, ...]](), set[int]()
    while stack:
        pc, registers = stack.pop()
        state = (
            pc,
            *(
                hash((s, registers[s]))
                for j in on_failure
                for s in ops[j].writes
                if type(registers[s]) is int
            ),
        )
        if state in visited:
            continue
        visited.add(state)
        op = ops[pc] if pc < len(ops) else None
        if op and _is_same_wait(op, wait):
            continue
        if not op or op.name not in (*_ONLY_REGISTERS, "bra") or len(visited) > 4 * _MAX_LENGTH:
            raise Refused("the kernel goes on with other work if the wait fails, and that is not modelled")
        on_failure.add(pc)
        runs = op.predicate(op.written.predicate)(registers) if op.written.predicate else 1
        if op.name == "bra":
            stack += [(to, registers) for to, skip in ((targets[pc], 0), (pc + 1, 1)) if runs != skip]
        else:
            stack.append((pc + 1, _after(op, steps[pc], registers, runs, unset)))
    return _forgetting(steps[at], wait, _changed_by_retries(ops, on_failure, targets, at))


def is_wait(op: Op) -> bool:
    return op.name == "mbarrier" and bool(op.choice("test_wait try_wait", ""))


def _is_same_wait(op: Op, wait: Op) -> bool:
    return is_wait(op) and op.written.operands[1:3] == wait.written.operands[1:3]


def _after(op: Op, step: Step, registers: Registers, runs: Value, unset: Registers) -> Registers:
    """The registers after a step, as far as they follow from the failed wait and from literals."""
    after = registers.copy()
    if runs == 1 and op.name in ("selp", "setp", "not") and all(type(registers[s]) is int for s in op.reads):
        step(None, after)  # type: ignore[arg-type]  # These never look at the thread.
    elif runs != 0:
        for slot in op.writes:
            after[slot] = unset[slot]
    return after


def _changed_by_retries(ops: list[Op], on_failure: set[int], targets: Mapping[int, int], at: int) -> set[int]:
    """All that a retry writes, but for what the run-up to the wait computes anew from steady values."""
    lead_in = at
    while lead_in - 1 in on_failure and lead_in - 1 not in targets and lead_in not in targets.values():
        lead_in -= 1
    elsewhere = {slot for j in on_failure if not lead_in <= j < at for slot in ops[j].writes}
    changed = {slot for j in on_failure for slot in ops[j].writes}
    for op in ops[lead_in:at]:
        if changed.isdisjoint(op.reads):
            changed -= op.writes - elsewhere
    return changed - ops[at].reads
