"""Freivalds' check of a matrix product: a cheap screen finds suspect rows, and only those are recomputed."""
