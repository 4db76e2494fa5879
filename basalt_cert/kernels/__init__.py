"""Good and Bad kernels: one C source for CUDA and OpenCL, and their twins in NumPy for the host."""
