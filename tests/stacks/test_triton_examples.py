"""The Triton examples conform, and a fault planted in each is caught, forward and backward."""

from importlib.util import find_spec

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

# By example: its op, and a slip in each pass, as the right text and the wrong one.
EXAMPLES = {
    "softmax": (
        "softmax",
        ("tl.exp(values.to(tl.float32) - top)", "tl.exp(values.to(tl.float32) - top) * (at < columns - 1)"),
        ("weights * (slopes - mean)", "weights * slopes - mean"),
    ),
    "layer_norm": (
        "layernorm",
        ("tl.where(inside, centred * centred, 0.0)", "centred * centred"),
        ("slopes - level - normal * tilt", "slopes - normal * tilt"),
    ),
    "matmul": (
        "matmul",
        ("range(0, K, TILE)", "range(0, K - K % TILE, TILE)"),
        ("product(a.T, dy)", "product(a.T.flip(1), dy)"),
    ),
    "attention": (
        "sdpa",
        ("mixed = mixed * shrink[:, None] + ", "mixed = mixed + "),
        ("dkeys * scale", "dkeys"),
    ),
}
each_example = pytest.mark.parametrize("example", EXAMPLES)


def source_of(example):
    return (ROOT / f"examples/triton/{example}.py").read_text()


def planted(source, right, wrong):
    assert source.count(right) == 1
    return source.replace(right, wrong)


def judge(kcert, source, *more):
    """No card is in sight, so the example must choose the interpreter by itself."""
    options = ["--contract=C-CMP-03", "--dtype=float32", "--seed=1", "--no-audit"]
    return kcert.judge(source, *options, *more, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


def verdicts(result):
    return {op: check["verdict"] for (_, op, _), check in result.checks().items() if check.get("cases")}


@each_example
def test_it_conforms_and_is_said_to_be_interpreted(kcert, example):
    op, result = EXAMPLES[example][0], judge(kcert, source_of(example))
    assert (result.status, verdicts(result)) == (0, {op: "pass", f"{op}_backward": "pass"}), result.err
    assert "Triton's interpreter" in result.predicate["runs"][0]["stack"]["versions"]
    assert "interpreter ran these kernels" in kcert.written(".html").read_text()
    if example == "attention":
        shown = " ".join(kcert("show", kcert.written()).out.split())
        assert "Triton's interpreter ran these kernels" in shown
        assert "Judged only inside a domain" in shown


@each_example
def test_a_slip_in_the_forward_pass_is_caught(kcert, example):
    op, slip, _ = EXAMPLES[example]
    result = judge(kcert, planted(source_of(example), *slip), f"--op={op}")
    assert (result.status, verdicts(result)[op]) == (1, "fail"), result.err


@each_example
def test_a_slip_in_the_backward_pass_is_laid_to_it_alone(kcert, example):
    op, _, slip = EXAMPLES[example]
    result = judge(kcert, planted(source_of(example), *slip))
    assert (result.status, verdicts(result)) == (1, {op: "pass", f"{op}_backward": "fail"}), result.err
