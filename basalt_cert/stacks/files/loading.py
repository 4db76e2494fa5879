"""Loads a user's stack file. Every mistake in it is reported with the file and the line."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.stacks.files.settings import SettingError, own_stack
from basalt_cert.stacks.model import Forms, Stack, StackSpec
from basalt_cert.user_files import UserFile, dependencies, run_file

_MATH_LIBRARIES = ("math", "numpy", "scipy", "torch", "jax", "cupy", "triton")
run_once = cache(run_file)


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    file = run_once(Path(spec.path))
    try:
        names = file.names | _solution(file, device, forms)
        offers = names["OFFERS"] if "OFFERS" in names else _found_by_name(file, spec, forms)
        stack = own_stack(names | {"OFFERS": offers}, device, forms, f"DECLARES in {file.path.name}")
    except SettingError as error:
        raise InputError(f"{file.path}, line {_line_of(file.tree, error)}: {error}") from error
    hints = () if "OFFERS" in names else tuple(_hints(file, set(stack.ops), forms))
    return replace(stack, hints=hints, dependencies=partial(dependencies, file, stack.arrays))


def _solution(file: UserFile, device: Device, forms: Forms) -> dict[str, Any]:
    """The settings that a file with a class `ModelNew` stands for."""
    problems = {name: form for name, form in forms.items() if form.problem}
    if "ModelNew" not in file.names:
        if problems and not forms.keys() & file.names.keys():
            raise InputError(f"{file.path}, line 1: lacks ModelNew, the class that is judged against Model")
        return {}
    if not problems and forms.keys() & file.names.keys():
        return {}
    if len(problems) != 1:
        raise InputError(f"{file.path}: has a class ModelNew; give its problem, and no other, with --ops")
    from basalt_cert.stacks.torch.solutions import kernel_of

    [(name, form)] = problems.items()
    return {name: kernel_of(file, form, device), "OFFERS": [name], "ARRAYS": "torch"}


def _found_by_name(file: UserFile, spec: StackSpec, forms: Forms) -> list[str]:
    """An older file may have a helper called `log`, so an op of a later edition must be asked for."""
    helpers = _imported_helpers(file.tree, forms)
    offers = [
        name
        for name, form in forms.items()
        if callable(file.names.get(name)) and name not in helpers
        if form.since <= 1
        or any(fnmatchcase(form.forward or name, each) or each == name for each in spec.ops)
    ]
    if not offers:
        known = ", ".join(name for name, form in forms.items() if form.since <= 1)
        otherwise = f"{file.path}, line 1: offers no op; define a function named one of {known}"
        raise InputError(next(_hints(file, set(), forms), otherwise))
    return offers


def _hints(file: UserFile, offered: set[str], forms: Forms) -> Iterator[str]:
    """For each function that looks like an op, and would be passed over in silence."""
    by_letters = {name.replace("_", "").lower(): name for name in forms}
    defined = [(node.name, node.lineno) for node in file.tree.body if isinstance(node, ast.FunctionDef)]
    assigned = [
        node
        for statement in file.tree.body
        if isinstance(statement, ast.Assign)
        for node in statement.targets
    ]
    defined += [
        (node.id, node.lineno)
        for node in assigned
        if isinstance(node, ast.Name) and callable(file.names.get(node.id))
    ]
    for name, line in defined:
        near = get_close_matches(name.replace("_", "").lower(), by_letters, 1, cutoff=0.8 if offered else 0.6)
        if name in offered or name.startswith("_") or not near or by_letters[near[0]] in offered:
            continue
        if name in forms:
            yield f"{file.path}, line {line}: {name} is not judged; to offer it, list it in OFFERS"
        else:
            yield f"{file.path}, line {line}: not judged: {unknown('op', name, [by_letters[near[0]]])}"


def _imported_helpers(tree: ast.Module, forms: Forms) -> set[str]:
    """`from numpy import exp`, for use inside a softmax, does not offer `exp`. `exp = numpy.exp` does."""
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    from_libraries = (node for node in imports if (node.module or "").partition(".")[0] in _MATH_LIBRARIES)
    imported: Any = {alias.asname or alias.name for node in from_libraries for alias in node.names}
    return {name for name in (forms if "*" in imported else imported) if not _definitions(tree, name)}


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
