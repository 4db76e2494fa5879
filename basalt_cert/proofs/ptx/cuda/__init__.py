"""From CUDA source as its author wrote it to PTX, with NVRTC alone.

NVRTC compiles no host code and has no host headers. So it gets a copy of the source in which the host's
declarations are blanked. The preprocessor is left to NVRTC, and every line keeps its number.
"""
