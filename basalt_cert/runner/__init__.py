"""Runs contracts on stacks: the worker, the judge, calibration, shrinking and replay."""
