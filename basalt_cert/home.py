"""Where kcert keeps keys and caches, and where its own data files are."""

import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

_SPARE_CACHE = "KCERT_SPARE_CACHE"


def config_dir() -> Path:
    moved = os.environ.get("KCERT_HOME")
    return Path(moved).expanduser().absolute() if moved else platformdirs.user_config_path("kcert")


def cache_root() -> Path:
    return config_dir() / "cache" if os.environ.get("KCERT_HOME") else platformdirs.user_cache_path("kcert")


@cache
def _spare() -> tempfile.TemporaryDirectory[str]:
    """It goes when this process ends."""
    return tempfile.TemporaryDirectory(prefix="kcert-cache-", ignore_cleanup_errors=True)


def cache_dir(name: str) -> Path:
    """A folder that can be written. Under a read-only home it lasts for one command."""
    folder = cache_root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(os.environ.get(_SPARE_CACHE) or _spare().name, name)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def for_children() -> dict[str, str]:
    """Variables by which child processes, which may be killed, leave no temporary cache of their own."""
    root = cache_dir("trials").parent
    return {} if root == cache_root() else {_SPARE_CACHE: str(root)}


def shipped_dir(name: str) -> Path:
    """`contracts`, `uses` or `vendors`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name
