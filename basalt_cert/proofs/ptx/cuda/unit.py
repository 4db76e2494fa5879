"""A source file with the user's headers that it includes, and which of their declarations a kernel needs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.files import read_text
from basalt_cert.proofs.ptx.cuda.declarations import Declaration, declarations
from basalt_cert.proofs.ptx.cuda.headers import is_foreign
from basalt_cert.proofs.ptx.cuda.tokens import PASTE, Macros, Token, definitions, expanded, tokenise

MAX_FILES = 1000
MAX_BYTES = 16 << 20

_LONGEST_NAME = 256
_HEADER = re.compile(r'"([^"\n]+)"|<([^>\n]+)>')


@dataclass(eq=False)
class File:
    path: Path
    text: str
    tokens: list[Token]
    # By directive: the user's header that it includes, or else the name as it is written.
    includes: dict[Token, "File | str"] = field(default_factory=dict)
    declarations: list[Declaration] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Unit:
    files: list[File]  # the source file first
    macros: Macros
    fragments: set[File]  # included in the middle of a declaration, as a table of numbers may be

    @property
    def declarations(self) -> list[Declaration]:
        return [declaration for file in self.files for declaration in file.declarations]


def read_unit(path: Path, folders: Sequence[Path], defines: Sequence[str] = ()) -> Unit:
    """`defines` are as `NAME=value`."""
    files, size = dict[Path, File](), 0

    def read(path: Path) -> File:
        nonlocal size
        if (key := path.resolve()) not in files:
            text = read_text(path, MAX_BYTES, errors="replace").replace("\0", " ")
            size += len(text)
            if len(files) == MAX_FILES or size > MAX_BYTES:
                limit = f"{MAX_FILES:,} files or {MAX_BYTES >> 20} MiB"
                raise InputError(f"{path}: with this header, the source is past the limit of {limit}")
            files[key] = File(path, text, tokenise(text))
            queue.append(files[key])
        return files[key]

    queue: list[File] = []
    read(path)
    for file in queue:
        for token in file.tokens:
            name, rest = token.directive
            if name == "include" and (header := _HEADER.match(rest)):
                found = _find(header, file.path.parent, [*folders, path.parent])
                file.includes[token] = read(found) if found else header[1] or header[2]
    macros: Macros = defaultdict(list)
    given = [Token(f"#define {define.replace('=', ' ', 1)}", 0) for define in defines]
    for name, body in definitions([*given, *(token for file in queue for token in file.tokens)]):
        macros[name] += body
    macros = dict(macros)
    for file in queue:
        file.declarations = declarations(file.tokens, macros)
    fragments = {header for file in queue for header in _fragments(file)}
    for fragment in fragments:
        fragment.declarations = []
    return Unit(queue, macros, fragments)


def _find(header: re.Match[str], here: Path, folders: list[Path]) -> Path | None:
    quoted, angled = header.groups()
    if angled and is_foreign(angled):
        return None
    places = [folder / (quoted or angled) for folder in ([here, *folders] if quoted else folders)]
    return next(filter(os.path.isfile, places), None)


def _fragments(file: File) -> Iterable[File]:
    for token, header in file.includes.items():
        if isinstance(header, File) and any(d.span[0] < token.start < d.span[1] for d in file.declarations):
            yield header


def needed(unit: Unit, roots: Iterable[str], rejected: set[Declaration]) -> tuple[set[Declaration], set[str]]:
    """All that the words in `roots` can lead to, but for the host's; and the words that it all mentions.

    A name brings every declaration of that name, so overloads and specialisations stay together.
    """
    usable = [each for each in unit.declarations if not each.is_host and each not in rejected]
    types = {name for each in usable if not each.is_function for name in each.names}
    by_word = defaultdict[str, list[Declaration]](list)
    for each in usable:
        # A library may call the user's function or trait for the user's type, though no line here names it.
        is_helper = (each.is_function or each.head.startswith("template")) and not each.is_kernel
        for word in each.names - {PASTE} | (
            types.intersection(re.findall(r"\w+", each.head)) if is_helper else set()
        ):
            by_word[word].append(each)
    kept = {each for each in usable if each.is_implicit}
    pasting = [each for each in usable if PASTE in each.names]
    fresh = {*roots, *(word for each in kept for word in each.words)}
    fresh |= {token.text for file in unit.fragments for token in file.tokens}
    words = set[str]()
    while fresh := expanded(fresh, unit.macros) - words:
        words |= fresh
        found = {each for word in fresh for each in by_word.get(word, ())} - kept
        # A macro that joins words can spell a name that stands nowhere in the text.
        found |= {each for each in pasting if any(_is_spelled(word, each.names) for word in fresh)} - kept
        if PASTE in words:
            found |= {each for name in by_word if _is_spelled(name, words) for each in by_word[name]} - kept
        kept |= found
        fresh = {word for each in found for word in each.words}
    return kept, words


def _is_spelled(name: str, pieces: Set[str]) -> bool:
    """Whether two or more of the pieces, joined, make the name."""
    starts = [0]
    for end in range(1, min(len(name), _LONGEST_NAME)):
        starts += [end] if any(name[start:end] in pieces for start in starts) else []
    return any(name[start:] in pieces for start in starts[1:])
