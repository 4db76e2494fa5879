"""Bounds checks on a thread's own arrays, added to a copy of the CUDA source.

An index past such an array is undefined. NVRTC may drop the access, which leaves PTX that is right, while
another compiler makes a wrong kernel of the same source.
"""

import re

CHECKS = """
template <class T, unsigned long N> struct kcert_array;
template <class T> __device__ T &kcert_checked(T &other) { return other; }
template <class T, unsigned long N>
__device__ kcert_array<T, N> kcert_checked(T (&cells)[N]) { return {cells}; }
template <class T, unsigned long N> struct kcert_array {
    T *cells;
    template <class I> __device__ decltype(auto) operator[](I i) const {
        if ((unsigned long)i >= N) __trap();
        return kcert_checked(cells[i]);
    }
    __device__ operator T *() const { return cells; }
};
"""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*#[^\n]*", re.DOTALL | re.MULTILINE)
# A statement that starts with two names, as `float sums[4] = {0}, top` does.
_DECLARATION = re.compile(r"(?<=[;{}])\s*(?!(?:return|else|do|case)\b)\w[\w:<>]*[\s*]+\w[^;(]*[;(]")
_DECLARATOR = re.compile(r"(?:\w\s+|[,*]\s*)(?=(\w+)\s*\[)")
# An array in a structure, as in `fragments[i].x[j]`.
_MEMBER = re.compile(
    r"(?<![\w.&:])(?<!->)(?:kcert_checked\(\w+\)|[A-Za-z_]\w*)(?:\[[^\[\]]*\])*\.\w+(?=\s*\[)"
)
_NOT_PRIVATE = re.compile(r"\b(__shared__|__constant__|__device__|extern|static|typedef)\b")


def _without_comments(source: str) -> str:
    return _COMMENT.sub(lambda match: re.sub(r"\S", " ", match[0]), source)


def with_checks(source: str) -> str:
    """The lines stay where they were."""
    code = _without_comments(source)
    names, declarators = set(), set()
    for statement in _DECLARATION.finditer(code):
        for declarator in _DECLARATOR.finditer(code, statement.start(), statement.end()):
            declarators.add(declarator.end())
            if not _NOT_PRIVATE.search(statement[0]):
                names.add(declarator[1])

    def checked(use: re.Match[str]) -> str:
        is_access = use[1] in names and use.start() not in declarators and code[use.start()] != " "
        return f"kcert_checked({use[1]})" if is_access else use[0]

    def checked_member(use: re.Match[str]) -> str:
        return use[0] if code[use.start()] == " " else f"kcert_checked({use[0]})"

    # Not an address, which may be one past the end.
    plain = re.sub(r"(?<![\w.&])(?<!->)(\w+)(?=\s*\[)", checked, source)
    code = _without_comments(plain)
    return _MEMBER.sub(checked_member, plain)
