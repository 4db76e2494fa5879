"""Stacks: sets of op implementations on a device. A stack's module is imported only in the worker."""
