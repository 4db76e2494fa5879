"""Safety and equivalence of GPU kernels: get their PTX, run it on symbols, and judge what it did.

In the order of a proof, which `prove` leads:

1. Reading: `spec` (the proof file), `sources`, `names`, `cuda/` (CUDA to PTX), `parser` and `syntax`.
2. Decoding: `program` turns each instruction into a step, through `isa/`, `layout` and `retries`.
3. Running: `execute`, `arguments`, `grid`, `scheduler` and `thread`. `folding` and `spreads` run one block
   for many. Registers hold `values`, which are known bits or `terms`.
4. Watching memory: `memory`, `regions` and `ranges`; `ordering`, `races` and `hazards` yield `faults`.
5. Judging: `judge` asks `decide`, `unwritten` and `rounding`. A proof comes from `normal` (on `polynomials`,
   `functions`, `constants`, `infinities` and `routines`) or from `solver`; an accusation needs a `witness`,
   which `evaluate` and `numbers` check.
"""
