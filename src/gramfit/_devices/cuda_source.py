"""The primitives that are written in CUDA C, as CuPy lacks them or takes many launches."""

FLOAT32_CONVERSIONS = """\
#ifdef __CUDA_ARCH__
static __device__ double to_float64(float x) {
    double y;
    asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x));
    return y;
}
static __device__ float to_float32(double x) {
    float y;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x));
    return y;
}
#else
#define to_float64(x) ((double)(x))
#define to_float32(x) ((float)(x))
#endif
"""
"""CuPy always compiles with `-ftz=true`, under which a cast flushes subnormal floats to zero."""

_OF_MATRICES = """
typedef long long Index;
typedef {real} Real;
extern "C" __global__ void kernel(const Real *given, Index matrix_stride, Index row_stride, \
Index column_stride, Real *result, Index n_matrices, Index size) {{
"""
CHOLESKY = (
    _OF_MATRICES
    + """\
    __shared__ Real lower[32][33];
    int row = threadIdx.x;
    given += blockIdx.x * matrix_stride, result += blockIdx.x * size * size;
    for (int k = 0; k < size && row < size; k++)
        lower[row][k] = k > row ? 0 : given[row * row_stride + k * column_stride];
    for (int k = 0; k < size; k++) {{
        bool is_below = row >= k && row < size;
        for (int j = 0; j < k && is_below; j++) lower[row][k] -= lower[row][j] * lower[k][j];
        __syncwarp();
        Real pivot = sqrt(lower[k][k]);
        __syncwarp();
        if (is_below) lower[row][k] = row == k && pivot > 0 ? pivot : lower[row][k] / pivot;
        __syncwarp();
    }}
    for (int k = 0; k < size && row < size; k++) result[k * size + row] = lower[k][row];
}}
"""
)
"""One warp factors each matrix, of at most 32 rows. A pivot that is not positive gives NaN."""

INVERSE_OF_UPPER = (
    _OF_MATRICES
    + """\
    Index item = (blockIdx.x * (Index)blockDim.x + threadIdx.x) / {team};
    if (item >= n_matrices * size) return;
    int member = threadIdx.x % {team}, column = item % size;
    Real *x = result + item * size;
    given += item / size * matrix_stride;
    for (int k = column + 1 + member; k < size; k += {team}) x[k] = 0;
    for (int k = column; k >= 0; k--) {{
        const Real *row = given + k * row_stride;
        Real diagonal = row[k * column_stride], known = 0;
        _Pragma("unroll 4") for (int j = k + 1 + member; j <= column; j += {team})
            known += row[j * column_stride] * x[j];
        for (int apart = {team} / 2; apart; apart /= 2) known += __shfl_xor_sync(~0u, known, apart);
        if (member == 0) x[k] = ((k == column) - known) / diagonal;
        if ({team} > 1) __syncwarp();
    }}
}}
"""
)
"""A team of 1 or 32 threads finds each column by back substitution, and stores it as a row."""

RUNNING_TOTALS = """
typedef long long Index;
extern "C" __global__ void kernel({real} *values, Index n_rows, Index length) {{
    Index row = (blockIdx.x * (Index)blockDim.x + threadIdx.x) / {team};
    if (row >= n_rows) return;
    int member = threadIdx.x % {team};
    values += row * length;
    {real} before = 0, next = member < length ? values[member] : 0;
    for (int k = member; k - member < length; k += {team}) {{
        {real} total = next, whole = next;
        next = k + {team} < length ? values[k + {team}] : 0;
        for (int apart = 1; apart < {team}; apart *= 2) {{
            {real} other = __shfl_xor_sync(~0u, whole, apart);
            whole += other;
            if (member & apart) total += other;
        }}
        if (k < length) values[k] = before + total;
        before += whole;
    }}
}}
"""
"""One warp takes the prefix sums of each row, in place."""
