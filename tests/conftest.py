import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Kcert

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# As in kcert's workers. Some tests run kernels in this process, and idle threads would spin on busy cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# A shell's background job ignores Ctrl-C, and the commands that tests start would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These start first, so that none is left to run alone at the end.
SLOW_FILES = (
    "main_job",
    "stand_in",
    "programs",
    "ordinary_steps",
    "own_ops",
    "triton_examples",
    "models",
    "docs",
    "libraries",
    "fleet",
    "honest_results",
    "cuda",
)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """One key and one cache for all tests and workers, and never the developer's own."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "home"
    (home / "cache").mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KCERT_HOME", str(home))
        patch.setenv("KCERT_JOBS", "1")  # Other tests keep the other cores busy. Some ask for more.
        yield home


@pytest.fixture
def kcert(tmp_path):
    return Kcert(tmp_path)


@pytest.fixture
def new_home(tmp_path, shared_home):
    """Makes the home of someone who has no key yet. Only the compiled kernels are shared."""

    def make(name="stranger"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cache").symlink_to(shared_home / "cache")
        return str(tmp_path / name)

    return make


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
