"""Short vectors for Numba, as LLVM vector values. LLVM maps any length onto AVX-512, AVX2 or Arm registers.

A *tile* is (zero vector, offset, count): `count` numbers from `offset` in each row of a matrix, the other lanes
being zero. A *matrix* is (address, row stride in elements).
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I32, I64 = ir.IntType(32), ir.IntType(64)
CACHE_LINE = 64
PREFETCHED_BYTES = 1024  # of a longer row, the hardware fetches the rest


def _pad_lane_count(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


class Vector(types.Type):
    """The Numba type of `lanes` floats of `bits` bits."""

    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes = bits, lanes
        element = ir.FloatType() if bits == 32 else ir.DoubleType()
        # In a loop LLVM would split a vector into scalars unless its length is a power of two.
        self.llvm, self.stored = ir.VectorType(element, _pad_lane_count(lanes)), ir.VectorType(element, lanes)
        super().__init__(f"v{lanes}f{bits}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _make_constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


def _shuffle_lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the listed lanes. An index past the end gives zero."""
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, ir.Constant(vector.type, None), mask)


def _select_lanes(builder: ir.IRBuilder, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the listed lanes, padded with zeros to a power of two."""
    return _shuffle_lanes(builder, vector, [*lanes, *[vector.type.count] * (_pad_lane_count(len(lanes)) - len(lanes))])


def _splat_scalar(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return _shuffle_lanes(builder, single, [0] * lanes)


def _call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _emit_fma(builder: ir.IRBuilder, vector: Vector, *arguments: ir.Value) -> ir.Value:
    return _call_intrinsic(builder, f"llvm.fmuladd.v{vector.llvm.count}f{vector.bits}", vector.llvm, *arguments)


def _register_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    """Implement a binary operator for two vectors, and for a vector and a number."""

    @type_callable(function)
    def infer_type(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) and (a == b or isinstance(b, types.Number)) else None

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def lower_operator(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        (vector, other), (a, b) = signature.args, arguments
        if other != vector:
            element = types.float32 if vector.bits == 32 else types.float64
            b = _splat_scalar(builder, context.cast(builder, b, other, element), vector.llvm.count)
        return getattr(builder, instruction)(a, b)


for _pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    _register_arithmetic(*_pair)


def _make_intrinsic(result: types.Type, arguments: Sequence[types.Type], emit_code: Callable[..., Any]) -> Any:
    """Return the signature and the code generator of an intrinsic that `emit_code(builder, *values)` implements."""
    return result(*arguments), lambda context, builder, signature, values: emit_code(builder, *values)


@intrinsic(prefer_literal=True)
def zeros(context: Any, bits: Any, groups: Any, size: Any) -> Any:
    """Return `groups * size` zeros. All three arguments are compile-time constants."""
    vector = Vector(bits.literal_value, groups.literal_value * size.literal_value)
    return _make_intrinsic(vector, (bits, groups, size), lambda builder, *_: ir.Constant(vector.llvm, None))


@intrinsic
def make_scalar_tile(context: Any, template: Any, column: Any) -> Any:
    """Return the tile of one column, with the float type of the tile `template`."""
    tile = types.Tuple((Vector(template[0].bits, 1), types.int64, types.int64))

    def emit_code(builder: ir.IRBuilder, _: ir.Value, column: ir.Value) -> ir.Value:
        return cgutils.make_anonymous_struct(builder, (ir.Constant(tile[0].llvm, None), column, I64(1)))

    return _make_intrinsic(tile, (template, types.int64), emit_code)


@intrinsic(prefer_literal=True)
def allocate_stack(context: Any, size: Any) -> Any:
    """Return the address of `size` bytes on the stack. `size` is a compile-time constant."""

    def emit_code(builder: ir.IRBuilder, _: ir.Value) -> ir.Value:
        memory = cgutils.alloca_once(builder, ir.IntType(8), size.literal_value)
        memory.align = CACHE_LINE
        return builder.ptrtoint(memory, I64)

    return _make_intrinsic(types.int64, (size,), emit_code)


@intrinsic
def fma(context: Any, a: Vector, b: Vector, c: Vector) -> Any:
    """Return a * b + c. No other operation is contracted, so that every pass rounds a score identically."""
    return _make_intrinsic(a, (a, a, a), lambda builder, *values: _emit_fma(builder, a, *values))


@intrinsic
def if_positive(context: Any, test: Vector, if_true: Vector, otherwise: Vector) -> Any:
    """Return `if_true` in the lanes where `test` is greater than 0, and `otherwise` in the others."""

    def emit_code(builder: ir.IRBuilder, x: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", x, ir.Constant(x.type, None)), yes, no)

    return _make_intrinsic(test, (test, test, test), emit_code)


@intrinsic
def broadcast_lanes(context: Any, short: Vector, template: Vector) -> Any:
    """Repeat each lane up to the length of `template`: from a number for each head to one for each feature."""
    lanes = [lane * short.lanes // template.lanes for lane in range(template.lanes)]
    return _make_intrinsic(template, (short, template), lambda builder, x, _: _select_lanes(builder, x, lanes))


@intrinsic
def repeat_lanes(context: Any, short: Vector, template: Vector) -> Any:
    """Repeat the whole vector up to the length of `template`."""
    lanes = [lane % short.lanes for lane in range(template.lanes)]
    return _make_intrinsic(template, (short, template), lambda builder, x, _: _select_lanes(builder, x, lanes))


@intrinsic
def reduce_lanes(context: Any, long: Vector, template: Vector) -> Any:
    """Sum each run of lanes, down to the length of `template`. This is the transpose of `broadcast_lanes`."""

    def emit_code(builder: ir.IRBuilder, x: ir.Value, _: ir.Value) -> ir.Value:
        size = long.lanes // template.lanes
        while size > 1:
            half = _pad_lane_count(size) // 2
            positions = [(run * size, lane) for run in range(template.lanes) for lane in range(half)]
            low = _select_lanes(builder, x, [start + lane for start, lane in positions])
            high = [start + half + lane if half + lane < size else x.type.count for start, lane in positions]
            x, size = builder.fadd(low, _select_lanes(builder, x, high)), half
        return x

    return _make_intrinsic(template, (long, template), emit_code)


def _emit_exp(builder: ir.IRBuilder, vector: Vector, x: ir.Value, subtracts_one: bool) -> ir.Value:
    """Emit e**x, or e**x - 1, for x up to about 0: 2**n times a Taylor series in the remainder. The error is 2 ulp."""
    mantissa, offset, degree = (23, 127, 7) if vector.bits == 32 else (52, 1023, 13)
    log2_high, log2_low = 0.693145751953125, 1.42860682030941723212e-6  # the first has few bits, so n * it is exact

    def splat(value: float) -> ir.Constant:
        return _make_constant(vector.llvm, value)

    def fma(*operands: ir.Value) -> ir.Value:
        return _emit_fma(builder, vector, *operands)

    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    shifter = splat(1.5 * 2**mantissa + offset)
    shifted = fma(x, splat(1 / math.log(2)), shifter)
    n = builder.fsub(shifted, shifter)
    remainder = fma(n, splat(-log2_low), fma(n, splat(-log2_high), x))
    series = splat(1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series = fma(series, remainder, splat(0 if subtracts_one and power == 0 else 1 / math.factorial(power)))
    integers = ir.VectorType(ir.IntType(vector.bits), vector.llvm.count)
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, integers), _make_constant(integers, mantissa)), x.type)
    result = fma(series, scale, builder.fsub(scale, splat(1))) if subtracts_one else builder.fmul(series, scale)
    # The cut-off is far above the smallest float, as arithmetic on denormal products would be slow.
    return builder.select(builder.fcmp_ordered("<", x, splat(-offset / 2)), splat(-int(subtracts_one)), result)


@intrinsic
def exp(context: Any, vector: Vector) -> Any:
    """Return e**x, for x up to about 0."""
    return _make_intrinsic(vector, (vector,), lambda builder, x: _emit_exp(builder, vector, x, False))


@intrinsic
def expm1(context: Any, vector: Vector) -> Any:
    """Return e**x - 1 without cancellation, for x up to about 0."""
    return _make_intrinsic(vector, (vector,), lambda builder, x: _emit_exp(builder, vector, x, True))


def _mix_bits(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Apply MurmurHash3's finaliser to each 32-bit lane."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = builder.mul(builder.xor(x, builder.lshr(x, _make_constant(x.type, shift))), _make_constant(x.type, factor))
    return x


@intrinsic
def uniform(context: Any, template: Vector, seed: Any, key: Any, first: Any) -> Any:
    """Return random numbers in (0, 1] that depend only on the seed, the key and `first` plus the lane."""

    def emit_code(builder: ir.IRBuilder, _: ir.Value, seed: ir.Value, key: ir.Value, first: ir.Value) -> ir.Value:
        def splat(scalar: ir.Value) -> ir.Value:
            return _splat_scalar(builder, builder.trunc(scalar, I32), template.llvm.count)

        integers = ir.VectorType(I32, template.llvm.count)
        lane_ids = builder.add(splat(first), ir.Constant(integers, list(range(integers.count))))
        stream = builder.add(
            builder.mul(lane_ids, _make_constant(integers, 0x9E3779B9)), splat(builder.lshr(seed, I64(32)))
        )
        bits = _mix_bits(builder, builder.add(_mix_bits(builder, splat(builder.xor(key, seed))), stream))
        steps = builder.add(builder.lshr(bits, _make_constant(integers, 8)), _make_constant(integers, 1))
        return builder.fmul(builder.sitofp(steps, template.llvm), _make_constant(template.llvm, 2.0**-24))

    return _make_intrinsic(template, (template, types.int64, types.int64, types.int64), emit_code)


def _compute_address(builder: ir.IRBuilder, matrix: ir.Value, row: ir.Value, column: ir.Value, size: int) -> ir.Value:
    offset = builder.add(builder.mul(row, builder.extract_value(matrix, 1)), column)
    return builder.add(builder.extract_value(matrix, 0), builder.mul(offset, I64(size)))


def _make_masked_access(builder: ir.IRBuilder, vector: Vector, tile: ir.Value, matrix: ir.Value, row: ir.Value) -> Any:
    """Return the pointer, alignment and mask of an access. LLVM drops the mask if the count is constant and full."""
    size = vector.bits // 8
    address = _compute_address(builder, matrix, row, builder.extract_value(tile, 1), size)
    count = _splat_scalar(builder, builder.trunc(builder.extract_value(tile, 2), I32), vector.lanes)
    mask = builder.icmp_signed("<", ir.Constant(count.type, list(range(vector.lanes))), count)
    return builder.inttoptr(address, vector.stored.as_pointer()), I32(size), mask


@intrinsic
def read(context: Any, tile: Any, matrix: Any, row: Any) -> Any:
    """Load a tile of one row."""
    vector = tile[0]

    def emit_code(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        arguments = (*_make_masked_access(builder, vector, *values), ir.Constant(vector.stored, None))
        loaded = _call_intrinsic(builder, f"llvm.masked.load.{vector}.p0", vector.stored, *arguments)
        return _select_lanes(builder, loaded, range(vector.lanes))

    return _make_intrinsic(vector, (tile, matrix, types.int64), emit_code)


@intrinsic
def write(context: Any, tile: Any, matrix: Any, row: Any, vector: Vector) -> Any:
    """Store `vector` in a tile of one row."""

    def emit_code(builder: ir.IRBuilder, *values: ir.Value) -> None:
        arguments = (
            _shuffle_lanes(builder, values[3], range(vector.lanes)),
            *_make_masked_access(builder, vector, *values[:3]),
        )
        _call_intrinsic(builder, f"llvm.masked.store.{vector}.p0", ir.VoidType(), *arguments)

    return _make_intrinsic(types.void, (tile, matrix, types.int64, tile[0]), emit_code)


@intrinsic
def prefetch(context: Any, tile: Any, matrix: Any, row: Any) -> Any:
    """Prefetch the cache lines of a later `read`. A gather otherwise spends most of its time waiting for memory."""
    size = tile[0].bits // 8
    length = min(tile[0].lanes * size, PREFETCHED_BYTES)
    is_unaligned = CACHE_LINE % length and length % CACHE_LINE

    def emit_code(builder: ir.IRBuilder, tile: ir.Value, matrix: ir.Value, row: ir.Value) -> None:
        address = _compute_address(builder, matrix, row, builder.extract_value(tile, 1), size)
        for step in [*range(0, length, CACHE_LINE), *([length - 1] if is_unaligned else [])]:
            pointer = builder.inttoptr(builder.add(address, I64(step)), cgutils.voidptr_t)
            _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return _make_intrinsic(types.void, (tile, matrix, types.int64), emit_code)


@intrinsic
def read_index(context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return one entry of an int32 matrix."""

    def emit_code(builder: ir.IRBuilder, matrix: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
        pointer = builder.inttoptr(_compute_address(builder, matrix, row, column, 4), I32.as_pointer())
        return builder.sext(builder.load(pointer), I64)

    return _make_intrinsic(types.int64, (matrix, types.int64, types.int64), emit_code)
