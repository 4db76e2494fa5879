"""From a contract to its checks and their cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from itertools import islice, product
from typing import Any, TypeAlias

from basalt_cert.contract.case import Case
from basalt_cert.contract.fitting import (
    affordable,
    at_the_given_shape,
    coarse,
    each_axis_at,
    far_along_an_axis,
    for_heavy_reference,
    for_one_path,
    with_suitable_parameters,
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
from basalt_cert.ops.domain import Domain, Layout
from basalt_cert.ops.examples.definition import CALL
from basalt_cert.ops.model import Op
from basalt_cert.ops.shipped.real_sizes import ANY_OP
from basalt_cert.ops.signature import Kind

MAX_CASES = 5000  # in one check
# The elements that a covering case usually has, and the most that a pair of sizes may ask for.
_COVER_ELEMENTS: dict[Level, tuple[int, int]] = {
    "quick": (1 << 14, 1 << 16),
    "standard": (1 << 15, 1 << 17),
    "thorough": (1 << 18, 1 << 22),
}
_EXAMPLE_CALLS: dict[Level, int] = {"quick": 8, "standard": 24, "thorough": 200}  # of a function for `args`
Lists: TypeAlias = dict[str, list[range]]  # of sizes, by axis
_Row: TypeAlias = tuple[Sizes, str, tuple[str, str], Layout]  # with a variant, and a probe with its option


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
    planned = (
        case
        for sweep in (Sweep(level="quick", backward=True), *contract.terms.protocol.sweep)
        if _is_chosen(sweep, op, dtype, choices) and not sweep.empty_axis
        for case in _sweep_cases(contract, sweep, op, dtype, choices)
    )
    cases = list(islice(planned, MAX_CASES + 1))
    if len(cases) > MAX_CASES:
        raise InputError(f"{op.name} in {dtype} has more cases than the limit of {MAX_CASES:,}")
    cases = _distinct(cases)
    if choices.one_path:
        cases = for_one_path(cases, choices.seed)
    if op.problem:
        cases = _distinct([at_the_given_shape(case) for case in cases])
    if op.example:
        cases = _distinct([replace(case, layout="dense") for case in cases])
    if op.is_heavy:
        cases = for_heavy_reference(cases)
    if choices.coarse:
        cases = coarse(cases)
    if choices.domain:
        cases = within_domain(cases, choices.domain, choices.level)
    cases = [*_as_given(contract, op, dtype, choices), *cases, *_asked_for(contract, op, dtype, choices)]
    return _distinct(
        with_suitable_parameters([*cases, *_empty(contract, op, dtype, choices)], choices.domain)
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


def _is_chosen(sweep: Sweep, op: Op, dtype: str, choices: Choices) -> bool:
    return LEVELS.index(sweep.level) <= LEVELS.index(choices.level) and _takes(sweep, op, dtype)


def _takes(sweep: Sweep, op: Op, dtype: str) -> bool:
    named = op.name in sweep.ops or chooses(sweep.where, op)
    fits = named if sweep.ops or sweep.where else sweep.backward or not op.forward
    return fits and (not sweep.dtypes or dtype in map(format_name, sweep.dtypes))


def _probes(op: Op, names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each probe with each of its options, or with those that a pattern after a colon picks."""
    found = []
    for name, _, pattern in (each.partition(":") for each in names):
        if probe := probe_for(op, name):
            found += [(name, option) for option in probe.options(op) if fnmatchcase(option, pattern or "*")]
    return found


def _sweep_cases(contract: Contract, sweep: Sweep, op: Op, dtype: str, choices: Choices) -> Iterator[Case]:
    has_budget = bool(sweep.cover or sweep.each_axis or sweep.far_axis)
    if op.problem and has_budget:
        return
    is_named = op.name in (*contract.terms.scope.ops, *sweep.ops)
    if (sweep.far_axis and choices.coarse) or (choices.one_path and (sweep.far_axis or sweep.cover)):
        return
    seed = choices.seed if sweep.fresh or sweep.far_axis else None
    for roles in op.roles[:1] if sweep.each_axis or sweep.far_axis else op.roles:
        for shape, variant, (probe, option), layout in _rows(contract, sweep, op, roles, dtype, choices):
            sizes, elements = _sized(op, tuple(shape.items()), sweep.level, is_named, has_budget)
            if elements > contract.max_elements:
                if not is_named:
                    continue
                require_within_limit(contract, op, sizes)
            yield Case(contract.id, op, dtype, sizes, variant, layout, probe, option, seed)


@lru_cache(4096)  # An op's dtypes, probes and contracts share their shapes.
def _sized(
    op: Op, shape: tuple[tuple[str, int], ...], level: Level, is_named: bool, has_budget: bool
) -> tuple[Sizes, int]:
    """With its elements. Sizes that were not written for this op may make a vast case of it."""
    sizes: Sizes = op.fit({**op.friendly, **dict(shape)})
    if not is_named:
        sizes = affordable(op, sizes, set(dict(shape)), level, has_budget)
    return sizes, op.elements(sizes)


def _rows(
    contract: Contract, sweep: Sweep, op: Op, roles: Mapping[str, str], dtype: str, choices: Choices
) -> Sequence[_Row]:
    terms, variants = contract.terms, list(op.variants(dtype))
    probes = _probes(op, sweep.probes or terms.protocol.probes)
    layouts = [each for each in sweep.layouts or terms.precondition.layouts if _fits(each, op)]
    if not (probes and layouts):
        return []
    if sweep.each_axis:
        return [
            (shape, variants[turn % len(variants)], probes[turn % len(probes)], layouts[0])
            for turn, shape in enumerate(each_axis_at(op, sweep.each_axis))
        ]
    is_named = op.name in (*terms.scope.ops, *sweep.ops)
    own = _by_axis(op, roles, sweep.sizes, is_named)
    if sweep.far_axis:
        shapes = far_along_an_axis(op, roles, Draws(f"{op.name}/{choices.seed}"))
        return [(shape, variants[0], probes[0], layouts[0]) for shape in shapes]
    if sweep.cover:
        return _crossed(op, own or real_sizes_of(op, roles), choices, variants, probes, layouts)
    lists, rows = {**_by_axis(op, roles, terms.precondition.sizes, is_named), **own}, list[_Row]()
    for turn, (probe, layout) in enumerate(product(probes, layouts)):
        # An op may have more variants than the sweep has sizes, so each probe starts at another one.
        first = turn % len(variants)
        label = f"{contract.id}/{op.name}/{dtype}/{'/'.join(probe)}/{layout}/{choices.seed}"
        walk = _walk(sweep, lists, own or lists, variants[first:] + variants[:first], label, choices.seed)
        rows += [(shape, variant, probe, layout) for shape, variant in walk]
    return rows


def _fits(layout: Layout, op: Op) -> bool:
    if layout == "broadcast":  # Nobody can write to such a tensor, or index by one that repeats.
        return op.operands[0].kind == Kind.REAL and 0 not in op.writes
    if layout in ("first_transposed", "second_transposed"):
        return len(op.operands) > 1 and all(len(operand.dims) > 1 for operand in op.operands[:2])
    return layout != "huge" or bool(op.batch)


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


def _crossed(op: Op, lists: Lists, choices: Choices, *others: list[Any]) -> list[Any]:
    """Every size of an axis meets every size of each other axis, and every variant, probe and layout."""
    if not lists:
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
        Case(contract.id, op, dtype, op.fit({**op.friendly, **shape}), variant, "dense", probe, option)
        for shape in choices.shapes
        for turn, (probe, option) in enumerate(_probes(op, terms.protocol.probes))
        for variant in (variants if turn == 0 else [variants[turn % len(variants)]])
    ]
    return within_domain(cases, choices.domain, "thorough") if choices.domain and cases else cases


def _empty(contract: Contract, op: Op, dtype: str, choices: Choices) -> list[Case]:
    """As for an expert that gets no token. A kernel that has a domain, or a problem's shapes, meets none."""
    axis = op.forward.batch if op.forward else op.summed
    sweeps = (sweep for sweep in contract.terms.protocol.sweep if sweep.empty_axis)
    if not any(_is_chosen(sweep, op, dtype, choices) for sweep in sweeps):
        return []
    if not axis or axis in op.allowed or choices.domain or choices.one_path or op.problem or op.example:
        return []
    if op.forward and all(axis in op.operand(name).axes for name in op.differentiated):
        return []  # Every gradient would be empty too.
    sizes = op.fit({**op.friendly, axis: 0})
    return [Case(contract.id, op, dtype, sizes, next(iter(op.variants(dtype))), "dense", "normal")]


def _as_given(contract: Contract, op: Op, dtype: str, choices: Choices) -> list[Case]:
    """An op that came with inputs gets those, and new values of their sizes, however large they are."""
    if not (contract.terms.protocol.as_given and "given" in op.probes):
        return []
    sizes, variant = op.given_sizes or op.friendly, next(iter(op.variants(dtype)))
    given = Case(contract.id, op, dtype, sizes, variant, "dense", "given")
    fresh = replace(given, probe="normal", seed=choices.seed)
    if not (op.example and op.example.varies):
        return [given, fresh]
    numbers = range(1 + choices.seed, 1 + choices.seed + _EXAMPLE_CALLS[choices.level])
    return [given, fresh, *(replace(fresh, probe="given", variant=f"{CALL}={number}") for number in numbers)]


def require_within_limit(contract: Contract, op: Op, sizes: Sizes) -> None:
    if op.elements(sizes) > contract.max_elements and sizes != op.given_sizes:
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
