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

COMPILER = shutil.which("cc")
launched = set()
"""The source of each kernel that has run."""

_CUDA_IN_C = """
#define _XOPEN_SOURCE 600
#include <stdbool.h>
#include <stdlib.h>
#include <ucontext.h>
#define __launch_bounds__(n)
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
static _Thread_local ucontext_t scheduler, *running;
static _Thread_local bool is_waiting;
static void __syncthreads(void) { is_waiting = true; swapcontext(running, &scheduler); }
"""
_C_TYPES = {ndarray: "void *", np.float64: "double", np.int64: "long long"}
# Threads run backwards, as a card promises no order. Each runs until its next barrier.
_LAUNCHER = """
static _Thread_local long long *given;
static void one_thread(void) { %s(%s); }
void launch(unsigned n_blocks, unsigned n_threads, long long *parameters) {
    enum { STACK = 1 << 18, HAS_BARRIERS = %d };
    ucontext_t *threads = calloc(n_threads, sizeof(ucontext_t));
    char *stacks = malloc((size_t)n_threads * STACK);
    given = parameters, blockDim.x = n_threads;
    for (blockIdx.x = n_blocks; blockIdx.x--;) {
        for (threadIdx.x = n_threads; threadIdx.x--;) {
            if (!HAS_BARRIERS) { one_thread(); continue; }
            getcontext(running = threads + threadIdx.x);
            running->uc_stack = (stack_t){.ss_sp = stacks + threadIdx.x * STACK, .ss_size = STACK};
            running->uc_link = &scheduler;
            makecontext(running, one_thread, 0);
        }
        for (unsigned n_waiting = HAS_BARRIERS; n_waiting;) {
            n_waiting = 0;
            for (threadIdx.x = n_threads; threadIdx.x--; n_waiting += is_waiting)
                is_waiting = false, swapcontext(&scheduler, running = threads + threadIdx.x);
            // On a card, a barrier that only some threads reach is undefined.
            if (n_waiting && n_waiting < n_threads) abort();
        }
    }
    free(threads), free(stacks);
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
        # Kernels with barriers do the most arithmetic, and repay a little optimization.
        command += ["-O1"] * ("__syncthreads();" in text)
        subprocess.run(command, input=text, text=True, check=True)
        Path(draft).replace(path)
    return ctypes.CDLL(str(path))


class RawKernel:
    def __init__(self, code, name):
        self._code = code
        parameters = re.search(rf" {name}\((.*)\) {{", code)[1].split(", ")
        self._types = [
            ndarray if "*" in text else np.float64 if text.startswith("double") else np.int64
            for text in parameters
        ]
        given = ", ".join(f"(({_C_TYPES[t]} *)given)[{k}]" for k, t in enumerate(self._types))
        body = code.replace('extern "C" ', "")
        self._launch = _built(
            _CUDA_IN_C + body + _LAUNCHER % (name, given, "__syncthreads" in code)
        ).launch

    def __call__(self, grid, block, args):
        # CuPy checks nothing here, and passes the bytes of each argument as they are.
        assert [type(a) for a in args] == self._types
        launched.add(self._code)
        arrays = [a.values for a in args if isinstance(a, ndarray)]
        counts.update(launches=1, fused=1, bytes=_bytes(arrays))
        given = np.array(
            [a.values.ctypes.data if isinstance(a, ndarray) else a.view(np.int64) for a in args]
        )
        self._launch(*grid, *block, ctypes.c_void_p(given.ctypes.data))


def ElementwiseKernel(*args, **options):
    """gramfit's only kernels of this kind convert between float types."""

    def convert(source, target):
        target[...] = source
        return target

    return convert
