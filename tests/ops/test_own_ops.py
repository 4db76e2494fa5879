import numpy as np
import pytest
import torch

from basalt_cert import assert_conforms
from basalt_cert.judge.calibration import smoke_test
from basalt_cert.ops.catalogue import shipped_ops
from basalt_cert.ops.users import definition_of, ops_of
from tests.ops import unshipped
from tests.ops.variations import FAULTS, as_written, reordered
from tests.zoo.common import ALL_DTYPES, complaints, loaded, tallies

DEFINITIONS = list(filter(None, map(definition_of, vars(unshipped).values())))
FEW = "--ops=ops.py", "--no-audit"
HEAD = "import numpy as np\nfrom basalt_cert import op\n\n"
SCALED_SUM = (
    HEAD
    + '@op(inputs={"x": "[R, N]", "gain": [1.0, 3.0]})\n'
    + "def scaled_sum(x, gain):\n    return (x * gain).sum(-1)\n"
)


def test_there_are_enough():
    assert len({definition.name for definition in DEFINITIONS} - set(shipped_ops())) >= 25


@pytest.mark.parametrize("place", range(len(DEFINITIONS)), ids=lambda place: DEFINITIONS[place].name)
def test_honest_kernels_pass_and_faults_that_allclose_misses_fail(place):
    """Honest kernels and dtypes take turns; scripts/campaigns/own_ops_rates.py gives each op them all."""
    catalogue = {op.name: op for op in ops_of(DEFINITIONS[place])}
    op = catalogue[DEFINITIONS[place].name]
    honest = as_written(op) if place % 2 else {op.name: reordered(op), "DTYPES": ALL_DTYPES}
    dtype = honest["DTYPES"][place % len(honest["DTYPES"])]
    checks = list(tallies(loaded(honest | {"DTYPES": dtype}, catalogue), "quick"))
    assert complaints(checks) == []
    assert sum(tally.verdict == "pass" for *_, tally in checks) >= 6
    for fault, make in FAULTS.items():
        if kernel := make(op):
            stack = loaded({op.name: kernel}, catalogue)
            assert any(tally.failure for *_, tally in tallies(stack, "quick")), fault
            assert smoke_test(stack, op, "float32") == "pass" or "quantize" in op.name, fault


def test_an_op_of_ones_own_is_calibrated_shrunk_diagnosed_and_replayed(kcert):
    kcert.write("ops.py", SCALED_SUM)
    result = kcert.judge(
        "def scaled_sum(x, gain): return (x[:, :32] * gain).sum(-1)", *FEW, "--contract=C-CMP-03"
    )
    [check] = result.checks("fail").values()
    assert (result.status, check.get("cause")) == (1, "tail")
    assert "N=32, fails at N=33" in check["witness"]["boundary"]
    assert [vendor["name"] for vendor in result.predicate["vendors"]] == ["User kernels"]
    [contract] = [each for each in result.predicate["runs"][0]["contracts"] if each["id"] == "C-CMP-03"]
    derived = {
        k["name"]: k["contract"] for k in contract["calibration"]["kernels"] if "scaled_sum" in k["name"]
    }
    assert list(derived.values()) == ["pass", "fail", "fail"]
    again = kcert("replay", kcert.written(), "C-CMP-03/scaled_sum/float32", "--json", "--script=bug.py")
    assert (again.status, again.json["witness"]["detail"]) == (1, check["witness"]["detail"])
    assert kcert.fails_by_assertion("bug.py")


@pytest.mark.parametrize(
    ("inputs", "body", "words"),
    [
        ('{"x": "[R, N"}', "x", ["line 4", "'x'"]),
        ('{"x": "flaot32[N]"}', "x", ["line 4", "'float32'"]),
        ('{"y": "[N]"}', "x", ["line 4", "'y'"]),
        ('{"x": "int64[N] in 0..M"}', "x", ["line 4", "'M'"]),
        ('{"x": "[N]"}', "x + missing", ["line 6", "NameError"]),
        ('{"x": "[N]"}', "x + np.random.rand()", ["line", "random"]),
        ('{"x": "[N]"}', "np.partition(x, 3)[:3]", ["line 4", "order", "sort those"]),
        ('{"x": "[N]"}', "'text'", ["line 4"]),
    ],
)
def test_a_mistake_in_an_op_is_named_with_file_and_line(kcert, inputs, body, words):
    kcert.write("ops.py", f"{HEAD}@op(inputs={inputs})\ndef mine(x):\n    return {body}\n")
    assert kcert.judge("def mine(x): return x", *FEW).is_refusal("ops.py", *words)


WITH_NO_RULE = {
    "resampling": (
        lambda x: torch.nn.functional.interpolate(x[None, None], scale_factor=2, mode="bicubic"),
        {},
    ),
    "a special function": (lambda x: torch.special.i0e(x), {}),
    "linear algebra": (lambda x: torch.linalg.solve(x @ x.T + 4 * torch.eye(3), x), {}),
    "NumPy's FFT": (lambda x: np.fft.fft(x).real, {"arrays": "numpy"}),
}


@pytest.mark.parametrize("name", WITH_NO_RULE)
def test_a_primitive_with_no_rule_gets_a_sharp_verdict_that_says_what_it_assumed(name):
    reference, options = WITH_NO_RULE[name]
    options = {
        "inputs": {"x": "[3, 4]"},
        "arrays": "torch",
        "contracts": "C-PRC-01",
        "level": "quick",
    } | options
    result = assert_conforms(reference, reference=reference, **options)
    assert result.resolution < 1e-3
    assert "Assumed to be accurate" in repr(result) or name == "resampling"  # It decomposes into known steps.
    with pytest.raises(AssertionError, match="does not conform"):
        assert_conforms(lambda x: reference(x) * 1.001, reference=reference, **options)


def test_the_name_of_a_shipped_op_is_refused(kcert):
    kcert.write("ops.py", SCALED_SUM.replace("scaled_sum", "softmax"))
    assert kcert.judge("def softmax(x): return x", *FEW).is_refusal("ops.py", "line 4", "shipped")


def test_an_ops_file_saved_as_utf_16_reads_like_a_clean_one(kcert):
    (kcert.folder / "ops.py").write_bytes(SCALED_SUM.replace("\n", "\r\n").encode("utf-16"))
    result = kcert.judge("def scaled_sum(x, gain): return x.sum(-1) * gain", *FEW, "--contract=C-ORD-01")
    assert list(result.checks("pass")) == [("C-ORD-01", "scaled_sum", "float32")]
