"""From a contract to its checks and their cases."""

import re
from collections.abc import Iterator
from itertools import islice, product

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import LEVELS, Contract, Level, SizeList, Sweep
from basalt_cert.errors import InputError
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import format_name
from basalt_cert.numerics.ops import OPS, Op, Sizes
from basalt_cert.numerics.probes import PROBES

MAX_CASES = 5000  # in one check


def checks_of(contract: Contract) -> list[tuple[str, str]]:
    """Each op and dtype that the contract covers."""
    terms = contract.terms
    pairs = product(terms.scope.ops, terms.precondition.dtypes)
    return [(op, dtype) for op, dtype in pairs if dtype in OPS[op].dtypes]


def cases_of(contract: Contract, op: str, dtype: str, level: Level, seed: int) -> list[Case]:
    sweeps = (Sweep(level="quick", backward=True), *contract.terms.protocol.sweep)
    planned = (
        case
        for sweep in sweeps
        if LEVELS.index(sweep.level) <= LEVELS.index(level)
        and (op in sweep.ops if sweep.ops else sweep.backward or not OPS[op].backward_of)
        and (not sweep.dtypes or dtype in map(format_name, sweep.dtypes))
        for case in _sweep_cases(contract, sweep, OPS[op], dtype, seed)
    )
    cases = list(islice(planned, MAX_CASES + 1))
    if len(cases) > MAX_CASES:
        raise InputError(f"{op} in {dtype} has more cases than the limit of {MAX_CASES:,}")
    return list({case.id: case for case in cases}.values())


def _sweep_cases(contract: Contract, sweep: Sweep, op: Op, dtype: str, seed: int) -> Iterator[Case]:
    terms = contract.terms
    lists = {**_by_axis(op, terms.precondition.sizes), **_by_axis(op, sweep.sizes)}
    variants = op.variants(dtype)
    names = [name for name in sweep.probes or terms.protocol.probes if op.name in PROBES[name]]
    probes = [(name, option) for name in names for option in PROBES[name][op.name].options]
    for (probe, option), layout in product(probes, sweep.layouts or terms.precondition.layouts):
        if sweep.fresh:
            draws = Draws(f"{contract.id}/{op.name}/{dtype}/{probe}/{option}/{layout}/{seed}")
            shapes = [_drawn(lists, draws) for _ in range(sweep.fresh)]
            first_variant = seed
        else:
            # The lists of sizes are walked in step, and the longest that the sweep names sets the count.
            own = _by_axis(op, sweep.sizes) or lists
            count = max([len(variants), *(sum(map(len, ranges)) for ranges in own.values())])
            shapes = [_nth_of_each(lists, step) for step in range(min(count, MAX_CASES + 1))]
            first_variant = 0
        for step, shape in enumerate(shapes):
            sizes = op.fit({**op.friendly, **shape})
            require_within_limit(contract, op, sizes)
            variant = variants[(first_variant + step) % len(variants)]
            case_seed = seed if sweep.fresh else None
            yield Case(contract.id, op, dtype, sizes, variant, layout, probe, option, case_seed)


def require_within_limit(contract: Contract, op: Op, sizes: Sizes) -> None:
    if op.elements(sizes) > contract.max_elements:
        raise InputError(
            f"{op.name} at {sizes} is larger than the limit of {contract.max_elements:,} elements"
        )


def _by_axis(op: Op, sizes: dict[str, SizeList]) -> dict[str, list[range]]:
    """The sizes that apply to `op`, under its own axis names, which win over K, rows and width."""
    named = {op.roles[role]: values for role, values in sizes.items() if role in op.roles}
    named |= {axis: values for axis, values in sizes.items() if axis in op.friendly}
    return {axis: [size_range(value) for value in values] for axis, values in named.items()}


def size_range(value: int | str) -> range:
    match = re.fullmatch(r"\s*(\d{1,12})\s*(?:\.\.\s*(\d{1,12})\s*)?", str(value))
    sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not sizes or sizes[0] < 1:
        raise InputError(f'{value!r} is not a size of 1 or more, nor a range such as "129..256"')
    return sizes


def _nth(ranges: list[range], step: int) -> int:
    step %= sum(map(len, ranges))
    for sizes in ranges:
        if step < len(sizes):
            break
        step -= len(sizes)
    return sizes[step]


def _nth_of_each(lists: dict[str, list[range]], step: int) -> dict[str, int]:
    return {axis: _nth(ranges, step) for axis, ranges in lists.items()}


def _drawn(lists: dict[str, list[range]], draws: Draws) -> dict[str, int]:
    return {axis: _nth(ranges, int(draws.words((1,))[0])) for axis, ranges in lists.items()}
