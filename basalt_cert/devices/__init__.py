"""Devices, their runtimes and their vendors. All but the model and the profiles runs in the worker."""
