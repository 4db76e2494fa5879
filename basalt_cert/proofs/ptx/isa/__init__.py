"""The instructions that are modelled, one module a family. `decoding.BUILDERS` lists them."""

from basalt_cert.proofs.ptx.isa import (  # noqa: F401
    atomics,
    barriers,
    collectives,
    copies,
    floats,
    fragments,
    integers,
    matrices,
    mbarriers,
    moves,
    tensor_maps,
    transfers,
    warpgroups,
)
