"""The rules of AWS's architecture guide and API reference: each broken, and each just kept."""

import pytest

from basalt_cert.proofs.nki.prove import prove
from tests.proofs.nki.corpus import FIRST_LINE, NEWER, OLDER, snippet

TRN2, TWO_CORES = 'target = "trn2"', 'target = "trn2"\ngrid = [2]'
# `a` and `b` are in SBUF and `p` in PSUM. All are written, and `b` goes to the output at the end.
TILES = """
a, b = nl.ndarray(x.shape, x.dtype), nl.ndarray(x.shape, x.dtype)
p = nl.ndarray(x.shape, nl.float32, buffer=nl.psum)
new = lambda *shape, dtype=nl.float32, **how: nl.ndarray(shape, dtype, **how)
nisa.dma_copy(a, x); nisa.dma_copy(b, x); nisa.nc_matmul(p, a, a); E = nisa.engine
"""
LINE = FIRST_LINE + len(TILES.strip().splitlines())
INDEX = "i = new(128, 1, dtype=nl.uint32); nisa.tensor_copy(i, a[:, 0:1]); "
SHORT = INDEX.replace("uint32", "uint16")
ROWS = "[[128, 128], [1, 128]]"


def judge(folder, line, extra=TRN2, ranges=None):
    args = ["float32[128, 128]", *(ranges or ())]
    return prove(
        snippet(folder, NEWER, f"{TILES}{line}\nnisa.dma_copy(out, b)", args, ranges or {}, extra), 60
    )


BROKEN = [
    ("placement", "nisa.tensor_copy(b, p, engine=nisa.gpsimd_engine)"),
    ("placement", "nisa.tensor_copy(p, a, E.gpsimd)"),
    ("placement", "nisa.memset(p, 0, engine=E.gpsimd)"),
    ("placement", "nisa.tensor_tensor(b, a, p, nl.power)"),
    ("placement", "nisa.iota(p, [[1, 128]])"),
    ("placement", "nisa.affine_select(p, [[1, 128]], 0, a, 0.0)"),
    ("placement", "nisa.tensor_partition_reduce(p[0:1], nl.add, a)"),
    ("placement", "nisa.dma_copy(b, p)"),
    ("placement", "m = new(128, 128, dtype=nl.uint32, buffer=nl.psum); nisa.tensor_copy_predicated(b, p, m)"),
    ("placement", "nl.ndarray((128, 8), x.dtype, nl.psum, address=(0, 1024))"),
    ("engine", "nisa.tensor_copy(b, a, engine=E.tensor)"),
    ("engine", "nisa.reciprocal(b, a, engine=E.gpsimd)"),
    ("engine", "nisa.memset(b, 0, engine=E.scalar)"),
    ("engine", "nisa.tensor_tensor(b, a, a, nl.add, engine=E.scalar)"),
    ("engine", "nisa.tensor_scalar(b, a, nl.maximum, 0.0, engine=E.scalar)"),
    ("engine", "nisa.tensor_scalar(b, a, nl.add, 1.0, engine=E.gpsimd)"),
    ("engine", "nisa.nc_transpose(p, a, engine=E.gpsimd)"),
    ("engine", "nisa.dma_copy(b, x, engine=E.sync)"),
    ("engine", "nisa.dma_copy(b, x, priority=1)"),
    ("engine", "nisa.dma_transpose(b, x, dge_mode=nisa.dge_mode.swdge)"),
    ("engine", f"{INDEX}nisa.dma_copy(b, x.ap({ROWS}, vector_offset=i), dge_mode=nisa.dge_mode.none)"),
    ("partition", "nisa.tensor_copy(b[0:32], a[1:33])"),
    ("partition", "nisa.tensor_copy(b[16:32], a[0:16])"),
    ("partition", "nisa.tensor_copy(b[0:33], a[32:65])"),
    ("partition", "nisa.tensor_copy(b[0:16], a[0:32:2])"),
    ("partition", "nisa.tensor_copy(b[0:32], a[8:][0:32])"),
    ("partition", "nisa.tensor_copy(b[0:4], a.ap([[128, 4], [1, 128]], offset=128))"),
    ("partition", "nisa.tensor_scalar(b[0:4], a[0:4], nl.add, a[4:8, 0:1])"),
    ("partition", "nisa.nc_matmul(p, a[1:9], a[1:9])"),
    ("partition", "nisa.nc_stream_shuffle(b[0:64], a[32:33], [0] * 32)"),
    ("partition", "nl.add(a[1:2], a[0:1])"),
    ("partition", "nl.sum(a[1:2], axis=1)"),
    ("partition", "b[5] = a[0]"),
    ("partition", "nisa.memset(new(64, 8, address=(32, 0)), 0)"),
    ("partition", "nl.ndarray((64, 8), x.dtype, address=(96, 0))"),
    ("partition", "a.ap([[256, 64], [1, 128]])"),
    ("partition", "a.reshape((64, 256))"),
    ("partition", "a.permute((1, 0))"),
    ("partition", "a[0:1].broadcast(0, 128)"),
    ("matmul", "nisa.nc_matmul(new(128, 1024, buffer=nl.psum)[:, 448:576], a, a)"),
    ("matmul", "nisa.nc_matmul(p, a, a, tile_position=(0, 0), tile_size=(64, 128))"),
    ("matmul", "nisa.nc_matmul(p, a[0:64], a[0:64], tile_position=(32, 0), tile_size=(64, 128))"),
    ("dtype", "nisa.nc_matmul(p, a, a, perf_mode=nisa.matmul_perf_mode.double_row)"),
    ("dtype", "nisa.tensor_scalar(b, a, nl.add, new(128, 1, dtype=nl.bfloat16))"),
    ("shape", "nisa.tensor_scalar(b, a, nl.add, a[0:1, 0:1])"),
    ("shape", "nisa.tensor_reduce(b[:, 0:16], nl.add, a.reshape((128, 8, 16)), axis=1)"),
    ("shape", "nisa.memset(new(128, 65537, dtype=nl.uint8), 0)"),
    ("shape", "nisa.max8(b[:, 0:8], a[:, 0:7])"),
    ("capacity", "nl.ndarray((128, 8), x.dtype, address=(0, 229376 - 28))"),
    ("capacity", "c, d = new(128, 28673), new(128, 28673); nisa.tensor_tensor(c, c, d, nl.add)"),
    (
        "overlap",
        "c, d = (new(128, 128, address=(0, at)) for at in (0, 508)); c[...] = a; d[...] = a; b[...] = c",
    ),
    ("unwritten_read", "nisa.activation(b, nl.exp, a, None, 1.0, nl.add, b[:, 0:1], nisa.reduce_cmd.reduce)"),
    (
        "unwritten_read",
        "q = nl.zeros(x.shape, x.dtype, nl.psum); nisa.nc_matmul(q, a, a, accumulate=True); b[:] = q",
    ),
    ("unwritten_read", "nisa.affine_select(b, [[1, 128]], 0, new(128, 128), 0.0)"),
    ("unwritten_read", "c = new(128, 128); nisa.memset(c.view(nl.uint16)[:, 0:254], 0); b[...] = c"),
    ("unwritten_read", "c = new(128, 256, dtype=nl.uint16); c[:, ::2] = 0; b[...] = c.view(nl.float32)"),
    ("unwritten_read", "c = new(32, 128); nisa.nc_stream_shuffle(c, a[0:1], [0] * 31 + [255]); b[0:32] = c"),
    (
        "unwritten_read",
        "i = new(128, 1, dtype=nl.uint32); i[0] = a[0, 0]; nisa.dma_copy(b, x.vector_select(0, i))",
    ),
    (
        "unwritten_read",
        "c = new(32, 129, dtype=nl.int32); nisa.nonzero_with_count(c, a[0:32]); b[0:2] = c[0:2, 1:]",
    ),
    ("dtype", "nisa.rng(b)"),
    ("shape", f"{SHORT}nisa.local_gather(b[0:8, 0:16], a[0:8], i[0:8])"),
    ("shape", f"{INDEX}nisa.nc_n_gather(b, a, i)"),
    ("placement", "nisa.select_reduce(b[:, 0:1], p.view(nl.uint16)[:, 0:1], p[:, 0:1], 0.0)"),
    ("dtype", f"{INDEX}nisa.range_select(b, a, nl.less, nl.greater, i, i)"),
    ("unwritten_read", "nisa.dma_compute(b, [a, new(128, 128)], nl.add)"),
    ("out_of_range", "nisa.nc_stream_shuffle(b[0:32], a[0:1], [1] * 32)"),
    ("out_of_range", f"{INDEX}nisa.dma_copy(b, x.ap({ROWS}, vector_offset=i[0:64]))"),
]
KEPT = [
    "nisa.tensor_copy(b, a, engine=nisa.gpsimd_engine); nisa.tensor_copy(b, p, engine=E.scalar)",
    "nisa.tensor_scalar(b, p, nl.multiply, 2.0, op1=nl.add, operand1=1.0, engine=E.scalar)",
    "nisa.dma_copy(b, x, dge_mode=nisa.dge_mode.hwdge, engine=E.sync)",
    "nisa.tensor_copy(b[96:128], a[32:64]); nisa.tensor_copy(b[0:33], a[64:97])",
    "nisa.tensor_copy(b[0:8], a[8:][24:32])",
    "b[5] = nl.load(x[5])",
    "nisa.dma_copy(b[1:4], a[7:10])",  # DMA starts anywhere
    "nisa.dma_copy(b[0:64], x[:, 0:64])",  # and only counts elements
    "nisa.memset(new(64, 8, address=(64, 229376 - 32)), 0)",
    "nisa.nc_matmul(new(128, 1024, buffer=nl.psum)[:, 512:640], a, a)",
    "nisa.nc_matmul(p, a[64:], a[64:], tile_position=(64, 0), tile_size=(64, 128), accumulate=True)",
    "c, d = (new(128, 128, address=(0, at)) for at in (0, 512)); c[...] = a; d[...] = a; b[...] = c",
    "c, d = (new(128, 128, address=(0, 0)) for _ in 'cd'); c[...] = a; b[...] = c; d[...] = a; b[...] = d",
    "c, d = (new(128, 128, address=(0, 0)) for _ in 'cd'); c[...] = a; d[64:] = 0; b[0:64] = c[0:64]",
    "c = new(128, 128); c[:, 0:1] = 0; nisa.affine_select(b, [[1, 128]], 0, c, 0.0)",
    "c = new(128, 128); nisa.memset(c.view(nl.uint16), 0); b[...] = c",
    "b[...] = a.reshape_dim(1, (8, -1)).permute((0, 2, 1)).select(2, 3).expand_dim(2).broadcast(2, 8)",
    f"{INDEX}nisa.dma_copy(b, x.ap({ROWS}, vector_offset=i), oob_mode=nisa.oob_mode.skip)",
    "c = new(32, 129, dtype=nl.int32); nisa.nonzero_with_count(c, a[0:32]); b[0] = c[0, 1:]",
    f"{SHORT}nisa.local_gather(b[:, 0:16], a, i); nisa.select_reduce(b[:, 0:1], i, p[:, 0:1], 0.0)",
    f"{INDEX}nisa.nc_n_gather(b[:, 0:1], a, i); nisa.rng(i); nisa.dma_compute(b, [a, x], nl.add)",
    "nisa.range_select(b, a, nl.less, nl.greater, a[:, 0:1], a[:, 1:2], reduce_res=b[:, 0:1])",
    "i = new(128, 8, dtype=nl.uint32); nisa.nc_match_replace8(b, a, a[:, 0:8], 0.0, i); b[:, 0:8] = i",
    "with nl.no_reorder(): nisa.max8(b[:, 0:8], a)",
]
REFUSED = [
    ("speed", "nisa.tensor_copy(b, a, speed=2)"),
    ("engine='gpsimd'", "nisa.tensor_copy(b, a, engine='gpsimd')"),
    ("`exp`", "nisa.tensor_tensor(b, a, a, nl.exp)"),
    ("`7`", "nisa.dma_copy(b, x, dge_mode=7)"),
    ("oob_mode.skip", "nisa.dma_copy(b, x, oob_mode=nisa.oob_mode.skip)"),
    ("item size", "nl.ndarray((8, 8), nl.float32, address=(0, 2))"),
    ("register_alloc", "nisa.register_alloc(0)"),
    ("from PSUM", "nl.store(out, p)"),
    ("a part of each float32", "nisa.memset(b.view(nl.uint8)[:, 1:5], 0)"),
    ("from no argument", "i = nl.full((128, 1), 999, nl.uint32); nisa.dma_copy(b, x.vector_select(0, i))"),
    ("grid = [2]", "nisa.core_barrier(out, (0, 1))"),
    ("`turbo`", "nki.jit(turbo=True)"),
    ("built for trn1", "nki.jit(platform_target='trn1')"),
]


# One input is simply run. A range, even one that the line does not use, goes to the solver.
both_ways = pytest.mark.parametrize("ranges", [{}, {"n": (0, 1)}], ids=["run", "symbolic"])


@both_ways
@pytest.mark.parametrize(("kind", "line"), BROKEN)
def test_a_broken_rule_is_refuted_at_its_line(tmp_path, kind, line, ranges):
    proof = judge(tmp_path, line, ranges=ranges)
    assert (proof.verdict, [(f.kind, f.where) for f in proof.findings]) == (
        "refuted",
        [(kind, f"k.py:{LINE}")],
    )


@both_ways
@pytest.mark.parametrize("line", KEPT)
def test_a_rule_that_is_just_kept_is_proved(tmp_path, line, ranges):
    assert judge(tmp_path, line, ranges=ranges).verdict == "proved"


@pytest.mark.parametrize(("name", "line"), REFUSED)
def test_what_is_not_modelled_is_refused_by_name_with_its_line(tmp_path, name, line):
    proof = judge(tmp_path, line)
    assert (proof.verdict, proof.findings[0].where) == ("refused", f"k.py:{LINE}")
    assert name in proof.summary


@pytest.mark.parametrize(
    ("count", "starts"), [(1, {0, 32, 64, 96}), (32, {0, 32, 64, 96}), (33, {0, 64}), (65, {0})]
)
def test_the_start_partitions_are_those_of_the_guide(tmp_path, count, starts):
    line = f"nisa.tensor_copy(b[0:{count}], a[n : n + {count}])"
    tried = range(0, 129 - count, 16)
    assert {n for n in tried if judge(tmp_path, line, ranges={"n": (n, n)}).verdict == "proved"} == starts
    assert judge(tmp_path, line, ranges={"n": (0, 128 - count)}).findings[0].witness == {"n": 1}


@pytest.mark.parametrize(
    ("extra", "verdict"), [(TRN2, "proved"), ('target = "trn1"', "refuted"), ("", "refused")]
)
def test_a_newer_feature_is_held_only_against_a_target_that_was_chosen(tmp_path, extra, verdict):
    assert judge(tmp_path, "nisa.dma_copy(b, x, dge_mode=nisa.dge_mode.hwdge)", extra).verdict == verdict


@pytest.mark.parametrize("width", [(14081, 14081), (14000, 20000)], ids=["run", "symbolic"])
def test_live_tiles_that_do_not_fit_together_are_noted_since_the_compiler_spills(tmp_path, width):
    def spills(lines):
        proof = judge(tmp_path, lines, ranges={"n": width})
        assert proof.verdict == "proved"
        return [finding.witness for finding in proof.findings if finding.kind == "spill"]

    # `b` and four such tiles take 512 + 16 n bytes a partition, of 229,376.
    fill, use = "nl.zeros((128, n + 224), x.dtype)", "b[:, 0:1] = t[:, 0:1]"
    assert spills(f"for t in [{fill} for _ in range(4)]: {use}") == [{"n": 14081}]
    assert spills(f"for _ in range(4): t = {fill}; {use}") == []


def test_an_overlap_that_only_wide_tiles_have_is_found_in_a_range(tmp_path):
    line = "c, d = (new(1, n, address=(0, at)) for at in (0, 40)); c[:] = 0; d[:] = 0; b[0:1, 0:n] = c"
    proof = judge(tmp_path, line, ranges={"n": (1, 128)})
    assert [(f.kind, f.witness) for f in proof.findings] == [("overlap", {"n": 11})]


@both_ways
@pytest.mark.parametrize(
    "line",
    [
        f"{INDEX}b = new(128, 128); nisa.dma_copy(b, x.vector_select(0, i), oob_mode=nisa.oob_mode.skip)",
        f"{INDEX}nisa.dma_copy(out.vector_select(0, i), a); return out",
        f"{INDEX}c = new(128, 1); nisa.tensor_copy_predicated(c, 0.0, i); b[:, 0:1] = c",
    ],
)
def test_where_the_values_decide_there_is_neither_proof_nor_accusation(tmp_path, line, ranges):
    proof = judge(tmp_path, line, ranges=ranges)
    assert (proof.verdict, proof.findings[0].where) == ("unknown", f"k.py:{LINE}")


def test_a_proof_says_that_it_trusts_addresses_from_the_input(tmp_path):
    proof = judge(tmp_path, f"{INDEX}nisa.dma_copy(b, x.vector_select(0, i))")
    assert proof.verdict == "proved"
    assert any("taken to be in range" in assumption for assumption in proof.assumptions)


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("nisa.sendrecv(a, b, 1 - me, 1 - me, 0)", []),
        ("nisa.sendrecv(new(128, 128) if me else a, b, 1 - me, 1 - me, 0)", ["unwritten_read"]),
        ("if me == 0: nisa.core_barrier(out, (0, 1))", ["deadlock"]),
        ("if me == 1: nisa.core_barrier(out, (0, 1))", ["deadlock"]),
        ("nisa.core_barrier(out, (0, 1)); b[me] = 0; nisa.core_barrier(out, (0, 1))", ["partition"]),
        ("nisa.core_barrier(out, (0, 1)); b[1 - me] = 0; nisa.core_barrier(out, (0, 1))", ["partition"]),
    ],
)
def test_two_cores_wait_for_each_other(tmp_path, line, kinds):
    proof = judge(tmp_path, f"me = nl.program_id(0)\n{line}", TWO_CORES)
    assert proof.verdict == ("refuted" if kinds else "proved")
    assert [(f.kind, f.where) for f in proof.findings] == [(kind, f"k.py:{LINE + 1}") for kind in kinds]


PLACED = "nl.ndarray({}, x.dtype, buffer=nki.compiler.sbuf.mod_alloc({}))"


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("nisa.tensor_copy(nl.copy(t, dtype=nl.float32)[1:2, :])", ["partition"]),
        ("nisa.tensor_copy(nisa.nc_transpose(t), engine=nisa.gpsimd_engine)", ["placement"]),
        ("i, j = nl.mgrid[0:32, 0:8]; nl.exp(t[2 * i, j])", ["partition"]),
        ("i, j = nl.mgrid[0:32, 0:8]; nl.exp(t[32 + i, 2 * j]); t + t[0:1, :]", []),
        (PLACED.format("(8, nl.par_dim(128), 8192)", "base_addr=0, num_free_tiles=(6,)"), []),
        (PLACED.format("(8, nl.par_dim(128), 8192)", "base_addr=0, num_free_tiles=(7,)"), ["capacity"]),
        (
            f"c = {PLACED.format('x.shape', 'base_addr=0')}\nd = {PLACED.format('x.shape', 'base_addr=8')}\n"
            "c[...] = t; d[...] = t; t = c",
            ["overlap"],
        ),
    ],
)
def test_the_older_style_is_held_to_the_same_hardware(tmp_path, line, kinds):
    proof = prove(
        snippet(tmp_path, OLDER, f"t = nl.load(x)\n{line}\nnl.store(out, t)", ["float32[128, 128]"], {}), 60
    )
    assert (proof.verdict, [f.kind for f in proof.findings]) == ("refuted" if kinds else "proved", kinds)
