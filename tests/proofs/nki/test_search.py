"""The symbolic search against plain enumeration, and what it says where it cannot decide."""

import itertools
from collections import Counter

import pytest

from basalt_cert.proofs.nki.prove import prove
from basalt_cert.proofs.nki.search import search
from basalt_cert.proofs.nki.spec import read_spec
from tests.proofs.nki import corpus
from tests.proofs.nki.corpus import KERNELS, MATRICES, MILLION, OLDER, SUBJECTS, proof_file, snippet

COPY = "nl.store(out, nl.load(x))"


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.kernel)
def test_a_correct_kernel_is_proved_as_enumeration_finds(tmp_path, subject):
    path = proof_file(tmp_path, str(KERNELS / subject.kernel), subject.args, subject.small, subject.extra)
    assert corpus.by_prover(path) == corpus.by_enumeration(path) == corpus.Answer("proved")


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.large], ids=lambda subject: subject.kernel)
def test_large_ranges_need_no_enumeration(tmp_path, subject):
    path = proof_file(tmp_path, str(KERNELS / subject.kernel), subject.args, subject.large)
    outcome = search(read_spec(path), 60)
    assert (outcome.failures, outcome.gap, outcome.enumerated, outcome.accepts_some) == ([], None, 0, True)


@pytest.mark.parametrize("part", ["", "hardware"])
def test_mutants_get_the_verdict_and_the_smallest_witness_of_enumeration(tmp_path, part):
    verdicts = Counter()
    for mutant in itertools.islice(corpus.mutants(2, part), 24):
        path = corpus.write_mutant(tmp_path, mutant)
        expected = corpus.by_enumeration(path)
        assert corpus.by_prover(path) == expected, mutant.change
        verdicts[expected.verdict] += 1
    assert verdicts["refuted"] >= 12
    assert verdicts["proved"] >= 2


def test_the_tiled_matmul_is_refuted_once_the_depth_is_free(tmp_path):
    ranges = {"M": (128, MILLION, 128), "N": (512, MILLION, 512), "K": (1, MILLION)}
    proof = prove(proof_file(tmp_path, str(KERNELS / "matmul.py:tiled"), MATRICES, ranges), 60)
    assert (proof.verdict, proof.findings[0].witness) == ("refuted", {"M": 128, "N": 512, "K": 1})


def test_one_bad_value_in_a_billion_is_found(tmp_path):
    body = f"if n != 987654321:\n    {COPY}"
    proof = prove(snippet(tmp_path, OLDER, body, ["float32[4, 4]", "n"], {"n": (0, 10**9)}), 60)
    assert [(f.kind, f.witness) for f in proof.findings] == [("unwritten_output", {"n": 987654321})]


@pytest.mark.parametrize("guard", ["assert x.shape[0] <= 128", "if x.shape[0] > 128: raise ValueError('no')"])
def test_rejected_inputs_are_reported_and_prove_nothing(tmp_path, guard):
    def judge(low):
        return prove(snippet(tmp_path, OLDER, f"{guard}\n{COPY}", ["float32[R, 4]"], {"R": (low, 500)}), 60)

    some, none = judge(1), judge(129)
    assert some.verdict == "proved"
    assert [(f.kind, f.where, f.witness) for f in some.findings] == [("precondition", "k.py:6", {"R": 129})]
    assert none.verdict == "unknown"
    assert "rejects every input" in none.summary


@pytest.mark.parametrize("loop", ["while True: pass", "while n < 5: n += 0"])
def test_an_endless_loop_is_unknown(tmp_path, loop):
    proof = prove(snippet(tmp_path, OLDER, f"{loop}\n{COPY}", ["float32[4, 4]", "n"], {"n": (1, 9)}), 0.5)
    assert proof.verdict == "unknown"


def test_what_the_solver_cannot_decide_is_enumerated_or_unknown(tmp_path):
    def judge(top):
        body = f"assert math.log2(n) >= 0\n{COPY}"
        return prove(snippet(tmp_path, OLDER, body, ["float32[4, 4]", "n"], {"n": (1, top)}), 60)

    assert judge(100).verdict == "proved"
    large = judge(10**9)
    assert large.verdict == "unknown"
    assert "of 1,000,000,000 inputs: n=1" in large.summary


def test_an_index_divided_by_a_symbolic_size_is_never_accused(tmp_path):
    ranges = {"R": (4, 32768, 4), "C": (8, 32768, 8)}
    path = proof_file(tmp_path, str(KERNELS / "loops.py:flattened"), ["float32[R, C]"], ranges)
    assert prove(path, 5).verdict in ("proved", "unknown")
