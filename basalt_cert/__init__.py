"""Certify ML kernels on any silicon. The names in `__all__` are public; all else is private."""

from basalt_cert.version import __version__

__all__ = ["__version__"]
