"""Device functions for the per-edge inputs. Each compiles to nothing if its input is None.

An *edge operand* is the edge terms or the edge values. With FEATURES above 0 it is a projection of that many edge
features. A head then has one chunk, and the tiles of the features and the projection use the chunk axis for FEATURES.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

from gatbench.ops.attention.cuda.tiles import (
    CHUNK_AXIS,
    GROUP_AXIS,
    ROW_AXIS,
    THREAD_AXIS,
    VECTOR_AXIS,
    get_axis_indices,
    load_float,
)


@triton.jit
def load_edge_id(edge_ids: Tile, position: Tile, active: Tile) -> Tile:
    """Return the index in the graph's edge order of the edge at `position`, or 0 if the kernel needs none."""
    if edge_ids is None:  # noqa: SIM108
        edge = tl.full([], 0, tl.int32)
    else:
        edge = tl.load(edge_ids + position, active, 0)
    return edge


@triton.jit
def load_seed(seed: Tile) -> Tile:
    """Load the dropout seed, or return 0 without dropout."""
    if seed is None:  # noqa: SIM108
        value = tl.full([], 0, tl.int64)
    else:
        value = tl.load(seed)
    return value


@triton.jit
def apply_dropout(alpha: Tile, seed: Tile, seed_value: Tile, edge_head: Tile, p: Tile) -> Tile:
    """Drop attention weights with probability `p`, as a function of the seed and of edge × HEADS + head."""
    if seed is not None:
        alpha = tl.where(tl.rand(seed_value, edge_head, 7) >= p, alpha * (1 / tl.where(p < 1, 1 - p, 1)), 0)
    return alpha


@triton.jit
def apply_edge_mask(active: Tile, edge_mask: Tile, edge: Tile) -> Tile:
    """Return whether an edge takes part in the softmax."""
    if edge_mask is not None:
        active &= tl.load(edge_mask + edge, active, 0) != 0
    return active


@triton.jit
def apply_edge_weight(alpha: Tile, edge_weight: Tile, edge_head: Tile, mask: Tile) -> Tile:
    """Multiply attention weights by the edge weights at edge × HEADS + head."""
    if edge_weight is not None:
        alpha *= load_float(edge_weight + edge_head, mask, alpha.dtype)
    return alpha


@triton.jit
def _get_feature_indices(FEATURES: tl.constexpr) -> Tile:
    """Return 0 to FEATURES - 1 along the chunk axis, padded to a power of two."""
    tl.static_assert(FEATURES <= 16)
    return get_axis_indices(2 if FEATURES <= 2 else 4 if FEATURES <= 4 else 8 if FEATURES <= 8 else 16, CHUNK_AXIS)


@triton.jit
def _load_features(features: Tile, edge: Tile, active: Tile, FEATURES: tl.constexpr, FLOAT: tl.constexpr) -> Tile:
    feature = _get_feature_indices(FEATURES)
    return load_float(features + edge * FEATURES + feature, active & (feature < FEATURES), FLOAT)


@triton.jit
def load_projection(
    projection: Tile, column: Tile, mask: Tile, STRIDE: tl.constexpr, FEATURES: tl.constexpr, FLOAT: tl.constexpr
) -> Tile:
    """Load this program's columns of a projection [FEATURES, STRIDE], or return 0 without one."""
    if FEATURES == 0:
        tile = tl.zeros([1, 1, 1, 1, 1], FLOAT)
    else:
        feature = _get_feature_indices(FEATURES)
        tile = load_float(projection + feature * STRIDE + column, mask & (feature < FEATURES), FLOAT)
    return tile


# fmt: off
@triton.jit
def add_edge_operand(
    tile: Tile, operand: Tile, projection: Tile, edge: Tile, active: Tile, column: Tile, mask: Tile,
    STRIDE: tl.constexpr, FEATURES: tl.constexpr,
) -> Tile:
    # fmt: on
    """Return `tile` plus an edge operand [edges, STRIDE]. `projection` is the result of `load_projection`."""
    if FEATURES > 0:
        features = _load_features(operand, edge, active, FEATURES, tile.dtype)
        tile += tl.sum(features * projection, CHUNK_AXIS, keep_dims=True)
    elif operand is not None:
        tile += load_float(operand + edge * STRIDE + column, active & mask, tile.dtype)
    return tile


# fmt: off
@triton.jit
def backpropagate_edge_operand(
    grad: Tile, grad_projection: Tile, grad_operand: Tile, operand: Tile, projection: Tile, edge: Tile, active: Tile,
    column: Tile, mask: Tile, edge_count: Tile, STRIDE: tl.constexpr, FEATURES: tl.constexpr,
) -> Tile:
    # fmt: on
    """Write the operand's gradient from `grad`, that of `add_edge_operand`, and return the updated `grad_projection`.

    The gradient of projected features is [head groups, edges, FEATURES], and the caller sums over the groups.
    """
    if FEATURES > 0:
        grad_projection += _load_features(operand, edge, active, FEATURES, grad.dtype) * grad
        if grad_operand is not None:
            sums = tl.sum(tl.sum(projection * grad, VECTOR_AXIS, keep_dims=True), THREAD_AXIS, keep_dims=True)
            feature = _get_feature_indices(FEATURES)
            pointers = grad_operand + (tl.program_id(1) * edge_count + edge) * FEATURES + feature
            tl.store(pointers, tl.sum(sums, GROUP_AXIS, keep_dims=True), active & (feature < FEATURES))
    elif grad_operand is not None:
        tl.store(grad_operand + edge * STRIDE + column, grad, active & mask)
    return grad_projection


@triton.jit
def store_projection_gradient(
    partial_sums: Tile, grad_projection: Tile, column: Tile, mask: Tile, STRIDE: tl.constexpr, FEATURES: tl.constexpr
) -> None:
    """Write this program's row of `partial_sums` [programs, FEATURES, STRIDE]."""
    if FEATURES > 0:
        feature = _get_feature_indices(FEATURES)
        pointers = partial_sums + (tl.program_id(0).to(tl.int64) * FEATURES + feature) * STRIDE + column
        tl.store(pointers, tl.sum(grad_projection, ROW_AXIS, keep_dims=True), mask & (feature < FEATURES))
