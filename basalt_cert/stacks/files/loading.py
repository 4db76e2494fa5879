"""Loads a user's stack file. Every mistake in it is reported with the file and the line."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.ops.examples.definition import learnt, require_same_draws
from basalt_cert.ops.users import blaming, definition_of
from basalt_cert.stacks.files.settings import SettingError, own_stack
from basalt_cert.stacks.model import Forms, Stack, StackSpec
from basalt_cert.user_files import UserFile, dependencies, run_file

_MATH_LIBRARIES = ("math", "numpy", "scipy", "torch", "jax", "cupy", "triton")
_TERMS = ("DECLARES", "DOMAIN")
run_once = cache(run_file)


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    file = terms = run_once(Path(spec.path))
    try:
        names = file.names | _solution(file, device, forms)
        names |= _for_examples(names, forms)
        names, terms = _on_the_problems_terms(names, file, forms)
        offers = names["OFFERS"] if "OFFERS" in names else _found_by_name(file, forms)
        stack = own_stack(names | {"OFFERS": offers}, device, forms, f"DECLARES in {terms.path.name}")
    except SettingError as error:
        at_fault = terms if error.name in _TERMS else file
        raise InputError(f"{at_fault.path}, line {_line_of(at_fault.tree, error)}: {error}") from error
    hints = () if "ModelNew" in names else tuple(_hints(file, set(stack.ops), forms))
    if terms is not file:
        ignored = (
            name for name in _TERMS if name in file.names and file.names[name] != terms.names.get(name)
        )
        hints += tuple(
            f"{file.path}: {name} is ignored; the terms belong in {terms.path.name}" for name in ignored
        )
    return replace(stack, hints=hints, dependencies=partial(dependencies, file, stack.arrays))


def _on_the_problems_terms(
    names: dict[str, Any], file: UserFile, forms: Forms
) -> tuple[dict[str, Any], UserFile]:
    """Whoever accepts a solution sets the terms, so they are read from the problem's file."""
    problem = next((form.problem for name, form in forms.items() if form.problem and name in names), "")
    if not problem:
        return names, file
    terms = run_once(Path(problem))
    own = {name: value for name, value in names.items() if name not in _TERMS}
    return own | {name: terms.names[name] for name in _TERMS if name in terms.names}, terms


def _for_examples(names: dict[str, Any], forms: Forms) -> dict[str, Any]:
    """A kernel of an op with example arguments is called as its reference is, on arrays of the same kind."""
    found: dict[str, Any] = {}
    for name, form in forms.items():
        if form.examples_file and not form.forward and callable(names.get(name)):
            definitions = map(definition_of, run_once(Path(form.examples_file)).names.values())
            definition = next(each for each in definitions if each and each.name == name)
            example = learnt(definition.example())
            with blaming(name, definition.reference):
                require_same_draws(example, names[name])
            found |= {name: example.flat(names[name]), "ARRAYS": names.get("ARRAYS", example.call().kind)}
    return found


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


def _found_by_name(file: UserFile, forms: Forms) -> list[str]:
    """Every function that has the name of an op, but for those imported from a library."""
    helpers = _imported_helpers(file.tree, forms)
    offers = [name for name in forms if callable(file.names.get(name)) and name not in helpers]
    if not offers:
        known = ", ".join(name for name, form in forms.items() if not form.forward)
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
        elif "OFFERS" not in file.names:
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
