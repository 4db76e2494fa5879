"""Runs a Python file of the user's, and finds what it depends on. Every mistake is reported with its line."""

import ast
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from basalt_cert.errors import InputError, describe
from basalt_cert.files import read_text, text_digest

_PACKAGE_DEPTH = 5  # how many dots a relative import may have


@dataclass(frozen=True)
class UserFile:
    path: Path
    tree: ast.Module
    names: dict[str, Any]


@dataclass(frozen=True)
class Dependencies:
    modules: dict[str, str]  # the digests of the user's own, by name
    packages: dict[str, str]  # versions
    variables: dict[str, str]  # the digests of those that the code names and that are set; they may be secret


def run_file(path: Path) -> UserFile:
    module = types.ModuleType(f"kcert_file_{text_digest(ascii(str(path)))[:8]}")
    module.__file__, text = str(path), read_text(path)
    sys.modules[module.__name__] = module
    # It may import its neighbours, but last: a file named torch.py must not stand in for PyTorch.
    sys.path.append(str(path.parent))
    try:
        tree = ast.parse(text, str(path))
        if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)):
            module.__package__ = _package_for(path)
        exec(compile(tree, str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename or path}, line {error.lineno or 1}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        reason = (
            describe(error).replace(f"{module.__package__}", "") if module.__package__ else describe(error)
        )
        raise InputError(f"{place_in(path, error)}: does not import: {reason}{advice_for(error)}") from error
    return UserFile(path, tree, vars(module))


def _package_for(path: Path) -> str:
    """Makes packages of the folders above a file, so that its relative imports work."""
    name = f"kcert_folder_{text_digest(ascii(str(path.parent)))[:8]}"
    for depth, folder in enumerate(reversed(path.absolute().parents[:_PACKAGE_DEPTH])):
        name += "._" if depth else ""
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [str(folder)]
    return name


def advice_for(error: BaseException) -> str:
    """What would mend a file that does not import or start, where the error tells."""
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    if re.search(r"cuda|nvcc|nvidia", f"{missing or error}", re.IGNORECASE):
        return "; it needs CUDA, so run it on a machine with an NVIDIA card and a CUDA build of its libraries"
    is_package = missing and not missing.startswith("kcert_folder_")
    return "; install it in the environment that kcert runs in" if is_package else ""


def place_in(path: Path, error: BaseException) -> str:
    """The file, and the last of its lines that the error passed through."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield (node.module or "").partition(".")[0]


def _users_modules() -> dict[str, Path]:
    """All that has been imported from outside Python's own folders and kcert."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    installed = tuple(os.path.realpath(folder) + os.sep for folder in [*folders, str(Path(__file__).parent)])
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    beside_metadata = tuple(
        f"{entry}{os.sep}" for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))
    )
    return {
        name: Path(file)
        for name, file in sorted(files.items())
        if isinstance(file, str) and not name.startswith(("kcert_file_", "__", "sitecustomize"))
        if not file.startswith(beside_metadata) and not os.path.realpath(file).startswith(installed)
        if Path(file).is_file()
    }


def dependencies(file: UserFile, also: str = "") -> Dependencies:
    """As of now, so that what a kernel imports when it is first called counts too."""
    return _dependencies(_users_modules(), [file.tree], also)


def imported_so_far(script: Path | None) -> Dependencies:
    """Of a whole program."""
    return _dependencies(_users_modules() | ({script.name: script} if script else {}), [], "torch")


def _dependencies(files: dict[str, Path], trees: list[ast.Module], also: str) -> Dependencies:
    modules = {}
    for name, path in files.items():
        data, name = path.read_bytes(), re.sub(r"^kcert_folder_\w+(\._)*", "", name)
        text = decode_source(data) if path.suffix == ".py" else data.decode("latin-1")
        modules[name] = text_digest(text)
        if path.suffix == ".py":
            trees.append(ast.parse(text))
    packages = sorted({also, *(name for tree in trees for name in _imported(tree))} - sys.stdlib_module_names)
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    texts = {str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return Dependencies(
        modules,
        {name: str(number) for name, number in versions.items() if number},
        {name: f"sha256:{text_digest(os.environ[name])[:16]}" for name in sorted(texts & set(os.environ))},
    )
