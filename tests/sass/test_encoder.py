"""Single instructions get the compiler's own bits or a refusal, and never other bits."""

import random
import re
from collections import Counter

import pytest

from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import parse_arch, read_cubin
from basalt_cert.sass.encoder import encode
from basalt_cert.sass.encoder.lines import encode_lines
from basalt_cert.sass.encoder.patterns import table_path
from basalt_cert.sass.encoder.readings import printed
from basalt_cert.sass.encoder.syntax import TextError, parse
from tests.sass.support import FAMILIES, compiled, kernel_named, listed, mangled, small


def words_of(cubin: bytes) -> list[int]:
    code = b"".join(kernel.code for kernel in read_cubin(memoryview(cubin)).kernels)
    return [word ^ encoding.control_bits(word) for word in encoding.as_integers(encoding.as_words(code))]


def outcomes(words: list[int], arch: int) -> Counter[str]:
    lines = printed(words, arch)
    results = encode_lines([f"/*{address:04x}*/ {text} ;" for address, text in lines.values()], arch)
    return Counter(
        ("right" if result & ~encoding.SCHEDULE_BITS == word else f"wrong: {lines[word][1]}")
        if isinstance(result, int)
        else ("unprinted bits" if "does not fix" in str(result) else "refused")
        for word, (_, result) in zip(lines, results, strict=True)
    )


@pytest.mark.parametrize("arch", known_architectures())
def test_compiled_code_gets_its_own_bits(arch):
    target = next((name for name in FAMILIES if parse_arch(name) == arch), None)
    counts = outcomes(words_of(compiled(target) if target else small(f"sm_{arch}")), arch)
    assert set(counts) <= {"right", "unprinted bits"}
    assert counts["right"] > (0.85 if 80 <= arch < 90 else 0.99) * counts.total()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120"])
def test_any_other_operands_and_modifiers_come_back_as_the_same_text(arch):
    rng, words = random.Random(0), words_of(compiled(arch))
    flips = [*range(12, 105), *range(122, 125)]
    changed = [word ^ 1 << rng.choice(flips) ^ 1 << rng.choice(flips) for word in words * 2]
    texts = [text for _, text in printed(changed, parse_arch(arch)).values() if not parse(text).has_target]
    results = zip(texts, encode_lines(texts, parse_arch(arch)), strict=True)
    encoded = {text: word & ~encoding.SCHEDULE_BITS for text, (_, word) in results if isinstance(word, int)}
    read = printed(encoded.values(), parse_arch(arch))
    assert {text: read[word][1] for text, word in encoded.items()} == {text: text for text in encoded}
    assert len(encoded) > 0.9 * len(set(texts)) > 2000


def test_a_fault_in_the_tables_gives_a_refusal_and_never_a_wrong_word(monkeypatch):
    honest = encode.guesses
    monkeypatch.setattr(encode, "guesses", lambda *a: [g._replace(word=g.word ^ 1 << 17) for g in honest(*a)])
    [(_, result)] = encode_lines(["FADD R1, R2, R3"], 90)
    assert str(result) == "nvdisasm reads the nearest encoding of this FADD as `FADD R3, R2, R3`"


REFUSALS = {
    "FFMAA R1, R2, R3, R4": (1, "did you mean FFMA?"),
    "@P1 FADD.FZT R1, R2, R3": (9, "did you mean '.FTZ'?"),
    "FADD R1, R2, R300": (14, "R300 is out of range"),
    "MOV R1, UR70": (9, "the last is UR62"),
    "MOV R1, 0x100000000": (9, "it runs from 0x0 to 0xffffffff"),
    "LDS R1, [R2+0x800000]": (9, "it runs from -0x800000 to 0x7fffff"),
    "IADD3 R1, R2, 4, RZ": (1, "Integers are written in hex"),
    "FADD R1, R2, 0.1": (1, "as `FADD R1, R2, 0.10000000149011611938`"),
    "FADD R1, R2, 1e60": (14, "out of range"),
    "FSEL R1, R2, +QNAN, P0": (1, "does not fix bits[32:54]"),
    "FADD R1, ~R2, R3": (10, "'~'"),
    "FADD R1,, R3": (9, "an operand is missing"),
    "ISETP P0, PT, R1, R2, PT": (1, "one may be missing"),
    "IMAD.MOV R1, R2, R3, R4": (1, "as `IMAD R1, R2, R3, R4`"),
    "@UP0 FADD R1, R2, R3": (6, "as `@P0 FADD R1, R2, R3`"),
    "BRA 0x40": (5, "counts from its own address"),
    "BRA `(.L_x_1)": (5, "label or symbol"),
    "fadd r1, r2, r3": (1, "in capitals"),
    "NOP " + "R1, " * 200: (401, "at most 400 characters"),
}


def test_each_refusal_names_its_cause_and_column(kcert):
    ran = kcert("sass encode --arch sm_90", "\n".join(["NOP ;", *REFUSALS]).encode())
    first, *refused = ran.out.splitlines()
    assert (ran.status, int(first, 16) & ~encoding.SCHEDULE_BITS) == (2, 0x7918)
    for number, (line, (column, cause)) in enumerate(zip(refused, REFUSALS.values(), strict=True), 2):
        assert line.startswith(f"refused: line {number}, column {column}: ") and cause in line


@pytest.mark.parametrize("arch", [80, 86, 87, 88, 89])
def test_a_descriptor_that_nvdisasm_does_not_print_is_not_guessed(arch):
    hidden = {
        "LDG.E R2, [R4.64]": "bits[33:37]",
        "LDG.E R2, [R4.64], P0": "bits[33:37]",
        "LDGSTS.E [R2], [R4.64]": "bits[64:69]",
        "LDGSTS.E.LTC128B.64 [R225+UR20+0x80], [R184.64], P1": "bits[76:76]",
    }
    for (_, result), bits in zip(encode_lines(list(hidden), arch), hidden.values(), strict=True):
        assert "does not fix" in str(result) and bits in str(result)


@pytest.mark.parametrize(("arch", "types"), [(75, ""), (88, ""), (89, ".F16.F32"), (121, ".F16.F32")])
def test_a_flip_that_swaps_operands_was_not_learned_as_a_bit_of_a_register(arch, types):
    lines = [f"F2FP{types}.PACK_AB R5, R{number}, R10" for number in (10, 11)]
    (_, even), (_, odd) = encode_lines(lines, arch)
    assert even ^ odd == 1 << 24


def test_a_listing_with_labels_is_encoded_in_any_text_encoding(kcert):
    kernel, listing = kernel_named(small(), "floats"), listed(small())["floats"]
    shipped = encoding.as_integers(encoding.as_words(kernel.code))
    branch = next(line for line in listing.lines.values() if line.name == "BRA" and line.guard)
    target = listing.lines[listing.labels[branch.label]]
    rows = [
        f"  /*{branch.index * 16:04x}*/ @{branch.guard} {branch.text} ; /* 0x1 */",
        "",
        f"{branch.label}:",
    ]
    rows.append(f"/*{target.index * 16:04x}*/ NOP;")
    ran = kcert("sass encode --arch sm_90a", "\r\n".join(rows).encode("utf-16"))
    assert ran.status == 0 and re.fullmatch(r"([0-9a-f]{32}\n){2}", ran.out)
    assert (int(ran.out[:32], 16) ^ shipped[branch.index]) & ~encoding.SCHEDULE_BITS == 0


def test_an_unknown_architecture_and_endless_input_are_refused(kcert):
    assert "unknown architecture 'sm_70'" in kcert("sass encode --arch sm_70").err
    ran = kcert("sass encode --arch sm_90", bytes(65 << 20))
    assert (ran.status, ran.out) == (2, "") and "limit of 64 MiB" in ran.err


def test_spaces_do_not_matter_and_slips_are_refused_cleanly():
    rng = random.Random(0)
    texts = [text for _, text in printed(words_of(compiled("sm_90a")), 90).values()]
    assert all(parse(text.replace(", ", rng.choice([",", " ,\t"]))) == parse(text) for text in texts)
    slips = [mangled(text, rng).replace("\n", "") for text in rng.sample(texts, 1500)]
    results = encode_lines(slips, 90)
    refusals = [(slips[number - 1], result) for number, result in results if isinstance(result, TextError)]
    assert 500 < len(refusals) < len(results)
    assert all(0 <= error.column <= len(text) for text, error in refusals)


def test_the_tables_are_small():
    assert sum(table_path(arch).stat().st_size for arch in known_architectures()) < 5 << 20
