"""A kernel's source files: parsing them, and running their top level without their test harness."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from basalt_cert.errors import InputError
from basalt_cert.files import read_text, text_digest
from basalt_cert.proofs.nki import syntax
from basalt_cert.proofs.nki.api import modules
from basalt_cert.proofs.nki.expressions import Frame
from basalt_cert.proofs.nki.machine import current
from basalt_cert.proofs.nki.statements import Interpreter
from basalt_cert.proofs.nki.stops import Rejected, Unmodelled, Violation
from basalt_cert.proofs.nki.values import Items, Module, Unusable


@dataclass
class Sources:
    """The files read so far, by their names relative to `folder`."""

    folder: Path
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
        self._loaded: dict[str, Module] = {}
        self._interpreter = Interpreter(self._import)

    def load(self, file: str) -> Module:
        if file not in self._loaded:
            machine = current()
            frame = Frame(file, names={"__name__": Path(file).stem})
            self._loaded[file] = Module(Path(file).stem, frame.names)
            outer = machine.is_importing, machine.place
            machine.is_importing = True
            for statement in self._sources.tree(file).body:
                self._top_level(statement, frame)
            machine.is_importing, machine.place = outer
        return self._loaded[file]

    def _top_level(self, statement: ast.stmt, frame: Frame) -> None:
        try:
            self._interpreter.run([statement], frame)
        except (Unmodelled, Violation, Rejected) as stop:
            changed = {
                name for name in syntax.names(statement) if isinstance(frame.names.get(name), Items | dict)
            }
            why = Unusable(Unmodelled(str(stop), stop.place or current().place))
            frame.names.update(dict.fromkeys({*syntax.bindings(statement), *changed}, why))

    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                frame.names[alias.asname or name] = self._find(name, frame)
            elif alias.name != "*":
                dotted = ".".join(filter(None, (node.module, alias.name)))
                frame.names[alias.asname or alias.name] = self._find(dotted, frame, node.level)
            elif isinstance(module := self._find(node.module or "", frame, node.level), Module):
                frame.names.update((k, v) for k, v in module.members.items() if not k.startswith("_"))

    def _find(self, dotted: str, frame: Frame, level: int = 0) -> Any:
        """One of our models, or a file beside the importing one."""
        parts = dotted.split(".")
        found: Any = None if level else modules(current().limits).get(parts[0])
        used = 1
        if found is None:
            folder = Path(frame.file).parent.joinpath(*[".."] * (level - 1))
            for used in range(1, len(parts) + 1):
                file = f"{folder.joinpath(*parts[:used]).as_posix()}.py"
                if (self._sources.folder / file).is_file():
                    found = self.load(file)
                    break
        for part in parts[used:]:
            found = found.members.get(part) if isinstance(found, Module) else None
        return Unusable(Unmodelled(f"`{dotted}` is not modelled")) if found is None else found
