"""Worker processes: their pool, their protocol, and the guarded buffers in which kernels get their inputs."""
