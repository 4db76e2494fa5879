"""The instructions that are modelled, one module a family. `decoding.BUILDERS` lists them."""

from basalt_cert.proofs.ptx.isa import collectives, floats, integers, matrices, moves, transfers

__all__ = ["collectives", "floats", "integers", "matrices", "moves", "transfers"]
