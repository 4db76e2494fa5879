"""Python imports this as it starts, since its folder leads the program's PYTHONPATH.

The program may run in an environment that has no kcert, so nothing in this folder imports it. Nor does it
import PyTorch or Triton before the program does.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = str(Path(__file__).parent)
_STAND_INS = {"torch": "kcert_torch", "triton": "kcert_driver"}


class _AfterImport:
    def __init__(self) -> None:
        self._waiting = dict(_STAND_INS)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if not (spec := next(filter(None, others), None)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_then_install(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._waiting:
                importlib.import_module(self._waiting.pop(name)).install()

        spec.loader.exec_module = execute_then_install  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterImport())
# The environment's own, which this one hides.
_hidden = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _FOLDER])
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
