"""Lets a step's second kernel be launched while the first runs (programmatic dependent launch)."""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from maskdecode_kernels.cuda.kernels import FIRST_TO_OVERLAP
from maskdecode_kernels.cuda.memory import compiled_as


def _grid_dependency(action: str) -> Callable[[Callable[[], None]], Callable[[], None]]:
    @intrinsic
    def control(_: Any) -> Any:
        def generate(context: Any, builder: Any, *_: Any) -> None:
            name = context.insert_const_string(builder.module, "__CUDA_ARCH")
            name = builder.addrspacecast(name, cgutils.voidptr_t)
            reflection = ir.FunctionType(cgutils.int32_t, [name.type])
            reflect = cgutils.get_or_insert_function(builder.module, reflection, "__nvvm_reflect")
            first = cgutils.int32_t(int("{}{}0".format(*FIRST_TO_OVERLAP)))
            with builder.if_then(builder.icmp_signed(">=", builder.call(reflect, [name]), first)):
                procedure = ir.FunctionType(ir.VoidType(), [])
                builder.asm(procedure, f"griddepcontrol.{action};", "~{memory}", [], side_effect=True)

        return types.void(), generate

    return compiled_as(lambda: control())


@_grid_dependency("launch_dependents")
def let_next_kernel_start() -> None:
    """The simulator runs one kernel after the other."""


@_grid_dependency("wait")
def wait_for_last_kernel() -> None:
    """Returns once it has finished and all its writes are in sight."""
