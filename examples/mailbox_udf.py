"""A plug-in that implements GAT as the DGL tutorials do, with user-defined message and reduce functions.

Check it with `gatbench verify --variant examples/mailbox_udf.py:attend`.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gatbench import Graph, Unsupported
from gatbench.scores import Score, widen


def attend(graph: Graph, src_terms: Tensor, dst_terms: Tensor, values: Tensor, score: Score, dropout: float) -> Tensor:
    """Compute out[v] = sum over edges (u, v) of softmax_u(score(src_terms[u] + dst_terms[v])) * values[u].

    DGL collects each node's incoming messages in its mailbox, and calls the reduce function once for each distinct
    in-degree. Nodes without incoming edges receive zeros.

    Args:
        graph: The edges.
        src_terms: [num_src, heads], or [num_src, heads, k] for the scores "gatv2" and "mlp".
        dst_terms: Like `src_terms`, with `num_dst` rows.
        values: [num_src, heads, width].
        score: Maps the sum of an edge's terms to one logit for each head.
        dropout: The dropout probability for the attention weights.

    Returns:
        [num_dst, heads, width], in the dtype of `values`.

    Raises:
        Unsupported: The graph has no edges.
    """
    if graph.num_edges == 0:
        raise Unsupported("DGL calls no reduce function on a graph without edges.")

    def compute_messages(edges: Any) -> dict[str, Tensor]:
        return {"logit": score(edges.src["term"] + edges.dst["term"]), "value": edges.src["value"]}

    def reduce_messages(nodes: Any) -> dict[str, Tensor]:
        weights = F.dropout(nodes.mailbox["logit"].softmax(1), dropout)  # [nodes, degree, heads]
        return {"out": (weights.unsqueeze(-1) * nodes.mailbox["value"]).sum(1)}

    dgl_graph = graph.as_dgl().local_var()  # a shallow copy, so that the cached graph retains no tensors
    dgl_graph.srcdata.update(term=widen(src_terms), value=widen(values))  # accumulate half precision in float32
    dgl_graph.dstdata.update(term=widen(dst_terms))
    dgl_graph.update_all(compute_messages, reduce_messages)
    return dgl_graph.dstdata["out"].to(values.dtype)
