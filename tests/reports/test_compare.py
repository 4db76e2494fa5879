import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from basalt_cert.render.comparison import violations
from basalt_cert.reports.compare import compare
from tests.support import save, stored, with_checks, with_run


def one_matmul(contract, check):
    return (contract, check.op, check.dtype) == ("C-PRC-01", "matmul", "float32")


def outcome_of_matmul(comparison):
    [found] = [check for check in comparison.pairs[0].checks if one_matmul(check.contract, check)]
    return found


def test_a_certificate_equals_itself_whatever_the_seed():
    comparison = compare(stored(), replace(stored(), seed=5))
    assert (comparison.regressions, comparison.repairs) == (0, 0)
    assert outcome_of_matmul(comparison).outcome == "same_bits"
    assert {c.at_fault for c in comparison.pairs[0].checks if c.outcome == "violation"} == {("A", "B")}


@pytest.mark.parametrize(
    ("changes", "outcome", "change"),
    [
        ({"fixed_outputs_digest": "0"}, "different_bits", None),
        ({"fixed_inputs_digest": "0"}, "both_pass", None),
        ({"verdict": "fail"}, "violation", "regression"),
        ({"verdict": "error"}, "violation", "regression"),
        ({"verdict": "unsupported"}, "lost_coverage", "declined"),
        ({"verdict": "not_run"}, "lost_coverage", None),
    ],
)
def test_each_check_is_sorted(changes, outcome, change):
    found = outcome_of_matmul(compare(stored(), with_checks(stored(), one_matmul, **changes)))
    assert (found.outcome, found.change) == (outcome, change)


def test_a_repair_names_the_baseline_as_at_fault():
    found = outcome_of_matmul(compare(with_checks(stored(), one_matmul, verdict="fail"), stored()))
    assert (found.change, found.at_fault) == ("repair", ("A",))


def test_a_changed_suite_is_named_and_blames_only_a_subject_that_has_changed():
    before = with_checks(stored(), one_matmul, cases_digest="few")
    failing = with_checks(stored(), one_matmul, verdict="fail", cases_digest="many")
    edited = replace(failing, contracts=(replace(failing.contracts[0], digest="0"), *failing.contracts[1:]))
    for other, reason in ((edited, "two texts"), (replace(failing, level="thorough"), "levels")):
        comparison = compare(before, other)
        assert (outcome_of_matmul(comparison).change, comparison.regressions) == ("suite_changed", 0)
        assert reason in comparison.suite[0]
        upgraded = with_run(other, stack=replace(other.runs[0].stack, versions={"numpy": "9"}))
        assert compare(before, upgraded).regressions == 1


def test_what_one_side_never_ran_is_not_wrong_in_both():
    unrun = replace(with_checks(stored(), lambda *_: True, verdict="not_run"), level="thorough")
    for pair in (*compare(unrun, stored()).pairs, *compare(stored(), unrun).pairs):
        assert "Wrong in both" not in violations(pair)


def test_single_runs_pair_across_stacks_and_the_fingerprint_says_why():
    run = stored().runs[0]
    narrow = {"matmul.float32": run.fingerprint["matmul.float32"] | {"input_bits": 11}}
    other = with_run(
        stored(),
        stack=replace(run.stack, name="other"),
        device=replace(run.device, name="Other"),
        fingerprint=narrow,
    )
    [pair] = compare(stored(), with_checks(other, one_matmul, fixed_outputs_digest="0")).pairs
    [cause] = pair.causes
    assert [(t.what, t.baseline, t.other) for t in cause.traits] == [("input_bits", "24", "11")]
    assert cause.checks == 1


def test_the_command_exits_1_on_a_regression_only(kcert):
    good = save(kcert.folder / "good.html", stored())
    bad = save(
        kcert.folder / "bad.json", with_checks(stored(), one_matmul, verdict="fail", diagnosis="Too narrow.")
    )
    worse = kcert("compare", good, good, bad, "--html=page.html")
    assert worse.status == 1
    assert "Too narrow." in worse.out
    assert "Too narrow." in (kcert.folder / "page.html").read_text()
    better = kcert("compare", bad, good, "--json")
    assert (better.status, better.json["comparisons"][0]["repairs"]) == (0, 1)
    assert (
        kcert("compare", good, save(kcert.folder / "deep.json", replace(stored(), level="thorough"))).status
        == 0
    )
    assert kcert("compare", good, bad, "--html", good).is_refusal("overwrite")


@pytest.mark.parametrize("command", ["compare", "report"])
def test_altered_and_unknown_certificates_are_refused_by_name(kcert, command):
    own = save(kcert.folder / "own.json", stored())
    theirs = save(kcert.folder / "theirs.json", stored(), Ed25519PrivateKey.generate())
    kcert.write("altered.json", own.read_text().replace('"verdict": "fail"', '"verdict": "pass"', 1))
    altered, unknown = kcert(command, own, "altered.json"), kcert(command, own, theirs)
    assert (altered.status, unknown.status) == (1, 3)
    assert "altered.json" in altered.err
    assert f"kcert keys trust {theirs}" in unknown.err
    allowed = kcert(command, own, theirs, "--allow-unknown-signers")
    assert allowed.status == 0
    assert "unknown signer" in allowed.out


def test_a_baseline_gates_on_regressions_and_changes_no_verdict(kcert):
    narrow_cumsum = "import numpy as np\nDTYPES = ['float16']\ndef cumsum(x): return np.cumsum(x, axis=-1)\n"
    options = "--contract=C-PRC-01", "--no-audit"
    first = kcert.judge(narrow_cumsum + "def transpose(x): return x.T.copy()", *options)
    baseline = f"--baseline={kcert.written()}"
    same = kcert.judge(narrow_cumsum + "def transpose(x): return x.T.copy()", *options, baseline)
    assert (first.status, same.status) == (1, 0)
    assert same.checks("fail").keys() == first.checks("fail").keys()
    worse = kcert.judge(narrow_cumsum + "def transpose(x): return x.T * x.dtype.type(2)", *options, baseline)
    assert worse.status == 1
    assert "1 regression" in worse.err


def test_a_new_failure_is_not_called_coverage_gained():
    lacking, failing = (with_checks(stored(), one_matmul, verdict=each) for each in ("unsupported", "fail"))
    found = outcome_of_matmul(compare(lacking, failing))
    assert (found.outcome, found.change) == ("violation", "newly_offered")


def test_a_baseline_gates_on_declines_and_new_ops_but_not_on_what_was_not_run(kcert):
    honest, options = "def transpose(x): return x.T.copy()\n", ("--contract=C-PRC-03", "--no-audit")
    kcert.judge(honest + "def reduce_max(x): return x.max(-1)", *options)
    options += (f"--baseline={kcert.written()}",)
    assert kcert.judge(honest + "def reduce_max(x): return x.max(-1)", *options, "--op=transpose").status == 0
    assert kcert.judge(honest + "def reduce_max(x): raise NotImplementedError", *options).status == 1
    assert (
        kcert.judge(honest + "def reduce_max(x): return x.max(-1)\ndef relu(x): return x", *options).status
        == 1
    )
