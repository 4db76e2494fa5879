"""Ops that are defined by a reference and an example of its arguments, with no signature."""
