"""Values that carry a bound on their own error, and one rule for each primitive that works on them.

docs/bounds.md holds the reasoning. `tracked` and `aten` run NumPy and PyTorch references on the rules.
"""
