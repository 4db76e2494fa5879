"""Results kept between runs. A cache that is damaged, locked or full only costs time."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from basalt_cert.home import cache_dir

T = TypeVar("T")

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS forms (arch INTEGER, key INTEGER, text TEXT, PRIMARY KEY (arch, key));
"""
_LOCK_SECONDS = 1.0


@cache
def model_version() -> str:
    """A digest of the audit's own code and tables, so that no change to them can meet a stale result."""
    package = Path(__file__).parent
    sources = sorted([*package.glob("*.py"), *package.glob("data/*.toml")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class Cache:
    """May be shared by threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        path = cache_dir("audit") / f"{model_version()}.sqlite"
        try:
            self._database = _connect(path)
        except sqlite3.Error as error:
            if error.sqlite_errorname in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                with suppress(OSError):
                    path.unlink()
            self._database = _connect(":memory:")

    def close(self) -> None:
        """A thread that outlives the audit then finds nothing, and keeps nothing."""
        with self._lock:
            self._database.close()

    def get(self, key: str, model: type[T]) -> T | None:
        for (value,) in self._read("SELECT value FROM results WHERE key = ?", key):
            with suppress(msgspec.DecodeError, TypeError):
                return msgspec.msgpack.decode(value, type=model)
        return None

    def keep(self, results: Iterable[tuple[str, object]]) -> None:
        rows = [(key, msgspec.msgpack.encode(value)) for key, value in results]
        self._write("REPLACE INTO results VALUES (?, ?)", rows)

    def forms(self, arch: int) -> dict[int, str]:
        return dict(self._read("SELECT key, text FROM forms WHERE arch = ?", arch))

    def keep_forms(self, arch: int, texts: dict[int, str]) -> None:
        self._write("REPLACE INTO forms VALUES (?, ?, ?)", [(arch, *item) for item in texts.items()])

    def _read(self, query: str, value: object) -> list[Any]:
        with self._lock, suppress(sqlite3.Error):
            return self._database.execute(query, (value,)).fetchall()
        return []

    def _write(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        with self._lock, suppress(sqlite3.Error), self._database:
            self._database.executemany(statement, rows)


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=_LOCK_SECONDS, check_same_thread=False)
    try:
        database.executescript(_SCHEMA)
    except sqlite3.Error:
        database.close()
        raise
    return database
