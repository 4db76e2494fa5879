"""Reading files as people save them, and writing files that are never seen half-written."""

import hashlib
import json
import os
import re
import secrets
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from basalt_cert.errors import InputError, unknown

T = TypeVar("T")

MAX_SOURCE_BYTES = 1 << 20
_ROOM_NEEDED = 4 << 20  # for a certificate and its page


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES, errors: str = "strict") -> str:
    """The file's text with `\\n` line ends, whatever its Unicode encoding."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def read_toml(
    path: Path, model: type[T], migrate: Callable[[dict[str, Any]], None] | None = None
) -> tuple[T, str]:
    """The file as a validated `model`, and the digest of its text."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error
    if migrate:
        migrate(table)
    return convert(table, model, str(path)), text_digest(text)


def convert(value: object, model: type[T], where: str) -> T:
    """Validate plain data against `model`. An error names `where` and the key."""
    try:
        return msgspec.convert(value, model)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = place.strip("`.")
        raise InputError(": ".join(filter(None, (where, key, _reword(problem, model, key))))) from error


def _reword(problem: str, model: type, key: str) -> str:
    found = _type_at(model, key)
    if (match := re.match(r"Object contains unknown field `(.*)`", problem)) and isinstance(
        found, inspect.StructType
    ):
        return unknown("key", match[1], [field.encode_name for field in found.fields])
    if (match := re.match(r"Invalid enum value '(.*)'", problem)) and isinstance(found, inspect.LiteralType):
        return unknown("value", match[1], map(str, found.values))
    if match := re.match(r"Object missing required field `(.*)`", problem):
        return f"the key {match[1]!r} is missing"
    return problem[0].lower() + problem[1:]


def _type_at(model: type, key: str) -> inspect.Type | None:
    """Follow a path such as `protocol.sweep[2].level` through the model's annotations."""
    found: Any = inspect.type_info(model)
    for step in re.findall(r"\[.*?\]|\w+", key):
        if isinstance(found, inspect.StructType):
            found = next((field.type for field in found.fields if field.encode_name == step), None)
        else:
            found = getattr(found, "item_type", None) or getattr(found, "value_type", None)
        if isinstance(found, inspect.UnionType):
            found = found.types[0]
    return found  # type: ignore[no-any-return]


@contextmanager
def _staged(path: Path, data: bytes, mode: int) -> Iterator[Path]:
    """A hidden, complete copy of `data` beside `path`, gone afterwards."""
    staging = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with os.fdopen(os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staging
        finally:
            staging.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def write_new(path: Path, data: bytes, mode: int = 0o666) -> bool:
    """Create `path` whole, or return False if the name is taken. Safe against a racing process."""
    with _staged(path, data, mode) as staging:
        try:
            try:
                os.link(staging, path)
            except FileExistsError:
                raise
            except OSError:  # No hard links on this file system: claim the name, then fill it.
                path.touch(mode, exist_ok=False)
                staging.replace(path)
        except FileExistsError:
            return False
    return True


def write_over(path: Path, data: bytes) -> None:
    with _staged(path, data, 0o666) as staging:
        staging.replace(path)


def require_writable(folder: Path) -> None:
    """Fail now, not after the work, if there is no room for files in `folder`."""
    try:
        with _staged(folder / "probe", bytes(_ROOM_NEEDED), 0o600):
            pass
    except InputError as error:
        reason = getattr(error.__cause__, "strerror", error)
        raise InputError(f"{folder}: cannot write in this folder: {reason}") from error
