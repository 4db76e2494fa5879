"""Python source for a reproducer: functions lifted from our modules, and arrays as literals."""

import ast
import base64
import os
import textwrap
import zlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from basalt_cert.numerics.formats import Array

_MOST_SPELLED_OUT = 256


def _bound_names(node: ast.stmt) -> set[str]:
    match node:
        case ast.FunctionDef(name=name):
            return {name}
        case ast.ImportFrom(module=str(module)) if module.startswith("basalt_cert"):
            return set()
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name for alias in aliases}
        case ast.Assign(targets=[target]):
            return {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
    return set()


def _source_of(module: str) -> str:
    spec = find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).read_text(encoding="utf-8")


def lifted(modules: Iterable[str], names: Iterable[str]) -> str:
    """Those functions with all that they use, read from source so that nothing is imported here."""
    texts = [_source_of(module) for module in modules]
    statements = [(node, text.splitlines()) for text in texts for node in ast.parse(text).body]
    needed, before = set(names), set[str]()
    while needed != before:
        before = set(needed)
        for node, _ in statements:
            if _bound_names(node) & needed:
                needed |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
    parts = []
    for node, lines in statements:
        if _bound_names(node) & needed:
            first = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
            gap = "\n\n" if isinstance(node, ast.FunctionDef) else ""
            parts.append(gap + "\n".join(lines[first - 1 : node.end_lineno]))
    return "\n".join(dict.fromkeys(parts))


def packed(data: bytes, dtype: str) -> str:
    rows = textwrap.wrap(base64.b64encode(zlib.compress(data, 9)).decode(), 96)
    return "unpack(\n" + "".join(f'        "{row}"\n' for row in rows) + f'        , "{dtype}")'


def literal(values: Array) -> str:
    """Floats of every format as float32, which holds them all exactly."""
    plain = values if values.dtype.kind in "biu" else values.astype(np.float32)
    payloads = plain.dtype.kind == "f" and (np.isnan(plain) & (plain.view("u4") != 0x7FC00000)).any()
    if plain.size > 1 and (plain == plain.flat[0]).all() and plain.flat[0] != 0:
        return f'np.full({plain.shape}, {plain.flat[0].item()}, "{plain.dtype}")'
    if plain.size > _MOST_SPELLED_OUT or payloads:
        return f"{packed(plain.tobytes(), plain.dtype.name)}.reshape{plain.shape}"
    return textwrap.fill(f'np.array({plain.tolist()}, "{plain.dtype}")', 100, subsequent_indent=" " * 8)


def path_literal(path: str) -> str:
    """Source for a file's path that does not tell whose home it is in."""
    home = os.path.realpath(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is none)
    if Path(home).parent != Path(home) and Path(path).is_relative_to(home):
        return f"str(Path.home() / {Path(path).relative_to(home).as_posix()!r})"
    return repr(path)
