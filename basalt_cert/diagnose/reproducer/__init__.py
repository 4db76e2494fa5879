"""Writes a failure as a short script that needs only the library at fault, and NumPy."""

from basalt_cert.diagnose.reproducer.script import reproducer

__all__ = ["reproducer"]
