"""`nki.isa`. Each instruction is written once, with `dst` first; in the older style `dst` is None.

A parameter that is listed and never read changes the values computed, and nothing that we check.
One that is not listed makes the call refused.
"""
