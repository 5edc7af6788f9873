"""The program that `binaries.build` runs: every kernel of the package, through numba and LLVM, to files."""

import contextlib
import gc
import gzip
import sys
import uuid
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir

from maskdecode_kernels.build import binaries, jit
from maskdecode_kernels.build.wrappers import add_wrapper


def translate(kernels: list[jit.Kernel]) -> llvm.ModuleRef:
    """One module that exports a wrapper for each kernel, and nothing that numba named."""
    wrappers, bodies = ir.Module(), []
    for kernel in kernels:
        options = jit.OPTIONS | kernel.options | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        dispatcher: Any = numba.njit(kernel.signature, **options)(kernel.function)
        (compiled,) = dispatcher.overloads.values()
        if compiled.library.has_dynamic_globals:
            raise binaries.BinaryError(f"{kernel.name} holds an address of the process that compiled it.")
        add_wrapper(wrappers, kernel.name, compiled, releases_gil=kernel.options.get("nogil", False))
        bodies.append(llvm.parse_assembly(compiled.library.get_llvm_str()))

    # Linking is lazy: asking for this symbol does it all at once, and shows any fault.
    anchor = ir.GlobalVariable(wrappers, ir.IntType(8), __package__)
    anchor.initializer, anchor.global_constant = ir.IntType(8)(0), True
    wrappers.triple, wrappers.data_layout = bodies[0].triple, bodies[0].data_layout
    module = llvm.parse_assembly(str(wrappers))
    for body in bodies:
        module.link_in(body)
    exported = {anchor.name, *(kernel.name for kernel in kernels)}
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = llvm.Linkage.internal
    module.verify()
    return module


def optimise(module: llvm.ModuleRef, cpu: str) -> llvm.ModuleRef:
    machine = _machine(module, cpu)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = True
    passes, optimised = llvm.create_pass_builder(machine, tuning), module.clone()
    passes.getModulePassManager().run(optimised, passes)
    return optimised


def _machine(module: llvm.ModuleRef, cpu: str) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(module.triple)
    return target.create_target_machine(cpu, opt=3, reloc="pic", codemodel="small")


def try_out(path: Path, kernels: list[jit.Kernel]) -> None:
    """Link a binary and have each kernel refuse a call, so that a crash ends this process and no user's."""
    binary = binaries.Binary(path)
    for kernel in kernels:
        with contextlib.suppress(TypeError):
            binary.function(kernel.name)(*[None] * (kernel.function.__code__.co_argcount + 1))
            raise binaries.BinaryError(f"{kernel.name} took too many arguments.")


def main(folder: Path, cpus: list[str]) -> None:
    kernels = jit.prepare_numba()
    if binaries.fingerprint() != binaries.FINGERPRINT:
        raise binaries.BinaryError("The source changed while it was being read.")
    module = translate(kernels)
    folder.mkdir(parents=True, exist_ok=True)
    for cpu in cpus:
        code = _machine(module, cpu).emit_object(optimise(module, cpu))
        draft = folder / f"{uuid.uuid4().hex}.tmp"  # so that no process reads half a file
        try:
            draft.write_bytes(gzip.compress(code, mtime=0))
            if cpu in binaries.usable_cpus():
                try_out(draft, kernels)
            draft.replace(folder / binaries.file_name(cpu))
        finally:
            draft.unlink(missing_ok=True)


if __name__ == "__main__":
    gc.disable()  # numba keeps most of what it makes, so collecting only costs time
    main(Path(sys.argv[1]), sys.argv[2:])
