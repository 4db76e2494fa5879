"""Finds out what each bit of a known instruction means, by flipping it and asking nvdisasm.

Three rounds of questions, each for all the known words at once: every single bit; pairs of the bits that
change options, to see which belong together; and every setting of each such group.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from basalt_cert.sass.encoder.patterns import FLOATS, Choice, Field, Format, Pattern, is_nan, value_bits
from basalt_cert.sass.encoder.readings import Reading, read_words
from basalt_cert.sass.encoder.syntax import Statement, Value, value_kinds
from basalt_cert.sass.encoding import zero_register

REUSE_BITS = range(122, 126)
PROBED_BITS = (9, 10, 11, *range(16, 105), *REUSE_BITS)  # The rest are the opcode, guard and schedule.
MODIFIER_BITS = range(72, 105)
LARGEST_FULL_GROUP = 9  # In bits. Of a larger group only settings near the known one are tried.
NEAR = 3
BARRIERS = {"B": 15, "SB": 7}  # Numbered as registers are, in fields with these masks.

Readings = dict[int, Reading]


@dataclass
class Probe:
    """What is known so far about one word."""

    word: int
    statement: Statement
    fields: tuple[Field, ...] = ()
    ignored: int = 0  # Bits that change nothing in the text.
    option_bits: list[int] = field(default_factory=list)
    groups: list[set[int]] = field(default_factory=list)
    neighbours: list[int] = field(default_factory=list)  # Words of other shapes, one flip away.

    def options_after(self, change: int, readings: Readings) -> tuple[str, ...] | None:
        """None if the change is illegal, or alters more than options."""
        found = readings.get(self.word ^ change)
        if not found or (found.statement.shape, found.statement.values) != self.statement[2:4]:
            return None
        return found.statement.encoded_options


def probe(known: dict[int, Statement], arch: int) -> list[tuple[Probe, Pattern]]:
    probes = [Probe(*item) for item in known.items()]
    readings = {word: Reading("", statement) for word, statement in known.items()}

    def ask(words: Iterator[int]) -> None:
        readings.update(read_words([word for word in words if word not in readings], arch))

    ask(each.word ^ 1 << bit for each in probes for bit in PROBED_BITS)
    for each in probes:
        _sort_bits(each, readings, arch)
    ask(each.word ^ 1 << a ^ 1 << b for each in probes for a, b in _pairs(each))
    for each in probes:
        _group_bits(each, readings)
    while True:  # Groups that turn out to share an option are one group, whose settings must be asked again.
        ask(each.word ^ change for each in probes for group in each.groups for change in _settings(group))
        if not sum(_merge_overlapping(each, readings) for each in probes):
            return [(each, _pattern(each, readings)) for each in probes]


def _sort_bits(probe: Probe, readings: Readings, arch: int) -> None:
    before = probe.statement
    flips: dict[int, dict[int, Value]] = defaultdict(dict)  # By value and bit: what the value becomes.
    unexplained, followers, mixed = set(), set(), set()
    for bit in PROBED_BITS:
        after = readings[word].statement if (word := probe.word ^ 1 << bit) in readings else None
        if after is None or after.shape != before.shape:
            unexplained.add(bit)
            probe.neighbours += [word] if after else []
        elif changed := [at for at, value in enumerate(after.values) if value != before.values[at]]:
            flips[changed[0]][bit] = after.values[changed[0]]
            followers.update(changed[1:])
            mixed |= {bit} if after.encoded_options != before.encoded_options else set()
        elif after.encoded_options == before.encoded_options:
            probe.ignored |= 1 << bit
        elif bit >= 16:
            probe.option_bits.append(bit)
    # A flip that changes an option may swap operands, and so by chance do what the value's own bit does.
    for at, found in flips.items():
        plain = {value for bit, value in found.items() if bit not in mixed}
        flips[at] = {bit: value for bit, value in found.items() if bit not in mixed or value not in plain}
    kinds = value_kinds(before.shape)
    probe.fields = tuple(
        Field("implied", 0, ())
        if at in followers - set(flips)
        else _field(kind, value, flips[at], unexplained, arch)
        for at, (kind, value) in enumerate(zip(kinds, before.values, strict=True))
    )
    # One flip may give an illegal setting of a field whose other settings are legal.
    in_fields = sum(each.spread(each.mask) for each in probe.fields)
    probe.option_bits += [bit for bit in MODIFIER_BITS if bit in unexplained and not in_fields >> bit & 1]


def _field(kind: str, value: Value, flips: dict[int, Value], unexplained: set[int], arch: int) -> Field:
    if kind == "float":
        return max((_float_field(name, value, flips) for name in FLOATS), key=lambda f: f.mask.bit_count())
    if kind == "int":
        differences = {bit: value ^ new for bit, new in flips.items()}
        # Flipping a sign bit changes all the bits above it too, which gives a negative power of two.
        is_signed = any(difference < 0 for difference in differences.values())
        return _as_field("signed" if is_signed else "unsigned", value, _places(differences))
    all_ones = BARRIERS.get(kind) or zero_register(kind, arch)
    places = _places({bit: (value ^ new) & all_ones for bit, new in flips.items()})
    if places:
        # A flip that gives RZ or PT may drop the operand from the text, and so hide one bit of the field.
        # So may one that gives a scoreboard past the last.
        first = min(places.values()) - min(places)
        width = max(places) if kind in BARRIERS else all_ones.bit_length()
        places |= {at: first + at for at in range(width) if first + at in unexplained}
    return _as_field("register", value, places)


def _places(differences: dict[int, int]) -> dict[int, int]:
    """By the bit of a value: the bit of the word that flips just that one."""
    return {
        abs(change).bit_length() - 1: bit for bit, change in differences.items() if change.bit_count() == 1
    }


def _float_field(format: Format, value: Value, flips: dict[int, Value]) -> Field:
    before, places = value_bits(value, format, 0), {}
    for bit, new in flips.items():
        after = None if is_nan(new) else value_bits(new, format, 0)
        if before is not None and after is not None and (before ^ after).bit_count() == 1:
            places[(before ^ after).bit_length() - 1] = bit
    # The right format gives one long run. A flip that made a NaN has left a hole in it.
    shifts = [bit - at for at, bit in places.items()]
    shift = max(shifts, key=shifts.count, default=0)
    holes = {bit - shift: bit for bit, new in flips.items() if is_nan(new) and bit >= shift}
    return _as_field(format, value, {at: bit for at, bit in places.items() if bit - at == shift} | holes)


def _as_field(format: Format, value: Value, places: dict[int, int]) -> Field:
    runs: list[tuple[int, int, int]] = []
    for at, bit in sorted(places.items()):
        if runs and (at, bit) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1] = *runs[-1][:2], runs[-1][2] + 1
        else:
            runs.append((at, bit, 1))
    return Field(format, value_bits(value, format, max(places, default=-1) + 1) or 0, tuple(runs))


def _pairs(probe: Probe) -> Iterator[tuple[int, int]]:
    return combinations((bit for bit in probe.option_bits if bit not in REUSE_BITS), 2)


def _group_bits(probe: Probe, readings: Readings) -> None:
    """Two bits belong together unless flipping both does just what flipping each does."""
    known = set(probe.statement.encoded_options)

    def effect(change: int) -> set[str] | None:
        options = probe.options_after(change, readings)
        return None if options is None else known.symmetric_difference(options)

    probe.groups = [{bit} for bit in probe.option_bits]
    for a, b in _pairs(probe):
        first, second, both = effect(1 << a), effect(1 << b), effect(1 << a | 1 << b)
        if both is not None and (first is None or second is None or both != first | second):
            _join(probe, a, b)


def _join(probe: Probe, *bits: int) -> None:
    joined = set().union(*(group for group in probe.groups if not group.isdisjoint(bits)))
    probe.groups = [*(group for group in probe.groups if group.isdisjoint(bits)), joined]


def _settings(group: set[int]) -> list[int]:
    most = len(group) if len(group) <= LARGEST_FULL_GROUP else NEAR
    subsets = (bits for count in range(most + 1) for bits in combinations(sorted(group), count))
    return [sum(1 << bit for bit in bits) for bits in subsets]


def _choice(probe: Probe, group: set[int], readings: Readings) -> Choice:
    found = {change: probe.options_after(change, readings) for change in _settings(group)}
    legal = {change: options for change, options in found.items() if options is not None}
    known = legal[0]
    varying = {
        o for options in legal.values() for o in (*options, *known) if options.count(o) != known.count(o)
    }
    by_options = defaultdict(list)
    for change, options in legal.items():
        by_options[" ".join(option for option in options if option in varying)].append(change)
    # Where two settings print alike, the text cannot choose between them, unless one is the known one.
    return Choice(
        {key: changes[0] for key, changes in by_options.items() if len(changes) == 1 or not changes[0]}
    )


def _merge_overlapping(probe: Probe, readings: Readings) -> bool:
    options = [(min(group), _choice(probe, group, readings).options) for group in probe.groups]
    shared = [(a, b) for (a, first), (b, second) in combinations(options, 2) if first & second]
    for bits in shared:
        _join(probe, *bits)
    return bool(shared)


def _pattern(probe: Probe, readings: Readings) -> Pattern:
    choices = [_choice(probe, group, readings) for group in sorted(probe.groups, key=min)]
    choices = [choice for choice in choices if choice.options]
    chosen = set().union(*(choice.options for choice in choices))
    fixed = tuple(option for option in probe.statement.encoded_options if option not in chosen)
    return Pattern(probe.word, probe.fields, tuple(choices), fixed)
