"""A tiled matmul for Trainium: `a` is [K, M], `b` is [K, N], and the result is `a.T @ b`."""

import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def matmul(a, b):
    K, M = a.shape
    N = b.shape[1]
    out = nl.ndarray((M, N), a.dtype, buffer=nl.shared_hbm)
    for m in nl.affine_range(M // 128):
        for n in nl.affine_range(N // 512):
            rows, columns = nl.ds(m * 128, 128), nl.ds(n * 512, 512)
            sums = nl.ndarray((128, 512), nl.float32, buffer=nl.psum)
            for k in nl.affine_range((K + 127) // 128):
                left = nl.ndarray((128, 128), a.dtype, buffer=nl.sbuf)
                right = nl.ndarray((128, 512), b.dtype, buffer=nl.sbuf)
                nisa.dma_copy(dst=left, src=a[nl.ds(k * 128, 128), rows])
                nisa.dma_copy(dst=right, src=b[nl.ds(k * 128, 128), columns])
                nisa.nc_matmul(dst=sums, stationary=left, moving=right)
            result = nl.ndarray((128, 512), out.dtype, buffer=nl.sbuf)
            nisa.tensor_copy(dst=result, src=sums)
            nisa.dma_copy(dst=out[rows, columns], src=result)
    return out
