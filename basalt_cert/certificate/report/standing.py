"""What stands of many certificates: a duplicate counts once, and the newest word on a subject wins."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from basalt_cert.certificate.model import WRONG, Check, Source
from basalt_cert.certificate.parts import Part, parts_of
from basalt_cert.certificate.report.model import ListedSource
from basalt_cert.certificate.trust import Admitted


@dataclass(frozen=True)
class Standing:
    part: Part
    source: Source
    terms: Mapping[str, tuple[str, str]]  # by contract: its digest and the level
    variables: Mapping[str, str]

    @property
    def model(self) -> str:
        device = self.part.device
        return (
            self.part.title.replace(f" on {device.id}", f" on {device.name}") if device else self.part.title
        )

    @property
    def name(self) -> str:
        return f"{self.source.node}: {self.part.title}"


@dataclass
class Pool:
    """Takes certificates one at a time and keeps little of each, so that thousands fit in memory."""

    duplicates: int = 0
    titles: dict[str, str] = field(default_factory=dict)
    _sources: dict[str, tuple[Source, bool]] = field(default_factory=dict)
    _standing: dict[Hashable, Standing] = field(default_factory=dict)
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
            before = self._standing.get(subject)
            if not before or _age(before.source) < _age(source):
                slim = replace(part, checks=[self._slim(*pair) for pair in part.checks], fingerprint={})
                self._standing[subject] = Standing(slim, source, terms, predicate.environment.variables)

    def _slim(self, contract: str, check: Check) -> tuple[str, Check]:
        """Like devices pass with like bits, so one record of such a check serves them all."""
        if check.verdict in WRONG:
            return contract, check
        key = contract, check.op, check.dtype, check.verdict, check.relied_on
        return self._shared.setdefault(
            (*key, check.fixed_inputs_digest, check.fixed_outputs_digest), (contract, check)
        )

    def standing(self) -> list[Standing]:
        """The files that one certificate audited or proved are one entry again."""
        merged: dict[Hashable, Standing] = {}
        for subject, each in self._standing.items():
            key = subject if each.part.device else (each.source.digest, each.part.vendor, each.part.title)
            checks = [*merged[key].part.checks, *each.part.checks] if key in merged else each.part.checks
            merged[key] = replace(each, part=replace(each.part, checks=checks))
        return sorted(merged.values(), key=lambda each: (each.part.vendor, each.model, each.name))

    def sources(self) -> list[ListedSource]:
        standing = {each.source.digest for each in self._standing.values()}
        return [
            ListedSource(**asdict(source), complete=complete, stands=source.digest in standing)
            for source, complete in self._sources.values()
        ]


def _age(source: Source) -> tuple[str, str]:
    return source.created, source.digest


def _subjects(certificate: Admitted) -> Iterator[tuple[Hashable, Part]]:
    source = certificate.source
    for part in parts_of(certificate.predicate):
        device, stack = part.device, part.stack
        if not (device and stack):  # One library on five hundred nodes is still one library.
            for pair in part.checks:
                yield (
                    (part.kind, pair[1].inputs_digest or pair[1].op, pair[1].dtype),
                    replace(part, checks=[pair]),
                )
        elif device.backend == "cuda" and device.uuid:
            yield (part.kind, device.uuid, stack.name), part
        else:  # Other drivers' UUIDs repeat from machine to machine.
            yield (
                (part.kind, source.node, source.signer, device.uuid or device.id, device.name, stack.name),
                part,
            )
