"""From the certificates that stand to a report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from msgspec.structs import asdict

from basalt_cert.certificate.model import STAND_IN, USER_KERNELS, now
from basalt_cert.certificate.parts import RUN, Part
from basalt_cert.certificate.report_model import Cell, Entry, Fleet, Problem, Rank, Report, Subject
from basalt_cert.certificate.score import checks_in, score, vendor_scores
from basalt_cert.certificate.trust import Admitted
from basalt_cert.judge.results import JUDGED, WRONG, Check, worst
from basalt_cert.reports.machines import Tested, side_by_side, work_of
from basalt_cert.reports.odd import odd_devices
from basalt_cert.reports.standing import Pool, Standing
from basalt_cert.version import __version__

ByEntry: TypeAlias = dict[int, list[Check]]


def build_report(certificates: Iterable[Admitted], fleet: Fleet | None = None) -> Report:
    pool = Pool()
    pool.add_all(certificates)
    standing = pool.standing()
    sources = pool.sources(standing)
    places = {source.digest: number for number, source in enumerate(sources)}
    ranking, shared = _ranking(standing)
    return Report(
        kcert=__version__,
        created=now(),
        vendors=vendor_scores(_by_model(standing)),
        ranking=ranking,
        shared_checks=shared,
        odd_devices=odd_devices(standing),
        fleet=fleet,
        contracts=pool.titles,
        grid=tuple(_grid(standing, places)),
        entries=tuple(_entries(standing, places)),
        sources=tuple(sources),
        duplicates=pool.duplicates,
        side_by_side=side_by_side(list(_tested(standing))),
    )


def _tested(standing: Sequence[Standing]) -> Iterator[Tested]:
    groups: defaultdict[str, list[Standing]] = defaultdict(list)
    for each in (each for each in standing if each.part.kind == RUN):
        groups[each.model].append(each)
    for model, group in groups.items():
        assert group[0].part.stack
        # Like devices share their records of a pass, so this stays short however many there are.
        checks = list({id(pair[1]): pair for each in group for pair in each.part.checks}.values())
        doubt = max(origin.doubt for each in group for origin in (each, *each.older.values()))
        yield Tested(model, group[0].part.stack, checks, doubt)


def _entries(standing: Sequence[Standing], places: Mapping[str, int]) -> Iterator[Entry]:
    names = Counter(each.name for each in standing)
    for each in standing:
        # One node may have had two cards in a slot, or two signers.
        name = each.name if names[each.name] == 1 else f"{each.name}, from {each.source.name}"
        figures = asdict(score(name, checks_in([each.part])))
        yield Entry(**figures, vendor=each.part.vendor, model=each.model, source=places[each.source.digest])


def _by_model(standing: Sequence[Standing]) -> list[Part]:
    groups: defaultdict[tuple[str, str], list[Part]] = defaultdict(list)
    for each in standing:
        groups[each.part.vendor, each.model].append(each.part)
    return [
        replace(parts[0], title=model, checks=[pair for part in parts for pair in part.checks])
        for (_, model), parts in groups.items()
    ]


def _ranking(standing: Sequence[Standing]) -> tuple[tuple[Rank, ...], int]:
    """Only on the checks that all ran with the same code. Each counts once, by its worst result."""
    judged: defaultdict[str, defaultdict[Hashable, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for each in standing:
        part = each.part
        for contract, check in (
            part.checks if part.kind == RUN and part.vendor not in (USER_KERNELS, STAND_IN) else ()
        ):
            if part.stack and check.verdict in JUDGED:
                terms = each.origin(contract, check).terms.get(contract)
                judged[part.vendor][work_of(part.stack), terms, check.op, check.dtype].append(check)
    shared = set.intersection(*map(set, judged.values())) if judged else set()
    scores = [
        score(vendor, [min(own[key], key=lambda c: (c.verdict == "pass", not c.relied_on)) for key in shared])
        for vendor, own in judged.items()
        if shared
    ]
    shares = [each.pass_percent or 0.0 for each in scores]
    ranks = (
        Rank(**asdict(each), rank=1 + sum(other > share for other in shares))
        for each, share in zip(scores, shares, strict=True)
    )
    return tuple(sorted(ranks, key=lambda rank: rank.rank)), len(shared)


def _grid(standing: Sequence[Standing], places: Mapping[str, int]) -> Iterator[Cell]:
    cells: defaultdict[tuple[str, str], dict[str, ByEntry]] = defaultdict(dict)
    for number, each in enumerate(standing):
        model = each.model
        for contract, check in each.part.checks:
            cells[each.part.vendor, contract].setdefault(model, {}).setdefault(number, []).append(check)

    def source_of(contract: str, entry: int, check: Check) -> int | None:
        origin = standing[entry].origin(contract, check)
        return None if origin is standing[entry] else places[origin.source.digest]

    for (vendor, contract), by_model in cells.items():
        checks = [check for by_entry in by_model.values() for check in _flat(by_entry)]
        yield Cell(
            **asdict(score(contract, checks)),
            vendor=vendor,
            verdict=worst({check.verdict for check in checks}),
            subjects=tuple(_subject(*pair, partial(source_of, contract)) for pair in by_model.items()),
        )


def _flat(by_entry: ByEntry) -> list[Check]:
    return [check for checks in by_entry.values() for check in checks]


def _subject(model: str, by_entry: ByEntry, source_of: Callable[[int, Check], int | None]) -> Subject:
    alike: dict[Hashable, tuple[Check, list[int]]] = {}
    for number, checks in by_entry.items():
        for check in checks:
            if check.verdict in WRONG:
                alike.setdefault((check.op, check.dtype, check.diagnosis), (check, []))[1].append(number)
    problems = tuple(
        Problem(
            op=c.op,
            dtype=c.dtype,
            verdict=c.verdict,
            diagnosis=c.diagnosis,
            entries=tuple(entries),
            witness=c.witness,
            source=source_of(entries[0], c),
        )
        for c, entries in alike.values()
    )
    return Subject(**asdict(score(model, _flat(by_entry))), devices=len(by_entry), problems=problems)
