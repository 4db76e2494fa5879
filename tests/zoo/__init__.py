"""Kernels whose nature is known: faulty ones that pass a loose `allclose`, and honest ones that look odd.

They were written from the mechanisms of public bug reports, and share no code with kcert's own kernels.
"""
