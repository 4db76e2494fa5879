"""No decline, declaration, narrowing, repeat or padding raises a score without a mark beside it."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from basalt_cert.certificate.model import USER_KERNELS
from basalt_cert.certificate.score import scored
from basalt_cert.certificate.store import read_certificate
from basalt_cert.render.words import marks, what_ran
from tests.support import VERSION_1, stored, with_checks, with_run

HIDING = [
    {"verdict": "unsupported", "declined": 1, "diagnosis": "Declined."},
    {"verdict": "unsupported", "excused": 3, "diagnosis": "Zeros would pass."},
    {"verdict": "pass", "relied_on": ("accumulator = float16",)},
    {"verdict": "pass", "relied_on": ("domain: N=8",)},
    {"verdict": "not_run"},
]
FAILED = [(contract, c.op, c.dtype) for contract, c in stored().runs[0].checks() if c.verdict == "fail"]


def today():
    return scored(replace(stored(), scoring=2))


def padded(predicate, number):
    run, name = predicate.runs[0], f"X-PAD-{number}"
    easy = tuple(check for check in run.contracts[0].checks if check.verdict == "pass")
    own = replace(predicate.contracts[0], id=name, shipped=False)
    predicate = replace(predicate, contracts=(*predicate.contracts, own))
    return with_run(predicate, contracts=(*run.contracts, replace(run.contracts[0], id=name, checks=easy)))


@settings(max_examples=60)
@given(
    st.dictionaries(st.sampled_from(FAILED), st.sampled_from(HIDING)), st.integers(0, 2), st.integers(1, 3)
)
def test_a_failing_subject_never_looks_better_without_a_mark(hidden, paddings, repeats):
    predicate = today()
    for key, how in hidden.items():
        predicate = with_checks(predicate, lambda name, c, key=key: (name, c.op, c.dtype) == key, **how)
    for number in range(paddings):
        predicate = padded(predicate, number)
    honest, after = today().vendors[0], scored(replace(predicate, runs=predicate.runs * repeats)).vendors[0]
    is_marked = marks(after) or after.strict_percent < after.pass_percent
    assert is_marked if hidden else after.pass_percent == honest.pass_percent
    assert after.strict_percent <= honest.strict_percent or marks(after)


def test_ones_own_contracts_score_apart():
    before, (after, own) = today().vendors[0], padded(today(), 1).vendors
    assert (after.counts, own.name) == (before.counts, USER_KERNELS)


def test_copies_of_a_file_count_once_in_the_audit():
    evidence = scored(replace(read_certificate(VERSION_1 / "evidence.json").predicate, scoring=2))
    audit = evidence.audits[0]
    copies = tuple(replace(audit.files[0], path=f"copy{number}.cubin") for number in range(30))
    diluted = scored(replace(evidence, audits=(replace(audit, files=(*audit.files, *copies)),)))
    assert [vendor.counts for vendor in diluted.vendors] == [vendor.counts for vendor in evidence.vendors]


def test_a_score_says_whose_code_it_is_about_and_how_much_of_what_is_offered_it_covers():
    [score] = today().vendors
    assert "numpy" in what_ran(score)
    assert score.coverage_percent < score.offered_coverage_percent == 100
