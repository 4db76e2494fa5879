"""Equivalence of GPU kernels: parse PTX, run it on symbols, and decide whether the outputs are equal."""
