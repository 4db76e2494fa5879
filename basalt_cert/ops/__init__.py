"""Ops: a signature and a reference function each, and all that follows from those two."""
