"""Where an instruction's names live: registers and literals in numbered slots, variables at addresses."""

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from basalt_cert.proofs.ptx.cuda.unset_variables import MARK
from basalt_cert.proofs.ptx.regions import MAX_SHORT_ADDRESSES, base_address, short_address
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import Function, Scope, Variable
from basalt_cert.proofs.ptx.terms import Junk, Value, junk

T = TypeVar("T")

DYNAMIC = "dynamic shared memory"
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")
# `wgmma` keeps only the low bits of a shared address. So that these still tell its variable, dynamic shared
# memory starts at the bottom of that window, and each static array that could hold a tile comes from its top.
SHARED_WINDOW = 1 << 18
_SMALLEST_TILE, _TILE_ALIGNMENT = 256, 1024


@dataclass
class Layout:
    owner: str  # the kernel, as messages call it
    scrambles_fragments: bool = False  # see isa/fragments.py
    skips_values: bool = False  # see `execute.Purpose`
    placed: dict[str, int] = field(default_factory=dict)  # the addresses of the module's own variables
    registers: list[Value] = field(default_factory=list)  # what each thread starts with
    widths: list[int] = field(default_factory=list)
    slots: dict[Hashable, int] = field(default_factory=dict)
    addresses: dict[Hashable, tuple[Variable, int]] = field(default_factory=dict)
    free_below: int = SHARED_WINDOW

    def slot(self, key: Hashable, width: int, value: Value) -> int:
        if key not in self.slots:
            self.slots[key] = len(self.registers)
            self.registers.append(value)
            self.widths.append(width)
        return self.slots[key]

    def register(self, key: Hashable, name: str, width: int) -> int:
        what = "a local variable" if name == MARK else f"the register {name}"
        unset = junk(Junk(what, (self.owner, key)), "pred" if width == 1 else f"b{width}")
        return self.slot(key, width, unset)

    def address(self, key: Hashable, variable: Variable) -> int:
        if variable.space == "shared" and variable.count is None:
            key = DYNAMIC  # All `extern __shared__` arrays start at one address.
        if key not in self.addresses:
            is_shared, taken = variable.space == "shared", [base for _, base in self.addresses.values()]
            short = 1 + sum(base < 1 << 32 for base in taken)
            if is_shared and short > MAX_SHORT_ADDRESSES:
                raise Refused(f"the kernel has more than {MAX_SHORT_ADDRESSES} shared variables and arrays")
            # Triton keeps the addresses of arrays of other spaces in 32 bits as well.
            is_short = is_shared or (variable.count != 1 and short < MAX_SHORT_ADDRESSES // 2)
            base = short_address(short) if is_short else base_address(1 + len(taken))
            base = self.placed.get(key, base) if isinstance(key, str) else base
            if is_shared and variable.size >= _SMALLEST_TILE:
                self.free_below = (self.free_below - variable.size) // _TILE_ALIGNMENT * _TILE_ALIGNMENT
                base += max(self.free_below, 0)
            self.addresses[key] = variable, base
        return self.addresses[key][1]


@dataclass(eq=False)
class Frame:
    """The entry, or one call of a function. Calls are inlined, so each has names of its own."""

    function: Function
    caller: "Frame | None" = None
    call_scope: Scope = ()
    arguments: dict[str, str] = field(default_factory=dict)  # the caller's name for each parameter
    positions: list[int] = field(default_factory=list)  # of each instruction in the program, then of the end

    def label(self, scope: Scope, name: str) -> int | None:
        found = next(_visible(self.function.labels, scope, name), None)
        return self.positions[found[1]] if found else None

    def find(self, scope: Scope, name: str) -> tuple[Hashable, Variable] | None:
        """The declaration that a name refers to, and a key that tells it from all others."""
        for inner, variable in _visible(self.function.declared, scope, name):
            # However often a function is called, its shared variables exist once.
            return (self.function.name if variable.space == "shared" else self, inner, name), variable
        if numbered := _NUMBERED.fullmatch(name):
            for inner, family in _visible(self.function.declared, scope, f"{numbered[1]}<"):
                if int(numbered[2]) < (family.count or 0):
                    return (self, inner, name), family
        if self.caller and name in self.arguments:
            return self.caller.find(self.call_scope, self.arguments[name])
        return next(((name, given) for given in self.function.parameters if given.name == name), None)


def _visible(table: Mapping[tuple[Scope, str], T], scope: Scope, name: str) -> Iterator[tuple[Scope, T]]:
    for depth in range(len(scope), -1, -1):
        if (scope[:depth], name) in table:
            yield scope[:depth], table[scope[:depth], name]
