"""The store of prepared graphs, and the check that one still has the caller's edges. An entry is freed with its key.

On the CPU each lookup compares the ids. On a GPU that would wait for the device, so a lookup that finds the same
memory with the same version counters only enqueues the comparison, as a device-side assertion.

A *call site* numbers an attention call in compiled code, and is 0 in eager mode. Compiled code reuses its temporary
tensors without advancing their version counters, so each call site compares a new key with its graph once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatbench.graph import Graph

if TYPE_CHECKING:
    from gatbench.interop.captured_graph import CapturedGraph

SYNCHRONOUS_DEVICE_TYPE = "cpu"
STALE_EDGES_MESSAGE = (
    "The edge ids changed without advancing their version counter (through .data, DLPack or a custom kernel). "
    "Call torch.autograd.graph.increment_version(edge_index) after such a write."
)

# The graphs copy their ids, so no value references its own key.
_GRAPHS = WeakIdKeyDictionary()
_CAPTURED_GRAPHS = WeakIdKeyDictionary()


class _Fingerprint(NamedTuple):
    """Identifies the contents of the id tensors without reading them."""

    numbers: tuple[Any, ...]  # version counters, addresses and strides
    storages: tuple[torch.UntypedStorage, ...]  # kept alive, so that no other tensor gets these addresses


class _Entry(NamedTuple):
    graph: Any  # a Graph or a CapturedGraph
    fingerprints: dict[Any, _Fingerprint | None]  # by call site: the ids that last equalled those of `graph`


def is_capturing(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` are being recorded in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def prepare_graph(
    keys: Sequence[object], src: Tensor, dst: Tensor, num_src: int, num_dst: int, call_site: int = 0
) -> Graph:
    """Return the stored `Graph` with these edges, or build and store it. See `get_cached_graph` for the arguments.

    Raises:
        InputError: If the ids are invalid.
    """
    fingerprint = (
        None if src.device.type == SYNCHRONOUS_DEVICE_TYPE else _compute_fingerprint(keys[0], src, dst, call_site)
    )
    for key in keys:
        entry = _GRAPHS.get(key)
        if entry is None or not _has_same_sizes(entry.graph, src, num_src, num_dst):
            continue
        if fingerprint is not None and _reuse_without_waiting(entry, call_site, fingerprint, src, dst):
            return entry.graph
        if _has_edges(entry.graph, src, dst):
            entry.fingerprints[call_site] = fingerprint
            return entry.graph
    entry = _Entry(Graph(src, dst, num_src, num_dst), {call_site: fingerprint})
    for key in keys:
        _GRAPHS[key] = entry
    return entry.graph


def prepare_captured_graph(
    key: Tensor, src: Tensor, dst: Tensor, num_src: int, num_dst: int, call_site: int
) -> CapturedGraph:
    """Return the graph of these edges in the current CUDA graph capture. Calls in one capture and stream share it."""
    from gatbench.interop.captured_graph import CapturedGraph, get_capture_id  # these need Triton

    scope, fingerprint = (get_capture_id(), call_site), _compute_fingerprint(key, src, dst, call_site)
    entries = _CAPTURED_GRAPHS.get(key, {})
    entry = entries.get(scope)
    is_candidate = entry is not None and fingerprint is not None and _has_same_sizes(entry.graph, src, num_src, num_dst)
    if not (is_candidate and _reuse_without_waiting(entry, scope, fingerprint, src, dst)):
        entry = _Entry(CapturedGraph(src, dst, num_src, num_dst), {scope: fingerprint})
        _CAPTURED_GRAPHS[key] = {other: value for other, value in entries.items() if other[0] == scope[0]}
        _CAPTURED_GRAPHS[key][scope] = entry
    return entry.graph


def _compute_fingerprint(key: Any, src: Tensor, dst: Tensor, call_site: int) -> _Fingerprint | None:
    """Return the fingerprint of the ids, or None for inference tensors, which have no version counter."""
    if call_site:  # the ids are the rows of `key`, which compiled code may copy
        src = dst = key
    tensors = (key, src, dst) if isinstance(key, Tensor) else (src, dst)
    if any(tensor.is_inference() for tensor in tensors):
        return None
    numbers = (*(tensor._version for tensor in tensors), src.data_ptr(), dst.data_ptr(), src.stride(), dst.stride())
    return _Fingerprint(numbers, (src.untyped_storage(), dst.untyped_storage()))


def _has_same_sizes(graph: Any, src: Tensor, num_src: int, num_dst: int) -> bool:
    return (graph.num_src, graph.num_dst, graph.src.shape, graph.src.device) == (
        num_src,
        num_dst,
        src.shape,
        src.device,
    )


def _reuse_without_waiting(entry: _Entry, call_site: Any, fingerprint: Any, src: Tensor, dst: Tensor) -> bool:
    """Return whether `call_site` last saw `fingerprint`. If so, enqueue the assertion that the ids are unchanged."""
    previous = entry.fingerprints.get(call_site)
    if previous is None or previous.numbers != fingerprint.numbers:
        return False
    torch._assert_async(_compare_edges(entry.graph, src, dst), STALE_EDGES_MESSAGE)
    return True


def _has_edges(graph: Graph, src: Tensor, dst: Tensor) -> bool:
    """Return whether the ids of `graph` equal `src` and `dst`, with at most one device synchronization."""
    if src.device.type == SYNCHRONOUS_DEVICE_TYPE:
        return torch.equal(graph.src, src.long()) and torch.equal(graph.dst, dst.long())
    return bool(_compare_edges(graph, src, dst))


def _compare_edges(graph: Any, src: Tensor, dst: Tensor) -> Tensor:
    """Return a scalar on the device that is True if the ids of `graph` equal `src` and `dst`."""
    return (graph.src == src).logical_and_(graph.dst == dst).all()
