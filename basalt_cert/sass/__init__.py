"""Audits the scheduling control bits of NVIDIA machine code."""
