"""The arguments of the CPU kernels: their fields, their packed form, and their Numba type."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

MAX_PHASES = 6
# The bits of `flags`. The first two describe the edge terms, and shifted left by 1 the edge values.
HAS_TENSOR, HAS_PROJECTION, HAS_WEIGHT, HAS_MASK, IS_DOT = 1, 4, 16, 32, 64
RUNTIME_FLAGS = 128  # for `load_arguments`: the flags are not known at compile time


class EdgeInputArguments(NamedTuple):
    """The edge terms or the edge values, as part of `KernelArguments`."""

    feature_count: int = 0  # 0 without a projection
    rows: Any = None  # [edges, heads * size], or with a projection the features [edges, feature_count]
    projection: Any = None  # [feature_count, heads * size]
    grad_rows: Any = None  # with a projection it is optional, and zeroed
    partial_sums: Any = None  # of the projection's gradient, zeroed: [chunks * feature_count, heads * size]


class KernelArguments(NamedTuple):
    """A kernel's arguments. In the kernel each tensor is a matrix, (address, row stride), with address 0 for None."""

    heads: int
    term_size: int
    width: int
    src_count: int
    dst_count: int
    edge_count: int = 0
    block_count: int = 0  # of the phases that divide the nodes evenly
    elu: int = 0
    seed: int = 0
    flags: int = 0
    dot_scale: float = 0.0
    inner_slope: float = 0.0
    outer_slope: float = 0.0
    dropout: float = 0.0
    dropout_scale: float = 0.0
    # The fields of the `Segments` by destination and by source.
    dst_neighbours: Any = None
    dst_edge_ids: Any = None
    dst_offsets: Any = None
    dst_table: Any = None
    dst_hubs: Any = None
    dst_chunks: Any = None
    src_neighbours: Any = None
    src_edge_ids: Any = None
    src_offsets: Any = None
    src_table: Any = None
    src_hubs: Any = None
    src_chunks: Any = None
    transposed_positions: Any = None
    # The fields of `AttentionArguments`.
    src_terms: Any = None
    dst_terms: Any = None
    values: Any = None
    weight: Any = None
    bias: Any = None
    src_attention: Any = None
    dst_attention: Any = None
    edge_weight: Any = None
    edge_mask: Any = None  # [edges] of floats, 1 or 0
    stats: Any = None  # [num_dst, 4, heads]; `tiles` names the fields
    partials: Any = None  # a row for each split
    out: Any = None
    out_bias: Any = None
    residual: Any = None
    grad_out: Any = None
    grad_sum: Any = None  # the gradient before ELU
    grad_src_terms: Any = None
    grad_dst_terms: Any = None
    grad_values: Any = None
    grad_edge_weight: Any = None
    deltas: Any = None  # [num_dst, heads]: Σ α dα
    edge_scalars: Any = None  # [edges, 2, group], which the head groups use in turn
    partial_sums: Any = None  # of parameter gradients, a row for each chunk or block
    edge_inputs: tuple[EdgeInputArguments, ...] = ()  # the terms and the values; it may be empty if `flags` is 0


def _get_numba_type(annotation: Any) -> Any:
    """Return the Numba type of a field of `KernelArguments`, or of the whole."""
    if annotation in (KernelArguments, EdgeInputArguments):
        return types.NamedTuple([*map(_get_numba_type, annotation.__annotations__.values())], annotation)
    if annotation == tuple[EdgeInputArguments, ...]:
        return types.UniTuple(_get_numba_type(EdgeInputArguments), 2)
    return {int: types.int64, float: types.float64, Any: types.UniTuple(types.int64, 2)}[annotation]


def _get_struct_format(numba_type: Any) -> str:
    if isinstance(numba_type, types.BaseTuple):
        return "".join(map(_get_struct_format, numba_type))
    return "d" if numba_type == types.float64 else "q"


_STRUCT_TYPE = _get_numba_type(KernelArguments)
_NUMBER_COUNT = sum(isinstance(field_type, types.Number) for field_type in _STRUCT_TYPE)
_LAYOUT = struct.Struct(f"{_get_struct_format(_STRUCT_TYPE)}{MAX_PHASES}q")
_NO_MATRIX = (0, 0)
_NO_EDGE_INPUTS = (0,) * len(_get_struct_format(_STRUCT_TYPE[-1]))


def pack_arguments(arguments: KernelArguments, item_counts: Sequence[int]) -> np.ndarray:
    """Return the 64-bit words of `arguments`, followed by the item counts of `MAX_PHASES` phases."""
    fields = _flatten_fields(arguments[:-1], _NUMBER_COUNT)
    for edge_input in arguments.edge_inputs:
        fields += _flatten_fields(edge_input, 1)
    if not arguments.edge_inputs:
        fields += _NO_EDGE_INPUTS
    return np.frombuffer(_LAYOUT.pack(*fields, *item_counts, *[0] * (MAX_PHASES - len(item_counts))), np.int64)


def _flatten_fields(fields: tuple[Any, ...], number_count: int) -> list[Any]:
    """Return the first `number_count` fields, then the address and row stride of each other field."""
    numbers = list(fields[:number_count])
    for tensor in fields[number_count:]:
        numbers += _NO_MATRIX if tensor is None else (tensor.data_ptr(), tensor.stride(0))
    return numbers


class ArgumentsPointer(types.Type):
    """The Numba type of a pointer to `KernelArguments`. Passing the tuple itself would double the compile time."""

    def __init__(self, has_flags: bool) -> None:
        self.has_flags = has_flags
        super().__init__(f"ArgumentsPointer({has_flags})")


@register_model(ArgumentsPointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: ArgumentsPointer) -> None:
        super().__init__(manager, pointer, manager.lookup(_STRUCT_TYPE).get_value_type().as_pointer())


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = ArgumentsPointer

    def generic_resolve(self, pointer: ArgumentsPointer, name: str) -> Any:
        return _STRUCT_TYPE[KernelArguments._fields.index(name)]


@lower_getattr_generic(ArgumentsPointer)
def _load_field(context: Any, builder: ir.IRBuilder, pointer_type: Any, pointer: ir.Value, name: str) -> ir.Value:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, KernelArguments._fields.index(name)))


@intrinsic(prefer_literal=True)
def load_arguments(context: Any, address: Any, flags: Any) -> Any:
    """Copy the packed arguments at `address` to the stack, where LLVM knows that no store changes them.

    The compile-time constant `flags` replaces that field, unless it is `RUNTIME_FLAGS`.
    """
    pointer_type = ArgumentsPointer(flags.literal_value != 0)

    def emit_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        fields = builder.load(builder.inttoptr(arguments[0], context.get_value_type(pointer_type)))
        if flags.literal_value != RUNTIME_FLAGS:
            fields = builder.insert_value(fields, arguments[1], KernelArguments._fields.index("flags"))
        return cgutils.alloca_once_value(builder, fields)

    return pointer_type(types.int64, flags), emit_code
