"""Remembers, on this machine alone, where the files behind a certificate's digests are.

A certificate holds no path. And since `replay` looks here, it runs only files that this user has run.
"""

from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.files import read_text, text_digest, write_over
from basalt_cert.home import cache_dir


def remember(digest: str, path: Path) -> None:
    try:
        write_over(cache_dir("known_files") / text_digest(digest), bytes(path.absolute()))
    except InputError:
        return  # Only a convenience is lost: `replay` can be given the file.


def recall(digest: str) -> Path | None:
    try:
        path = Path(read_text(cache_dir("known_files") / text_digest(digest), errors="surrogateescape"))
        return path if path.is_file() else None
    except (InputError, OSError, ValueError):
        return None
