"""A schedule in the making."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from basalt_cert.errors import KcertError
from basalt_cert.sass import layout
from basalt_cert.sass.forms import Form
from basalt_cert.sass.program import Indices, Program, Records
from basalt_cert.sass.tables import unit_bits
from basalt_cert.sass.walk import find_hits

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Draft:
    """The control fields are those of the program's steps, which grow until the walk finds nothing more."""

    program: Program
    names: list[str]  # Of its kernels.
    arch: int
    is_open: Flags  # By step: whether its control fields were left to the scheduler.

    @property
    def steps(self) -> Records:
        return self.program.steps

    def where(self, test: Callable[[Form], object]) -> Flags:
        """By step: whether its form passes the test."""
        return np.take([bool(test(form)) for form in self.program.decoded], self.steps["form"])

    def of_units(self, *units: str) -> Flags:
        return self.where(lambda form: form.unit & unit_bits(units))

    def named(self, mnemonics: str) -> Flags:
        """Given with spaces between. `LDG.STRONG` stands for any LDG that has that modifier."""
        parts = [mnemonic.split(".") for mnemonic in mnemonics.split()]
        return self.where(
            lambda form: any(form.name == name and {*rest} <= {*form.modifiers} for name, *rest in parts)
        )

    @cached_property
    def kernel_of(self) -> Indices:
        return np.repeat(np.arange(len(self.names)), np.diff(self.program.starts))

    @cached_property
    def owners(self) -> Indices:
        """By use of a register: its step."""
        return np.repeat(np.arange(len(self.steps)), self.steps["end_use"] - self.steps["first_use"])

    def has_use(self, among: Flags) -> Flags:
        """By step: whether any of its uses of registers is among these."""
        return np.bincount(self.owners[among], minlength=len(self.steps)) > 0

    def in_kernels_with(self, flags: Flags) -> Flags:
        return np.isin(self.kernel_of, self.kernel_of[flags])

    @cached_property
    def ends_run(self) -> Flags:
        """By step: whether its threads may go anywhere but to the next."""
        return np.asarray((self.steps["flow"] != layout.NEXT) | ~self.steps["falls_through"])

    def concerns(self, earlier: Indices, later: Indices) -> Flags:
        """Which pairs are the scheduler's to look after. One with no open line in between is the writer's."""
        opened = np.concatenate([[0], np.cumsum(self.is_open)])
        return np.asarray((later <= earlier) | (opened[later + 1] > opened[earlier]))

    def hits(self, cycles: NDArray[np.uint8], late: Flags) -> Records:
        """What the audit's walk finds with these latencies, if only these uses need a wait."""
        self.program.uses["late"] = late
        # A DEPBAR that lets some signals stay pending counts on their order, which only ptxas knows.
        forms = self.program.forms.copy()
        forms["counter"][forms["allowed"] > 0] = layout.NONE
        hits, gave_up = find_hits(replace(self.program, forms=forms), cycles)
        if gave_up.any():
            raise KcertError(f"{self.names[gave_up.argmax()][:80]} has too many paths to be scheduled")
        return hits[self.concerns(hits["earlier"], hits["later"])]
