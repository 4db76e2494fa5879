"""Control fields worked out from nothing are clean, no slower, and keep the fences that no audit sees."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from basalt_cert.sass import encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import parse_arch, read_cubin, with_code
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.scheduler.schedule import reschedule, stall_cycles
from tests.sass.support import FAMILIES, assembled, compiled, small, text_of, wiped

FIELDS = re.compile(r" (stall=|write=|read=|wait=|yield)\S*")
FENCED = r"""
#define KERNEL(name, ptx) extern "C" __global__ void name(int* x, int* y) { \
    __shared__ int tile[32]; int v = 0; tile[threadIdx.x] = 1; \
    unsigned at = __cvta_generic_to_shared(tile + threadIdx.y); \
    asm volatile(ptx : "+r"(v) : "l"(x), "r"(at) : "memory"); \
    int later = __ldcg(y + threadIdx.x); y[99] = v + later + tile[3]; }
KERNEL(shared_load, "ld.acquire.cta.shared.b32 %0, [%2];")
KERNEL(block_load, "ld.acquire.cta.global.b32 %0, [%1];")
KERNEL(device_load, "ld.acquire.gpu.global.b32 %0, [%1];")
KERNEL(atomic, "atom.acquire.gpu.global.exch.b32 %0, [%1], 1;")
KERNEL(block_fence, "fence.acq_rel.cta;")
KERNEL(proxy_fence, "fence.proxy.async;")
KERNEL(copy, "cp.async.ca.shared.global [%2], [%1], 4; cp.async.commit_group; cp.async.wait_group 0;")
"""


def from_nothing(cubin: bytes, decoder) -> bytes:
    parsed = read_cubin(memoryview(cubin))
    kernels = [replace(kernel, code=memoryview(wiped(kernel.code))) for kernel in parsed.kernels]
    return with_code(cubin, kernels, reschedule(kernels, decoder(parsed.arch))[1].tobytes())


def all_words(cubin: bytes) -> encoding.Words:
    return encoding.as_words(b"".join(kernel.code for kernel in read_cubin(memoryview(cubin)).kernels))


def rows_of(cubin: bytes, kernel: str) -> list[str]:
    return text_of(cubin).partition(f".kernel {kernel}\n")[2].partition("\n\n")[0].split("\n")


@pytest.mark.parametrize("arch", known_architectures())
def test_wiped_kernels_come_out_clean_legal_and_no_slower(arch, decoder, audit):
    target = next((name for name in FAMILIES if parse_arch(name) == arch), None)
    shipped = compiled(target) if target else small(f"sm_{arch}")
    ours = from_nothing(shipped, decoder)
    result, words = audit(ours), all_words(ours)
    assert (result.verdict, result.findings) == ("clean", ())
    assert wiped(words.tobytes()) == wiped(all_words(shipped).tobytes())
    assert stall_cycles(words) <= stall_cycles(all_words(shipped))
    if target:  # nvdisasm refuses a scoreboard on an instruction that cannot signal one.
        assert set(texts_of(encoding.as_integers(words), arch)) == set(encoding.as_integers(words))


def test_the_command_gives_one_result_whatever_the_fields_held(kcert, tmp_path, decoder):
    kernels, words = read_cubin(memoryview(small())).kernels, all_words(small()).copy()
    words[:, 1] ^= np.random.default_rng(0).integers(1 << 21, size=len(words), dtype=np.uint64) << 41
    (tmp_path / "noise").write_bytes(with_code(small(), kernels, words.tobytes()))
    (tmp_path / "shipped").write_bytes(small())
    assert "not independent evidence" in kcert("sass schedule noise -o first").out
    result = json.loads(kcert("sass schedule shipped -o second --json").out)
    assert (
        (tmp_path / "first").read_bytes()
        == (tmp_path / "second").read_bytes()
        == from_nothing(small(), decoder)
    )
    assert 0 < result["cycles_after"] <= result["cycles_before"]


def test_an_unknown_instruction_is_not_scheduled_around(kcert, tmp_path):
    kernels, words = read_cubin(memoryview(small())).kernels, all_words(small()).copy()
    words[20, 0] &= ~np.uint64(0xFFF)
    (tmp_path / "odd").write_bytes(with_code(small(), kernels, words.tobytes()))
    ran = kcert("sass schedule odd -o out")
    assert ran.status == 3 and "does not know opcode 0x000" in ran.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kernel", "first"),
    [
        ("shared_load", "LDS"),
        ("block_load", "LDG.E.STRONG"),
        ("device_load", "LDG.E.STRONG"),
        ("atomic", "ATOMG"),
        ("block_fence", "MEMBAR"),
        ("proxy_fence", "FENCE"),
    ],
)
def test_a_later_load_waits_for_an_acquire_or_a_fence_as_in_compiled_code(kernel, first, decoder):
    shipped = compiled("sm_90", 3, FENCED)
    for cubin in (shipped, from_nothing(shipped, decoder)):
        rows = rows_of(cubin, kernel)
        start = next(at for at, row in enumerate(rows) if first in row)
        end = next(at for at, row in enumerate(rows) if at > start and "LDG" in row)
        signal = re.search(r"(?:write|read)=(SB\d)", rows[start])[1]
        assert any(re.search(rf"wait=\S*{signal}", row) for row in rows[start + 1 : end + 1])


def test_only_groups_of_copies_use_the_scoreboard_that_depbar_counts(decoder):
    rows = rows_of(from_nothing(compiled("sm_90", 3, FENCED), decoder), "copy")
    assert [row.split()[1] for row in rows if re.search(r"(write|read)=SB0|LE SB0", row)] == [
        "LDGDEPBAR",
        "DEPBAR.LE",
    ]


def test_a_wait_mask_that_stands_for_a_depbar_is_kept(decoder):
    text = text_of(compiled("sm_90", 3, FENCED))
    cubin = assembled(re.sub(r"DEPBAR.LE SB0, 0x0 ;.*", "MOV RZ, RZ ; stall=4 wait=SB0", text), decoder(90))
    kernels = read_cubin(memoryview(cubin)).kernels
    ours = with_code(cubin, kernels, reschedule(kernels, decoder(90))[1].tobytes())
    assert re.search(r"MOV RZ, RZ ;.*wait=SB0", text_of(ours))


def test_results_are_ready_when_an_outside_function_is_entered(decoder):
    rows = [".kernel chain", "LDS R4, [R2] ;", "ISETP.NE.AND P0, PT, R6, RZ, PT ;", "CALL.ABS.NOINC R8 ;"]
    cubin = assembled(text_of(small()).replace(".kernel chain", "\n".join(rows)), decoder(90))
    load, comparison, call = rows_of(cubin, "chain")[:3]
    assert f"wait={re.search(r'write=(SB.)', load)[1]}" in call
    assert sum(int(re.search(r"stall=(\d+)", row)[1]) for row in (comparison, call)) >= 13


def test_a_short_wait_does_not_share_a_scoreboard_with_a_trip_to_memory(decoder):
    loads = [f"LDG.E R{10 + n}, desc[UR4][R2.64+{4 * n:#x}] ;" for n in range(9)]
    uses = [f"FADD R8, R8, R{10 + n} ;" for n in range(9)]
    rows = [".kernel chain", *loads, "LDS R8, [R4] ;", "FADD R8, R8, R8 ;", *uses, "EXIT ;"]
    cubin = assembled(text_of(small()).replace(".kernel chain", "\n".join(rows)), decoder(90))
    ours = rows_of(cubin, "chain")
    slow, [quick] = ({*re.findall(r"write=(SB\d)", " ".join(part))} for part in (ours[:9], ours[9:10]))
    assert slow and quick not in slow and ours[10].endswith(f"wait={quick}")


@pytest.mark.parametrize("share", [0.03, 0.5, 1])
def test_fields_that_are_left_out_are_filled_in(share, decoder, audit):
    rng, rows = random.Random(0), text_of(compiled("sm_90a")).split("\n")
    text = "\n".join(FIELDS.sub("", row) if rng.random() < share else row for row in rows)
    assert audit(assembled(text, decoder(90))).verdict == "clean"


def test_a_new_line_is_made_safe_and_the_rest_stays_as_written(kcert, tmp_path):
    text = text_of(small())
    load = re.search(r".*LDG.E (R\d+),.*", text)
    (tmp_path / "k.sass").write_text(text.replace(load[0], f"{load[0]}\nFADD {load[1]}, {load[1]}, 1 ;", 1))
    result = json.loads(kcert("sass assemble k.sass -o k.cubin --json").out)
    assert (result["audit"]["verdict"], result["filled_in"]) == ("clean", 1) and result["adjusted"] <= 2
    signal = re.search(r"write=(SB\d)", load[0])[1]
    assert re.search(
        rf"FADD {load[1]}, {load[1]}, 1 ;.*wait={signal}", text_of((tmp_path / "k.cubin").read_bytes())
    )


@pytest.mark.parametrize(("arch", "factor"), [(90, "R24.reuse"), (120, "R24,")])
def test_a_shared_factor_is_reused_where_the_architecture_allows(arch, factor, decoder):
    rows = [".kernel chain", *(f"HMMA.1688.F32 R{n}, R24, R{n + 30}, R{n} ;" for n in (4, 8))]
    cubin = assembled(text_of(small(f"sm_{arch}")).replace(".kernel chain", "\n".join(rows)), decoder(arch))
    assert f"HMMA.1688.F32 R4, {factor}" in rows_of(from_nothing(cubin, decoder), "chain")[0]


def test_a_reuse_flag_goes_when_a_new_line_overwrites_its_register(decoder):
    rows = [
        ".kernel chain",
        "FFMA R0, R4.reuse, R5, R6 ; stall=2 yield",
        "MOV R4, RZ ;",
        "FFMA R1, R4, R5, R6 ; stall=2",
    ]
    cubin = assembled(text_of(small()).replace(".kernel chain", "\n".join(rows)), decoder(90))
    assert "FFMA R0, R4, R5, R6" in rows_of(cubin, "chain")[0]
