from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import pytest

from basalt_cert.sass.audit import audit_paths
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.model import FileAudit
from basalt_cert.sass.tables import load_table


@pytest.fixture(scope="session")
def audit_home(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("audit-home")


@pytest.fixture(autouse=True)
def _shared_cache(audit_home: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """One cache for all these tests, since each launch of nvdisasm takes a third of a second."""
    monkeypatch.setenv("KCERT_HOME", str(audit_home))


@pytest.fixture
def decoder() -> Iterator[Callable[[int], Decoder]]:
    store = Cache()
    yield cache(lambda arch: Decoder(load_table(arch), store))
    store.close()


@pytest.fixture
def audit(tmp_path: Path) -> Callable[..., FileAudit]:
    def of(data: bytes, name: str = "code.bin", **options: object) -> FileAudit:
        (tmp_path / name).write_bytes(data)
        [result] = audit_paths([tmp_path / name], **options)
        return result

    return of
