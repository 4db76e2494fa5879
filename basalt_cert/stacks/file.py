"""Loads a user's stack file. Every mistake in it is reported with the file and the line."""

import ast
import sys
import traceback
import types
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.files import read_text, text_digest
from basalt_cert.numerics.ops import OPS
from basalt_cert.stacks.model import Stack, StackSpec
from basalt_cert.stacks.own import SettingError, own_stack

_MATH_LIBRARIES = ("math", "numpy", "scipy", "torch", "jax", "cupy", "triton")


def load(spec: StackSpec, device: Device) -> Stack:
    path = Path(spec.path)
    tree, names = _execute(path, read_text(path))
    helpers = _imported_helpers(tree)
    names = {
        name: value
        for name, value in names.items()
        if name not in OPS or (callable(value) and name not in helpers)
    }
    if not names.keys() & OPS.keys():
        raise InputError(_no_op(path, tree))
    try:
        stack = own_stack(names, device, f"DECLARES in {path.name}")
    except SettingError as error:
        raise InputError(f"{path}, line {_line_of(tree, error)}: {error}") from error
    return replace(stack, versions=_imported_versions(tree, stack.arrays))


def _execute(path: Path, text: str) -> tuple[ast.Module, dict[str, Any]]:
    module = types.ModuleType(f"kcert_stack_{text_digest(ascii(str(path)))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # It may import its neighbours, but last: a file named torch.py must not stand in for PyTorch.
    sys.path.append(str(path.parent))
    try:
        tree = ast.parse(text, str(path))
        exec(compile(tree, str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename or path}, line {error.lineno or 1}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        mend = "; install it in the environment that kcert runs in" if isinstance(error, ImportError) else ""
        raise InputError(f"{place}: does not import: {describe(error)}{mend}") from error
    return tree, vars(module)


def _imported_helpers(tree: ast.Module) -> set[str]:
    """`from numpy import exp`, for use inside a softmax, does not offer `exp`. `exp = numpy.exp` does."""
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    imported = {
        a.asname or a.name
        for n in imports
        if (n.module or "").partition(".")[0] in _MATH_LIBRARIES
        for a in n.names
    }
    return {name for name in (OPS if "*" in imported else imported) if not _definitions(tree, name)}


def _definitions(tree: ast.Module, name: str) -> list[ast.stmt]:
    def defines(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return node.name == name
        return any(
            isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id == name for n in ast.walk(node)
        )

    return list(filter(defines, tree.body))


def _line_of(tree: ast.Module, error: SettingError) -> int:
    """The line of the string that the message quotes first, or else of the setting."""
    for statement in _definitions(tree, error.name):
        quoted = "".join(str(error).split("'")[1:2])
        strings = (
            node for node in ast.walk(statement) if isinstance(node, ast.Constant) and node.value == quoted
        )
        return next(strings, statement).lineno
    return 1


def _no_op(path: Path, tree: ast.Module) -> str:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and get_close_matches(node.name.lower(), OPS):
            return f"{path}, line {node.lineno}: offers no op: {unknown('op', node.name, OPS)}"
    return f"{path}, line 1: offers no op; define a function named one of {', '.join(OPS)}"


def _imported_versions(tree: ast.Module, arrays: str) -> dict[str, str]:
    imported = {arrays}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module or "")
    packages = sorted({name.partition(".")[0] for name in imported} - sys.stdlib_module_names)
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {name: str(number) for name, number in found.items() if number}
