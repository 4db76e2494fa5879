"""Each library's ops, called as its users call them: no upcast, and no composition of our own.

These modules import nothing of kcert, since `replay --script` copies their functions into reproducers.
"""
