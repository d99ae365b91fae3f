"""64-byte vectors for Numba, so that a loop's speed does not hang on the auto-vectoriser.

LLVM lowers each to one AVX-512 register, two AVX2 or four NEON registers. Nothing here checks
bounds, and an index counts elements from the start of a contiguous array.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gpuprior.forest.compiled import inline

WIDTH = 64
LANES = WIDTH // 4  # of float32 or int32
PERMUTED = 2 * LANES  # the entries that one permute reads; tables end in this much padding

_features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
CAN_PERMUTE = bool(config.ENABLE_AVX) and "+avx512f" in _features


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, 8 * WIDTH // dtype.bitwidth
        super().__init__(f"vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """The address of `args[0][args[1]]`, as a pointer to `pointee`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """A vector as it is, or a scalar in every lane."""
    if isinstance(kind, Vector):
        return value
    blank = ir.Constant(context.get_value_type(vector), None)
    one = builder.insert_element(blank, context.cast(builder, value, kind, vector.dtype), ir.IntType(32)(0))
    return builder.shuffle_vector(one, blank, ir.VectorType(ir.IntType(32), vector.lanes)(None))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return Vector(array.dtype)(array, index), build


@intrinsic
def _load_unchanging(_: Any, array: Any, index: Any) -> Any:
    """From an array that no kernel writes, so that a loop may keep it in a register."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        loaded = builder.load(_address(context, builder, signature, args, vector), align=1)
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    return Vector(array.dtype)(array, index), build


@intrinsic
def load_widened(_: Any, array: Any, index: Any) -> Any:
    """Sixteen unsigned integers of up to 32 bits, as int32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES)
        loaded = builder.load(_address(context, builder, signature, args, narrow), align=1)
        return builder.zext(loaded, context.get_value_type(signature.return_type))

    return Vector(types.int32)(array, index), build


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Any:
    """One element in every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = builder.load(_address(context, builder, signature, args, context.get_value_type(array.dtype)))
        return _as_vector(context, builder, one, array.dtype, signature.return_type)

    return Vector(array.dtype)(array, index), build


@intrinsic
def zeros(_: Any) -> Any:
    """Of float32."""
    return Vector(types.float32)(), lambda *_: ir.VectorType(ir.FloatType(), LANES)(None)


@intrinsic
def no_bits(_: Any) -> Any:
    """Zeros of int32."""
    return Vector(types.int32)(), lambda *_: ir.VectorType(ir.IntType(32), LANES)(None)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, as one instruction where the processor has it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), args
        )

    return a(a, b, c), build


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector, or a scalar repeated to a vector's width."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _as_vector(context, builder, args[2], value, Vector(array.dtype))
        builder.store(vector, _address(context, builder, signature, args, vector.type), align=1)

    return types.void(array, index, value), build


@intrinsic
def store_narrowed(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the low byte of each of sixteen int32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrow = builder.trunc(args[2], ir.VectorType(ir.IntType(8), LANES))
        builder.store(narrow, _address(context, builder, signature, args, narrow.type), align=1)

    return types.void(array, index, value), build


@intrinsic
def where_at_least(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a >= b. As ever, NaN fails the comparison."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compare = builder.fcmp_ordered if a.dtype in types.real_domain else builder.icmp_signed
        holds = compare(">=", args[0], _as_vector(context, builder, args[1], b, a))
        return builder.select(holds, args[2], _as_vector(context, builder, args[3], otherwise, then))

    return then(a, b, then, otherwise), build


@intrinsic
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, shift: Any, places: Any) -> Any:
    """Turn a square of float32: `target[places[j] + shift + i] = source[start + i * stride + j]`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        corner = _address(context, builder, signature, args, ir.FloatType())
        lines = [builder.gep(corner, [builder.mul(args[2], index(i))]) for i in range(LANES)]
        lines = [builder.load(builder.bitcast(line, vector.as_pointer()), align=1) for line in lines]
        half, order = LANES // 2, ir.VectorType(ir.IntType(32), LANES)
        zips = [order([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
        for _ in range(half.bit_length()):
            lines = [
                builder.shuffle_vector(lines[i], lines[i + half], own) for i in range(half) for own in zips
            ]
        data, offsets = (
            context.make_array(signature.args[at])(context, builder, args[at]).data for at in (3, 5)
        )
        for j, line in enumerate(lines):
            at = builder.add(builder.load(builder.gep(offsets, [index(j)])), args[4])
            builder.store(line, builder.bitcast(builder.gep(data, [at]), vector.as_pointer()), align=1)

    return types.void(source, types.int64, types.int64, target, types.int64, places), build


def _define(symbol: Callable[..., Any], on_integers: str, on_floats: str = "") -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            instruction = getattr(builder, on_floats if a.dtype in types.real_domain else on_integers)
            return instruction(args[0], _as_vector(context, builder, args[1], b, a))

        return a(a, b), build

    @overload(symbol, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        def on_vectors(a: Any, b: Any) -> Any:
            return apply(a, b)

        return on_vectors if isinstance(a, Vector) else None


_define(operator.add, "add", "fadd")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.or_, "or_")
_define(operator.xor, "xor")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")


@intrinsic
def _gather(_: Any, table: Any, start: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _address(context, builder, signature, args, ir.FloatType())
        found = ir.VectorType(ir.FloatType(), LANES)(None)
        for lane in map(ir.IntType(32), range(LANES)):
            at = builder.zext(builder.extract_element(args[2], lane), ir.IntType(64))
            found = builder.insert_element(found, builder.load(builder.gep(first, [at])), lane)
        return found

    return Vector(types.float32)(table, start, index), build


@intrinsic
def _permute(_: Any, low: Any, index: Any, high: Any) -> Any:
    """Entry `index % 32` of a table that is held in two registers."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not CAN_PERMUTE:  # the caller's branch is dead, but must still compile
            return args[0]
        kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
        name = "llvm.x86.avx512.vpermi2var.ps.512"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return low(low, index, high), build


@inline
def _pick(table: Any, start: int, index: Any) -> Any:
    return _permute(_load_unchanging(table, start), index, _load_unchanging(table, start + LANES))


@inline
def lookup(table: Any, start: int, size: int, index: Any) -> Any:
    """`table[start + index]` for float32 entries, where every index is below `size`."""
    if not CAN_PERMUTE or size > 8 * PERMUTED:
        return _gather(table, start, index)
    found = _pick(table, start, index)
    if size <= PERMUTED:
        return found
    found = where_at_least(index, PERMUTED, _pick(table, start + PERMUTED, index), found)
    if size <= 2 * PERMUTED:
        return found
    for skipped in range(2 * PERMUTED, size, PERMUTED):
        found = where_at_least(index, skipped, _pick(table, start + skipped, index), found)
    return found


@inline
def _add_each(table: Any, start: int, size: int, indices: Any, count: int, sums: Any, first: int) -> None:
    for r in range(0, count, LANES):
        store(sums, first + r, load(sums, first + r) + lookup(table, start, size, load_widened(indices, r)))


@inline
def add_lookups(table: Any, start: int, size: int, indices: Any, count: int, sums: Any, first: int) -> None:
    """`sums[first + r] += table[start + indices[r]]`, for r up to `count`, rounded up to whole vectors.

    Given a constant size, a loop has no branch and keeps the table in registers.
    """
    if size <= PERMUTED:
        _add_each(table, start, PERMUTED, indices, count, sums, first)
    elif size <= 2 * PERMUTED:
        _add_each(table, start, 2 * PERMUTED, indices, count, sums, first)
    else:
        _add_each(table, start, size, indices, count, sums, first)
