"""Stacks: sets of op implementations on a device. Each library is a package here, or a plug-in like one.

A package's `__init__` is light and lists its `LIBRARIES`. The rest is imported only in the worker. Its
`calls` module calls the library as its users do, with no upcast and no composition of ours, and imports
nothing of kcert, since `replay --script` copies its functions into reproducers.
"""
