import pytest

from basalt_cert.devices import binaries

SOURCE = 'extern "C" __global__ void fill(int* x) { *x = VALUE; }'


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KCERT_HOME", str(tmp_path))


def compiled(source=SOURCE, *options):
    return binaries.compiled(source, "sm_90", options or ["-DVALUE=1"], 13)


def test_a_cubin_is_used_again_only_while_it_is_intact():
    path = compiled()
    binary, written = path.read_bytes(), path.stat().st_mtime_ns
    assert compiled().stat().st_mtime_ns == written
    path.write_bytes(binary[:-1])
    assert compiled().read_bytes() == binary
    assert compiled(SOURCE, "-DVALUE=2").read_bytes() != binary


def test_a_changed_header_is_compiled(tmp_path):
    def with_header(value):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        return compiled(f'#include "value.h"\n{SOURCE}', f"-I{tmp_path}").read_bytes()

    assert with_header(1) != with_header(2)
