"""Kernels that only move values: one run a shape gives the whole map from outputs to inputs."""
