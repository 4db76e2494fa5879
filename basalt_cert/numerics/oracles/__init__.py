"""Oracles: the true result in float64, with a derived bound on an honest kernel's error.

docs/numerics.md holds the reasoning behind each bound.
"""
