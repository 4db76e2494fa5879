"""Severity, fitness for a use, waivers, policies, and machines side by side."""

from datetime import date
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from basalt_cert.certificate import store
from basalt_cert.certificate.fitness import fitness_of_run, uses
from basalt_cert.certificate.model import SCORING, ContractResult, now
from basalt_cert.certificate.parts import parts_of
from basalt_cert.certificate.score import scored, vendor_scores
from basalt_cert.cli.settings_file import Waiver
from basalt_cert.cli.waivers import with_waivers
from basalt_cert.judge.results import Check
from basalt_cert.numerics.formats import DTYPES
from tests.support import VERSION_1, on_node, save, stored, with_checks, with_run

THREE_KINDS = """
import numpy as np
DTYPES = ["float32", "float16"]
def matmul(a, b):
    y = a.astype(np.float32) @ b.astype(np.float32)
    return (y * 2 if a.dtype == np.float32 and a.shape[1] >= 64 and len(a) >= 16 else y).astype(a.dtype)
def cumsum(x): return np.cumsum(x, -1)
def relu(x): return np.where(x > 0, x, 0).astype(x.dtype)
"""
NARROW = "--op=cumsum", "--contract=C-PRC-01", "--no-audit"


def test_severity_is_measured_and_defects_are_sorted_by_it(kcert):
    failed = kcert.judge(THREE_KINDS, "--no-audit").checks("fail")
    found = {(op, check["severity"]) for (_, op, _), check in failed.items()}
    assert found == {("matmul", "wrong"), ("relu", "fragile"), ("cumsum", "imprecise")}
    out = kcert("show", kcert.written()).out
    assert out.index("unfit") < out.index("1. WRONG") < out.index("2. FRAGILE") < out.index("3. IMPRECISE")
    assert "It holds in float16." in out
    assert kcert("verify", kcert.written(), "--require=inference:fp32").status == 1
    assert kcert("verify", kcert.written(), "--require=inference:float16").status == 3


@cache
def flawless():
    """A library that passes every check of every use."""
    checks = tuple(
        Check(op=op, dtype=dtype, verdict="pass", diagnosis="", cases=9)
        for op in dict.fromkeys(op for use in uses().values() for op in use.ops)
        for dtype in DTYPES
    )
    contracts = tuple(
        ContractResult(id=each.id, verdict="pass", calibration=each.calibration, checks=checks)
        for each in stored().runs[0].contracts
    )
    return with_run(replace(stored(), level="standard", created=now(), scoring=SCORING), contracts=contracts)


def failing(predicate, op, severity):
    def where(contract, check):
        return (contract, check.op, check.dtype) == ("C-PRC-01", op, "bfloat16")

    return with_checks(predicate, where, verdict="fail", severity=severity, diagnosis=f"{op} is off.")


def ratings(predicate):
    return {each.use: each.rating for each in fitness_of_run(predicate.runs[0], predicate)}


def test_the_four_ratings():
    assert set(ratings(flawless()).values()) == {"fit"}
    assert ratings(failing(flawless(), "softmax", "fragile"))["inference:bfloat16"] == "fit with cautions"
    backward = ratings(failing(flawless(), "matmul_backward", "wrong"))
    assert [backward[f"{use}:bfloat16"] for use in ("inference", "training")] == ["fit", "unfit"]
    assert set(ratings(replace(flawless(), level="quick")).values()) == {"not shown"}


WAYS_OUT = {
    "not run": {"verdict": "not_run", "severity": None},
    "declined": {"verdict": "unsupported", "severity": None, "declined": 3, "diagnosis": "Declined."},
    "not offered": {"verdict": "unsupported", "severity": None, "diagnosis": ""},
    "a domain": {"verdict": "pass", "severity": None, "relied_on": ("domain: K max 8",)},
    "declared away": {
        "verdict": "pass",
        "severity": None,
        "relied_on": ("accumulator = float16",),
        "excused": 2,
    },
    "as it is": {},
}


@given(
    st.sampled_from(uses()["training"].ops),
    st.sampled_from(list(WAYS_OUT)),
    st.sampled_from(["quick", "standard", "thorough"]),
    st.booleans(),
)
def test_no_waiver_narrowing_declaration_or_level_makes_an_unfit_stack_fit(op, way, level, is_waived):
    own = with_run(flawless(), stack=replace(flawless().runs[0].stack, origin="user"))
    hidden = with_checks(failing(own, op, "wrong"), lambda _, check: check.verdict == "fail", **WAYS_OUT[way])
    waivers = [Waiver("*", "We like it.", "wrong")] if is_waived else []
    found = with_waivers(replace(hidden, level=level), waivers, date.today(), lambda line: None)
    assert ratings(found)["training:bfloat16"] in ("unfit", "not shown")


def test_verify_holds_a_certificate_to_a_policy(kcert):
    fit = save(kcert.folder / "fit.json", flawless())
    old = save(kcert.folder / "old.json", replace(flawless(), created="2020-01-01T00:00:00Z"))
    both = "--require=training:bfloat16", "--require=inference:float16"
    assert kcert("verify", fit, *both, "--level=standard", "--max-age=90d").status == 0
    assert kcert("verify", fit, "--level=thorough").status == 3
    assert kcert("verify", old, "--max-age=400d").status == 3
    assert kcert("verify", fit, "--require=trainng:float32").is_refusal("'training'")


WAIVER = """
level = "quick"

[[waiver]]
op = "{}"
severity = "imprecise"
reason = "We never sum in float16."
until = {}
"""


@pytest.mark.parametrize(
    ("op", "until", "status", "message"),
    [
        ("cumsum", "2999-01-01", 0, ""),
        ("cumsum", "2020-01-01", 1, "ran out on 2020-01-01"),
        ("cumsun", "2999-01-01", 1, "matches no failure"),
    ],
)
def test_a_waiver_changes_only_the_exit_status(kcert, op, until, status, message):
    (kcert.folder / "kcert.toml").write_text(WAIVER.format(op, until), "utf-16", newline="\r\n")
    result = kcert("run", "--device=cpu", f"--stack={kcert.write('k.py', THREE_KINDS)}", "--json", *NARROW)
    [check] = result.checks("fail").values()
    assert (result.status, result.predicate["level"], "waived" in check) == (status, "quick", not status)
    assert result.predicate["vendors"][0]["pass_percent"] == 50
    assert message in result.err


def test_a_waiver_reaches_only_up_to_its_severity():
    told = []
    found = with_waivers(
        failing(flawless(), "matmul", "wrong"), [Waiver("matmul", "Why not.")], date.today(), told.append
    )
    assert not any(check.waived for _, check in found.runs[0].checks())
    assert "a failure is wrong" in told[0]


def test_a_misspelt_setting_is_named(kcert):
    kcert.write("pyproject.toml", "[tool.kcert]\nlevle = 'quick'")
    assert kcert("run").is_refusal("pyproject.toml", "'levle'", "'level'")


def test_a_clean_audit_raises_no_score():
    audited = store.read_certificate(VERSION_1 / "evidence.json").predicate
    [audit] = [part for part in parts_of(audited) if part.kind == "audit"]
    [run] = parts_of(with_run(failing(flawless(), "matmul", "wrong"), vendor="NVIDIA"))
    clean, hazard = (
        type(audit)(
            **vars(audit)
            | {"checks": [("audit", Check(op="a", dtype="b", verdict=verdict, diagnosis=""))] * 500}
        )
        for verdict in ("pass", "fail")
    )
    alone, beside, against = (vendor_scores([run, *more])[0].pass_percent for more in ([], [clean], [hazard]))
    assert alone == beside > against


def four_machines(folder):
    shared = failing(flawless(), "softmax", "imprecise")
    for vendor, predicate in {
        "Alpha": shared,
        "Beta": shared,
        "Gamma": failing(shared, "matmul", "wrong"),
        "Delta": shared,
    }.items():
        device = replace(predicate.runs[0].device, name=f"{vendor} 100")
        save(
            folder / f"{vendor}.json",
            scored(on_node(with_run(predicate, vendor=vendor, device=device), vendor)),
        )
    return sorted(folder.glob("*.json"))


@pytest.mark.parametrize("width", [1280, 375])
def test_the_first_screen_of_a_report_says_which_machine_is_unfit_and_why(kcert, browser, width):
    out = kcert("report", *four_machines(kcert.folder / "certs")).out
    assert "the library's own" in out
    page = browser.new_page(viewport={"width": width, "height": 720})
    page.goto(kcert.written(".html").as_uri())
    unfit = page.locator(".rating.unfit").first
    assert "wrong: matmul" in unfit.inner_text()
    assert unfit.bounding_box()["y"] < 720
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".machines tbody tr:visible th").all_inner_texts() == ["matmul"]
    page.uncheck("#narrow")
    assert page.locator(".machines tbody tr:visible").count() > 20


def test_cuda_and_opencl_are_the_same_work(kcert):
    for name, vendor in (("cuda", "NVIDIA"), ("opencl", "AMD")):
        stack = replace(flawless().runs[0].stack, name=name, origin="portable")
        save(kcert.folder / f"{name}.json", on_node(with_run(flawless(), vendor=vendor, stack=stack), name))
    assert len(kcert("report", "cuda.json", "opencl.json", "--json").predicate["ranking"]) == 2
