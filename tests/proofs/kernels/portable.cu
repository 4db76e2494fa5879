// Pairs of equivalent kernels that use only what OpenCL also has, so that they can really be run.

extern "C" __global__ void sum_serial(const float *x, float *y, int n) {
    float total = 0.0f;
    for (int i = 0; i < n; i++) total += x[i];
    y[0] = total;
}

extern "C" __global__ void sum_tree(const float *x, float *y, int n) {
    __shared__ float part[1024];
    int t = threadIdx.x;
    float own = 0.0f;
    for (int i = t; i < n; i += blockDim.x) own += x[i];
    part[t] = own;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) part[t] += part[t + step];
        __syncthreads();
    }
    if (t == 0) y[0] = part[0];
}

extern "C" __global__ void matmul_naive(const float *a, const float *b, float *c, int n) {
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n || column >= n) return;
    float total = 0.0f;
    for (int k = 0; k < n; k++) total += a[row * n + k] * b[k * n + column];
    c[row * n + column] = total;
}

extern "C" __global__ void matmul_tiled(const float *a, const float *b, float *c, int n) {
    __shared__ float left[16][16];
    __shared__ float right[16][16];
    int x = threadIdx.x, y = threadIdx.y, tile = blockDim.x;
    int row = blockIdx.y * tile + y;
    int column = blockIdx.x * tile + x;
    float total = 0.0f;
    for (int start = 0; start < n; start += tile) {
        left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0.0f;
        right[y][x] = column < n && start + y < n ? b[(start + y) * n + column] : 0.0f;
        __syncthreads();
        float partial = 0.0f;
        for (int k = 0; k < tile; k++) partial += left[y][k] * right[k][x];
        total += partial;
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = total;
}

extern "C" __global__ void softmax_plain(const float *x, float *y, int n) {
    int row = blockIdx.x * n;
    float top = x[row];
    for (int i = 1; i < n; i++) top = fmaxf(top, x[row + i]);
    float total = 0.0f;
    for (int i = 0; i < n; i++) total += expf(x[row + i] - top);
    for (int i = 0; i < n; i++) y[row + i] = expf(x[row + i] - top) / total;
}

extern "C" __global__ void softmax_online(const float *x, float *y, int n) {
    int row = blockIdx.x * n;
    float top = -INFINITY, total = 0.0f;
    for (int i = 0; i < n; i++) {
        float next = fmaxf(top, x[row + i]);
        total = total * expf(top - next) + expf(x[row + i] - next);
        top = next;
    }
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[row + i] = expf(x[row + i] - top) * (1.0f / total);
}

// One block a head, one thread a query. Each head has n rows of 4.
extern "C" __global__ void attention_plain(const float *q, const float *k, const float *v, float *o, int n) {
    int head = blockIdx.x * n * 4, query = head + threadIdx.x * 4;
    float score[32], top = -INFINITY, total = 0.0f;
    for (int j = 0; j < n; j++) {
        float dot = 0.0f;
        for (int d = 0; d < 4; d++) dot += q[query + d] * k[head + j * 4 + d];
        score[j] = dot / 2.0f;
        top = fmaxf(top, score[j]);
    }
    for (int j = 0; j < n; j++) total += expf(score[j] - top);
    for (int d = 0; d < 4; d++) {
        float mix = 0.0f;
        for (int j = 0; j < n; j++) mix += expf(score[j] - top) / total * v[head + j * 4 + d];
        o[query + d] = mix;
    }
}

extern "C" __global__ void attention_flash(const float *q, const float *k, const float *v, float *o, int n) {
    __shared__ float keys[8];
    __shared__ float values[8];
    int t = threadIdx.x, head = blockIdx.x * n * 4, query = head + t * 4;
    float mix[4] = {0.0f, 0.0f, 0.0f, 0.0f}, top = -INFINITY, total = 0.0f;
    for (int start = 0; start < n; start += 2) {
        for (int i = t; i < 8; i += blockDim.x) {
            keys[i] = k[head + start * 4 + i];
            values[i] = v[head + start * 4 + i];
        }
        __syncthreads();
        float first = 0.0f, second = 0.0f;
        for (int d = 0; d < 4; d++) {
            first += 0.5f * q[query + d] * keys[d];
            second += 0.5f * q[query + d] * keys[4 + d];
        }
        float next = fmaxf(top, fmaxf(first, second));
        float fade = expf(top - next), p0 = expf(first - next), p1 = expf(second - next);
        total = total * fade + p0 + p1;
        for (int d = 0; d < 4; d++) mix[d] = mix[d] * fade + p0 * values[d] + p1 * values[4 + d];
        top = next;
        __syncthreads();
    }
    for (int d = 0; d < 4; d++) o[query + d] = mix[d] / total;
}

extern "C" __global__ void transpose_naive(const float *x, float *y, int rows, int columns) {
    for (int i = threadIdx.x; i < rows * columns; i += blockDim.x) y[i % columns * rows + i / columns] = x[i];
}

extern "C" __global__ void transpose_tiled(const float *x, float *y, int rows, int columns) {
    __shared__ float tile[4][5];
    int column = blockIdx.x * 4 + threadIdx.x, row = blockIdx.y * 4 + threadIdx.y;
    if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[row * columns + column];
    __syncthreads();
    row = blockIdx.y * 4 + threadIdx.x;
    column = blockIdx.x * 4 + threadIdx.y;
    if (row < rows && column < columns) y[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

extern "C" __global__ void layernorm_two_pass(const float *x, float *y, int n) {
    int row = blockIdx.x * n;
    float mean = 0.0f, spread = 0.0f;
    for (int i = 0; i < n; i++) mean += x[row + i];
    mean /= n;
    for (int i = 0; i < n; i++) spread += (x[row + i] - mean) * (x[row + i] - mean);
    for (int i = 0; i < n; i++) y[row + i] = (x[row + i] - mean) / sqrtf(spread / n + 1e-5f);
}

extern "C" __global__ void layernorm_one_pass(const float *x, float *y, int n) {
    int row = blockIdx.x * n;
    float sum = 0.0f, squares = 0.0f;
    for (int i = 0; i < n; i++) {
        sum += x[row + i];
        squares += x[row + i] * x[row + i];
    }
    float mean = sum / n;
    float scale = rsqrtf(squares / n - mean * mean + 1e-5f);
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[row + i] = (x[row + i] - mean) * scale;
}

extern "C" __global__ void shrink_select(const float *x, float *y, int n) {
    for (int i = 0; i < n; i++) y[i] = fabsf(x[i]) > 0.5f ? fminf(x[i], 3.0f) : 0.0f;
}

extern "C" __global__ void shrink_branch(const float *x, float *y, int n) {
    int i = threadIdx.x;
    if (i >= n) return;
    y[i] = 0.0f;
    if (x[i] > 3.0f) y[i] = 3.0f;
    else if (x[i] > 0.5f || x[i] < -0.5f) y[i] = x[i];
}

// Two launches: a sum for each block, and then the sum of those.
extern "C" __global__ void sum_blocks(const float *x, float *part, int n) {
    __shared__ float cells[4];
    int t = threadIdx.x, i = blockIdx.x * 4 + t;
    cells[t] = i < n ? x[i] : 0.0f;
    __syncthreads();
    if (t < 2) cells[t] += cells[t + 2];
    __syncthreads();
    if (t == 0) part[blockIdx.x] = cells[0] + cells[1];
}

extern "C" __global__ void sum_parts(const float *part, float *y, int n) {
    float total = 0.0f;
    for (int i = 0; i * 4 < n; i++) total += part[i];
    y[0] = total;
}
