"""Cuts C++ into its declarations, and says of each what it declares and whether it is the host's alone.

This is an outline, not a parser. It decides only what NVRTC gets to see, so a mistake here shows as a
compiler error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple, TypeAlias

from basalt_cert.proofs.ptx.cuda.tokens import PASTE, Macros, Token, expanded, is_name

Span: TypeAlias = tuple[int, int]

_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_ON_DEVICE = {"__device__", "__global__", "__constant__", "__shared__", "__managed__", "_CCCL_HOST_DEVICE"}
_ON_DEVICE |= {"C10_HOST_DEVICE", "C10_DEVICE"}  # PyTorch's headers, which define these, are not read.
_CLASSES = {"struct", "class", "union"}
_FOR_BOTH_SIDES = {"constexpr", "consteval", "virtual", "override", "default", "delete", "static_assert"}
_NOT_VARIABLES = {*_CLASSES, "enum", "typedef", "using", "namespace", "concept", "const", "constexpr"}
# Their brackets are no list of parameters.
_ATTRIBUTES = {
    *("__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__align__", "__builtin_align__"),
    *("__attribute__", "__declspec", "alignas", "decltype", "requires", "noexcept", "_Pragma"),
    *("C10_LAUNCH_BOUNDS_1", "C10_LAUNCH_BOUNDS_2"),
}
_COMMON_WORDS = {*_ON_DEVICE, *_NOT_VARIABLES, "void", "template", "inline", "static", "extern"}
_BUILT_IN = {"bool", "char", "short", "int", "long", "unsigned", "float", "double", "half", "true", "false"}
_MAX_CLASS_DEPTH = 16


@dataclass(frozen=True, eq=False)
class Declaration:
    span: Span
    namespace: tuple[str, ...]
    names: frozenset[str]  # what it declares
    words: frozenset[str]  # what it mentions
    head: str  # up to its body
    is_host: bool = False
    is_function: bool = False
    is_kernel: bool = False
    is_macro: bool = False  # then `names` holds all that it might declare
    is_implicit: bool = False  # it can take effect without being named, as an operator does
    is_instantiation: bool = False  # an explicit one, of a kernel
    host_members: tuple[Span, ...] = ()


class _Part(NamedTuple):
    """A word, or a bracket together with all up to its partner."""

    text: str
    inside: Sequence[Token] = ()


def declarations(tokens: Sequence[Token], macros: Macros) -> list[Declaration]:
    return [_describe(own, namespace, macros, 0) for own, namespace in _statements(tokens, macros)]


def _statements(tokens: Sequence[Token], macros: Macros) -> Iterator[tuple[list[Token], tuple[str, ...]]]:
    """Each declaration's tokens, and its namespace. The braces of namespaces belong to none."""
    namespaces: list[list[str]] = []
    at = 0
    while at < len(tokens):
        word, ahead = tokens[at].text, [token.text for token in tokens[at : at + 16]]
        opening = list(takewhile(lambda text: text not in ("{", "=", ";", "("), ahead))
        is_scope = "namespace" in ahead[:2] or (word == "extern" and len(opening) == 2 and '"' in ahead[1])
        if word[0] == "#" or word in (";", *_CLOSERS):
            namespaces = namespaces[:-1] if word == "}" else namespaces
            at += 1
        elif word in ("public", "private", "protected") and ahead[1:2] == [":"]:
            at += 2
        elif is_scope and word in ("namespace", "inline", "extern") and ahead[len(opening) :][:1] == ["{"]:
            namespaces.append([name for name in opening[1:] if is_name(name) and name != "namespace"])
            at += len(opening) + 1
        else:
            end = _end(tokens, at, macros)
            body = macros.get(word, [])
            if body.count("{") == body.count("}"):  # Otherwise the macro opens or closes a namespace.
                own = [token for token in tokens[at:end] if token.text[0] != "#"]
                yield own, tuple(name for names in namespaces for name in names)
            at = end


def _is_whole_macro(word: str, macros: Macros) -> bool:
    """Whether the word is a macro that expands to declarations, and so needs no semicolon."""
    return word in macros and not expanded([word], macros).isdisjoint("{};")


def _end(tokens: Sequence[Token], start: int, macros: Macros) -> int:
    is_macro, depth, depths_at_if = _is_whole_macro(tokens[start].text, macros), 0, []
    has_body = None
    for at in range(start, len(tokens)):
        word, following = tokens[at].text, tokens[at + 1].text if at + 1 < len(tokens) else ""
        if word[0] == "#":  # Each arm of an `#if` may open the same brace.
            directive = tokens[at].directive[0]
            if directive.startswith("if"):
                depths_at_if.append(depth)
            elif directive.startswith("el") and depths_at_if:
                depth = depths_at_if[-1]
            elif directive == "endif":
                depths_at_if = depths_at_if[:-1]
            continue
        if word == "{" and depth == 0 and has_body is None:
            has_body = _function_names(_outline(tokens[start:at]), macros) is not None
        depth += (word in _OPENERS) - (word in _CLOSERS)
        if depth < 0:
            return at
        ends_body = word == "}" and has_body and following not in (",", "{")  # as in `: a{1}, b{2} {}`
        if depths_at_if and following.startswith("#") and tokens[at + 1].directive[0].startswith("el"):
            continue  # Each arm of an `#if` may end it, too.
        if depth == 0 and (word == ";" or ends_body or (is_macro and following != "(")):
            return at + 1
    return len(tokens)


def _outline(tokens: Sequence[Token]) -> list[_Part]:
    """The outermost level, without attributes and lists of template arguments."""
    parts: list[_Part] = []
    depth = angles = start = 0
    is_initialiser = False
    for at, (word, _) in enumerate(tokens):
        last = parts[-1].text if parts else ""
        if word in _OPENERS:
            start, depth = start if depth else at, depth + 1
        elif depth:
            depth -= word in _CLOSERS
            if not depth and not angles:
                if last in _ATTRIBUTES and word == ")":
                    parts.pop()
                elif (tokens[start].text, tokens[start + 1].text) != ("[", "["):
                    parts.append(_Part(tokens[start].text, tokens[start + 1 : at]))
        elif angles and word in "<>" and _is_comparison(tokens[at - 1 : at + 2]):
            continue
        elif word == "<" and (angles or (is_name(last) and last != "operator" and not is_initialiser)):
            angles += 1
        elif angles:
            angles -= word == ">"
        elif word[0] != "#":
            is_initialiser |= word == "="
            parts.append(_Part(word))
    return parts


def _is_comparison(around: Sequence[Token]) -> bool:
    """Only spacing tells `N < 4` and `N >= 4` from the brackets of a template."""
    if len(around) < 3 or around[0].end == around[1].start or around[0].text == "template":
        return False
    if around[1].end == around[2].start:
        return around[2].text == "="
    return around[1].text == "<" or around[2].text[0].isdigit()


def _is_pointer(group: _Part) -> bool:
    """As in `float (*name)(float)`."""
    return bool(group.inside) and group.inside[0].text in "*&"


def _names_in(tokens: Sequence[Token]) -> set[str]:
    return {token.text for token in tokens if is_name(token.text)}


def _function_names(outline: list[_Part], macros: Macros) -> set[str] | None:
    """What the function may be called; nothing for an operator; None if this is no function."""
    texts = [part.text for part in outline]
    head = list(takewhile(lambda part: part.text not in ("=", "{", "[", ":", "operator"), outline))
    if texts[len(head) :][:1] == ["operator"]:
        return set()
    calls = [
        (name.text, group.inside)
        for name, group in pairwise(head)
        if group.text == "(" and is_name(name.text) and not _is_pointer(group)
    ]
    if "typedef" in texts or not calls:
        return None
    if plain := [name for name, _ in calls if name not in macros]:
        return {plain[0]}
    if not _CLASSES.isdisjoint(texts):  # such as `struct ALIGNED(16) pair`
        return None
    return {word for name, inside in calls for word in (name, *_names_in(inside), *macros[name])}


def _other_names(outline: list[_Part]) -> set[str]:
    """Those of variables, types, aliases and enumerators."""
    names, is_enum, is_past_name = set[str](), any(part.text == "enum" for part in outline), False
    for part, following in pairwise([*outline, _Part(";")]):
        if part.text in ("=", ":", ",", "{"):
            is_past_name = part.text in ("=", ":")
        if (part.text == "{" and is_enum) or (part.text == "(" and not is_past_name and _is_pointer(part)):
            names |= _names_in(part.inside)
        elif (following.text == "(" and outline[0].text == "typedef" and not _is_pointer(following)) or (
            not is_past_name and following.text in (";", ",", "=", "[", "{", ":", "final")
        ):
            names.add(part.text)
    return set(filter(is_name, names)) - _NOT_VARIABLES


def _describe(tokens: list[Token], namespace: tuple[str, ...], macros: Macros, depth: int) -> Declaration:
    outline, texts = _outline(tokens), [token.text for token in tokens]
    head = list(takewhile(lambda token: token.text not in ("{", ";"), tokens))
    written = "".join(" " * (a.end < b.start) + b.text for a, b in pairwise([*head[:1], *head]))
    plain = Declaration((tokens[0].start, tokens[-1].end), namespace, frozenset(), frozenset(texts), written)
    if _is_whole_macro(texts[0], macros):
        made = frozenset(expanded(texts, macros))
        if kernels := _instantiated_by(texts[0], macros):
            return replace(plain, names=frozenset(kernels), words=made, is_macro=True, is_instantiation=True)
        is_host = made.isdisjoint(_ON_DEVICE | _NOT_VARIABLES - {"const"}) and "(" in macros[texts[0]]
        return replace(
            plain, names=frozenset(_made_by_macro(texts, macros)), words=made, is_host=is_host, is_macro=True
        )
    if texts[-1] not in (";", "}") and not depth:  # Cut short, which NVRTC should get to say.
        is_call = texts[-1] == ")" and texts[1:2] == ["("]  # of a macro from one of the host's headers
        return replace(plain, is_host=is_call, is_function=True, is_implicit=True)
    marks = expanded((part.text for part in outline), macros)
    if (names := _function_names(outline, macros)) is not None:
        may_serve_decltype = texts[:2] == ["template", "<"] and "{" not in marks and not depth
        return replace(
            plain,
            names=frozenset(names - {"static_assert"}),
            is_host=marks.isdisjoint(_ON_DEVICE | _FOR_BOTH_SIDES) and not may_serve_decltype,
            is_function=True,
            is_kernel="__global__" in marks,
            is_implicit=not names,
            is_instantiation="__global__" in marks and texts[0] == "template" and texts[1] != "<",
        )
    is_host_variable = marks.isdisjoint(_ON_DEVICE | _NOT_VARIABLES)
    is_misread = is_host_variable and not _ON_DEVICE.isdisjoint(texts)  # Then NVRTC had better see it.
    is_class = not marks.isdisjoint(_CLASSES) and "enum" not in marks and depth < _MAX_CLASS_DEPTH
    host_members = list(_host_members(outline, macros, depth + 1)) if is_class else []
    return replace(
        plain,
        names=frozenset(_other_names(outline)),
        words=frozenset(_outside(tokens, host_members)),
        is_host=is_host_variable and not is_misread,
        is_implicit=is_misread or texts[:2] == ["using", "namespace"],
        host_members=tuple(host_members),
    )


def _host_members(outline: list[_Part], macros: Macros, depth: int) -> Iterator[Span]:
    for own, _ in _statements(next((part.inside for part in outline if part.text == "{"), ()), macros):
        member = _describe(own, (), macros, depth)
        yield from [member.span] if member.is_function and member.is_host else member.host_members


def _instantiated_by(macro: str, macros: Macros) -> set[str]:
    """The kernels, if the macro only instantiates some, as `template __global__ void f<T>(T *);`."""
    words = [word for name in expanded([macro], macros) for word in macros.get(name, ())]
    if (
        "__global__" not in words
        or "{" in words
        or ("template", "<") in pairwise(words)
        or "template" not in words
    ):
        return set()
    return {name for name, bracket in pairwise(words) if bracket in ("<", "(") and is_name(name)}


def _made_by_macro(call: list[str], macros: Macros) -> set[str]:
    """The arguments, and the words of the macros that stand outside all brackets or in an enumeration."""
    names = set(call)
    for body in (macros[word] for word in expanded(call, macros) if word in macros):
        depths = accumulate((word in _OPENERS) - (word in _CLOSERS) for word in body)
        names |= {
            word
            for word, depth in zip(body, depths, strict=True)
            if depth <= 0 or "enum" in body or "namespace" in body
        }
    return (
        {name for name in names if name == PASTE or name[0].isalnum() or is_name(name)}
        - _COMMON_WORDS
        - _BUILT_IN
    )


def _outside(tokens: list[Token], spans: list[Span]) -> Iterator[str]:
    ahead = spans[::-1]
    for token in tokens:
        while ahead and ahead[-1][1] <= token.start:
            ahead.pop()
        if not ahead or token.start < ahead[-1][0]:
            yield token.text
