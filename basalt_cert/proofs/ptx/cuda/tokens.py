"""C++ text as tokens, before preprocessing."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)"
_STRING = r'"(?:\\.|[^"\\\n])*"?'
_TOKEN = re.compile(
    rf"""(?P<comment>{_COMMENT})
    | (?:u8|[uUL])?R"(?P<fence>[^\s()\\]{{0,16}})\(.*?(?:\)(?P=fence)"|\Z)
    | {_STRING} | '(?:\\.|[^'\\\n]){{1,8}}'
    | \#(?:{_COMMENT}|{_STRING}|\\\n|[^\n])*
    | \d(?:'?[\w.])* | [\w$]+ | :: | -> | \S""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"#\s*(\w*)\s*(.*)", re.DOTALL)
_DEFINITION = re.compile(r"([\w$]+)(\([^)]*\))?(.*)", re.DOTALL)
PASTE = "##"

# The words in the body of each macro. One that is defined several times has those of all its definitions.
Macros: TypeAlias = dict[str, list[str]]


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def directive(self) -> tuple[str, str]:
        """Such as `("include", "<mma.h>")`, or two empty strings."""
        found = _DIRECTIVE.match(self.text) if self.text[0] == "#" else None
        return (found[1], found[2]) if found else ("", "")


def is_name(word: str) -> bool:
    return word.replace("$", "_").isidentifier()


def tokenise(text: str) -> list[Token]:
    """A directive is one token. Comments are left out, and so is the text under `#if 0`."""
    tokens, disabled_depth = [], 0
    for match in _TOKEN.finditer(text):
        if match["comment"]:
            continue
        token = Token(match[0], match.start())
        name, rest = token.directive
        if disabled_depth:
            if name.startswith("if"):
                disabled_depth += 1
            elif name == "endif" or (name.startswith("el") and disabled_depth == 1):
                disabled_depth -= 1
                tokens += [] if disabled_depth else [token]
            continue
        disabled_depth = int(name == "if" and words_of(rest) == ["0"])
        tokens.append(token)
    return tokens


def words_of(code: str) -> list[str]:
    """The tokens of a macro's body or the like, where `#` starts no directive."""
    words = [match[0] for match in _TOKEN.finditer(code.replace("#", " ")) if not match["comment"]]
    return words + [PASTE] * (PASTE in code)


def definitions(tokens: Iterable[Token]) -> Iterator[tuple[str, list[str]]]:
    for token in tokens:
        name, rest = token.directive
        if name == "define" and (found := _DEFINITION.match(rest)):
            yield found[1], words_of(found[3])


def expanded(words: Iterable[str], macros: Macros) -> set[str]:
    """The words, and all that macros could put in their place."""
    found, stack = set[str](), list(words)
    while stack:
        if (word := stack.pop()) not in found:
            found.add(word)
            stack += macros.get(word, ())
    return found
