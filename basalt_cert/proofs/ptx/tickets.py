"""Slots taken from a counter, as in `queue[atomicAdd(count, 1)] = x`.

In whatever order the threads come, each gets a number of its own, below the number of all that come. That
number is known only once the launch is over, so a first run counts them, and a second hands out the tickets.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import count

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.terms import ARBITRARY, FREE, TICKET, Input, Junk, Term, Value, make, renamed
from basalt_cert.proofs.ptx.values import as_bits, integer


@dataclass
class _Counter:
    """A cell, from its first atomic after a store to the next store."""

    start: Value
    step: int | None  # what every atomic adds, if they all add one number
    takers: int = 0


@dataclass(eq=False)
class Tickets:
    counted: dict[Hashable, _Counter] = field(default_factory=dict)  # by an earlier run
    counters: dict[Hashable, _Counter] = field(default_factory=dict)
    launch: int = field(default_factory=count().__next__)  # Those of another launch are other numbers.
    are_wanted: bool = False  # as an address, where that run had not counted them
    in_our_order: dict[Term, Term] = field(default_factory=dict)  # what each is in the order that was run

    @property
    def need_another_run(self) -> bool:
        return self.are_wanted or any(
            earlier.step is not None and (counter.step != earlier.step or counter.takers > earlier.takers)
            for key, counter in self.counters.items()
            if (earlier := self.counted.get(key))
        )

    def for_next_run(self) -> "Tickets":
        return Tickets(self.counted | self.counters if self.are_wanted or self.counted else {})

    def take(self, key: Hashable, old: Value, step: int | None, source: Junk, width: int) -> Value | None:
        """What an atomic returns, if that is a ticket. `step` is None unless it adds a number."""
        counter = self.counters.setdefault(key, _Counter(old, step))
        counter.step, counter.takers = step if step == counter.step else None, counter.takers + 1
        earlier, kind = self.counted.get(key), f"b{width}"
        if not counter.step or not isinstance(counter.start, int) or (earlier and earlier.step is None):
            return None
        if not earlier or counter.takers > earlier.takers:
            return make(
                "var",
                kind,
                data=source._replace(owner=(self.launch, key, counter.takers)),
                flags=FREE | ARBITRARY | TICKET,
            )
        place = Input(
            f"tickets {self.launch} {key}", counter.takers, 0, earlier.takers - 1, True, what=source.what
        )
        ticket = make("var", kind, data=place, flags=FREE | ARBITRARY)
        self.in_our_order[ticket] = as_bits(
            integer("udiv", width)(integer("isub", width)(old, counter.start), counter.step), width
        )
        return integer("iadd", width)(integer("imul", width)(ticket, counter.step), counter.start)

    def as_it_came(self, fault: Fault) -> Fault:
        """Some order gives the tickets these values, so what happens with them is no mere suspicion."""
        if isinstance(fault.condition, int):
            return fault
        return replace(fault, condition=renamed(fault.condition, self._value, None))

    def _value(self, variable: Term, _: None) -> Term:
        return self.in_our_order.get(variable, variable)
