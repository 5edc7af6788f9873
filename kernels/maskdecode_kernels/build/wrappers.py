"""The function that Python calls for a kernel, in LLVM IR: METH_FASTCALL, over the stable ABI.

numba's own wrappers need its runtime and one version of Python. These read an array's fields in place, as
NumPy's C macros do.
"""

import sys
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from maskdecode_kernels.build.jit import constants

types: Any = numba.types  # its stubs lack attributes that are read here

CHAR, INT, LONG, DOUBLE, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType(), ir.VoidType()
POINTER = CHAR.as_pointer()
FOREIGN_BYTE_ORDER = ord(">" if sys.byteorder == "little" else "<")


@constants
class ArrayField:
    """Byte offsets in NumPy 2's PyArrayObject."""

    DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = 16, 24, 32, 40, 56, 64


@constants
class DtypeField:
    """Byte offsets in NumPy 2's PyArray_Descr."""

    KIND, BYTE_ORDER, ITEM_BYTES = 24, 26, 40


LAYOUT_FLAGS, ALIGNED, WRITEABLE = {"A": 0, "C": 0x1, "F": 0x2}, 0x100, 0x400


def add_wrapper(module: ir.Module, name: str, compiled: Any, *, releases_gil: bool) -> None:
    """Define the function `name`, which calls numba's compile result."""
    context, signature = compiled.target_context, compiled.signature
    function = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER.as_pointer(), LONG]), name)
    array_type, objects, count = function.args
    writer = _Writer(context, ir.IRBuilder(function.append_basic_block()), array_type)
    builder, usage = writer.builder, f"{name} takes {signature.args}."

    writer.require(builder.icmp_signed("==", count, LONG(len(signature.args))), "TypeError", usage)
    arguments = [
        writer.unbox(builder.load(builder.gep(objects, [LONG(index)])), kind, usage)
        for index, kind in enumerate(signature.args)
    ]
    thread = writer.call("PyEval_SaveThread", POINTER) if releases_gil else None
    body = context.declare_function(module, compiled.fndesc)
    status, result = context.call_conv.call_function(
        builder, body, signature.return_type, signature.args, arguments
    )
    if thread is not None:
        writer.call("PyEval_RestoreThread", VOID, thread)
    writer.require(status.is_ok, "RuntimeError", f"{name} raised an error. NUMBA_BOUNDSCHECK=1 shows which.")
    builder.ret(writer.box(result, signature.return_type))


class _Writer:
    def __init__(self, context: Any, builder: ir.IRBuilder, array_type: ir.Value) -> None:
        self._context, self.builder, self._array_type = context, builder, array_type

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return self.builder.call(function, arguments)

    def require(self, condition: ir.Value, error: str, message: str) -> None:
        builder = self.builder
        with builder.if_then(builder.not_(condition), likely=False):
            text = self._context.insert_const_string(builder.module, message)
            self.call("PyErr_SetString", VOID, builder.load(self._global(f"PyExc_{error}", POINTER)), text)
            builder.ret(POINTER(None))

    def integer(self, item: Any, kind: Any) -> Any:
        if not kind.signed:
            return self.call("PyLong_AsUnsignedLongLongMask", LONG, item)
        overflow = cgutils.alloca_once(self.builder, INT)
        value = self.call("PyLong_AsLongLongAndOverflow", LONG, item, overflow)  # the quickest for an address
        with self.builder.if_then(
            cgutils.is_not_null(self.builder, self.builder.load(overflow)), likely=False
        ):
            self.call("PyLong_AsLongLong", LONG, item)  # raises the error
        return value

    def unbox(self, item: ir.Value, kind: Any, usage: str) -> ir.Value:
        if isinstance(kind, types.Array):
            return self._unbox_array(item, kind, usage)
        builder = self.builder
        if isinstance(kind, types.Float):
            value, read_as = self.call("PyFloat_AsDouble", DOUBLE, item), types.float64
            may_have_failed = builder.fcmp_ordered("==", value, DOUBLE(-1))
        else:
            if isinstance(kind, types.Boolean):
                value, read_as = self.call("PyObject_IsTrue", INT, item), types.int32
            elif isinstance(kind, types.Integer):
                value, read_as = self.integer(item, kind), types.int64
            else:
                raise TypeError(f"A kernel takes numbers and arrays, not {kind}.")
            may_have_failed = builder.icmp_signed("==", value, value.type(-1))
        with builder.if_then(may_have_failed, likely=False):
            has_failed = cgutils.is_not_null(builder, self.call("PyErr_Occurred", POINTER))
            with builder.if_then(has_failed):
                builder.ret(POINTER(None))
        if isinstance(kind, types.Boolean):
            return cgutils.is_not_null(builder, value)
        return self._context.cast(builder, value, read_as, kind)

    def box(self, value: ir.Value, kind: Any) -> ir.Value:
        builder = self.builder
        if kind == types.void:
            none = self._global("_Py_NoneStruct", CHAR)
            self.call("Py_IncRef", VOID, none)
            return none
        if isinstance(kind, types.BaseTuple):
            items = [self.box(builder.extract_value(value, index), part) for index, part in enumerate(kind)]
            prototype = ir.FunctionType(POINTER, [POINTER], var_arg=True)
            pack = cgutils.get_or_insert_function(builder.module, prototype, "Py_BuildValue")
            layout = self._context.insert_const_string(builder.module, f"({'N' * len(items)})")
            return builder.call(pack, [layout, *items])
        if isinstance(kind, types.Float):
            maker, passed_as = "PyFloat_FromDouble", types.float64
        elif isinstance(kind, types.Boolean):
            maker, passed_as = "PyBool_FromLong", types.long_
        elif isinstance(kind, types.Integer):
            maker = "PyLong_FromLongLong" if kind.signed else "PyLong_FromUnsignedLongLong"
            passed_as = types.int64
        else:
            raise TypeError(f"A kernel returns nothing, a number or a tuple of numbers, not {kind}.")
        return self.call(maker, POINTER, self._context.cast(builder, value, kind, passed_as))

    def _unbox_array(self, item: ir.Value, kind: Any, usage: str) -> ir.Value:
        builder, dtype = self.builder, as_dtype(kind.dtype)

        def expect(value: ir.Value, comparison: str, constant: int) -> None:
            self.require(builder.icmp_signed(comparison, value, value.type(constant)), "TypeError", usage)

        item_type = self._field(item, 8, POINTER)  # PyObject.ob_type
        with builder.if_then(builder.icmp_unsigned("!=", item_type, self._array_type), likely=False):
            expect(self.call("PyType_IsSubtype", INT, item_type, self._array_type), "!=", 0)
        flags = LAYOUT_FLAGS[kind.layout] | ALIGNED | (WRITEABLE if kind.mutable else 0)
        expect(builder.and_(self._field(item, ArrayField.FLAGS, INT), INT(flags)), "==", flags)
        expect(self._field(item, ArrayField.NDIM, INT), "==", kind.ndim)
        given = self._field(item, ArrayField.DTYPE, POINTER)
        expect(self._field(given, DtypeField.KIND, CHAR), "==", ord(dtype.kind))
        expect(self._field(given, DtypeField.BYTE_ORDER, CHAR), "!=", FOREIGN_BYTE_ORDER)
        expect(self._field(given, DtypeField.ITEM_BYTES, LONG), "==", dtype.itemsize)

        shape, strides = (
            [self._field(self._field(item, field, POINTER), 8 * axis, LONG) for axis in range(kind.ndim)]
            for field in (ArrayField.SHAPE, ArrayField.STRIDES)
        )
        array = self._context.make_array(kind)(self._context, builder)
        data = self._field(item, ArrayField.DATA, array.data.type)
        populate_array(array, data, shape, strides, LONG(dtype.itemsize), meminfo=None)
        return array._getvalue()

    def _field(self, record: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        address = self.builder.gep(record, [LONG(offset)])
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()))

    def _global(self, name: str, kind: ir.Type) -> ir.Value:
        module = self.builder.module
        return module.globals.get(name) or ir.GlobalVariable(module, kind, name)
