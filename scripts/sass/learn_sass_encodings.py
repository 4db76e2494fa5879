"""Write the encoder's tables, from the instructions in some libraries and what nvdisasm says of their bits.

Run from the repository's root: python -m scripts.sass.learn_sass_encodings LIBRARY... [--arch sm_90]

A shipped instruction that no pattern yet encodes to its shipped bits is probed, and becomes a pattern itself.
The last step needs only the tables, and with no library it runs alone.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import zstandard
from msgspec.structs import replace

from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import parse_arch
from basalt_cert.sass.encoder.encode import bit_ranges
from basalt_cert.sass.encoder.patterns import Pattern, Shape, is_nan, load_shapes, table_path
from basalt_cert.sass.encoder.readings import printed, read_words
from basalt_cert.sass.encoder.syntax import ZERO, Statement
from scripts.sass.sass_probing import Probe, probe
from scripts.sass.sass_samples import RELATIVES, sampled_words

ROUNDS = 8
TOP_EXPONENT_BIT = 1 << 62
OPERAND_SLOT = 0xFFFF_FFFF << 32  # Holds a register, a constant's address or an immediate.
OTHER_KINDS = [kinds << 9 | is_uniform << 91 for kinds in range(8) for is_uniform in (0, 1)][1:]

Samples = dict[int, Statement]


@dataclass
class Lesson:
    """One shape, while it is being learned."""

    open: dict[str, Samples] = field(default_factory=lambda: defaultdict(dict))  # By variant.
    patterns: list[Pattern] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    unprinted: int = 0

    def add(self, probed: Probe, pattern: Pattern) -> None:
        """Settle the variants for which the pattern gives the shipped bits, its own first."""
        own, settled = probed.statement.variant, set()
        for variant, samples in list(self.open.items()):
            encoded = {word: pattern.encode(statement) for word, statement in samples.items()}
            errors = [word ^ ours for word, ours in encoded.items() if ours is not None]
            if variant == own:
                for error in errors:
                    self.unprinted |= error
            if errors and not any(error & ~self.unprinted for error in errors):
                settled.add(variant)
                self.open[variant] = {word: samples[word] for word, ours in encoded.items() if ours is None}
        self.open[own].pop(probed.word, None)
        self.open = {variant: samples for variant, samples in self.open.items() if samples}
        self.patterns.append(replace(pattern, variants=frozenset(settled)))
        self.probes.append(probed)

    def next_words(self) -> list[tuple[int, Statement]]:
        """From the commonest open variants. RZ and PT change the text, so they are poor to start from."""
        commonest = sorted(self.open.values(), key=len, reverse=True)[: 1 + len(self.patterns) // 2]
        return [min(samples.items(), key=lambda item: item[1].values.count(ZERO)) for samples in commonest]


def shipped(paths: list[Path], source: int, arch: int) -> Samples:
    words = [word | encoding.GUARD_BITS for word in encoding.as_integers(sampled_words(paths, source))]
    readings = read_words([word ^ 8 << encoding.GUARD_SHIFT for word in words], arch)
    stray = [word for word, found in readings.items() if _has_stray_reuse(word, found.text)]
    readings |= read_words([word & ~encoding.REUSE_BITS for word in stray], arch)
    # A NaN's text hides its fraction. With another exponent it shows.
    nans = [word for word, found in readings.items() if not _is_plain(found.statement)]
    readings |= read_words([word ^ TOP_EXPONENT_BIT for word in nans], arch)
    return {
        word: statement
        for word, (text, statement) in readings.items()
        if _is_plain(statement) and not _has_stray_reuse(word, text)
    }


def _is_plain(statement: Statement) -> bool:
    return not any(map(is_nan, statement.values))


def _has_stray_reuse(word: int, text: str) -> bool:
    """Without the yield bit these flags mean something else. A sparse product has an unprinted one."""
    return (word & encoding.REUSE_BITS).bit_count() > text.count(".reuse") + (".SP" in text)


def learn(paths: list[Path], arch: int, only: list[str] | None) -> dict[str, Shape]:
    lessons: dict[str, Lesson] = defaultdict(Lesson)
    for source in (arch, *RELATIVES.get(arch, ())):
        taken = {(shape, variant) for shape, lesson in lessons.items() for variant in lesson.open}
        for word, statement in shipped(paths, source, arch).items():
            if (statement.shape, statement.variant) not in taken and (not only or statement.shape in only):
                lessons[statement.shape].open[statement.variant][word] = statement
    for _ in range(ROUNDS):
        words = dict(item for lesson in lessons.values() for item in lesson.next_words())
        for probed, pattern in probe(words, arch):
            lesson = lessons[probed.statement.shape]
            if probed.statement.variant in lesson.open:
                lesson.add(probed, pattern)
    for shape, lesson in lessons.items():
        if lesson.unprinted or lesson.open:
            print(f"  {shape}: unprinted bits {lesson.unprinted:#x}, unlearned variants {list(lesson.open)}")
    shapes = {shape: Shape(tuple(lesson.patterns), lesson.unprinted) for shape, lesson in lessons.items()}
    return load_shapes(arch) | shapes if only else shapes | unshipped_shapes(lessons, arch)


def unshipped_shapes(lessons: dict[str, Lesson], arch: int) -> dict[str, Shape]:
    """Shapes close to a shipped one: with a further predicate, say, or with another kind of operand.

    NVIDIA leaves the unused part of an operand's slot at zero. Nothing shows how it would set any other bit
    that only the new shape ignores, so such a shape is left out.
    """
    doubtful = {shape.partition(" ")[0] for shape, lesson in lessons.items() if lesson.unprinted}
    parents = [
        each for lesson in lessons.values() for each in lesson.probes if each.statement.name not in doubtful
    ]
    near = {word: parent for parent in parents for word in parent.neighbours}
    near |= {parent.word ^ change: parent for parent in parents for change in OTHER_KINDS}
    by_shape: dict[tuple[str, int], tuple[int, Statement]] = {}
    for word, (_, statement) in read_words(near, arch).items():
        if (
            statement.name == near[word].statement.name
            and statement.shape not in lessons
            and _is_plain(statement)
        ):
            by_shape.setdefault((statement.shape, word & 0xFFF), (word, statement))
    patterns = defaultdict(list)
    for probed, pattern in probe(dict(by_shape.values()), arch):
        if not (newly_ignored := probed.ignored & ~near[probed.word].ignored) & ~OPERAND_SLOT:
            patterns[probed.statement.shape].append(replace(pattern, word=pattern.word & ~newly_ignored))
    return {shape: Shape(tuple(found)) for shape, found in patterns.items()}


def with_doubts_shared(arch: int) -> dict[str, Shape]:
    """A hidden bit that varies in one shape may vary in its kin, though our few samples of those agree.

    So it counts as unprinted wherever nvdisasm ignores it, for that name and in that generation of chips.
    """
    doubts: dict[str, int] = defaultdict(int)
    for relative in known_architectures():
        if relative // 10 == arch // 10:
            for name, shape in load_shapes(relative).items():
                doubts[name.partition(" ")[0]] |= shape.unprinted & ~encoding.REUSE_BITS
    shapes = dict(load_shapes(arch))
    flips = [
        (name, pattern.word, 1 << bit)
        for name, shape in shapes.items()
        for span in bit_ranges(doubts[name.partition(" ")[0]])
        for bit in span
        for pattern in shape.patterns
    ]
    lines = printed([word ^ change for _, word, flip in flips for change in (0, flip)], arch)
    for name, word, flip in flips:
        if word ^ flip in lines and lines[word ^ flip][1] == lines[word][1]:
            shapes[name] = replace(shapes[name], unprinted=shapes[name].unprinted | flip)
    return shapes


def write_table(shapes: dict[str, Shape], arch: int) -> int:
    table = zstandard.compress(msgspec.json.encode(shapes, order="deterministic"), 19)
    return table_path(arch).write_bytes(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--arch", action="append", type=parse_arch)
    parser.add_argument("--shape", action="append", help="learn just this one anew, as in 'FADD R, R, R'")
    options = parser.parse_args()
    for arch in (options.arch or known_architectures()) if options.paths else ():
        write_table(learn(options.paths, arch, options.shape), arch)
        print(f"sm_{arch} is learned", flush=True)
    load_shapes.cache_clear()
    for arch in known_architectures():
        size = write_table(shapes := with_doubts_shared(arch), arch)
        patterns = sum(len(shape.patterns) for shape in shapes.values())
        print(f"sm_{arch}: {len(shapes):,} shapes, {patterns:,} patterns, {size:,} bytes", flush=True)


if __name__ == "__main__":
    main()
