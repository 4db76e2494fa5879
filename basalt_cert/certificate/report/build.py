"""From the certificates that stand to a report."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from msgspec.structs import asdict

from basalt_cert.certificate.model import JUDGED, USER_KERNELS, WRONG, Check, now, worst
from basalt_cert.certificate.parts import Part
from basalt_cert.certificate.report.model import Cell, Entry, Fleet, Problem, Rank, Report, Subject
from basalt_cert.certificate.report.odd import odd_devices
from basalt_cert.certificate.report.standing import Pool, Standing
from basalt_cert.certificate.score import checks_in, score, vendor_scores
from basalt_cert.certificate.trust import Admitted
from basalt_cert.version import __version__

ByEntry: TypeAlias = dict[int, list[Check]]


def build_report(certificates: Iterable[Admitted], fleet: Fleet | None = None) -> Report:
    pool = Pool()
    pool.add_all(certificates)
    standing, sources = pool.standing(), pool.sources()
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
        grid=tuple(_grid(standing)),
        entries=tuple(_entry(each, places[each.source.digest]) for each in standing),
        sources=tuple(sources),
        duplicates=pool.duplicates,
    )


def _entry(each: Standing, source: int) -> Entry:
    figures = asdict(score(each.name, checks_in([each.part])))
    return Entry(**figures, vendor=each.part.vendor, model=each.model, source=source)


def _by_model(standing: Sequence[Standing]) -> list[Part]:
    groups: defaultdict[tuple[str, str], list[Part]] = defaultdict(list)
    for each in standing:
        groups[each.part.vendor, each.model].append(each.part)
    return [
        replace(parts[0], title=model, checks=[pair for part in parts for pair in part.checks])
        for (_, model), parts in groups.items()
    ]


def _ranking(standing: Sequence[Standing]) -> tuple[tuple[Rank, ...], int]:
    """Only on the checks that all ran, so that nobody gains by offering less."""
    judged: defaultdict[str, defaultdict[Hashable, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for each in standing:
        for contract, check in each.part.checks:
            if each.part.kind == "run" and each.part.vendor != USER_KERNELS and check.verdict in JUDGED:
                judged[each.part.vendor][each.terms.get(contract), check.op, check.dtype].append(check)
    shared = set.intersection(*map(set, judged.values())) if judged else set()
    scores = [
        score(vendor, [c for key in shared for c in own[key]]) for vendor, own in judged.items() if shared
    ]
    shares = [each.pass_percent or 0.0 for each in scores]
    ranks = (
        Rank(**asdict(each), rank=1 + sum(other > share for other in shares))
        for each, share in zip(scores, shares, strict=True)
    )
    return tuple(sorted(ranks, key=lambda rank: rank.rank)), len(shared)


def _grid(standing: Sequence[Standing]) -> Iterator[Cell]:
    cells: defaultdict[tuple[str, str], dict[str, ByEntry]] = defaultdict(dict)
    for number, each in enumerate(standing):
        model = each.model
        for contract, check in each.part.checks:
            cells[each.part.vendor, contract].setdefault(model, {}).setdefault(number, []).append(check)
    for (vendor, contract), by_model in cells.items():
        checks = [check for by_entry in by_model.values() for check in _flat(by_entry)]
        yield Cell(
            **asdict(score(contract, checks)),
            vendor=vendor,
            verdict=worst({check.verdict for check in checks}),
            subjects=tuple(_subject(*pair) for pair in by_model.items()),
        )


def _flat(by_entry: ByEntry) -> list[Check]:
    return [check for checks in by_entry.values() for check in checks]


def _subject(model: str, by_entry: ByEntry) -> Subject:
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
        )
        for c, entries in alike.values()
    )
    return Subject(**asdict(score(model, _flat(by_entry))), devices=len(by_entry), problems=problems)
