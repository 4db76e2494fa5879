"""A kernel's source files: parsing them, and running their top level without their test harness."""

import ast
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from basalt_cert.errors import InputError, unknown
from basalt_cert.files import read_text, text_digest
from basalt_cert.proofs.nki import objects, operators, syntax
from basalt_cert.proofs.nki.api import modules
from basalt_cert.proofs.nki.expressions import Frame
from basalt_cert.proofs.nki.machine import current
from basalt_cert.proofs.nki.statements import Interpreter
from basalt_cert.proofs.nki.stops import Rejected, Unmodelled, Violation
from basalt_cert.proofs.nki.values import Items, Module, Unusable, usable

_PACKAGE = "__init__.py"


@dataclass
class Sources:
    """The files read so far, by their names relative to `folder`."""

    folder: Path
    import_paths: tuple[Path, ...] = ()
    trees: dict[str, ast.Module] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)

    def tree(self, name: str) -> ast.Module:
        if name not in self.trees:
            path = self.folder / name
            text = read_text(path)
            try:
                compile(text, name, "exec", dont_inherit=True)  # finds more than the parser, and runs nothing
                self.trees[name] = ast.parse(text)
            except SyntaxError as error:
                raise InputError(f"{path}: line {error.lineno or 1}: syntax error: {error.msg}") from error
            except (ValueError, RecursionError, MemoryError) as error:
                raise InputError(f"{path}: cannot be parsed as Python: {error}") from error
            self.digests[name] = text_digest(text)
        return self.trees[name]


class Loader:
    """Imports for one run. A name whose definition we cannot follow is refused only if it is used."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._loaded: dict[Path, Module] = {}  # by real path, so that no class is made twice
        self._main: Path | None = None
        self._interpreter = Interpreter(self._import)

    def load(self, file: str) -> Module:
        self._main = self._main or Path(file)
        if (key := (self._sources.folder / file).resolve()) not in self._loaded:
            machine, tree = current(), self._sources.tree(file)
            name = Path(file).parent.name if Path(file).name == _PACKAGE else Path(file).stem
            frame = Frame(file, names={"__name__": name}, scopes=())
            self._loaded[key] = Module(name, frame.names, is_file=True)
            outer = machine.is_importing, machine.place, machine.scopes
            machine.is_importing, machine.scopes = True, ()
            try:
                for statement in tree.body:
                    self._top_level(statement, frame, tree)
            finally:
                machine.is_importing, machine.place, machine.scopes = outer
        return self._loaded[key]

    def resolve(self, file: str, dotted: str) -> Any:
        """What a proof file means by `dotted`: a name in the kernel's `file`, or else one to import."""
        first, *rest = dotted.split(".")
        known = self.load(file).members
        if first in known:
            found = usable(known[first])
        elif (found := self._module([first], file, 0)) is None:
            raise InputError(f"{file}: {unknown('name', first, _public(known))}")
        for used, name in enumerate(rest, 1):
            if isinstance(found, Module) and name not in found.members:
                self._module([first, *rest[:used]], file, 0)
            if objects.is_own_class(found) and not hasattr(found, name):
                raise InputError(f"{dotted}: {unknown('member', name, _public(dir(found)))}")
            found = operators.attribute(found, name)
        return found

    def _top_level(self, statement: ast.stmt, frame: Frame, tree: ast.Module) -> None:
        try:
            self._interpreter.run([statement], frame)
        except (Unmodelled, Violation, Rejected) as stop:
            _spoil(statement, tree, frame, Unusable(Unmodelled(str(stop), stop.place or current().place)))

    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                parts = alias.name.split(".")
                found = self._module(parts, frame.file, 0)
                if not alias.asname:
                    found = self._module(parts[:1], frame.file, 0)
                frame.assign(alias.asname or parts[0], found or _missing(alias.name))
                continue
            parts = node.module.split(".") if node.module else []
            module = self._module(parts, frame.file, node.level)
            if alias.name == "*":
                frame.names.update(_exported(module) if module else {})
            elif module and alias.name in module.members:
                frame.assign(alias.asname or alias.name, module.members[alias.name])
            else:
                found = self._module([*parts, alias.name], frame.file, node.level)
                frame.assign(alias.asname or alias.name, found or _missing(".".join([*parts, alias.name])))

    def _module(self, parts: list[str], importer: str, level: int) -> Module | None:
        """One of our models, or a file of the kernel's."""
        found: Any = None if level else modules(current().limits).get(parts[0])
        if found is not None:
            for part in parts[1:]:
                found = found.members.get(part) if isinstance(found, Module) else None
            return found if isinstance(found, Module) else None
        if level:
            root = Path(importer).parent.joinpath(*[".."] * (level - 1))
            found = self._at(root) if not parts else None
        else:
            root = next((root for root in self._roots(importer) if self._exists(root / parts[0])), Path())
        for used, part in enumerate(parts, 1):
            parent, found = found, self._at(root.joinpath(*parts[:used]))
            if found is None:
                return None
            if parent:
                parent.submodules[part] = found
        return found  # type: ignore[no-any-return]

    def _roots(self, importer: str) -> Iterator[Path]:
        """Where an absolute import is looked for, in order."""
        yield from self._sources.import_paths
        for file in (self._main or Path(), Path(importer)):
            folder = file.parent
            yield folder
            while (self._sources.folder / folder / _PACKAGE).is_file():
                folder = Path(os.path.normpath(folder / ".."))
                yield folder
        yield Path()

    def _exists(self, path: Path) -> bool:
        return (self._sources.folder / f"{path}.py").is_file() or (self._sources.folder / path).is_dir()

    def _at(self, path: Path) -> Module | None:
        path = Path(os.path.normpath(path))
        for file in (path / _PACKAGE, Path(f"{path}.py")):
            if (self._sources.folder / file).is_file():
                return self.load(file.as_posix())
        if (self._sources.folder / path).is_dir():  # a package with no `__init__.py`
            return self._loaded.setdefault((self._sources.folder / path).resolve(), Module(path.name, {}))
        return None


def _missing(dotted: str) -> Unusable:
    return Unusable(Unmodelled(f"`{dotted}` is not modelled, and no file of that name was found"))


def _public(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def _exported(module: Module) -> dict[str, Any]:
    listed = usable(module.members.get("__all__", _public(module.members)))
    return {name: module.members[name] for name in listed if name in module.members}


def _spoil(statement: ast.stmt, tree: ast.Module, frame: Frame, why: Unusable) -> None:
    """Only a part of `statement` has run, so we no longer know whatever it might have changed."""
    spoilt = set(syntax.bindings(statement))
    is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
    for node in () if is_definition else syntax.reached(statement, tree):
        match node:
            case ast.Global(names):
                spoilt.update(names)
            case ast.Name(name) if isinstance(frame.names.get(name), Items | dict | objects.KernelObject):
                spoilt.add(name)
            case ast.Attribute(ast.Name(name), member, ast.Store()):
                if isinstance(owner := frame.names.get(name), Module) and owner.is_file:
                    owner.members[member] = why
                elif objects.is_own_class(owner):
                    spoilt.add(name)
    frame.names.update(dict.fromkeys(spoilt, why))
