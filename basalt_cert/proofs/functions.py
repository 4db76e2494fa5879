"""Loads users' Python functions."""

import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.files import read_text, text_digest


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    path: Path

    def place(self, error: BaseException) -> str:
        """The last line of the function's file that the error passed through."""
        return _place(self.path.name, self.path, error)


def _place(shown: str, path: Path, error: BaseException) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    return f"{shown}:{lines[-1]}" if lines else shown


def load(proof_file: Path, side: str, given: str, digests: dict[str, str]) -> Function:
    """The function that `given` names. Each side gets a module of its own, so the two share no state."""
    file, _, name = given.rpartition(":")
    path = proof_file.parent / file
    text = read_text(path)
    digests[file] = text_digest(text)
    module = sys.modules[f"kcert_{side}"] = types.ModuleType(f"kcert_{side}")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # So that it can import its neighbours, as a script can.
    try:
        exec(compile(text, str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{_place(str(path), path, error)}: does not import: {describe(error)}") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        problem = unknown("function", name, functions) if functions else f"{file} has no function"
        raise InputError(f"{proof_file}: {side}: {problem}")
    return Function(functions[name], path)


def neighbours(folder: Path) -> dict[str, str]:
    """Digests of the modules that were imported from beside the proof file."""
    root = folder.resolve()
    loaded = [(name, vars(module).get("__file__")) for name, module in sys.modules.copy().items() if module]
    files = [(name, Path(file).resolve()) for name, file in loaded if file and file.endswith(".py")]
    return {
        path.relative_to(root).as_posix(): text_digest(read_text(path, errors="replace"))
        for name, path in files
        if path.is_relative_to(root)
        and path.relative_to(root).parts[0].removesuffix(".py") == name.split(".")[0]
    }
