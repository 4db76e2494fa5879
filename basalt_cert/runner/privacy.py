"""Keeps the user's name and home out of certificates."""

import getpass
import os
import re
from contextlib import suppress


def scrub(text: str) -> str:
    """For text that kcert did not write: exceptions, a worker's output, environment variables."""
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises where there is none)
    if len(home) > 1:
        text = re.sub(re.escape(home) + r"(?![\w-])", "~", text)
    text = re.sub(r"(?:/home/|/Users/|[A-Z]:\\Users\\)[^/\\\s'\"]+", "~", text)
    with suppress(OSError, KeyError):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(getpass.getuser())}(?![A-Za-z0-9])", "<user>", text)
    return text.encode(errors="replace").decode()
