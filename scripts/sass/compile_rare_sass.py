"""Compile PTX instructions that libraries seldom use, one a kernel, for the encoder to learn from.

Run from the repository's root: python -m scripts.sass.compile_rare_sass FOLDER

Each is compiled with operands that differ between threads, and with operands that do not, since ptxas then
uses other instructions. What an architecture lacks is dropped.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from basalt_cert.sass.architectures import known_architectures

# `{a|b}` stands for each choice. %h, %r and %d are registers of 16, 32 and 64 bits; number 0 is the result.
# Parentheses stand for PTX's braces.
INSTRUCTIONS = """
cvt{|.sat}.{u8|s8|u16|s16|u32|s32}.{u8|s8|u16|s16|u32|s32} %r0, %r1
cvt.{rn|rz}.{f32 %r0|f64 %d0|f16 %h0|bf16 %h0}, <u8|s8|u16|s16|u32|s32> %r1
cvt.{rn|rp}.{f32 %r0|f64 %d0|f16 %h0|bf16 %h0}, <u64|s64> %d1
cvt.{rni|rzi}.{u8 %r0|s16 %r0|u32 %r0|s64 %d0}, <f32 %r1|f64 %d1|f16 %h1|bf16 %h1>
cvt.{rni|rzi|rmi|rpi}.{f32.f32 %r0, %r1|f64.f64 %d0, %d1|f16.f16 %h0, %h1|bf16.bf16 %h0, %h1}
cvt.{rn|rz}{|.relu|.satfinite}.{f16x2|bf16x2}.f32 %r0, %r1, %r2
cvt.rs{|.relu}.{f16x2|bf16x2}.f32 %r0, %r1, %r2, %r3
cvt.{rn|rz|rna}.tf32.f32 %r0, %r1
cvt.rn.satfinite{|.relu}.{e4m3x2|e5m2x2|e2m3x2|e3m2x2}.{f32 %h0, %r1, %r2|f16x2 %h0, %r1}
cvt.{rz|rp}.satfinite.ue8m0x2.{f32 %h0, %r1, %r2|bf16x2 %h0, %r1}
cvt.rn.{f16x2.e4m3x2|f16x2.e5m2x2|f16x2.e2m3x2|f16x2.e3m2x2|bf16x2.ue8m0x2} %r0, %h1
cvt.pack.sat.{u8|s8|u4|s2}.s32.b32 %r0, %r1, %r2, %r3
cvt.pack.sat.{u16|s16}.s32 %r0, %r1, %r2
{ex2|tanh}.approx{.f16|.bf16|.ftz.bf16} %h0, %h1
{ex2|lg2|sin|cos|tanh|rsqrt|sqrt|rcp}.approx.f32 %r0, %r1
{min|max}{|.NaN|.xorsign.abs}.{f32|f16x2|bf16x2} %r0, %r1, %r2
{min|max}{|.NaN}.f32 %r0, %r1, %r2, %r3
{min|max|add}{|.relu}.{s16x2|u16x2|s32} %r0, %r1, %r2
{min|max|mul.hi|mul.lo|add|div}.{s64|u64} %d0, %d1, %d2
{add|mul}.{rn|rz}.f32x2 %d0, %d1, %d2
{add|fma.rn}.f32.{f16|bf16} %r0, %h1, {%r2|%h2, %r2}
fma.rn{|.relu|.sat|.oob}.{f16x2|bf16x2} %r0, %r1, {%r2|%r1}, %r3
set.{lt|neu}.{f16x2.f16x2|bf16x2.bf16x2|f32.f32|u32.f32|u32.f16x2|u32.s32} %r0, %r1, %r2
{dp4a|dp2a.lo|dp2a.hi}.{u32|s32}.{u32|s32} %r0, %r1, {%r2|0x1020304}, %r3
{vabsdiff4|vadd4|vmin2|vabsdiff2}.u32.u32.u32{|.add} %r0, %r1, {%r2|%r1}, %r3
{sad.u32|sad.s32|bfe.u32|bfe.s32|fns.b32|mad24.lo.s32|mad.hi.sat.s32|slct.u32.f32} %r0, %r1, %r2, %r3
{prmt.b32|prmt.b32.f4e|prmt.b32.rc8|shf.l.wrap.b32|shf.r.clamp.b32} %r0, %r1, %r2, %r3
{bmsk.clamp.b32|bmsk.wrap.b32|szext.wrap.s32|szext.clamp.u32|add.sat.s32|copysign.f32} %r0, %r1, %r2
{bfind.s32|bfind.shiftamt.u32|brev.b32|popc.b32|clz.b32|abs.s32|cnot.b32} %r0, %r1
redux.sync.{add.s32|min.u32|max.s32|and.b32|xor.b32|max.f32|min.abs.NaN.f32} %r0, %r1, {-1|%r2}
match.{any|all}.sync.{b32 %r0, %r1|b64 %r0, %d1}, -1
shfl.sync.{up|down|bfly|idx}.b32 %r0, %r1, {%r2|3}, {%r3|31}, -1
mov.u32 %r0, {%clock|%smid|%warpid|%lanemask_le|%gridid|%nsmid|%pm0|%clusterid.x|%dynamic_smem_size}
mov.u64 %d0, {%clock64|%globaltimer}
{pmevent 1|pmevent.mask 6|nanosleep.u32 %r1|nanosleep.u32 20|brkpt|trap|activemask.b32 %r0}
{bar.sync|bar.arrive} {%r1|1}, {%r2|64}
{griddepcontrol.wait|griddepcontrol.launch_dependents|barrier.cluster.arrive|barrier.cluster.wait}
fence.{sc|acq_rel}.{cta|cluster|gpu|sys}
{prefetch.global.L1|prefetch.global.L2::evict_last|prefetch.L2|prefetch.local.L1|prefetchu.L1} [%d1]
{discard.global.L2|applypriority.global.L2::evict_normal} [%d1], 128
{ld|ld.global|ld.global.nc|ld.local|ld.const|ld.shared|ld.shared::cluster}.{s8|s16|b32} %r0, [%d1+8]
ld.global{.lu|.cs|.cv|.L1::no_allocate|.L2::256B}.b64 %d0, [%d1]
{ld.global.L2::cache_hint.b32 %r0, [%d1]|st.global.L2::cache_hint.b32 [%d1], %r1}, %d2
createpolicy.{fractional.L2::evict_last.b64 %d0, %r1|range.L2::evict_last.b64 %d0, [%d1], %r1, %r2}
atom{|.global|.shared}.{add.f32|inc.u32|dec.u32|min.s32|xor.b32|exch.b32|add.noftz.bf16x2} %r0, [%d1], %r1
atom{|.global|.shared}.{add.f64|max.s64|or.b64|exch.b64} %d0, [%d1], %d2
atom{|.global|.shared}.cas.{b16 %h0, [%d1], %h1, %h2|b32 %r0, [%d1], %r1, %r2|b64 %d0, [%d1], %d2, %d3}
{red|red.global|red.shared}.{add.f32|inc.u32|max.u32|and.b32|add.noftz.f16x2} [%d1], %r1
{red|atom}.global.add.v2.f32 {|(%r0, %r3),} [%d1], (%r1, %r2)
multimem.{st.relaxed.sys.b32 [%d1], %r1|red.relaxed.sys.add.u32 [%d1], %r1}
{st.async|red.async.relaxed.cluster}.shared::cluster.mbarrier::complete_tx::bytes{|.add}.u32 [%r1], %r2, [%r3]
mbarrier.{arrive|arrive_drop|arrive.noComplete|arrive.expect_tx}.shared.b64 %d0, [%r1], %r2
{mbarrier.inval|cp.async.mbarrier.arrive|cp.async.mbarrier.arrive.noinc}.shared.b64 [%r1]
mbarrier.{expect_tx|complete_tx}.shared.b64 [%r1], %r2
cp.async.ca.shared.global{|.L2::128B} [%r1], [%d1], {4|16}{|, %r2}
stmatrix.sync.aligned.m8n8.x2{|.trans}.shared.b16 [%r1], (%r2, %r3)
tex.{|level.}{1d|2d|3d|a2d|cube}.v4.f32.{f32|s32} (%r0, %r4, %r5, %r6), [%d1, (%r1, %r2, %r3, %r1)]{|, %r2}
tex.{1d|2d}.v2.f16x2.f32 (%r0, %r4), [%d1, (%r1, %r2, %r3, %r1)]
{txq|suq}.{width|height}.b32 %r0, [%d1]
suld.b.{1d|2d|3d|a2d}.{b8|b32}.{trap|clamp|zero} (%r0), [%d1, (%r1, %r2, %r3, %r1)]
sust.{b|p}.{1d|2d|3d|a2d}.b32.trap [%d1, (%r1, %r2, %r3, %r1)], (%r2)
sured.b.{add.u32|min.s32}.{1d|2d}.trap [%d1, (%r1, %r2)], %r2
ld.global.v8.f32 (%r0, _, %r4, _, %r5, %r6, _, _), [%d1]
st.global.v8.f32 [%d1], (%r1, _, %r2, %r3, _, %r2, _, %r1)
"""

KERNEL = """.entry k{number}(.param .b64 to, .param .b64 first, .param .b64 second, .param .b64 third) {{
.reg .b16 %h<4>; .reg .b32 %r<8>; .reg .b64 %d<6>;
ld.param.b64 %d4, [to]; ld.param.b64 %d1, [first]; ld.param.b64 %d2, [second]; ld.param.b64 %d3, [third];
{varying}
mov.b64 {{%r1, %r2}}, %d2; cvt.u32.u64 %r3, %d3; mov.b32 {{%h1, %h2}}, %r1;
mov.b16 %h0, 0; mov.b32 %r0, 0; mov.b64 %d0, 0; mov.b32 %r4, 0; mov.b32 %r5, 0; mov.b32 %r6, 0;
{instruction};
st.global.v4.b32 [%d4], {{%r0, %r4, %r5, %r6}}; st.global.b16 [%d4+16], %h0; st.global.b64 [%d4+24], %d0;
}}"""
VARYING = "ld.volatile.global.v2.b64 {%d1, %d2}, [%d3]; ld.volatile.global.b64 %d3, [%d1];"


def instructions() -> Iterator[str]:
    for line in INSTRUCTIONS.strip().splitlines():
        parts = [part.split("|") for part in re.split(r"[{}<>]", line)]
        for chosen in product(*parts):
            text = "".join(chosen).replace("(", "{").replace(")", "}")
            # In `cvt.rn.f32 %r0, u8 %r1` the source's type belongs to the name.
            yield re.sub(r"^(\S+) (%\w0), (\w+) (%\w1)$", r"\1.\3 \2, \4", text)


def compile_all(target: str, path: Path, ptxas: str) -> int:
    """ptxas names the lines that it refuses, so each kernel takes one line."""
    kernels = [
        KERNEL.format(number=number, instruction=instruction, varying=varying).replace("\n", " ")
        for number, (instruction, varying) in enumerate(product(instructions(), ("", VARYING)))
    ]
    source = path.with_suffix(".ptx")
    while True:
        source.write_text("\n".join([f".version 9.5 .target {target} .address_size 64", *kernels]))
        run = subprocess.run([ptxas, f"-arch={target}", source, "-o", path], capture_output=True, text=True)
        if not run.returncode:
            return len(kernels)
        refused = {int(line) - 2 for line in re.findall(r"line (\d+); (?:error|fatal)", run.stderr)} - {-1}
        if not refused:
            print(f"{target}: {run.stderr[:200]}")
            return 0
        kernels = [kernel for index, kernel in enumerate(kernels) if index not in refused]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ptxas", default="ptxas", help="of CUDA 13.5 or later")
    parser.add_argument("--arch", action="append", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    total = 0
    for arch in options.arch or known_architectures():
        target = f"sm_{arch}{'a' * (arch >= 90)}"
        count = compile_all(target, options.folder / f"rare-{target}.cubin", options.ptxas)
        print(f"{target}: {count:,} kernels", flush=True)
        total += count
    if not total:
        raise SystemExit(f"{options.ptxas} compiled nothing. It must be of CUDA 13.5 or later.")


if __name__ == "__main__":
    main()
