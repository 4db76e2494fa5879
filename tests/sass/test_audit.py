"""The command, the cache, the time budget, discovery, calibration and repair."""

import json
import random
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from basalt_cert.cli import app
from basalt_cert.errors import InputError
from basalt_cert.sass import discover, encoding, hazards
from basalt_cert.sass.audit import audit_installed, audit_paths, newest_common_arch
from basalt_cert.sass.calibrate import calibrate
from basalt_cert.sass.cubin import read_cubin
from basalt_cert.sass.repair import repair_file
from tests.sass.oracle import sample_edits
from tests.sass.support import cached_by_cupy, entry, fatbin, kernel_named, library, listed, small, with_code


def spoilt(kind: str) -> bytes:
    edits = sample_edits(read_cubin(memoryview(small())), listed(small()), 1, random.Random(1))
    kernel, edit = next(pair for pair in edits if pair[1].kind == kind)
    return with_code(small(), kernel, edit.applied(kernel.code))


def written(folder, **files: bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


def kcert_audit(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)])


@pytest.mark.parametrize(
    ("names", "status"),
    [
        ("clean", 0),
        ("clean text", 0),
        ("clean bad empty", 1),
        ("clean empty", 2),
        ("text", 3),
        ("clean new", 3),
    ],
)
def test_exit_status(names, status, tmp_path):
    new = small()[:49] + b"\x82" + small()[50:]
    written(tmp_path, clean=small(), bad=spoilt("load wait"), empty=b"", text=b"hello, world", new=new)
    result = kcert_audit("--json", *(tmp_path / name for name in names.split()))
    assert (result.exit_code, len(json.loads(result.stdout)["files"])) == (status, len(names.split()))


def test_the_terminal_shows_a_finding(tmp_path):
    output = kcert_audit(*written(tmp_path, bad=spoilt("same-pipe gap"))).stdout
    assert "ERROR  short_stall  sm_90" in output and "is read 3 cycles after its write; it needs 4" in output


def test_bad_arguments_get_one_message(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        audit_paths([tmp_path / "absent"])
    with pytest.raises(InputError, match="as in sm_90"):
        audit_paths([tmp_path], arch="hopper")


def test_a_folder_lists_each_file_with_code_once(tmp_path):
    [path, _, _] = written(tmp_path / "deep", kernel=small(), notes=b"text", host=library(b"", ".text"))
    (tmp_path / "deep" / "link").symlink_to(path)
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    assert [result.path for result in audit_paths([tmp_path])] == [str(path)]


def test_no_time_means_not_run_unless_the_result_is_cached(audit):
    data = small() + b"never seen"
    assert audit(data, seconds=0).verdict == "not_run"
    first = audit(data)
    assert first.verdict == "clean" and audit(data, seconds=0) == first


def test_the_budget_does_not_wait_for_work_in_hand(audit, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(hazards, "audit_cubins", lambda *_: may_end.wait(60))
    result = audit(small() + b"slow", seconds=0.3)
    may_end.set()
    assert (result.verdict, result.instructions) == ("not_run", 0)


def test_the_cache_follows_content_not_names(audit):
    assert [audit(data).verdict for data in (small(), spoilt("load wait"), small())] == [
        "clean",
        "hazards",
        "clean",
    ]


def test_a_damaged_cache_only_costs_time(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("KCERT_HOME", str(tmp_path))
    audit(b"text, with no code")
    [database] = tmp_path.rglob("*.sqlite")
    database.write_bytes(b"garbage" * 1000)
    assert audit(small()).verdict == "clean"


def test_a_cached_audit_imports_neither_numpy_nor_numba(tmp_path):
    [path] = written(tmp_path, kernel=small())
    audit_paths([path])
    program = f"""import sys; from basalt_cert.sass.audit import audit_paths
print(audit_paths([{str(path)!r}])[0].verdict, "numba" in sys.modules, "numpy" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "clean",
        "False",
        "False",
    ]


def test_installed_code_is_found(tmp_path, monkeypatch):
    code = library(fatbin(entry(small())))
    expected = [
        written(tmp_path / "site/nvidia/cu13/lib", **{"libcurand.so.10": code, "libhost.so": library(b"")})[
            0
        ],
        *written(tmp_path / "site/torch/lib", **{"libtorch_cuda.so": code}),
        *written(tmp_path / "toolkit/lib64", **{"libcufft.so.12": code}),
        *written(tmp_path / "cupy", **{"a.cubin": small()}),
        *written(tmp_path / "triton/ABC", **{"b.cubin": small()}),
    ]
    (tmp_path / "toolkit/lib64/libcufft.so").symlink_to("libcufft.so.12")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    for name, folder in (
        ("CUDA_HOME", "toolkit"),
        ("CUPY_CACHE_DIR", "cupy"),
        ("TRITON_CACHE_DIR", "triton"),
    ):
        monkeypatch.setenv(name, str(tmp_path / folder))
    assert Counter(path for path in discover.installed_libraries() if tmp_path in path.parents) == Counter(
        expected
    )


def test_libraries_come_first_and_a_cache_is_one_result(tmp_path, monkeypatch):
    code = library(fatbin(entry(small()), entry(small("sm_80"), 80)))
    written(tmp_path / "site/nvidia/cu13/lib", **{"libcore.so": code, "libcublas.so.13": code})
    kernels = {f"{n}.cubin": cached_by_cupy(small()[:-1]) for n in range(30)}
    written(tmp_path / "cupy", **kernels, **{"bad.cubin": spoilt("load wait")})
    written(tmp_path / "own", **kernels)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(discover, "_in_toolkits", list)
    monkeypatch.setattr(discover, "_holds_cubins", lambda path: tmp_path in path.parents)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "absent"))
    results = audit_installed("sm_90", more_caches=[tmp_path / "own"])
    assert [(Path(result.path).name, result.verdict, result.kernels) for result in results] == [
        ("libcublas.so.13", "clean", 2),
        ("libcore.so", "clean", 2),
        ("own", "clean", 60),
        ("cupy", "hazards", 62),
    ]
    assert {finding.place for finding in results[-1].findings} == {"bad.cubin"}
    assert results[2].code_sha256 == results[0].code_sha256 != results[3].code_sha256
    ran = kcert_audit("--arch=sm_90", "--json")
    found = [Path(file["path"]).name for file in json.loads(ran.stdout)["files"]]
    assert (ran.exit_code, found) == (1, ["libcublas.so.13", "libcore.so", "cupy"])


def test_newest_common_arch(tmp_path):
    old, new = entry(small("sm_80"), 80), entry(small())
    paths = written(
        tmp_path, both=fatbin(old, new, entry(b"stub", 121)), old=fatbin(old), text=b"hello, world"
    )
    assert [newest_common_arch(some) for some in (paths[:1], paths, paths[2:])] == ["sm_90", "sm_80", None]


def test_calibration_holds_and_notices_a_blind_audit(tmp_path, monkeypatch):
    paths = written(tmp_path, kernel=small())
    calibration = calibrate(paths)
    assert calibration.holds and len(calibration.edits) == 2
    assert calibrate(paths, "sm_75") is None
    monkeypatch.setattr(hazards, "find_hazards", lambda *_: ([], set()))
    assert not calibrate(paths).holds


@pytest.mark.parametrize("kind", ["cross-pipe gap", "guard gap", "arming delay", "load wait", "xu wait"])
def test_repair_adds_the_least(kind, tmp_path):
    [source] = written(tmp_path, bad=spoilt(kind))
    # One cut stall may shorten several gaps, and no repair can add less than the worst of them lacks.
    findings = audit_paths([source])[0].findings
    cycles = max((found.cycles_needed or 0) - (found.cycles_given or 0) for found in findings)
    result = kcert_audit(source, "--repair", tmp_path / "mended", "--json")
    repair = json.loads(result.stdout)["repair"]
    assert (result.exit_code, repair["added_cycles"], repair["added_waits"]) == (0, cycles, "wait" in kind)
    assert source.read_bytes() == spoilt(kind)


def test_repair_schedules_a_kernel_from_nothing_and_touches_only_control_bits(tmp_path):
    kernel = kernel_named(small(), "floats")
    words = encoding.as_words(kernel.code).copy()
    blank = {encoding.STALL: 1, encoding.WAITS: 0, encoding.WRITE_SCOREBOARD: 7, encoding.READ_SCOREBOARD: 7}
    for index in range(len(words)):
        for field, value in blank.items():
            field.set(words, index, value)
    [source] = written(tmp_path, bare=with_code(small(), kernel, words.tobytes()))
    repair = repair_file(source, tmp_path / "mended")
    mended = encoding.as_words(kernel_named((tmp_path / "mended").read_bytes(), "floats").code)
    assert repair.added_waits and audit_paths([tmp_path / "mended"])[0].verdict == "clean"
    assert (mended[:, 0] == words[:, 0]).all() and (mended[:, 1] << 23 == words[:, 1] << 23).all()


def test_repair_copies_a_clean_cubin_and_refuses_the_rest(tmp_path):
    clean, packed = written(tmp_path, clean=small(), packed=fatbin(entry(small())))
    assert repair_file(clean, tmp_path / "copy").changes == () and (tmp_path / "copy").read_bytes() == small()
    with pytest.raises(InputError, match="takes one cubin"):
        repair_file(packed, tmp_path / "copy")
    with pytest.raises(InputError, match="another name"):
        repair_file(clean, clean)
