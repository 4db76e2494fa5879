"""A kernel in OpenCL C. For CUDA C, set ARRAYS = "cuda" and give an `extern "C" __global__` function."""

from basalt_cert import Kernel, output

ARRAYS = "opencl"
SOURCE = """
kernel void relu(global float *y, global const float *x, int n) {
    int i = get_global_id(0);
    if (i < n) y[i] = x[i] < 0 ? 0 : x[i];
}
"""
launch = Kernel(SOURCE, "relu")


def relu(x):
    y = output(x.shape, x.dtype)
    launch(y, x, x.size, threads=x.size)
    return y
