"""Runs cases, holds the results against the reference, and calibrates the contracts."""
