"""CUDA files as people write them: host code, headers, namespaces and templates."""

import random
import re

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.cuda import unit
from basalt_cert.proofs.ptx.cuda.declarations import declarations
from basalt_cert.proofs.ptx.cuda.tokens import definitions, tokenise
from basalt_cert.proofs.ptx.cuda.unset_variables import with_junk
from basalt_cert.proofs.ptx.names import MAX_LENGTH, parse_name
from tests.proofs.cases import KERNELS, given, launch, outcome, prove_source, result

PROGRAM = (KERNELS / "program.cu").read_text()
BUFFERS = {"x": given(8), "y": result(8)}


def prove(folder, kernel, source=PROGRAM, **more):
    """Against a kernel that doubles its input."""
    (folder / "headers").mkdir(exist_ok=True)
    (folder / "headers/helpers.cuh").write_text((KERNELS / "helpers.cuh").read_text())
    (folder / "plain.cuh").write_text(
        "__global__ void twice(const float *x, float *y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    )
    candidate = launch(kernel, 1, 8, **{"include": ["headers"]} | more)
    reference = launch("twice", 1, 8, file="plain.cuh")
    return prove_source(folder, source, BUFFERS, reference=reference, candidate=candidate)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("ops::scale<float, 2>", "proved"),
        ("scale<float,2>", "proved"),
        ("ops::scale<float, 3>", "refuted output_differs"),
        ("ops::scale<float, 7>", "proved"),  # a specialisation
        ("overloaded(const float *, float *)", "proved"),
        ("hidden", "proved"),
        ("with_a_class", "proved"),
        ("made_by_macro", "proved"),
        ("with_traits", "proved"),
    ],
)
def test_a_kernel_of_a_whole_program(kernel, expected, tmp_path):
    proof = prove(tmp_path, kernel)
    assert outcome(proof) == expected
    assert set(proof.sources) == {"k.cu", "plain.cuh", "headers/helpers.cuh"}


def test_lines_keep_their_numbers(tmp_path):
    where = prove(tmp_path, "ops::scale<float, 3>").findings[0].where
    assert "times<T>(x[i], N)" in PROGRAM.splitlines()[int(where.removeprefix("k.cu:")) - 1]


@pytest.mark.parametrize(
    ("kernel", "more", "problem"),
    [
        ("hidden", {"include": []}, r"k.cu, line \d+: the header 'helpers.cuh' was not found; .*include = "),
        ("hidden", {"include": ["gone"]}, "candidate.include: .*gone is not a folder"),
        ("hiden", {}, "did you mean 'hidden'.* ops::scale, overloaded, hidden"),
        ("gone<int>", {}, "unknown kernel 'gone<int>'.* ops::scale"),
        ("overloaded", {}, r"choose from overloaded\(float const\*, float\*\); overloaded\(int const\*"),
        (
            "ops::scale<float>",
            {},
            "does not pick one kernel .*template <class T, int N> __global__ void scale",
        ),
        ("never_used", {}, r"give the template's arguments.*template <int N>"),
        ("broken", {}, r'k.cu\(\d+\): error: identifier "oops" is undefined'),
        ("calls_the_host", {}, r'identifier "on_host" is undefined'),
        ("scale<float", {}, "is not a kernel's name"),
        ("x" * (MAX_LENGTH + 1), {}, "at most 4,096 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_the_cause(kernel, more, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        prove(tmp_path, kernel, **more)


def test_text_that_is_no_declaration_is_a_compiler_error(tmp_path):
    with pytest.raises(InputError, match=r"k.cu\(\d+\): error"):
        prove(tmp_path, "hidden", PROGRAM + "this is not C++")


def test_a_name_in_ptx(tmp_path):
    entry = ".entry _ZN2ns1kIfLi{}EEEvPKT_Pf(.param .u64 x, .param .u64 y) {{ {} }}\n"
    head = ".version 8.0\n.target sm_80\n.address_size 64\n"
    (tmp_path / "k.ptx").write_text(head + entry.format(128, "ret;") + entry.format(64, "trap;"))

    def verdict(name):
        return prove_source(tmp_path, "", BUFFERS, kernel=launch(name, file="k.ptx")).verdict

    assert (verdict("ns::k<float, 128>"), verdict("k<float,64>")) == ("proved", "refuted")
    with pytest.raises(InputError, match=r"choose from ns::k<float, 128>\(float const\*, float\*\); ns::k"):
        verdict("ns::k")


def test_headers_may_include_each_other_but_only_so_many(tmp_path, monkeypatch):
    for number in range(5):
        (tmp_path / f"{number}.h").write_text(f'#include "{(number + 1) % 5}.h"\n')
    assert len(unit.read_unit(tmp_path / "0.h", []).files) == 5
    monkeypatch.setattr(unit, "MAX_FILES", 4)
    with pytest.raises(InputError, match="past the limit of 4 files"):
        unit.read_unit(tmp_path / "0.h", [])


# With NAME for the one name that each declares, and whether it is the host's alone.
PIECES = [
    ("__global__ void __launch_bounds__(64, 2) NAME(float *x) { if (x) { x[0] = '}'; } }", False),
    ("template <class T, int N = (3 > 2)> __device__ pair<T, T> NAME(T a) { return {a, a}; }", False),
    ('void NAME() { puts("} \\" {"); k<<<1, 2>>>(R"x()" })x"); }', True),
    ("struct alignas(16) NAME : base<int> { int a{1}; NAME() : a{2}, b(3) {} };", False),
    ("template <int N, std::enable_if_t<N < 3 && N >= 1, int> = 0> __device__ void NAME() {}", False),
    ("typedef struct { int a; } NAME;", False),
    ("typedef float (*NAME)(float);", False),
    ("using NAME = std::vector<int>;", False),
    ("static float NAME[2] = {1'000, 2};", True),
    ("constexpr int NAME = 1 < 2 ? f(3) : 4;", False),
    ("__constant__ float NAME[4];", False),
    ("int NAME(\n#if A\nint a) {\n#else\nfloat a) {\n#endif\nreturn 0; }", True),
    ("INLINE float NAME(float v) { return v; }", False),
]
FILLERS = [" ", "\n", "/* } */", "// {\n", "\n#if 0\n it's { \n#endif\n", "\n#define X {\n", ";"]
WRAPPERS = ["{}", "namespace a::b {{ {} }}", "namespace {{ {} }}", 'extern "C" {{ {} }}']


def outline(text):
    tokens = tokenise(text)
    return declarations(tokens, dict(definitions(tokens)))


def test_declarations_are_found_in_any_order_and_company():
    generator = random.Random(0)
    for _ in range(300):
        chosen = generator.choices(PIECES, k=6)
        parts = [
            generator.choice(WRAPPERS).format(piece.replace("NAME", f"n{n}")) + generator.choice(FILLERS)
            for n, (piece, _) in enumerate(chosen)
        ]
        found = outline("#define INLINE __device__ inline\n" + "".join(parts))
        expected = [({f"n{n}"}, is_host) for n, (_, is_host) in enumerate(chosen)]
        assert [(each.names, each.is_host) for each in found] == expected, parts


def test_damaged_source_is_cut_into_pieces_that_do_not_overlap():
    generator, words = random.Random(0), re.findall(r"\w+|\s+|.", PROGRAM)
    for _ in range(150):
        damaged = words.copy()
        for _ in range(generator.randint(1, 30)):
            damaged[generator.randrange(len(words))] = generator.choice(["", *"{}()<>#'\"\\;é", "/*", *words])
        edges = [edge for each in outline("".join(damaged)) for edge in each.span]
        assert edges == sorted(edges)


def test_a_name_is_refused_or_reads_back_as_itself():
    generator, accepted = random.Random(0), 0
    for _ in range(5000):
        text = "".join(
            generator.choices(["a", "b1", "::", "<", ">", "(", ")", ",", " ", "*", ";", "\n"], k=5)
        )
        try:
            name = parse_name(text)
        except InputError:
            continue
        accepted += 1
        assert parse_name(str(name)) == name
        assert not re.search(r"[;\n]", str(name))
    assert accepted > 20


@pytest.mark.parametrize(
    ("statement", "names"),
    [
        ("unsigned int a, b = f(1, c), d[N][2];", "a d"),
        ("wmma::fragment<A, 16, B<C>> a[2];", "a"),
        ("float a = g<b, c, d>(e), f[2] = {h, i};", ""),
        ("SHARED float a[4]; static int b; return c; d * e; ns::f; g = h, i;", ""),
        ("struct S { float a; }; for (int b; c;) { float d; } if (e) f;", "d"),
    ],
)
def test_which_variables_get_junk(statement, names):
    soiled = with_junk(f"float outside; void f(int n) {{ {statement} }}", {"SHARED": ["__shared__"]})
    assert re.findall(r"kcert_soil\((\w+)\)", soiled) == names.split()
