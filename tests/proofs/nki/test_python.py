"""Kernels that use classes, dataclasses, enums and helper modules. Python itself says what they mean."""

import textwrap

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.nki.prove import prove
from tests.proofs.nki.corpus import KERNELS, MILLION, proof_file

PRELUDE = """
import dataclasses, functools, itertools, os
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import ClassVar, NamedTuple
"""
# The kernel fails for one `probe` alone, so the witness shows what the prover takes `value(n)` to be.
KERNEL = """
import nki.language as nl
def kernel(x, n, probe):
    1 // (value(n) - probe)
    return x
"""

PROGRAMS = {
    "inheritance": """
        class Base:
            scale = 2
            def __init__(self, n): self.n = n
            def size(self): return self.n * self.scale
            @classmethod
            def of(cls, n): return cls(n + 1)
            @staticmethod
            def pad(n): return n + 7
        class Derived(Base):
            scale = 3
            def size(self): return super().size() + self.pad(0)
        def value(n): return Derived.of(n).size() + isinstance(Derived(0), Base) + hasattr(Base(0), "no")
    """,
    "dataclass": """
        @dataclass(frozen=True)
        class Tile:
            count: ClassVar[int] = 5
            rows: int
            extra: list = field(default_factory=list)
            def __post_init__(self): object.__setattr__(self, "rows", self.rows + 1)
            @property
            def area(self): return self.rows * Tile.count + len(self.extra)
        def value(n):
            first = Tile(n)
            first.extra.append(0)
            return dataclasses.replace(first, rows=n + 1).area + Tile(2).area + (Tile(n) == Tile(3))
    """,
    "enums": """
        class Mode(Enum):
            A = auto()
            B = auto()
            def cost(self): return COSTS[self] + self.value
        class Level(IntEnum):
            LOW = 4
        COSTS = {Mode.A: 10, Mode.B: 20}
        def value(n):
            return sum(m.cost() for m in Mode) + Level.LOW * n + (Mode(2) is Mode["B"]) + len(Mode.A.name)
    """,
    "an object that a loop changes": """
        class Counter:
            def __init__(self): self.at = 0
            def take(self, n):
                self.at += n
                return self
        def value(n):
            counter = Counter()
            for i in range(n + 2):
                counter.take(i)
            counter.take(1).at += 10
            return counter.at
    """,
    "objects that a loop makes": """
        class Box:
            def __init__(self, n): self.n = n
        def value(n):
            boxes = [Box(i) for i in range(n + 1)]
            boxes[0].n = 50
            return boxes[0].n + boxes[-1].n + (boxes[1] is boxes[1]) + (boxes[1] == boxes[1])
    """,
    "operators": """
        class Pair(NamedTuple):
            a: int
            b: int = 2
        class Row:
            def __init__(self, *items): self.items = items
            def __getitem__(self, i): return self.items[i]
            def __len__(self): return len(self.items)
            def __add__(self, other): return Row(*self.items, other)
            def __call__(self): return sum(self)
            def __iter__(self): return iter(self.items)
        def value(n):
            a, b = Pair(n)
            row = Row(a) + b
            return row[0] + row[1] + len(row) + row() + Pair(1, 5).b + (not Row())
    """,
    "names of other scopes": """
        CALLS, size = 0, 1
        class Shadow:
            size = 100
            def get(self): return size
        def value(n):
            total = 0
            def add(i):
                nonlocal total
                global CALLS
                total += i
                CALLS += 1
            for i in range(n):
                add(i)
            return total + CALLS + Shadow().get()
    """,
    "strings and tables": """
        def value(n):
            table = {f"k{i}": i for i in range(n + 1)}
            table.update({**table, "z": int(os.environ.get("KCERT_NOT_SET", "9"))})
            table["z"] += sum(i * 10 + j * j for i, j in itertools.product(range(n), (1, 2, 3)))
            return table[f"k{n}"] + table.pop("z") + len("a,b".split(",")) + (n in {1, 3}) + n.bit_length()
    """,
}


def judge(folder, program, n=(3, 3)):
    (folder / "k.py").write_text(PRELUDE + textwrap.dedent(program) + KERNEL, encoding="utf-8")
    ranges = {"n": n, "probe": (0, 4095)}
    return prove(proof_file(folder, "k.py:kernel", ["float32[1, 1]", "n", "probe"], ranges), 60)


@pytest.mark.parametrize("n", [(3, 3), (2, 4)], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_means_what_it_does_in_python(tmp_path, name, n):
    python = {"__name__": __name__}
    exec(PRELUDE + textwrap.dedent(PROGRAMS[name]), python)
    proof = judge(tmp_path, PROGRAMS[name], n)
    assert (proof.verdict, proof.findings[0].witness) == (
        "refuted",
        {"n": n[0], "probe": python["value"](n[0])},
    )


def test_nki_objects_get_the_initialiser_that_the_compiler_gives_them(tmp_path):
    program = """
        import nki.language as nl
        class Sizes(nl.NKIObject):
            rows: int
            missing: int
            columns = 4
            def __post_init__(self): self.area = self.rows * self.columns
        def value(n): return Sizes(n).area + Sizes(rows=1, columns=100).area + (Sizes(n).missing is None)
    """
    assert judge(tmp_path, program).findings[0].witness == {"n": 3, "probe": 113}


@pytest.mark.parametrize(
    ("program", "name"),
    [
        ("class A:\n def __getattr__(self, name): return 1\ndef value(n): return A().b", "__getattr__"),
        ("class A(metaclass=type): pass\ndef value(n): return A()", "metaclass"),
        ("class A(dict): pass\ndef value(n): return A()", "dict"),
        ("class A: pass\ndef value(n): return A.__subclasses__()", "__subclasses__"),
        ("class A: pass\ndef value(n): return getattr(A(), '__dict__')", "__dict__"),
        ("def value(n): return value.__globals__", "__globals__"),
        ("class A(Enum): pass\ndef value(n): return A._convert_", "_convert_"),
        ("class A:\n def __getitem__(self, i): return (1, 2)[i]\ndef value(n): return sum(A())", "__iter__"),
        ("import scipy\nclass A: N = 1\nA.N = scipy.x\ndef value(n): return A.N", "scipy"),
        ("def value(n): return os.system('true')", "os.system"),
        ("def steps():\n return\n yield\ndef value(n): return steps() is None", "generator"),
        ("import scipy\nT = [1]\ndef f(): T[0] = scipy.x\nf()\ndef value(n): return T[0]", "scipy"),
        ("import scipy\nN = 1\ndef f():\n global N\n N = scipy.x\nf()\ndef value(n): return N", "scipy"),
    ],
)
def test_python_that_is_not_modelled_is_refused_by_name(tmp_path, program, name):
    proof = judge(tmp_path, program)
    assert (proof.verdict, proof.findings[0].where[:5]) == ("refused", "k.py:")
    assert name in proof.summary


PACKAGE = {
    "lib/__init__.py": "from .sizes import WIDTH as EXPORTED",
    "lib/sizes.py": "WIDTH = 7\ndef check(ok, why):\n    assert ok, why\ndef share(n):\n    return 1 // n",
    "lib/ops/__init__.py": "",
}


def in_package(folder, text, kernel="lib/ops/k.py", extra=""):
    for name, content in (PACKAGE | {kernel: text}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return prove(proof_file(folder, f"{kernel}:kernel", ["float32[1, 1]", "n"], {"n": (0, 20)}, extra), 60)


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("from ..sizes import WIDTH", "WIDTH"),
        ("from .. import sizes", "sizes.WIDTH"),
        ("from ..sizes import *", "WIDTH"),
        ("from lib import EXPORTED", "EXPORTED"),
        ("import lib.sizes", "lib.sizes.WIDTH"),
        ("import lib.sizes as s", "s.WIDTH"),
        ("import lib.sizes as s\ns.WIDTH *= 2", "s.WIDTH // 2"),
        ("import nki, lib.sizes\nT = [7]\n@nki.jit\ndef other(): return T\nother()", "T[0]"),
    ],
)
def test_helper_modules_are_followed_and_recorded(tmp_path, imports, name):
    proof = in_package(tmp_path, f"{imports}\ndef kernel(x, n):\n    1 // (n - {name})\n    return x")
    assert proof.findings[0].witness == {"n": 7}
    assert {"lib/ops/k.py", "lib/sizes.py"} <= set(proof.sources)


def test_a_file_that_is_imported_under_two_names_is_one_module(tmp_path):
    (tmp_path / "__init__.py").touch()
    (tmp_path / "modes.py").write_text("class Mode: pass", encoding="utf-8")
    program = (
        f"from .modes import Mode\nimport {tmp_path.name}.modes as m\ndef value(n): return m.Mode is Mode"
    )
    assert judge(tmp_path, program).findings[0].witness == {"n": 3, "probe": 1}


def test_outputs_in_a_tuple_of_symbolic_length_are_checked(tmp_path):
    text = """import nki.language as nl
def kernel(x, n):
    return x, tuple([nl.ndarray(x.shape, x.dtype, nl.hbm) for _ in range(n)])"""
    failure = in_package(tmp_path, text).findings[0]
    assert (failure.kind, failure.witness) == ("unwritten_output", {"n": 1})


def test_import_paths_reach_a_library_that_lies_elsewhere(tmp_path):
    text = "from sizes import WIDTH\ndef kernel(x, n):\n    1 // (n - WIDTH)\n    return x"
    assert "`sizes.WIDTH`" in in_package(tmp_path, text, "app/k.py").summary
    assert in_package(tmp_path, text, "app/k.py", 'import_paths = ["lib"]').findings[0].witness == {"n": 7}


def test_a_helpers_findings_name_the_line_that_called_it(tmp_path):
    text = (
        "from ..sizes import *\ndef kernel(x, n):\n    check(n < 9, 'wide')\n    share(n - 4)\n    return x"
    )
    failure, precondition = in_package(tmp_path, text).findings
    assert (failure.where, precondition.where) == ("lib/sizes.py:5", "lib/ops/k.py:3")
    assert "Called from k.py:4." in failure.message
    assert "`check(n < 9, ...)`" in precondition.message


def with_objects(folder, extra, ranges=None):
    ranges = {"R": (1, MILLION)} | (ranges or {})
    return prove(
        proof_file(folder, str(KERNELS / "hardware.py:with_objects"), ["float32[R, 64]"], ranges, extra), 60
    )


def test_an_argument_is_built_from_the_kernels_classes_and_the_ranges(tmp_path):
    proof = with_objects(
        tmp_path, 'kwargs.options = "Options(width=w, finish=Finish.DOUBLED)"', {"w": (0, 2)}
    )
    assert proof.verdict == "proved"
    assert [(f.kind, f.witness) for f in proof.findings] == [("precondition", {"R": 1, "w": 0})]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ('kwargs.option = "None"', "did you mean 'options'"),
        ('kwargs.options = "Option(4)"', "did you mean 'Options'"),
        ('kwargs.options = "Options(4, Finish.DOUBLE)"', "did you mean 'DOUBLED'"),
        ('kwargs.options = "Options(height=4)"', "cannot be made.*height"),
        ('kwargs.options = "None"\noutputs = ["y"]', "outputs: unknown tensor parameter 'y'"),
        ('kwargs.options = "None"\nimport_paths = ["nowhere"]', "'nowhere' is not a folder"),
    ],
)
def test_a_mistake_in_such_an_argument_is_named(tmp_path, extra, message):
    with pytest.raises(InputError, match=f"proof.toml: .*{message}"):
        with_objects(tmp_path, extra)


@pytest.mark.parametrize(("extra", "kinds"), [("", []), ('outputs = ["y"]', ["unwritten_output"])])
def test_an_argument_that_is_listed_as_an_output_must_be_written_in_full(tmp_path, extra, kinds):
    text = "import nki.isa as nisa\ndef kernel(x, y):\n    nisa.dma_copy(y[0:1], x[0:1])\n    return y"
    (tmp_path / "k.py").write_text(text, encoding="utf-8")
    proof = prove(proof_file(tmp_path, "k.py:kernel", ["float32[2, 2]"] * 2, {}, extra), 60)
    assert [finding.kind for finding in proof.findings] == kinds
