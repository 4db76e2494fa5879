import gc
import io
import signal
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from basalt_cert.cli import main
from basalt_cert.sass.audit import audit_paths
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.model import FileAudit
from basalt_cert.sass.tables import load_table


class Ran(NamedTuple):
    status: int
    out: str
    err: str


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
def kcert(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> Callable[..., Ran]:
    """Runs a command line in `tmp_path` and in this process, with the messages that a user gets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)

    def run(line: str, stdin: bytes = b"") -> Ran:
        monkeypatch.setattr(sys, "argv", ["kcert", *line.split()])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            main()
        return Ran(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def audit(tmp_path: Path) -> Callable[..., FileAudit]:
    def of(data: bytes, name: str = "code.bin", **options: object) -> FileAudit:
        (tmp_path / name).write_bytes(data)
        [result] = audit_paths([tmp_path / name], **options)
        return result

    return of
