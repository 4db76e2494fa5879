"""Number formats, ops, oracles and probes: pure NumPy, with no device in sight."""
