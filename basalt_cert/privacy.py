"""Keeps the user's name and home out of certificates."""

import getpass
import os
import re
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import asdict, replace

T = TypeVar("T")


def scrub(text: str) -> str:
    """For text that kcert did not write: exceptions, a worker's output, environment variables."""
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises where there is none)
    if len(home) > 1:
        text = re.sub(re.escape(home) + r"(?![\w-])", "~", text)
    text = re.sub(r"(?:/home/|/Users/|[A-Z]:\\Users\\)[^/\\\s'\"]+", "~", text)
    with suppress(OSError, KeyError):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(getpass.getuser())}(?![A-Za-z0-9])", "<user>", text)
    return printable_everywhere(text)


def printable_everywhere(text: str) -> str:
    """A lone surrogate, as an undecodable file name leaves, fits no encoding."""
    return text.encode(errors="replace").decode()


def scrubbed(record: T) -> T:
    """A copy with all of its text scrubbed."""

    def walk(value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return replace(value, **{name: walk(field) for name, field in asdict(value).items()})
        if isinstance(value, dict):
            return {walk(key): walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(walk, value))
        return scrub(value) if isinstance(value, str) else value

    return cast(T, walk(record))
