"""Baseline, Bad and Good on the host. They are no device code, and run in the judge's own process."""
