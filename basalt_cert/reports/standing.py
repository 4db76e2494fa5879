"""What stands of many certificates: a duplicate counts once, and a newer result replaces an older."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from basalt_cert.certificate.fitness import doubt_about
from basalt_cert.certificate.model import Source
from basalt_cert.certificate.parts import Part, parts_of
from basalt_cert.certificate.report_model import ListedSource
from basalt_cert.certificate.trust import Admitted
from basalt_cert.contract.model import LEVELS
from basalt_cert.judge.results import JUDGED, WRONG, Check

_SAME_LENGTH = 0.95  # Two soaks of one --duration differ by their last product.
Key = tuple[str, str, str]  # of a check: its contract, op and dtype


@dataclass(frozen=True)
class Standing:
    part: Part
    source: Source
    terms: Mapping[str, tuple[str, str]]  # by contract: its digest and the level
    variables: Mapping[str, str]
    level: int
    doubt: str  # why it shows nothing as fit
    older: Mapping[Key, "Standing"] = field(
        default_factory=dict
    )  # where the checks that it could not replace are from
    distinction: str = ""  # what tells it from others of the same name

    def origin(self, contract: str, check: Check) -> "Standing":
        return self.older.get((contract, check.op, check.dtype), self)

    @property
    def model(self) -> str:
        device, title = self.part.device, self.part.title
        return (
            title.replace(f" on {device.id}", f" on {device.name}") if device else title
        ) + self.distinction

    @property
    def name(self) -> str:
        return f"{self.source.node}: {self.part.title}{self.distinction}"


@dataclass
class Pool:
    """Takes certificates one at a time and keeps little of each, so that thousands fit in memory."""

    duplicates: int = 0
    titles: dict[str, str] = field(default_factory=dict)
    _sources: dict[str, tuple[Source, bool]] = field(default_factory=dict)
    _results: dict[Hashable, list[Standing]] = field(default_factory=dict)
    _shared: dict[Hashable, tuple[str, Check]] = field(default_factory=dict)

    def add_all(self, certificates: Iterable[Admitted]) -> None:
        for certificate in certificates:
            if certificate.source.digest in self._sources:
                self.duplicates += 1
            else:
                self._add(certificate)

    def _add(self, certificate: Admitted) -> None:
        source, predicate = certificate.source, certificate.predicate
        self._sources[source.digest] = source, predicate.complete
        self.titles |= {contract.id: contract.title for contract in predicate.contracts}
        terms = {contract.id: (contract.digest, predicate.level) for contract in predicate.contracts}
        for subject, part in _subjects(certificate):
            slim = replace(part, checks=[self._slim(*pair) for pair in part.checks], fingerprint={})
            level = LEVELS.index(predicate.level) if predicate.level in LEVELS else 0
            doubt = doubt_about(predicate, bool(part.device and part.device.is_stand_in))
            result = Standing(slim, source, terms, predicate.environment.variables, level, doubt)
            self._results.setdefault(subject, []).append(result)

    def _slim(self, contract: str, check: Check) -> tuple[str, Check]:
        """Like devices pass with like bits, so one record of such a check serves them all."""
        if check.verdict in WRONG:
            return contract, check
        key = (
            contract,
            check.op,
            check.dtype,
            check.verdict,
            check.relied_on,
            check.diagnosis,
            check.excused,
            check.withheld,
            check.cases_digest,
        )
        return self._shared.setdefault(
            (*key, check.fixed_inputs_digest, check.fixed_outputs_digest), (contract, check)
        )

    def standing(self) -> list[Standing]:
        """The files that one certificate audited or proved are one entry again."""
        merged: dict[Hashable, Standing] = {}
        for subject, results in self._results.items():
            each = _merged(sorted(results, key=lambda result: _age(result.source)))
            key = subject if each.part.device else (each.source.digest, each.part.vendor, each.part.title)
            checks = [*merged[key].part.checks, *each.part.checks] if key in merged else each.part.checks
            merged[key] = replace(each, part=replace(each.part, checks=checks))
        return sorted(
            _told_apart(list(merged.values())), key=lambda each: (each.part.vendor, each.model, each.name)
        )

    def sources(self, entries: Sequence[Standing]) -> list[ListedSource]:
        standing = {each.source.digest for entry in entries for each in (entry, *entry.older.values())}
        return [
            ListedSource(**asdict(source), complete=complete, stands=source.digest in standing)
            for source, complete in self._sources.values()
        ]


def _replaces(new: Standing, check: Check, old: Standing, before: Check) -> bool:
    """A failure always counts. Anything else must rest on evidence that is at least as strong."""
    if check.verdict in WRONG or before.verdict not in JUDGED:
        return check.verdict != "not_run" or before.verdict == "not_run"
    has_its_cases = before.cases_digest in ("", check.cases_digest) or check.cases >= before.cases
    return (
        check.verdict in JUDGED
        and new.level >= old.level
        and new.part.seconds >= _SAME_LENGTH * old.part.seconds
        and has_its_cases
        and (before.verdict == "pass" or set(check.relied_on) <= set(before.relied_on))
    )


def _merged(oldest_first: Sequence[Standing]) -> Standing:
    if len(oldest_first) == 1:
        return oldest_first[0]
    kept: dict[Key, tuple[Standing, Check]] = {}
    for result in oldest_first:
        for contract, check in result.part.checks:
            # An audited file or a proof is known by its content, and may have another name by now.
            key = contract, check.op if result.part.device else "", check.dtype
            if key not in kept or _replaces(result, check, *kept[key]):
                kept[key] = result, check
    newest = max(
        (result for result, _ in kept.values()), key=lambda r: _age(r.source), default=oldest_first[-1]
    )
    checks = [(key[0], check) for key, (_, check) in kept.items()]
    older = {key: result for key, (result, _) in kept.items() if result is not newest}
    return replace(newest, part=replace(newest.part, checks=checks), older=older)


def _software(each: Standing) -> dict[str, str]:
    device, stack = each.part.device, each.part.stack
    if not (device and stack):
        return {}
    return {"driver": device.driver, **stack.versions, "source": stack.digest[:8], "path": stack.place[:6]}


def _told_apart(entries: Sequence[Standing]) -> Iterator[Standing]:
    """Entries of one name get the facts in which their software differs."""
    seen: dict[tuple[str, str], dict[str, set[str]]] = {}
    for each in entries:
        for name, value in _software(each).items():
            seen.setdefault((each.part.vendor, each.model), {}).setdefault(name, set()).add(value)
    for each in entries:
        values = seen.get((each.part.vendor, each.model), {})
        facts = ", ".join(
            f"{name} {value}" for name, value in _software(each).items() if len(values[name]) > 1
        )
        yield replace(each, distinction=f" ({facts})") if facts else each


def _age(source: Source) -> tuple[str, str]:
    return source.created, source.digest


def _subjects(certificate: Admitted) -> Iterator[tuple[Hashable, Part]]:
    source = certificate.source
    for part in parts_of(certificate.predicate):
        device, stack = part.device, part.stack
        # Two stack files may share a name. One that does not say where it was is known by its content.
        which = stack and (stack.name, stack.origin == "user" and (stack.place or stack.digest))
        if not (device and stack):  # One library on five hundred nodes is still one library.
            for pair in part.checks:
                yield (
                    (part.kind, pair[1].inputs_digest or pair[1].op, pair[1].dtype),
                    replace(part, checks=[pair]),
                )
        elif device.backend == "cuda" and device.uuid:
            yield (part.kind, device.uuid, which), part
        else:  # Other drivers' UUIDs repeat from machine to machine.
            yield (
                (part.kind, source.node, source.signer, device.uuid or device.id, device.name, which),
                part,
            )
