"""From a contract to its checks and their cases."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, product
from typing import Any, TypeAlias

from basalt_cert.contract.case import Case
from basalt_cert.contract.fitting import (
    at_the_given_shape,
    budget_of,
    coarse,
    each_axis_at,
    with_suitable_parameters,
    within_budget,
    within_domain,
)
from basalt_cert.contract.model import LEVELS, Contract, Level, SizeList, Sweep, chooses
from basalt_cert.contract.probes import probe_for
from basalt_cert.errors import InputError
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import format_name
from basalt_cert.ops.axes import Sizes, size_range
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.covering import Row, cover
from basalt_cert.ops.domain import Domain
from basalt_cert.ops.model import Op
from basalt_cert.ops.shipped.real_sizes import ANY_OP

MAX_CASES = 5000  # in one check
ONE_PATH_STRIDE = 7  # Such kernels get one in so many of the cases that are there to reach other paths.
# The elements that a covering case usually has, and the most that a pair of sizes may ask for.
_COVER_ELEMENTS: dict[Level, tuple[int, int]] = {
    "quick": (1 << 14, 1 << 16),
    "standard": (1 << 15, 1 << 17),
    "thorough": (1 << 18, 1 << 22),
}
Lists: TypeAlias = dict[str, list[range]]  # of sizes, by axis


@dataclass(frozen=True)
class Choices:
    """All that the cases of a check depend on, besides its contract, op and dtype."""

    level: Level
    seed: int
    domain: Domain = field(default_factory=Domain)
    shapes: tuple[Sizes, ...] = ()  # that the user wants tried too
    only_shapes: bool = False  # and no others
    coarse: bool = False  # for a stack that compiles once for each shape
    one_path: bool = False  # for kernels that take the same path at every shape, as kcert's own do


def checks_of(contract: Contract, catalogue: Catalogue) -> list[tuple[Op, str]]:
    """Each op and dtype that the contract covers."""
    scope = contract.terms.scope
    ops = [catalogue[name] for name in scope.ops if name in catalogue]
    ops += [
        op
        for op in catalogue.values()
        if op.name not in scope.ops
        and chooses(scope.where, op)
        and _probes(op, contract.terms.protocol.probes)
    ]
    return [(op, dtype) for op in ops for dtype in contract.terms.precondition.dtypes if dtype in op.dtypes]


def cases_of(contract: Contract, op: Op, dtype: str, choices: Choices) -> list[Case]:
    if choices.only_shapes:
        return with_suitable_parameters(_asked_for(contract, op, dtype, choices), choices.domain)
    sweeps = (Sweep(level="quick", backward=True), *contract.terms.protocol.sweep)
    planned = (
        case
        for sweep in sweeps
        if LEVELS.index(sweep.level) <= LEVELS.index(choices.level) and _takes(sweep, op, dtype)
        for case in _sweep_cases(contract, sweep, op, dtype, choices)
    )
    cases = list(islice(planned, MAX_CASES + 1))
    if len(cases) > MAX_CASES:
        raise InputError(f"{op.name} in {dtype} has more cases than the limit of {MAX_CASES:,}")
    cases = _distinct(cases)
    if op.problem:
        cases = _distinct([at_the_given_shape(case) for case in cases])
    if choices.coarse:
        cases = coarse(cases)
    if choices.domain:
        cases = within_domain(cases, choices.domain, choices.level)
    return _distinct(
        with_suitable_parameters([*cases, *_asked_for(contract, op, dtype, choices)], choices.domain)
    )


def fresh_cases_of(contract: Contract, op: Op, dtype: str, choices: Choices) -> list[Case]:
    """Those alone that follow the seed."""
    sweeps = (sweep for sweep in contract.terms.protocol.sweep if sweep.fresh and _takes(sweep, op, dtype))
    cases = [case for sweep in sweeps for case in _sweep_cases(contract, sweep, op, dtype, choices)]
    return with_suitable_parameters(cases, choices.domain)


def _distinct(cases: list[Case]) -> list[Case]:
    first: dict[str, Case] = {}
    for case in cases:
        first.setdefault(case.id, case)
    return list(first.values())


def _takes(sweep: Sweep, op: Op, dtype: str) -> bool:
    named = op.name in sweep.ops or chooses(sweep.where, op)
    fits = named if sweep.ops or sweep.where else sweep.backward or not op.forward
    return fits and (not sweep.dtypes or dtype in map(format_name, sweep.dtypes))


def _probes(op: Op, names: tuple[str, ...]) -> list[tuple[str, str]]:
    found = ((name, probe_for(op, name)) for name in names)
    return [(name, option) for name, probe in found if probe for option in probe.options(op)]


def _sweep_cases(contract: Contract, sweep: Sweep, op: Op, dtype: str, choices: Choices) -> Iterator[Case]:
    terms, variants = contract.terms, list(op.variants(dtype))
    probes = _probes(op, sweep.probes or terms.protocol.probes)
    layouts = [each for each in sweep.layouts or terms.precondition.layouts if each != "huge" or op.batch]
    is_named = op.name in (*terms.scope.ops, *sweep.ops)

    for roles in op.roles:
        own = _by_axis(op, roles, sweep.sizes, is_named)
        lists = {**_by_axis(op, roles, terms.precondition.sizes, is_named), **own}
        if (sweep.cover or sweep.each_axis) and op.problem:
            return
        if sweep.each_axis:
            shapes = each_axis_at(op, sweep.each_axis) if roles is op.roles[0] else []
            rows: list[tuple[Any, ...]] = [
                (shape, variants[turn % len(variants)], probes[turn % len(probes)], layouts[0])
                for turn, shape in enumerate(shapes if probes else ())
            ]
        elif sweep.cover:
            rows = _crossed(op, own or real_sizes_of(op, roles), choices, variants, probes, layouts)
        else:
            rows = [
                (shape, variant, probe, layout)
                for turn, (probe, layout) in enumerate(product(probes, layouts))
                for shape, variant in _walk(
                    sweep,
                    lists,
                    own or lists,
                    # An op of a later edition may have many variants, so each probe starts at another one.
                    variants
                    if op.since == 1
                    else [*variants[turn % len(variants) :], *variants][: len(variants)],
                    f"{contract.id}/{op.name}/{dtype}/{'/'.join(probe)}/{layout}/{choices.seed}",
                    choices.seed,
                )
            ]
        if choices.one_path and (op.since, sweep.since) != (1, 1) and sweep.level == "standard":
            rows = rows[len(op.name + dtype) % ONE_PATH_STRIDE :: ONE_PATH_STRIDE]
        for shape, variant, (probe, option), layout in rows:
            sizes: Sizes = op.fit({**op.friendly, **shape})
            if (op.since, sweep.since) != (1, 1) and not (is_named or sweep.cover or sweep.each_axis):
                sizes = within_budget(op, sizes, budget_of(op, sweep.level))
            require_within_limit(contract, op, sizes)
            seed = choices.seed if sweep.fresh else None
            yield Case(contract.id, op, dtype, sizes, variant, layout, probe, option, seed, sweep.since)


def _walk(
    sweep: Sweep, lists: Lists, own: Lists, variants: list[str], label: str, seed: int
) -> Iterator[tuple[Sizes, str]]:
    """The lists of sizes are walked in step, and the longest that the sweep names sets the count."""
    if sweep.fresh:
        draws = Draws(label)
        for step in range(sweep.fresh):
            drawn = {axis: _nth(ranges, int(draws.words((1,))[0])) for axis, ranges in lists.items()}
            yield drawn, variants[(seed + step) % len(variants)]
        return
    count = max([min(len(variants), 3), *(sum(map(len, ranges)) for ranges in own.values())])
    for step in range(min(count, MAX_CASES + 1)):
        yield {axis: _nth(ranges, step) for axis, ranges in lists.items()}, variants[step % len(variants)]


def real_sizes_of(op: Op, roles: Mapping[str, str]) -> Lists:
    """An axis that takes only some sizes is tried at each."""
    listed = {axis: limit.only for axis, limit in op.allowed.items() if limit.only}
    return _by_axis(op, roles, {**(op.real_sizes or ANY_OP), **listed}, True)


def _crossed(op: Op, lists: Lists, choices: Choices, *others: list[Any]) -> list[tuple[Any, ...]]:
    """Every size of an axis meets every size of each other axis, and every variant, probe and layout."""
    if not (lists and all(others)):
        return []
    sizes = tuple(
        (axis, tuple(sorted(size for each in ranges for size in each[:64]))) for axis, ranges in lists.items()
    )
    return [
        (
            {axis: values[place] for (axis, values), place in zip(sizes, row, strict=False)},
            *(values[place] for values, place in zip(others, row[len(sizes) :], strict=True)),
        )
        for row in _covering_rows(op, sizes, tuple(map(len, others)), choices.level)
    ]


@cache
def _covering_rows(
    op: Op, sizes: tuple[tuple[str, tuple[int, ...]], ...], others: tuple[int, ...], level: Level
) -> list[Row]:
    @cache
    def elements(row: Row) -> int:
        return op.elements(op.fit({**op.friendly, **{a: v[i] for (a, v), i in zip(sizes, row, strict=True)}}))

    counts = [*(len(values) for _, values in sizes), *others]
    return cover(counts, lambda row: elements(row[: len(sizes)]), *_COVER_ELEMENTS[level])


def _asked_for(contract: Contract, op: Op, dtype: str, choices: Choices) -> list[Case]:
    terms, variants = contract.terms, list(op.variants(dtype))
    cases = [
        Case(
            contract.id, op, dtype, op.fit({**op.friendly, **shape}), variant, "dense", probe, option, since=2
        )
        for shape in choices.shapes
        for turn, (probe, option) in enumerate(_probes(op, terms.protocol.probes))
        for variant in (variants if turn == 0 else [variants[turn % len(variants)]])
    ]
    return within_domain(cases, choices.domain, "thorough") if choices.domain and cases else cases


def require_within_limit(contract: Contract, op: Op, sizes: Sizes) -> None:
    if op.elements(sizes) > contract.max_elements:
        raise InputError(
            f"{op.name} at {sizes} is larger than the limit of {contract.max_elements:,} elements"
        )


def _by_axis(op: Op, roles: Mapping[str, str], sizes: Mapping[str, SizeList], is_named: bool) -> Lists:
    """The sizes that apply to `op`. Where the contract names the op, its own axes win over the roles."""
    found = {roles[role]: values for role, values in sizes.items() if role in roles}
    for key, values in sizes.items():
        owner, _, axis = key.rpartition(".")
        if axis in op.friendly and (owner == op.family if owner else is_named):
            found[axis] = values
    return {axis: [size_range(value) for value in values] for axis, values in found.items()}


def _nth(ranges: list[range], step: int) -> int:
    step %= sum(map(len, ranges))
    for sizes in ranges:
        if step < len(sizes):
            break
        step -= len(sizes)
    return sizes[step]
