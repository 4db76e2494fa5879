"""Malformed PTX gets a message with its line, and never a traceback."""

import random
import re

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.execute import Call, execute
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.spec import Buffer, Launch
from basalt_cert.proofs.ptx.stops import Deadline, LaunchError
from basalt_cert.proofs.ptx.terms import workspace
from tests.proofs.cases import KERNELS

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"
HEAD += ".entry k(.param .u64 p) {\n.reg .b32 %r<4>; .reg .b64 %rd;\n"


def run(body):
    module = parse(f"{HEAD}{body}\nld.param.u64 %rd, [p]; st.global.b32 [%rd], %r0; ret;\n}}", "k.ptx")
    launch = Launch("k.ptx", "k", (1,), (1,), ("y",))
    call = Call("kernel", module, module.entries["k"], launch)
    return execute([call], {"y": Buffer("uint32", 1, "output")}, "kernel", Deadline(60))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("add.s32 %r0, %r1 %r2;", "expected ','"),
        ("add.s32 %r0, %r1;", "expected 3 operands"),
        ("add.s32 %r0, %r4, 1;", "%r4 is not a declared register"),
        ("add.s32 %r0, %rd, 1;", "has 64 bits"),
        ("bra nowhere;", "no label nowhere"),
        ("mov.b32 %r0, 0xZ;", "not a number"),
        ("ld.global.b32 %r0, %rd;", "in brackets"),
    ],
)
def test_malformed(body, problem):
    with workspace(), pytest.raises(InputError, match=f"k.ptx, line 6: .*{problem}"):
        run(body)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mul.hi.s32 %r0, -2, 0x40000000;", 0xFFFFFFFF),
        ("mul.wide.s32 %rd, -2, 3; mov.b64 {_, %r0}, %rd;", 0xFFFFFFFF),
        ("div.s32 %r0, -7, 2;", 0xFFFFFFFD),
        ("rem.s32 %r0, -7, 2;", 0xFFFFFFFF),
        ("shr.s32 %r0, -8, 99;", 0xFFFFFFFF),
        ("bfe.s32 %r0, 0xF0, 4, 4;", 0xFFFFFFFF),
        ("bfi.b32 %r0, 0xAB, 0x11111111, 8, 8;", 0x1111AB11),
        ("prmt.b32 %r0, 0x03020180, 0x07060504, 0x7481;", 0x0704FF01),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("bfind.u32 %r0, 010;", 3),
        ("cvt.rni.s32.f32 %r0, 2.5;", 2),
        ("cvt.rzi.u32.f32 %r0, -1.5;", 0),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
        ("dp4a.s32.u32 %r0, 0xFF02, 0xFF03, 1000;", 751),
        ("{ .reg .b32 %r0; mov.b32 %r0, 1; } mov.b32 %r0, 2; { .reg .b32 %r0; mov.b32 %r0, 3; }", 2),
    ],
)
def test_known_values(body, expected):
    with workspace():
        assert run(body).result("y", 0).data == expected


def test_a_loop_that_never_ends():
    with workspace():
        assert run("again: bra again;").stop.kind == "loop_limit"


def fuzzed(text, generator):
    tokens = re.findall(r"[\w%$]+|\s+|.", text)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(tokens))
        tokens[at] = generator.choice(
            ["", generator.choice(tokens), generator.choice(tokens), "{", "-1", "é"]
        )
    return "".join(tokens[: generator.choice([None] * 9 + [at])])


@pytest.mark.parametrize(
    ("kernel", "args", "block"), [("softmax", ("x", "y", 8), 128), ("matmul", ("x", "x", "y", 16), 32)]
)
def test_fuzzed(kernel, args, block, rounds=120):
    text, generator = (KERNELS / f"triton_{kernel}.ptx").read_text(), random.Random(0)
    buffers = {"x": Buffer("float32", 256, "input"), "y": Buffer("float32", 256, "output")}
    launch, rejected = Launch("k.ptx", kernel, (1,), (block,), args), 0
    for _ in range(rounds):
        with workspace():
            try:
                module = parse(fuzzed(text, generator), "k.ptx")
                for entry in module.entries.values():
                    execute([Call("kernel", module, entry, launch)], buffers, "kernel", Deadline(0.2))
            except InputError as error:
                assert re.match(r"k\.ptx, line \d+: ", str(error))
                rejected += 1
            except LaunchError:
                pass
    assert 0 < rejected < rounds
