"""Groups the checks that went wrong into defects, so that a reader sees each once."""

from collections.abc import Iterable
from dataclasses import dataclass

from basalt_cert.judge.results import Check, Verdict, gravity


@dataclass(frozen=True)
class Defect:
    """The checks that share a confirmed cause, or that have none. Most are of one op."""

    checks: tuple[tuple[str, Check], ...]  # with their contracts; the one that shows it best is first

    @property
    def first(self) -> Check:
        return self.checks[0][1]

    @property
    def verdict(self) -> Verdict:
        return self.first.verdict

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(check.op for _, check in self.checks))

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(check.dtype for _, check in self.checks))

    @property
    def contracts(self) -> list[str]:
        return list(dict.fromkeys(contract for contract, _ in self.checks))


def _gravity(defect: Defect) -> tuple[object, ...]:
    """By severity; then those that reach float32; then by how many checks they fail."""
    return gravity(defect.first), "float32" not in defect.dtypes, -len(defect.checks)


def defects_in(checks: Iterable[tuple[str, Check]]) -> list[Defect]:
    groups: dict[object, list[tuple[str, Check]]] = {}
    for contract, check in checks:
        # Flushing is a mode of the device or the compiler, which every op then shows.
        op = "" if check.cause == "flush" else check.op
        groups.setdefault((check.verdict, op, check.cause), []).append((contract, check))
    gravest_first = (sorted(group, key=lambda pair: gravity(pair[1])) for group in groups.values())
    return sorted((Defect(tuple(group)) for group in gravest_first), key=_gravity)
