"""Keeps the trials of fixed cases, so that other stacks and later runs need not work them out again.

It is only a cache. Whatever goes wrong with it, the trial is made afresh.
"""

import hashlib
import pickle
import sqlite3
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from basalt_cert.home import cache_dir
from basalt_cert.trials.trial import Trial

MAX_BYTES = 448 << 20  # Its journal needs some room too.
_MAX_TRIAL_BYTES = 4 << 20
_PAGE_BYTES = 1 << 14
_SOURCES = ("numerics", "ops", "contract", "trials")  # the packages on which a trial depends
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA journal_size_limit = {16 << 20};
PRAGMA max_page_count = {MAX_BYTES // _PAGE_BYTES};
CREATE TABLE IF NOT EXISTS trials (key TEXT PRIMARY KEY, checksum INTEGER, trial BLOB);
"""


def _code_digest() -> str:
    package, digest = (
        Path(__file__).parents[1],
        hashlib.sha256(f"{np.__version__} {ml_dtypes.__version__}".encode()),
    )
    for path in sorted(path for name in _SOURCES for path in (package / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class Store:
    def __init__(self, folder: Path) -> None:
        self._version = _code_digest()
        self._path, self._is_full = folder / f"{self._version}.sqlite", False
        for stale in (each for each in folder.iterdir() if not each.name.startswith(self._version)):
            with suppress(OSError):
                stale.unlink()
        self._database: sqlite3.Connection | None = None
        try:
            self._database = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self._give_up(error)

    def _give_up(self, error: sqlite3.Error) -> None:
        name = getattr(error, "sqlite_errorname", "")
        self._is_full |= name == "SQLITE_FULL"
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            self._database = None
            for damaged in self._path.parent.glob(f"{self._path.name}*"):
                with suppress(OSError):
                    damaged.unlink()

    def _checksum(self, key: str, data: bytes) -> int:
        return zlib.crc32(data, zlib.crc32(f"{self._version} {key}".encode()))

    def get(self, key: str) -> Trial | None:
        if not self._database:
            return None
        try:
            rows = self._database.execute(
                "SELECT checksum, trial FROM trials WHERE key = ?", [key]
            ).fetchall()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        for checksum, data in rows:
            if isinstance(data, bytes) and checksum == self._checksum(key, data):
                trial: Trial = pickle.loads(data)
                return trial
        return None

    def takes(self, trial: Trial) -> bool:
        """Not one that is large, nor one whose right answer is a function of the kernel's."""
        limits = {
            id(each): each for expected in trial.expected if expected for each in expected.limits
        }.values()
        inputs = {id(arg): arg for attempt in trial.attempts for arg in attempt.args}.values()
        size = sum(getattr(arg, "nbytes", 0) for arg in inputs) + sum(
            2 * each.value.nbytes for each in limits
        )
        is_plain = not (trial.is_large or any(each.nearest for each in limits))
        return bool(self._database) and not self._is_full and is_plain and size <= _MAX_TRIAL_BYTES

    def keep(self, trials: Iterable[tuple[str, Trial]]) -> None:
        pickled = [(key, pickle.dumps(trial, protocol=5)) for key, trial in trials]
        rows = [(key, self._checksum(key, data), data) for key, data in pickled]
        try:
            if self._database and rows:
                with self._database:
                    self._database.executemany("REPLACE INTO trials VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            self._give_up(error)


@cache
def _store_in(folder: Path) -> Store:
    return Store(folder)


def shared_store() -> Store:
    return _store_in(cache_dir("trials"))
