"""A cubin comes back from its text unchanged, and an edit reaches every table that it should."""

import json
import random
import re
import subprocess
import sys

import pytest

from basalt_cert.errors import InputError
from basalt_cert.sass import encoding
from basalt_cert.sass.assembler import source
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.assembler.source import parse_source
from basalt_cert.sass.cubin import parse_arch
from tests.sass.moving import FILLER, symbolic_listing, with_fillers
from tests.sass.support import (
    FAMILIES,
    assembled,
    compiled,
    entry,
    fatbin,
    kernel_named,
    mangled,
    small,
    text_of,
    with_code,
)

LINKED = """extern __device__ float far(float);
__device__ int calls;
__device__ __noinline__ float near(const float* x) { ++calls; return far(x[0]) / x[1]; }
extern "C" __global__ void __launch_bounds__(1024) top(float* x) {
    x[threadIdx.x] = __shfl_xor_sync(~0u, near(x), 1);
    if (x[5] > 0) x[9] = far(x[1]);
}"""


def linked(arch: str) -> bytes:
    return compiled(arch, 3, LINKED, "--relocatable-device-code=true")


def first_row(text: str, pattern: str) -> str:
    return re.search(rf"^.*{pattern}.*$", text, re.MULTILINE)[0]


def inserted(text: str, pattern: str, *rows: str) -> str:
    """After the first row that matches."""
    row = first_row(text, pattern)
    return text.replace(row, "\n".join([row, *rows]), 1)


@pytest.mark.parametrize("arch", FAMILIES)
def test_unedited_text_gives_the_same_bytes(arch, decoder):
    text = text_of(compiled(arch))
    assert ".word" not in text
    assert assembled(text, decoder(parse_arch(arch))) == compiled(arch)


def test_so_do_illegal_control_fields_and_words_that_are_no_instructions(decoder):
    kernel, rng = kernel_named(small(), "chain"), random.Random(0)
    words = encoding.as_integers(encoding.as_words(kernel.code))
    stall_and_wait = 0x1F << 105 | 0xFFF << 116
    noisy = [word ^ rng.getrandbits(128) & stall_and_wait for word in words]
    noisy[20] ^= 0xFFF
    cubin = with_code(small(), kernel, encoding.as_code(noisy))
    assert ".word" in text_of(cubin) and assembled(text_of(cubin), decoder(90)) == cubin


@pytest.mark.parametrize(
    ("make", "arch"), [(compiled, "sm_90a"), (compiled, "sm_120"), (linked, "sm_80"), (linked, "sm_90")]
)
def test_after_insertions_nvdisasm_finds_every_offset_on_the_same_instruction(make, arch, decoder, audit):
    cubin = make(arch)
    moved = assembled(with_fillers(text_of(cubin), random.Random(0)), decoder(parse_arch(arch)))
    assert len(moved) > len(cubin) and audit(moved).verdict == "clean"
    assert symbolic_listing(moved) == symbolic_listing(cubin)


def test_removing_what_was_inserted_restores_the_tables(decoder):
    longer = assembled(
        inserted(text_of(linked("sm_90")), "stall=", *[f"{FILLER} ; stall=2"] * 16), decoder(90)
    )
    shorter = "\n".join(row for row in text_of(longer).split("\n") if FILLER not in row)
    assert assembled(shorter, decoder(90)) == linked("sm_90") != longer


def test_records_follow_an_instruction_that_is_removed_or_copied(decoder):
    def counts(text: str) -> tuple[int, int]:
        image = Image(assembled(text, decoder(90)))
        relocations = image.relocations[image.index_of[".rela.text.top"]]
        return len(relocations), len(image.content(image.index_of[".nv.info.top"]))

    text = text_of(linked("sm_90"))
    own = text[text.index(".kernel top") :]
    call, shuffle = first_row(own, "CALL.ABS.*id="), first_row(own, "SHFL.*id=")
    relocations, attributes = counts(text)
    # A shuffle has an offset and a mask on record.
    assert counts(text.replace(shuffle, f"{shuffle}\n{shuffle}").replace(call, "")) == (
        relocations - 1,
        attributes + 8,
    )
    assert counts(text.replace(shuffle, "").replace(call, f"{call}\n{call}")) == (
        relocations + 1,
        attributes - 8,
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_new_register_raises_the_count_and_a_new_exit_is_listed(arch, decoder):
    text = inserted(text_of(small(arch)), "stall=", "MOV R100, RZ ;", "@P6 EXIT ;")
    before, after = (
        symbolic_listing(small(arch)),
        symbolic_listing(assembled(text, decoder(parse_arch(arch)))),
    )
    assert ".word 0x00000067" in set(after) - set(before)
    assert ("SHI_REGISTERS=103" in " ".join(after)) == (arch == "sm_80")
    assert " ".join(after).count("@srel") == " ".join(before).count("@srel") + 1


def test_what_the_kernel_has_no_room_for_is_refused(decoder):
    text = text_of(linked("sm_90"))
    for kernel, row, cause in (
        ("top", "MOV R253, RZ ;", "needs a count of 256 registers"),
        ("_Z4near", "MOV R200, RZ ;", "its callers allow for"),
        ("top", "BAR.SYNC.DEFER_BLOCKING 0x3 ;", "uses barrier 3"),
    ):
        with pytest.raises(InputError, match=cause):
            assembled(inserted(text, rf"\.kernel {kernel}", row), decoder(90))


def test_a_kernel_that_cannot_be_moved_can_still_be_edited_in_place(decoder):
    cubin = small().replace(b"\x04\x37\x04\x00", b"\x04\x7f\x04\x00")
    text = text_of(cubin)
    assert assembled(text.replace("stall=4", "stall=5"), decoder(90)) != cubin
    with pytest.raises(InputError, match="attribute 0x7f is not understood"):
        assembled(inserted(text, "stall=", "NOP ;"), decoder(90))


def test_a_label_that_the_tables_need_cannot_be_removed(decoder):
    text = text_of(linked("sm_90"))
    label = re.search(r"CALL.ABS.*\n(.L_\w+:)", text)[1]
    with pytest.raises(InputError, match=f"the label {label[:-1]} is gone"):
        assembled(text.replace(label, ""), decoder(90))


@pytest.mark.parametrize(
    ("row", "column", "cause"),
    [
        ("  FMULL R1, R2, R3 ;", 3, "did you mean FMUL?"),
        ("/*0010*/ SHF.L.U32 R1, R2, 0x1ffffffff, RZ ;", 28, "out of range"),
        ("@P0 BRA nowhere ;", 9, "unknown label nowhere"),
        ("BRA 0x40 ;", 5, "needs a label"),
        ("MOV R1, R2 ; stall=16", 14, "stall=0 to stall=15"),
        ("MOV R1, R2 ; stall=1 wiat=SB0", 22, "did you mean 'wait'?"),
        ("MOV R1, R2 ; bits[105:108]=0x1", 14, "fields of their own"),
        ("MOV R1, R2 ; bits[16:16]=0x0", 1, "as `MOV R0, R2`"),
        ("FADD R1, R2.reuse, R3 ; stall=4", 12, "needs `yield`"),
        ("STS [R2], R1 ; stall=2 write=SB0", 1, "cannot signal"),
        ("LDS.64 R3, [R2] ;", 8, "must be a multiple of 2"),
        ("IMAD.WIDE R2, R4, R5, R7 ;", 23, "must be a multiple of 2"),
        (".start:", 1, "already defined"),
        (".kernal x", 1, "did you mean '.kernel'?"),
        (".kernel extra", 1, "cannot be added"),
    ],
)
def test_a_mistake_exits_2_with_its_place_and_leaves_the_output_alone(row, column, cause, kcert, tmp_path):
    text = inserted(text_of(small()), "stall=", row)
    (tmp_path / "k.sass").write_text(text)
    (tmp_path / "k.cubin").write_text("kept")
    ran = kcert("sass assemble k.sass -o k.cubin")
    assert (
        ran.err.startswith(f"kcert: k.sass:{text.splitlines().index(row) + 1}:{column}: ")
        and cause in ran.err
    )
    assert (ran.status, (tmp_path / "k.cubin").read_text()) == (2, "kept")


def test_the_commands_go_there_and_back_in_any_text_encoding(kcert, tmp_path):
    (tmp_path / "k.cubin").write_bytes(small())
    assert kcert("sass disassemble k.cubin -o k.sass").status == 0
    text = (tmp_path / "k.sass").read_text()
    (tmp_path / "k.sass").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert kcert("sass assemble k.sass -o new.cubin").status == 0
    assert (tmp_path / "new.cubin").read_bytes() == small()


def test_the_wrong_kind_of_file_gets_one_message(kcert, tmp_path):
    (tmp_path / "k.cubin").write_bytes(small())
    (tmp_path / "k.fatbin").write_bytes(fatbin(entry(small())))
    (tmp_path / "cut.sass").write_text(text_of(small())[:-30])
    for line, cause in (
        ("disassemble k.fatbin", "takes one cubin"),
        ("disassemble k.cubin -o k.cubin", "would overwrite the input"),
        ("assemble k.cubin -o out", "not UTF-8"),
        ("assemble cut.sass -o out", "is damaged"),
        ("schedule absent -o out", "cannot be read"),
    ):
        ran = kcert(f"sass {line}")
        assert (ran.status, ran.err.count("\n")) == (2, 1) and cause in ran.err
    assert not (tmp_path / "out").exists() and (tmp_path / "k.cubin").read_bytes() == small()


def test_a_hazard_is_written_only_on_request(kcert, tmp_path, audit):
    (tmp_path / "k.sass").write_text(re.sub(r" wait=\S+", "", text_of(small())))
    ran = kcert("sass assemble k.sass -o k.cubin")
    assert ran.status == 1 and "missing_wait" in ran.out and not (tmp_path / "k.cubin").exists()
    ran = kcert("sass assemble k.sass -o k.cubin --allow-hazards --json")
    assert (ran.status, json.loads(ran.out)["audit"]["verdict"]) == (0, "hazards")
    assert audit((tmp_path / "k.cubin").read_bytes()).verdict == "hazards"


def test_text_past_the_limits_is_refused(kcert, tmp_path, monkeypatch):
    with (tmp_path / "huge.sass").open("wb") as file:
        file.truncate(source.MAX_TEXT_BYTES + 1)
    assert "limit of 256 MiB" in kcert("sass assemble huge.sass -o out").err
    monkeypatch.setattr(source, "MAX_INSTRUCTIONS", 10)
    with pytest.raises(InputError, match="limit of 10 instructions"):
        parse_source(text_of(small()), "k.sass")


def test_the_parser_accepts_slips_or_names_their_line_and_column():
    rng, text, refused = random.Random(0), text_of(linked("sm_90")), 0
    for _ in range(600):
        try:
            parse_source(slipped := mangled(text, rng), "k.sass")
        except InputError as error:
            line, column = map(int, re.match(r"k.sass:(\d+):(\d+): ", str(error)).groups())
            assert column <= len(slipped.split("\n")[line - 1]) + 1
            refused += 1
    assert 100 < refused < 600


def test_help_loads_no_table():
    program = "import sys, basalt_cert.cli; print('basalt_cert.sass' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
