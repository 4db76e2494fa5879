"""Moves planned cases inside a kernel's domain, inside a budget, or onto a few common shapes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, product

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import MAX_ELEMENTS, Level
from basalt_cert.errors import InputError
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import DTYPES
from basalt_cert.ops.axes import Allowed, Sizes
from basalt_cert.ops.domain import Domain
from basalt_cert.ops.model import ROLES, Op, Trait, variant_label

# The most elements that one array of a planned case may have.
BUDGET, THOROUGH_BUDGET = 1 << 18, 1 << 22
STRETCH_BUDGETS = 1 << 16, 1 << 21  # of a case with one long axis: what to aim for, and the most
COMMON_SHAPES = (
    (3, 2, 2),
    (33, 5, 3),
    (100, 34, 17),
    (1100, 4, 3),
    (4100, 3, 2),
    (131072, 1, 1),
    (5, 4100, 3),
)
# Of a check's fixed shapes. It is odd, so that those kept from a run of tails differ in every modulus.
KEPT_ONE_IN = 17
ONE_PATH_STRIDE, _ONE_PATH_ELEMENTS = 17, 1 << 13
_SIDE_BUDGET = 1 << 13  # Past this, the axes that a sweep does not set give way.
_HEAVY_CASES = 3
_TRIES = 8  # other sizes, for a case that would repeat an earlier one


def budget_of(op: Op, level: Level) -> int:
    """The oracle of a product needs few arrays, and can work on a sample of rows."""
    if level != "thorough":
        return BUDGET * (8 if op.has(Trait.ACCUMULATES) and op.has(Trait.MULTIPLIES) else 1)
    return MAX_ELEMENTS if op.has(Trait.MULTIPLIES) else THOROUGH_BUDGET


def within_budget(op: Op, sizes: Sizes, budget: int, limits: Mapping[str, Allowed] | None = None) -> Sizes:
    """Halves the axes until the case is small enough. The longest goes last, since it is the point."""
    while sizes and op.elements(sizes) > budget:
        longest = max(sizes, key=sizes.__getitem__)
        for axis in sorted(sizes, key=lambda axis: (sizes[axis] <= 2, axis == longest, -sizes[axis])):
            smaller = op.fit({**sizes, axis: (sizes[axis] + 1) // 2}, limits)
            if op.elements(smaller) < op.elements(sizes) and is_inside(smaller, limits or {}):
                sizes = smaller
                break
        else:
            break
    return sizes


def affordable(op: Op, sizes: Sizes, chosen: set[str], level: Level, has_budget: bool) -> Sizes:
    """The sizes that the sweep has `chosen` are its point, so the other axes are cut down first."""
    if has_budget:  # The sweep keeps to its own, but for a size that is dear alone.
        return within_budget(op, sizes, max(budget_of(op, level), THOROUGH_BUDGET))
    for axis in sorted(sizes.keys() - chosen) if op.elements(sizes) > _SIDE_BUDGET else ():
        smaller = op.fit({**sizes, axis: min(sizes[axis], 2)})
        if all(smaller[each] == sizes[each] for each in chosen):
            sizes = smaller
    return within_budget(op, sizes, budget_of(op, level))


def for_one_path(cases: Sequence[Case], seed: int) -> list[Case]:
    """Portable kernels take one path at every shape, and share their code among dtypes, so few cases do.

    They get one in every few of the small ones, the first, and the first ordinary one. One dtype also gets
    each probe, and the longest case, since a driver may limit the turns of a loop. One gets a fresh case.
    """
    if not cases:
        return []
    op, dtype = cases[0].op, cases[0].dtype
    fixed, place = [case for case in cases if case.seed is None] or cases, op.dtypes.index(dtype)
    by_size = sorted(fixed, key=lambda case: op.elements(case.sizes))
    small = [case for case in fixed if op.elements(case.sizes) <= _ONE_PATH_ELEMENTS]
    kept = [fixed[0], *small[(len(op.name) + 4 * place) % ONE_PATH_STRIDE :: ONE_PATH_STRIDE]]
    kept += [case for case in fixed if case.filler.ordinary][:1]
    if place == (seed + len(op.name)) % min(len(op.dtypes), len(DTYPES)):
        kept += sorted((case for case in cases if case.seed is not None), key=lambda c: op.elements(c.sizes))[
            :1
        ]
    if place == 0:
        kept += {case.probe: case for case in (*reversed(by_size), *reversed(small))}.values()
        if op.has(Trait.SUMS):
            kept.append(max(by_size, key=lambda case: case.sizes[op.roles[0]["K"]]))
    names = {case.id for case in kept}
    return [case for case in cases if case.id in names]


def limits_of(op: Op, domain: Domain) -> dict[str, Allowed]:
    limits = {
        axis: op.allowed.get(axis, Allowed()) & domain.axes.get(axis, Allowed()) for axis in op.friendly
    }
    for limit in list(limits.values()):
        if limit.same_as:  # The axis that it follows must suit both.
            limits[limit.same_as] &= Allowed(limit.only, limit.min, limit.max, limit.multiple_of)
    for axis, limit in limits.items():
        if not limit.sizes:
            raise InputError(f"the domain of {op.name} leaves no size of {axis} that the op has")
    return limits


def is_inside(sizes: Sizes, limits: Mapping[str, Allowed]) -> bool:
    return all(
        sizes[axis] in each.sizes and sizes[axis] == sizes[each.same_as or axis]
        for axis, each in limits.items()
    )


def fitted(op: Op, sizes: Sizes, limits: Mapping[str, Allowed], wanted: int = 1) -> Sizes | None:
    """An op ties some axes to others, such as a window to its image, so one may have to rise to another."""
    largest = max([wanted, *op.fit(sizes, limits).values()])
    tries = (op.fit({**sizes, axis: largest}, limits) for axis in ("", *sizes))
    return next((tried for tried in tries if is_inside(tried, limits)), None)


def require_room(op: Op, domain: Domain) -> None:
    smallest = fitted(op, dict.fromkeys(op.friendly, 1), limits_of(op, domain))
    if smallest is None:
        raise InputError(f"the domain of {op.name} contradicts the op: no shape fits both")
    if op.elements(smallest) > MAX_ELEMENTS:
        raise InputError(
            f"the smallest shape in the domain of {op.name} needs over {MAX_ELEMENTS:,} elements"
        )
    if not any(_variants(op, dtype, domain) for dtype in op.dtypes):
        raise InputError(f"the domain of {op.name} leaves none of its variants")


def _variants(op: Op, dtype: str, domain: Domain) -> list[str]:
    known = op.variants(dtype)
    if op.own_variants:
        wanted = {
            name: [str(value).lower() for value in values] for name, values in domain.parameters.items()
        }
        return [
            label for label, values in known.items() if all(values[name] in wanted[name] for name in wanted)
        ]
    moved = [
        values | {name: taken[turn % len(taken)] for name, taken in domain.parameters.items()}
        for turn in range(max(map(len, domain.parameters.values()), default=1))
        for values in map(dict, known.values())
    ]
    return list(dict.fromkeys(map(variant_label, moved)))


def _overrides(case: Case, domain: Domain) -> bool:
    """Whether its probe sets a parameter to something that the kernel does not take."""
    values = case.filler.fill(replace(case, sizes=case.op.friendly).draft()) if domain.parameters else {}
    return any(
        values[name] is not None if case.op.own_variants and taken in ((None,), ("none",)) else False
        for name, taken in domain.parameters.items()
        if name in values
    )


def within_domain(cases: Sequence[Case], domain: Domain, level: Level) -> list[Case]:
    """Each case goes to the nearest shape inside. One that lands on another goes on, so that none is lost."""
    if not cases:
        return []
    op, placed = cases[0].op, dict[str, Case]()
    limits, variants = limits_of(op, domain), _variants(op, cases[0].dtype, domain)
    for number, case in enumerate(cases if variants else ()):
        layouts = domain.layouts or (case.layout,)
        case = replace(
            case,
            variant=case.variant if case.variant in variants else variants[number % len(variants)],
            layout=case.layout if case.layout in layouts else layouts[0],
        )
        if _overrides(case, domain):
            continue
        # An axis that another must equal takes the larger size of the two, so that long cases stay long.
        tied = {
            each.same_as: max(case.sizes[a], case.sizes[each.same_as])
            for a, each in limits.items()
            if each.same_as
        }
        case, options = replace(case, sizes={**case.sizes, **tied}), []
        for skip in range(_TRIES):
            # Each axis moves on by its own count, so that the tries differ in more than one way.
            moved = {a: limits[a].nearest(case.sizes[a], (skip >> n) % 4) for n, a in enumerate(domain.axes)}
            if sizes := fitted(op, {**case.sizes, **moved}, limits):
                cheaper = (
                    within_budget(op, sizes, budget_of(op, level), limits)
                    if tied or sizes != case.sizes
                    else sizes
                )
                options.append(replace(case, sizes=cheaper if is_inside(cheaper, limits) else sizes))
                if options[-1].id not in placed:
                    break
        if options and op.elements(options[-1].sizes) <= MAX_ELEMENTS:
            found = options[-1] if options[-1].id not in placed else replace(options[0], seed=number)
            placed[found.id] = found
    return list(placed.values())


@cache
def each_axis_at(op: Op, lengths: tuple[int, ...]) -> list[Sizes]:
    """A limit of a grid or of a narrow index may lie along any axis, not only the usual long one."""
    shapes = []
    for path, length, axis in product(({}, *op.paths), lengths, op.friendly):
        limits = {**op.allowed, axis: op.allowed.get(axis, Allowed()) & Allowed(min=length)}
        if op.batch not in ("", axis, *path) and length * length <= STRETCH_BUDGETS[1]:
            limits[op.batch] = limits.get(op.batch, Allowed()) & Allowed(min=2)  # One item hides a mix-up.
        start = {**op.friendly, **path, axis: length}
        if axis not in path and limits[axis].sizes and (sizes := fitted(op, start, limits, length)):
            shapes.append(within_budget(op, sizes, STRETCH_BUDGETS[0], limits))
    return [sizes for sizes in shapes if op.elements(sizes) <= STRETCH_BUDGETS[1]]


def far_along_an_axis(op: Op, roles: Mapping[str, str], draws: Draws) -> list[Sizes]:
    """Along the batch, whose results are independent, so that a screen and a sample can judge them."""
    if not op.batch or op.is_heavy:
        return []
    length, tail = int(2 ** draws.uniform((1,), 19, 20)[0]) + 1, int(draws.integers((1,), 1, 4)[0])
    limits = {**op.allowed, op.batch: op.allowed.get(op.batch, Allowed()) & Allowed(min=length)}
    start = {**dict.fromkeys(op.friendly, 1), roles.get("K", op.batch): tail, op.batch: length}
    sizes = fitted(op, start, limits, length) if limits[op.batch].sizes else None
    return [sizes] if sizes and op.elements(sizes) <= THOROUGH_BUDGET else []


def with_suitable_parameters(cases: Sequence[Case], domain: Domain) -> list[Case]:
    """Such as a k that is no larger than its row. A case that no parameters suit is left out."""

    def suited(case: Case) -> Iterator[Case]:
        if case.op.suits(case.sizes, case.parameters):
            yield case
        for variant in _variants(case.op, case.dtype, domain):
            if case.op.suits(case.sizes, (other := replace(case, variant=variant)).parameters):
                yield other

    return [found for case in cases for found in islice(suited(case), 1)]


def at_the_given_shape(case: Case) -> Case:
    """A solution is written for dense inputs of its problem's shapes. Only the fresh cases try others."""
    op = case.op
    if case.seed is None or op.is_heavy:
        return replace(case, layout="dense", sizes=op.friendly)
    return replace(
        case, layout="dense", sizes={a: min(size, 2 * op.friendly[a]) for a, size in case.sizes.items()}
    )


def for_heavy_reference(cases: Sequence[Case]) -> list[Case]:
    """The first case of each of the first few probes."""
    firsts = {case.probe: case for case in reversed(cases)}.values()
    return [case for case in cases if case in firsts][:_HEAVY_CASES]


def coarse(cases: Sequence[Case]) -> list[Case]:
    """The same probes on fewer shapes. XLA takes up to half a second a shape, and so half an hour for all."""
    fixed = dict.fromkeys(tuple(case.sizes.values()) for case in cases if case.seed is None)
    kept = set(list(fixed)[KEPT_ONE_IN - 1 :: KEPT_ONE_IN])
    return [case if tuple(case.sizes.values()) in kept else _on_common_shape(case) for case in cases]


def _on_common_shape(case: Case) -> Case:
    op, roles = case.op, case.op.roles[0]

    def by_axis(shape: tuple[int, ...]) -> dict[str, int]:
        return op.fit(
            {**op.friendly, **{roles[r]: size for r, size in zip(ROLES, shape, strict=True) if r in roles}}
        )

    def distance(sizes: Sizes) -> float:
        return sum(math.log(size / case.sizes[axis]) ** 2 for axis, size in sizes.items())

    nearest = min(map(by_axis, COMMON_SHAPES), key=distance)
    return replace(case, sizes=within_budget(op, nearest, BUDGET))
