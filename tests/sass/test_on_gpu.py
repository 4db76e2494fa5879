"""The model against silicon, by `scripts/sass/sass_on_gpu.py`, and that script against a made-up device."""

import json
import subprocess
import sys

import pytest

from basalt_cert.sass import encoding
from basalt_cert.sass.nvdisasm import texts_of
from scripts.sass import sass_on_gpu
from tests.sass.support import compiled, kernel_named


@pytest.mark.gpu
def test_wrong_answers_are_reported_and_our_schedules_give_the_vendors_bits(tmp_path):
    ran = subprocess.run([sys.executable, sass_on_gpu.__file__, tmp_path], capture_output=True, text=True)
    report = json.loads((tmp_path / "sass.json").read_text())
    if not report["launches"]:
        assert (ran.returncode, report["workloads"], report["audit"]) == (3, {}, {})
        pytest.skip("needs a CUDA device and CuPy")
    assert ran.returncode == 0, ran.stdout


def test_a_wrong_answer_that_the_audit_misses_is_a_failure(tmp_path):
    """On this device, any change to a cubin changes its answer."""
    cubin = compiled("sm_90", 3, sass_on_gpu.SOURCE.read_text().partition("// Workloads")[0])
    kernel = kernel_named(cubin, "victim_guards")
    words = encoding.as_integers(encoding.as_words(kernel.code))
    texts = texts_of(words, 90)
    part = sass_on_gpu.try_audit(
        lambda _, data, name: data, cubin, kernel, [texts[w] for w in words], tmp_path
    )
    missed = [failure for failure in part["failures"] if failure.startswith("not reported")]
    assert (
        part["counts"]["wrong and reported"] > 10
        and len(missed) == part["counts"]["wrong and not reported"] > 0
    )


def test_only_instructions_that_cannot_spoil_an_address_are_edited():
    kernel = ["IMAD.WIDE R2, R0, R1, R2", "LDG.E R0, desc[UR4][R2.64]", "FADD R0, R0, R0", "EXIT"]
    assert sass_on_gpu.spoilable(kernel) == range(1, 3)
    for row in ("FADD R3, R0, R0", "UMOV UR5, 0x1", "@P0 BRA 0x0"):
        assert not sass_on_gpu.spoilable([*kernel[:2], row, "EXIT"])
