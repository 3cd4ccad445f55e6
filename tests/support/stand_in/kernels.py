"""`RawKernel`: CUDA source, built by the host's compiler. Each thread is a coroutine."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.stand_in.arrays import _bytes, counts, ndarray
from support.stand_in.cuda import Device

COMPILER = shutil.which("cc")
launched = set()
"""The source of each kernel that has run."""

_CUDA_IN_C = """
#define _XOPEN_SOURCE 600
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __launch_bounds__(threads, blocks)
#define __shared__ static _Thread_local
#define __global__ static
#define __device__
#define sqrt __builtin_sqrt
#define trunc __builtin_trunc
#define log __builtin_log
#define fabs __builtin_fabs
#define min(a, b) ((a) < (b) ? (a) : (b))
#define __longlong_as_double(bits) ((union { long long i; double d; }){bits}.d)
static _Thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
static _Thread_local double *shared;
enum State { NEW, READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
static _Thread_local struct Thread {
    enum State state;
    void *resume[5];
    double offered[2];
    unsigned n_shuffles;
} *threads;
static _Thread_local void *scheduler[5];
static __attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }
static __attribute__((noinline)) void wait_in(enum State state) {
    threads[threadIdx.x].state = state;
    if (!__builtin_setjmp(threads[threadIdx.x].resume)) jump(scheduler);
}
#define __syncthreads() wait_in(AT_BLOCK_BARRIER)
#define __syncwarp() wait_in(AT_WARP_BARRIER)
static double __shfl_xor_sync(unsigned mask, double value, int distance) {
    unsigned turn = threads[threadIdx.x].n_shuffles++ % 2;
    threads[threadIdx.x].offered[turn] = value;
    __syncwarp();
    return threads[threadIdx.x ^ distance].offered[turn];
}
"""
_C_TYPES = {ndarray: "void *", np.float64: "double", np.int64: "long long"}
# Threads run backwards, as a card promises no order. Each runs until its next barrier, and a warp
# goes as far as it can before the next one starts, so a missing barrier gives a wrong result.
_LAUNCHER = """
enum { STACK = 1 << 18, HAS_BARRIERS = %d, GUARD = 64 };
static _Thread_local long long *given;
static _Thread_local char *stacks;
static void one_thread(void) { %s(%s); }
static void coroutine(void) { for (wait_in(READY);; wait_in(DONE)) one_thread(); }
static __attribute__((noinline)) void resume(void) {
    if (__builtin_setjmp(scheduler)) return;
    if (threads[threadIdx.x].state != NEW) jump(threads[threadIdx.x].resume);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks + threadIdx.x * (size_t)STACK, .ss_size = STACK};
    makecontext(&context, coroutine, 0);
    setcontext(&context);
}
// On a card, a barrier that only some of its threads reach is undefined.
static enum State common_state(unsigned first, unsigned count) {
    for (unsigned k = 1; k < count; k++)
        if (threads[first + k].state != threads[first].state) abort();
    return threads[first].state;
}
static void one_block(void) {
    do
        for (unsigned warp = blockDim.x / 32; warp--;)
            do for (threadIdx.x = 32 * warp + 32; threadIdx.x-- > 32 * warp;) resume();
            while (common_state(32 * warp, 32) == AT_WARP_BARRIER);
    while (common_state(0, blockDim.x) != DONE);
}
void launch(unsigned n_blocks, unsigned n_threads, unsigned n_shared, long long *parameters) {
    given = parameters, blockDim.x = n_threads;
    threads = calloc(n_threads, sizeof(*threads));
    stacks = malloc((size_t)n_threads * STACK);
    shared = malloc(n_shared + GUARD);
    for (threadIdx.x = HAS_BARRIERS * n_threads; threadIdx.x--;) resume();
    for (blockIdx.x = n_blocks; blockIdx.x--;) {
        // Shared memory starts as NaN, and what lies past its end must stay so.
        memset(shared, 0xff, n_shared + GUARD);
        if (HAS_BARRIERS) one_block();
        else for (threadIdx.x = n_threads; threadIdx.x--;) one_thread();
        for (unsigned k = 0; k < GUARD; k++)
            if (((unsigned char *)shared)[n_shared + k] != 0xff) abort();
    }
    free(threads), free(stacks), free(shared);
}
"""


def _built(text):
    folder = Path(__file__).parents[3] / ".pytest_cache" / "kernels"
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder)
        os.close(handle)
        command = [COMPILER, "-x", "c", "-", "-pipe", "-shared", "-fPIC", "-o", draft, "-lm"]
        # Kernels with a tile do the most arithmetic, and repay a little optimization.
        command += ["-O1"] * ("multiplies" in text)
        subprocess.run(command, input=text, text=True, check=True)
        Path(draft).replace(path)
    return ctypes.CDLL(str(path))


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name):
        self._code = code
        parameters = re.search(rf" {name}\((.*)\) {{", code)[1].split(", ")
        self._types = [
            ndarray if "*" in text else np.float64 if text.startswith("double") else np.int64
            for text in parameters
        ]
        given = ", ".join(f"(({_C_TYPES[t]} *)given)[{k}]" for k, t in enumerate(self._types))
        body = code.replace('extern "C" ', "").replace("extern __shared__ double shared[];", "")
        has_barriers = "_sync" in code and "(1 > 1)" not in code
        self._launch = _built(_CUDA_IN_C + body + _LAUNCHER % (has_barriers, name, given)).launch

    def __call__(self, grid, block, args, shared_mem=0):
        offered = Device.attributes["MaxSharedMemoryPerBlockOptin"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= offered
        # CuPy checks nothing here, and passes the bytes of each argument as they are.
        assert [type(a) for a in args] == self._types
        launched.add(self._code)
        arrays = [a.values for a in args if isinstance(a, ndarray)]
        counts.update(launches=1, fused=int("shared[]" in self._code), bytes=_bytes(arrays))
        given = np.array(
            [a.values.ctypes.data if isinstance(a, ndarray) else a.view(np.int64) for a in args]
        )
        self._launch(*grid, *block, shared_mem, ctypes.c_void_p(given.ctypes.data))


def ElementwiseKernel(*args, **options):
    """gramfit's only kernels of this kind convert between float types."""

    def convert(source, target):
        target[...] = source
        return target

    return convert
