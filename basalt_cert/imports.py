"""Runs code just after a library is imported, so that nobody pays for one that is never used."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Waiting(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self.cancel()
                self._then(module)

            vars(spec.loader)["exec_module"] = execute_and_tell
        return spec

    def cancel(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]


def after_import(name: str, then: Callable[[ModuleType], None]) -> Callable[[], None]:
    """At once, if it has been imported. Returns what calls it off."""
    waiting = _Waiting(name, then)
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, waiting)
    return waiting.cancel
