"""Compiling LLVM IR for this processor, through llvmlite. Nothing is written to disk."""

import ctypes
import functools
import os
import threading
from typing import Any, NamedTuple

# Holding this across a fork means that no child inherits a compiler that is half way through a job.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Processor(NamedTuple):
    """What generated code may assume, in LLVM's names."""

    triple: str
    name: str
    features: str

    @property
    def vector_width(self) -> int:
        """The number of float64 values in a vector register."""
        features = self.features.split(",")
        return 8 if "+avx512f" in features else 4 if "+avx" in features else 2

    @property
    def n_registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.vector_width < 8 else 32


@functools.cache
def _processor_or_problem() -> Processor | str:
    with _lock:
        try:
            import llvmlite.binding as llvm

            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            llvm.check_jit_execution()
            features = llvm.get_host_cpu_features().flatten()
        except (ImportError, OSError, RuntimeError) as error:
            return f"llvmlite cannot run here ({error})"
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def host_processor() -> Processor:
    """Describe this processor, or raise `RuntimeError` if code cannot be compiled for it."""
    if isinstance(found := _processor_or_problem(), str):
        raise RuntimeError(found)
    return found


def target_machine(processor: Processor) -> Any:
    """Return LLVM's code generator for a processor."""
    import llvmlite.binding as llvm

    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=1, jit=True)


@functools.lru_cache(maxsize=1024)
def compile_kernel(source: str, processor: Processor) -> Any:
    """Return the function `kernel(parameters, first_item, last_item, workspace)` of a module.

    The source already has its vectors, so no optimization pass runs. That is why compiling takes
    milliseconds. Calling the function releases the GIL.
    """
    with _lock:
        import llvmlite.binding as llvm

        module = llvm.parse_assembly(source)
        module.triple = processor.triple
        module.verify()
        engine = llvm.create_mcjit_compiler(module, target_machine(processor))
        engine.finalize_object()
        kernel: Any = _KERNEL(engine.get_function_address("kernel"))
    # The machine code lives as long as its engine does.
    kernel.engine = engine
    return kernel
