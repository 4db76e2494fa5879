"""`kcert prove -- COMMAND`: each Triton launch of a Python program, as a proof of safety.

`command` starts the program. `hook/` runs inside it, stands in for the GPU, and writes a proof file for each
launch.
"""
