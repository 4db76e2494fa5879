"""A user's stack file: a Python module with ops by name, and a few optional settings."""

import ast
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.files import read_text, text_digest
from basalt_cert.numerics.declarations import CHOICES, Declaration, declared_value
from basalt_cert.numerics.formats import format_name
from basalt_cert.numerics.ops import OPS
from basalt_cert.stacks.catalogue import ARRAY_KINDS, STACKS
from basalt_cert.stacks.model import Stack, StackSpec

_SETTINGS = ("ARRAYS", "DTYPES", "DECLARES", "SCHEDULES")


def load(spec: StackSpec, device: Device) -> Stack:
    path = Path(spec.path)
    text = read_text(path)
    tree, names = _execute(path, text)

    @contextmanager
    def reading(name: str) -> Iterator[Any]:
        try:
            yield names.get(name)
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(tree, name)}: {name}: {error}") from error

    for name in names:
        # A misspelt setting would be ignored in silence, and the kernels judged by the wrong rules.
        if name not in _SETTINGS and name.isupper() and get_close_matches(name, _SETTINGS, cutoff=0.85):
            near = get_close_matches(name, _SETTINGS, n=1)[0]
            if near not in names and isinstance(names[name], list | tuple | dict):
                with reading(name):
                    raise InputError(unknown("setting", name, _SETTINGS))
    ops = {name: names[name] for name in OPS if _is_own(names.get(name))}
    if not ops:
        raise InputError(_no_op(path, tree))
    for name in ops:
        with reading(name) as function:
            _check_arity(name, function)
    with reading("ARRAYS") as arrays:
        kind = _array_kind(arrays or "numpy")
    with reading("DTYPES") as dtypes:
        formats = tuple(_dtype(dtype) for dtype in _listed(["float32"] if dtypes is None else dtypes))
    with reading("DECLARES") as declares:
        declarations = tuple(_declarations(declares or {}, f"DECLARES in {path.name}"))
    with reading("SCHEDULES") as schedules:
        by_op = _schedules(schedules, ops)
    memory = import_module(f"basalt_cert.stacks.{STACKS[kind].module}").memory_on(device)
    return Stack(memory, ops, formats, _imported_versions(tree, kind), declarations, by_op)


def _execute(path: Path, text: str) -> tuple[ast.Module, dict[str, Any]]:
    module = types.ModuleType(f"kcert_stack_{text_digest(str(path))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # So that it can import its neighbours, as a script can.
    try:
        tree = ast.parse(text, str(path))
        exec(compile(tree, str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        mend = "; install it in the environment that kcert runs in" if isinstance(error, ImportError) else ""
        raise InputError(f"{place}: does not import: {describe(error)}{mend}") from error
    return tree, vars(module)


def _line_of(tree: ast.Module, name: str) -> int:
    for node in ast.walk(tree):
        stored = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
        if stored or (isinstance(node, ast.FunctionDef) and node.name == name):
            return int(getattr(node, "lineno", 1))
    return 1


def _is_own(value: object) -> bool:
    """`from math import exp` in a softmax kernel does not offer `exp`."""
    return callable(value) and getattr(value, "__module__", None) != "math"


def _no_op(path: Path, tree: ast.Module) -> str:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and get_close_matches(node.name.lower(), OPS):
            return f"{path}, line {node.lineno}: offers no op: {unknown('op', node.name, OPS)}"
    return f"{path}, line 1: offers no op; define a function named one of {', '.join(OPS)}"


def _check_arity(name: str, function: Callable[..., Any]) -> None:
    operands = [operand.name for operand in OPS[name].operands]
    try:
        inspect.signature(function).bind(*operands)
    except TypeError as error:
        raise InputError(f"must be callable as {name}({', '.join(operands)}): {error}") from error
    except ValueError:  # A built-in with no signature to check.
        pass


def _array_kind(arrays: object) -> str:
    kind = str(arrays).lower()
    if kind not in ARRAY_KINDS:
        raise InputError(unknown("kind of arrays", str(arrays), ARRAY_KINDS))
    if not STACKS[kind].installed():
        raise InputError(f"{kind} is not installed: {STACKS[kind].install}")
    return kind


def _listed(value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set | dict) else [value]
    if not items:
        raise InputError("is empty")
    return items


def _dtype(value: object) -> str:
    return format_name(getattr(value, "__name__", str(value)))


def _declarations(declares: object, source: str) -> Iterator[Declaration]:
    if not isinstance(declares, dict):
        raise InputError('must be a dict such as {"subnormals": "flush"}')
    for key, value in declares.items():
        if not isinstance(value, dict):
            yield Declaration(str(key), declared_value(str(key), value), source)
            continue
        op, _, dtype = str(key).partition(".")
        if op not in OPS:
            raise InputError(f"{key} takes a value, not a dict" if op in CHOICES else unknown("op", op, OPS))
        dtypes = (format_name(dtype),) if dtype else ()
        for inner, said in value.items():
            yield Declaration(str(inner), declared_value(str(inner), said), source, (op,), dtypes)


def _schedules(schedules: object, ops: dict[str, Callable[..., Any]]) -> dict[str, tuple[str, ...]]:
    if schedules is None:
        return {}
    names = tuple(_listed(schedules))
    if not all(isinstance(name, str) for name in names):
        raise InputError('must be a list of names such as ["tile16", "tile32"]')
    taking = [op for op, function in ops.items() if _takes_schedule(function)]
    if not taking:
        raise InputError(
            "no op has a parameter `schedule`; write for instance def matmul(a, b, schedule=None)"
        )
    return dict.fromkeys(taking, names)


def _takes_schedule(function: Callable[..., Any]) -> bool:
    try:
        return "schedule" in inspect.signature(function).parameters
    except ValueError:
        return False


def _imported_versions(tree: ast.Module, kind: str) -> dict[str, str]:
    imported = {kind}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module or "")
    packages = sorted({name.partition(".")[0] for name in imported} - sys.stdlib_module_names)
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return {name: str(number) for name, number in found.items() if number}
