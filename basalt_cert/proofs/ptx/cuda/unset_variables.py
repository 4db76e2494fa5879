"""Junk put into each local variable that has no initialiser, in a copy of the CUDA source.

Reading such a variable is undefined, so the compiler picks any value that suits it, and leaves no trace.
Where a variable is always set before it is read, the compiler removes the junk again.
"""

import re
from collections.abc import Iterator

from basalt_cert.proofs.ptx.cuda.tokens import Macros, Token, expanded, tokenise

MARK = "kcert_unset"
CHECKS = f"""
template <class T> __device__ __forceinline__ void kcert_soil(T &variable) {{
    if constexpr (__is_trivially_constructible(T) && sizeof(T) <= 2048) {{
        unsigned words[(sizeof(T) + 3) / 4];
#pragma unroll
        for (unsigned &word : words) asm("{{ .reg .b32 {MARK}; mov.b32 %0, {MARK}; }}" : "=r"(word));
        memcpy((void *)&variable, words, sizeof(T));
    }}
}}
"""

_LONGEST = 200  # words
_BEFORE_CODE = (")", "const", "noexcept", "mutable", "else", "do")
_NOT_A_LOCAL = {
    *("return", "goto", "else", "do", "case", "delete", "throw", "using", "typedef", "namespace", "struct"),
    *("class", "enum", "union", "static", "extern", "const", "constexpr", "__shared__", "__constant__", "("),
}
# On a statement's words joined by spaces, with what stood in brackets left out.
_TYPE = re.compile(r"(?:[\w$]+ (?:< [^=;]*?> )?(?::: )?){1,6}?(?=[\w$]+ (?:\[ \] )*[,;={])")
_BARE = re.compile(r"(?:^|, )([\w$]+) (?:\[ \] )*(?=[,;])")


def with_junk(source: str, macros: Macros) -> str:
    """The lines stay where they were."""
    pieces, done = [], 0
    for statement in _statements(tokenise(source)):
        text = "".join(f"{token.text} " for token in statement)
        if (
            (type_ := _TYPE.match(text))
            and not type_[0].endswith(":: ")
            and expanded(type_[0].split(), macros).isdisjoint(_NOT_A_LOCAL)
        ):
            rest = text[type_.end() :]
            # After `a = b < c`, a comma may be one between the arguments of a template.
            names = _BARE.findall(rest.partition("<")[0])
            pieces += [source[done : statement[-1].end], *(f" kcert_soil({name});" for name in names)]
            done = statement[-1].end
    return "".join([*pieces, source[done:]])


def _statements(tokens: list[Token]) -> Iterator[list[Token]]:
    """Those in the bodies of functions, without what they hold in brackets."""
    opened, statement, last = list[tuple[bool, list[Token]]](), list[Token](), ""
    for token in (token for token in tokens if token.text[0] != "#"):
        word, is_code = token.text, bool(opened) and opened[-1][0]
        statement.append(token)
        if word in ("(", "[", "{"):
            opens_code = word == "{" and (last in _BEFORE_CODE or (is_code and last in (";", "{", "}", ":")))
            opened.append((opens_code, [] if opens_code else statement))
            statement = []
        elif word in (")", "]", "}") and opened:
            was_code, outer = opened.pop()
            statement = [] if was_code else [*outer, token]
        elif word == ";":
            if is_code and len(statement) <= _LONGEST:
                yield statement
            statement = []
        last = word
