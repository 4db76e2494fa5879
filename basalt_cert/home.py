"""Where kcert keeps keys and caches, and where its own data files are."""

import os
import tempfile
from pathlib import Path

import platformdirs


def config_dir() -> Path:
    moved = os.environ.get("KCERT_HOME")
    return Path(moved).expanduser().absolute() if moved else platformdirs.user_config_path("kcert")


def cache_dir(name: str) -> Path:
    """A folder that can be written. Under a read-only home it is a fresh temporary one."""
    root = config_dir() / "cache" if os.environ.get("KCERT_HOME") else platformdirs.user_cache_path("kcert")
    try:
        (root / name).mkdir(parents=True, exist_ok=True)
        if os.access(root / name, os.W_OK):
            return root / name
    except OSError:
        pass
    return Path(tempfile.mkdtemp(prefix=f"kcert-{name}-"))


def shipped_dir(name: str) -> Path:
    """`contracts` or `vendors`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name
