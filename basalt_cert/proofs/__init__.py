"""Provers: permutations, PTX equivalence and NKI kernels. They need no device."""
