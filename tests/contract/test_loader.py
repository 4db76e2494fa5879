import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_cert.contract.expression import parse
from basalt_cert.contract.loader import load_contract, load_contracts
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.errors import InputError
from basalt_cert.ops.catalogue import shipped_ops
from tests.support import ROOT, VERSION_1

TEXT = (VERSION_1 / "contract.toml").read_text()


def loaded(folder, text, encoding="utf-8"):
    (folder / "mon contrat é.toml").write_bytes(text.encode(encoding))
    return load_contract(folder / "mon contrat é.toml", shipped_ops())


def test_the_shipped_contracts_pass_the_full_validation():
    assert len(load_contracts(ROOT / "contracts", shipped_ops())) == 12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding):
    assert loaded(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == loaded(tmp_path, TEXT)


@pytest.mark.parametrize("spelling", ["fp16", "half", "F16"])
def test_the_usual_spellings_are_understood(tmp_path, spelling):
    text = TEXT.replace('"float16"', f'"{spelling}"').replace("X-NEW-01", "x-new-01")
    assert loaded(tmp_path, text).terms == loaded(tmp_path, TEXT).terms


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[tolerance]", "[tolerence]", ["'tolerance'"]),
        ('"matmul"', '"matmull"', ["scope.ops", "'matmul'"]),
        ('"close"', '"clsoe"', ["postcondition.relation", "'close'"]),
        ('kind = "float64"', "", ["oracle", "'kind' is missing"]),
        ("roundoff + ", "round_off + ", ["tolerance.bound", "'roundoff'"]),
        ("roundoff + ", "__import__('os') + ", ["tolerance.bound", "unknown function"]),
        ("roundoff + ", "-" * 200, ["tolerance.bound", "limit of 32"]),
        ("[64, 1025]", "[0]", ["precondition.sizes.K"]),
        ("[64, 1025]", "[1_000_000_000_000]", ["precondition.sizes.K"]),
        ("[64, 1025]", '["1..60000"]', ["limit"]),
        ("{declared_bits}", "{declared_bits.__class__}", ["signature[0].says"]),
        ('"tf32_inputs"', '"absent.py"', ["calibration.bad", "absent.py"]),
        ("version = 1", "version = ", ["line 3"]),
        pytest.param("version = 1", "version = " + "[" * 100_000, ["nested"], id="deep"),
        pytest.param("version = 1", "#" * 2**20, ["1 MiB"], id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(tmp_path, old, new, words):
    with pytest.raises(InputError) as refusal:
        loaded(tmp_path, TEXT.replace(old, new, 1))
    assert [word for word in ["mon contrat é.toml", *words] if word not in str(refusal.value)] == []


def test_only_fresh_cases_follow_the_seed(tmp_path):
    contract = loaded(tmp_path, TEXT)
    first, second = (
        {c.id: c for c in cases_of(contract, shipped_ops()["matmul"], "float32", Choices("standard", seed))}
        for seed in (1, 2)
    )
    assert (
        first.keys() & second.keys()
        == {name for name, case in first.items() if case.seed is None}
        != first.keys()
    )


VALUES = [
    "0",
    "-1",
    "1e99",
    "nan",
    "true",
    '""',
    '"1..0"',
    '"\\u0000"',
    "[]",
    "[[]]",
    '["x"]',
    "{}",
    "{ K = [] }",
    '"{"',
    '"u(1)"',
]


@settings(max_examples=150)
@given(st.sampled_from([line for line in TEXT.splitlines() if " = " in line]), st.sampled_from(VALUES))
def test_no_value_crashes_the_loader(tmp_path, line, value):
    with contextlib.suppress(InputError):
        assert loaded(tmp_path, TEXT.replace(line, f"{line.partition(' = ')[0]} = {value}")).id


TOKENS = [
    "K",
    "dtype",
    "float16",
    "u",
    "ulp",
    "gamma",
    "max",
    "(",
    ")",
    ",",
    "+",
    "**",
    "<",
    "1",
    "'a'",
    ".",
    "[",
    "not",
    "9" * 400,
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(TOKENS), min_size=1, max_size=7))
def test_no_expression_crashes_the_loader(tmp_path, tokens):
    with contextlib.suppress(InputError):
        assert loaded(tmp_path, TEXT.replace("roundoff + rounding + underflow", " ".join(tokens))).bound


def test_an_expression_computes():
    assert parse("max(K, 2) * u(float16) + 2**-3", ("K",)).evaluate({"K": 4}) == 4 * 2**-11 + 0.125
