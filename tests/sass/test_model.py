"""Compiler output is clean, is decoded as nvdisasm decodes it, and stops being clean when spoilt."""

import random

import numpy as np
import pytest

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cubin import parse_arch, read_cubin
from basalt_cert.sass.program import build_program
from basalt_cert.sass.tables import load_table
from tests.sass.oracle import caught, disagreements, loose_disagreements, sample_edits
from tests.sass.support import FAMILIES, SMALL_SOURCE, compiled, kernel_named, listed, small, with_code

OTHERS = sorted(set(known_architectures()) - set(map(parse_arch, FAMILIES)))


@pytest.mark.parametrize("arch", FAMILIES)
def test_compiler_output_is_clean(arch, audit):
    result = audit(compiled(arch))
    assert (result.verdict, result.findings, result.unchecked) == ("clean", (), 0)
    assert (
        result.instructions
        == sum(len(kernel.code) for kernel in read_cubin(memoryview(compiled(arch))).kernels) // 16
    )


@pytest.mark.parametrize("arch", OTHERS)
def test_every_other_table_passes_compiler_output(arch, audit):
    result = audit(small(f"sm_{arch}"))
    assert (result.verdict, result.architectures) == ("clean", (f"sm_{arch}",))


@pytest.mark.parametrize("level", [0, 1, 2])
def test_less_optimised_code_is_clean(level, audit):
    assert audit(compiled("sm_120", level, SMALL_SOURCE)).verdict == "clean"


def test_relocatable_code_is_clean(audit):
    source = """extern __device__ float far(float);
    __device__ float near(const float* x) { return far(x[0]) + x[1]; }"""
    assert audit(compiled("sm_90", 3, source, "--relocatable-device-code=true")).verdict == "clean"


@pytest.mark.parametrize("arch", FAMILIES)
def test_registers_are_those_that_nvdisasm_marks(arch, decoder):
    cubin = read_cubin(memoryview(compiled(arch)))
    marks = listed(compiled(arch))
    assert sum(len(line.writes) for listing in marks.values() for line in listing.lines.values()) > 1000
    assert list(disagreements(cubin, marks, decoder(cubin.arch))) == []


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_every_word_mask_of_a_wide_load_or_store_gives_the_registers_that_nvdisasm_marks(arch, decoder):
    kernel, lines = kernel_named(compiled(arch), "masked"), listed(compiled(arch))["masked"].lines.values()
    index = next(line.index for line in lines if line.text.endswith("0x55"))
    load = encoding.word_at(encoding.as_words(kernel.code), index) & ~(0x7F << 57 | 1 << 72)
    loads = [load | (mask & 0x7F) << 57 | mask >> 7 << 72 for mask in range(256)]
    stores = [encoding.with_plain_control(word ^ 1) for word in loads]
    assert list(loose_disagreements(loads + stores, decoder(parse_arch(arch)))) == []


@pytest.mark.parametrize("arch", FAMILIES)
def test_branches_lead_where_nvdisasm_says(arch, decoder):
    kernel, listing = kernel_named(compiled(arch), "branches"), listed(compiled(arch))["branches"]
    program = build_program([kernel], decoder(parse_arch(arch)))
    jumps = [line for line in listing.lines.values() if line.name in ("BRA", "CALL")]
    assert {line.name for line in jumps} == {"BRA", "CALL"}
    for line in jumps:
        assert program.edges[program.steps["first_edge"][line.index]] == listing.labels[line.label]
    returns = program.steps[program.steps["flow"] == layout.RETURN]
    assert len(returns) and (returns["end_edge"] > returns["first_edge"]).all()


@pytest.mark.parametrize("arch", FAMILIES)
def test_every_unsafe_edit_is_an_error(arch, decoder):
    cubin = read_cubin(memoryview(compiled(arch)))
    edits = sample_edits(cubin, listed(compiled(arch)), 25, random.Random(0))
    assert len({edit.kind for _, edit in edits}) >= 12
    results = zip(edits, caught(edits, decoder(cubin.arch)), strict=True)
    assert [edit for (_, edit), is_caught in results if not is_caught] == []


def test_a_finding_names_both_instructions_the_register_and_the_cycles(audit):
    cubin = read_cubin(memoryview(small()))
    edits = sample_edits(cubin, listed(small()), 1, random.Random(0))
    kernel, edit = next(pair for pair in edits if pair[1].kind == "cross-pipe gap")
    result = audit(with_code(small(), kernel, edit.applied(kernel.code)))
    pair = 16 * edit.first.index, 16 * edit.second.index
    finding = next(found for found in result.findings if (found.earlier_offset, found.offset) == pair)
    assert (result.verdict, finding.kind, finding.kernel) == ("hazards", "short_stall", kernel.name)
    assert (finding.cycles_given, finding.cycles_needed) == (4, 5)
    assert finding.register in edit.first.writes & edit.second.reads
    assert edit.first.name in finding.earlier_instruction and edit.second.name in finding.instruction


def test_longer_stalls_and_more_waits_are_safe(audit):
    kernel = kernel_named(small(), "floats")
    words = encoding.as_words(kernel.code).copy()
    for index in np.flatnonzero(encoding.STALL.of(words)).tolist():
        encoding.set_stall(words, index, 15)
        encoding.WAITS.set(words, index, 63)
    assert audit(with_code(small(), kernel, words.tobytes())).verdict == "clean"


def test_an_unknown_instruction_is_named_and_is_neither_clean_nor_a_hazard(audit):
    kernel = kernel_named(small(), "chain")
    words = encoding.as_words(kernel.code).copy()
    words[20, 0] &= ~np.uint64(0xFFF)
    result = audit(with_code(small(), kernel, words.tobytes()))
    assert (result.verdict, result.unchecked_names, result.findings) == ("partial", {"opcode 0x000": 1}, ())


def test_indirect_branches_are_followed_or_else_named(audit):
    cases = "".join(f"case {n}: v = v * x[{n}] + __sinf(x[{n} + i]); break;" for n in range(24))
    source = f"""__global__ void pick(float* x, int n) {{
        float v = 0; for (int i = 0; i < n; ++i) switch ((int)x[i + threadIdx.x]) {{ {cases} }}
        x[0] = v; }}"""
    cubin = compiled("sm_90", 3, source)
    [kernel] = read_cubin(memoryview(cubin)).kernels
    assert kernel.branch_targets and audit(cubin).verdict == "clean"
    at = cubin.index(b"\x04\x34", 0, kernel.file_offset)
    hidden = audit(cubin[:at] + b"\x04\x7f" + cubin[at + 2 :])
    assert (hidden.verdict, list(hidden.unchecked_names)) == ("partial", ["BRX to an unknown target"])


@pytest.mark.parametrize("arch", known_architectures())
def test_every_number_has_a_source(arch):
    table = load_table(arch)
    assert set(table.sources[table.cycles > 0]) <= {"measured", "published", "mined"}
    assert ("measured" in table.sources) == (arch == 120)
