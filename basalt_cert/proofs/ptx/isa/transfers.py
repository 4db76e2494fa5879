"""Loads, stores and fences."""

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.decoding import CACHE_HINTS, Op, instruction, known, unconditional
from basalt_cert.proofs.ptx.ordering import ProxyFence
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused, Stuck
from basalt_cert.proofs.ptx.terms import arbitrary
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import part, resize

# With one block in a cluster, the cluster's shared memory and scope are the block's.
SPACES = "global shared shared::cta shared::cluster local const param param::entry param::func"
BLOCK_SCOPES, SCOPES = "cta cluster", "cta cluster gpu sys"
_LOAD_MODIFIERS = f"{SPACES} {CACHE_HINTS} {SCOPES} v2 v4 v8 weak volatile relaxed acquire nc ca cg cs lu cv"
_STORE_MODIFIERS = f"{SPACES} {CACHE_HINTS} {SCOPES} v2 v4 v8 weak volatile relaxed release wb cg cs wt"


def port_of(op: Op) -> Port:
    if op.width < 8:
        raise op.malformed("predicates cannot be kept in memory")
    route = Route.PLAIN
    if op.name in ("atom", "red") or op.choice("relaxed acquire release", ""):
        route = Route.ATOMIC_IN_BLOCK if op.choice(BLOCK_SCOPES, "") else Route.ATOMIC
    elif op.name == "ldu" or "nc" in op.modifiers:
        route = Route.NON_COHERENT
    space = op.choice(SPACES, "").partition("::")[0]
    return Port(space, op.width // 8, int(op.choice("v2 v4 v8", "v1")[1]), op.where, op.position, route)


@instruction("ld ldu")
def _load(op: Op) -> Step:
    op.allow(_LOAD_MODIFIERS)
    port, (to, at, *_) = port_of(op), op.operands(2, optional=1)
    targets = [op.target(item, op.type, or_wider=True) for item in op.vector(to, port.count)]
    address, widths, width, is_signed = op.address(at), op.layout.widths, op.width, op.type[0] == "s"

    def step(thread: Thread, registers: Registers) -> None:
        for slot, value in zip(targets, thread.memory.load(thread, port, address(registers)), strict=True):
            registers[slot] = (
                value if widths[slot] == width else resize(value, width, widths[slot], is_signed)
            )

    def single_step(thread: Thread, registers: Registers) -> None:
        (registers[targets[0]],) = thread.memory.load(thread, port, address(registers))

    return single_step if [widths[slot] for slot in targets] == [width] else step


@instruction("st")
def _store(op: Op) -> Step:
    op.allow(_STORE_MODIFIERS)
    port, (at, of, *_) = port_of(op), op.operands(2, optional=1)
    if "_" in op.vector(of):
        raise Refused("a store that skips an element is not modelled")
    sources = [op.source(item, op.type, or_wider=True) for item in op.vector(of, port.count)]
    address, width = op.address(at), op.width

    def step(thread: Thread, registers: Registers) -> None:
        values = [part(registers[slot], 0, width) for slot in sources]
        thread.memory.store(thread, port, address(registers), values)

    return step


def _nothing(thread: Thread, registers: Registers) -> None:
    return None


@instruction("membar fence")
def _fence(op: Op) -> Step:
    """An ordinary fence orders nothing that we rely on; it only casts doubt on races. See `program.py`."""
    if "proxy" not in op.modifiers:
        op.allow(f"{SCOPES} gl sc acq_rel acquire release mbarrier_init")
        return _nothing
    if "tensormap::generic" in op.modifiers:
        op.allow(f"proxy tensormap::generic acquire release {SCOPES}")
        return _acquire_map(op) if op.choice("acquire release") == "acquire" else _nothing
    op.allow("proxy async global shared::cta shared::cluster")
    op.choice("async")
    space = op.choice(SPACES, "").partition("::")[0]

    def step(thread: Thread, _: Registers) -> None:
        thread.block.proxy_fences.append(ProxyFence(space, thread.now, thread.seen))
        thread.tick()

    return unconditional(step)


def _acquire_map(op: Op) -> Step:
    address = op.address(op.operands(2)[0])

    def step(thread: Thread, registers: Registers) -> None:
        fence = ProxyFence("global", thread.now, thread.seen)
        thread.block.acquired_maps[known(address(registers), "address")].append(fence)
        thread.tick()

    return unconditional(step)


@instruction("prefetch prefetchu nanosleep")
def _hint(op: Op) -> Step:
    op.allow(f"global local const param tensormap L1 L2 {CACHE_HINTS}")
    return _nothing


@instruction("setmaxnreg")
def _trade_registers(op: Op) -> Step:
    op.allow("inc dec sync aligned")
    return _nothing


@instruction("griddepcontrol")
def _overlap_launches(op: Op) -> Step:
    op.allow("wait launch_dependents")

    def step(thread: Thread, _: Registers) -> None:
        thread.memory.assumptions.add("each launch starts after the one before it has ended")

    return step


@instruction("createpolicy")
def _make_cache_policy(op: Op) -> Step:
    target = op.target(op.operands(1, optional=3)[0], "b64")

    def step(_: Thread, registers: Registers) -> None:
        registers[target] = arbitrary("a cache policy", op.where, 64)

    return step


@instruction("trap")
def _trap(op: Op) -> Step:
    return trap(op, "aborts the kernel")


def trap(op: Op, what: str) -> Step:
    def step(thread: Thread, _: Registers) -> None:
        thread.memory.faults.add(
            Fault("trap", f"{thread.now} {what}", op.where, thread.coordinates, thread.guard)
        )
        if thread.guard == 1:
            raise Stuck

    return step
