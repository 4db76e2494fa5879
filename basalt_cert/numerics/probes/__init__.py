"""Probes: named ways to fill an op's operands, each aimed at one kind of fault."""

# Importing a module registers its probes. Gradients borrow from the rest, so they come last.
from basalt_cert.numerics.probes import dense, exact, extremes, indices, specials, subnormals  # noqa: F401

from basalt_cert.numerics.probes import gradients  # noqa: F401  # isort: skip
from basalt_cert.numerics.probes.registry import PROBES, Draft, build_inputs

__all__ = ["PROBES", "Draft", "build_inputs"]
