"""Safety and equivalence of GPU kernels: get their PTX, run it on symbols, and judge what it did.

In the order of a proof, which `prove` leads, and which `sweep` repeats for the `shapes` of a range:

1. Reading: `reading`, `expressions` and `spec` (the proof file); `sources`, `names`, `cuda/` (CUDA to PTX),
   `parser` and `syntax`.
2. Decoding: `program` turns each instruction into a step, through `isa/`, `layout` and `retries`.
3. Running: `execute`, `buffers`, `arguments`, `grid`, `scheduler` and `thread`; or `aten/`, for a PyTorch
   function. `folding`, `spreads` and `footprints` run one block for many. Registers hold `values`, which are
   known bits or `terms`. `ranges` and `feasibility` say what integer data can do.
4. Watching memory: `memory`, `regions`, `lookups` and `scatters`; `ordering`, `phases`, `races` and
   `hazards` yield `faults`. `racy_reads` and `tickets` each take a second run.
5. Judging: `judge` asks `decide`, `unwritten` and `rounding`. A proof comes from `normal` (on `polynomials`,
   `functions`, `constants`, `infinities` and `routines`) or from `solver`; an accusation needs a `witness`,
   which `evaluate` and `numbers` check.
"""
