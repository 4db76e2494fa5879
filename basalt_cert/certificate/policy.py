"""What someone requires of a certificate before they rely on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from basalt_cert.certificate.fitness import fitness_of_run
from basalt_cert.certificate.model import Predicate
from basalt_cert.contract.model import LEVELS

Answer: TypeAlias = tuple[Literal["met", "unfit", "not_shown"], str]
_DAY = 86_400


@dataclass(frozen=True)
class Policy:
    uses: tuple[str, ...]
    level: str | None
    most_seconds: float | None  # of age

    def __bool__(self) -> bool:
        return bool(self.uses or self.level or self.most_seconds)

    def answers(self, predicate: Predicate) -> Iterator[Answer]:
        if self.level:
            depths = {level: depth for depth, level in enumerate(map(str, LEVELS))}
            is_met = depths.get(predicate.level, -1) >= depths[self.level]
            yield (
                "met" if is_met else "not_shown",
                f"Its level is {predicate.level}; {self.level} is asked for.",
            )
        if self.most_seconds:
            age = (datetime.now(UTC) - datetime.fromisoformat(predicate.created)).total_seconds()
            says = f"It is {age / _DAY:,.1f} days old; the limit is {self.most_seconds / _DAY:,.1f}."
            yield "met" if -_DAY < age <= self.most_seconds else "not_shown", says
        yield from (_for_use(predicate, use) for use in self.uses)


def _for_use(predicate: Predicate, use: str) -> Answer:
    found = [
        (run, each) for run in predicate.runs for each in fitness_of_run(run, predicate) if each.use == use
    ]
    ratings = {each.rating for _, each in found}
    says = "; ".join(
        f"{run.title} is {each.rating}" + (f" ({each.why})" if each.why else "") for run, each in found
    )
    status: Literal["met", "unfit", "not_shown"] = "unfit" if "unfit" in ratings else "not_shown"
    return "met" if ratings & {
        "fit",
        "fit with cautions",
    } else status, f"{use}: {says or 'no stack was run'}."
