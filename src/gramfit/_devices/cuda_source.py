"""CUDA source that both the CuPy backend and the generated kernels need."""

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
