"""Attention computed with DGL's message passing and user-defined functions (UDFs) in Python."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.graph import Graph
from gatbench.runtime.imports import import_dgl
from gatbench.scores import Score, widen
from gatbench.variants import reference
from gatbench.variants.dgl_autograd import check_reverse_mode, reject_batched_gradients
from gatbench.variants.edge_projection import prepare_edge_inputs, project_feature_sums, project_queries


def attend(
    graph: Graph,
    src_terms: Tensor,
    dst_terms: Tensor,
    values: Tensor,
    score: Score,
    dropout: float,
    *,
    edge_terms: Tensor | EdgeProjection | None = None,
    edge_values: Tensor | EdgeProjection | None = None,
    edge_weight: Tensor | None = None,
    edge_mask: Tensor | None = None,
) -> Tensor:
    """Compute attention with UDFs. The arguments and the result are those of `reference.attend`.

    It stores [edges, heads, width] messages. The backward pass of a reduce UDF allocates a message-sized tensor for
    each distinct in-degree. The only reduce UDF here therefore computes each node's maximum logit, which needs no
    gradient, and the sums use DGL's built-in reducer.

    Raises:
        Unsupported: Under forward-mode AD or torch.func, or in a backward pass with batched gradients.
    """
    inputs = EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask)
    check_reverse_mode("udf", src_terms, dst_terms, values, score.weight, score.bias, *inputs)
    block, builtins = graph.as_dgl().local_var(), import_dgl().function
    if graph.num_edges == 0:  # DGL would call no UDF and create no output
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout, **inputs.to_keywords())
    edge_terms, edge_values, edge_weight, edge_mask = inputs = prepare_edge_inputs(inputs, score)

    def compute_logits(edges: Any) -> dict[str, Tensor]:
        if isinstance(edge_terms, EdgeProjection):
            products = (edges.dst["projected_query"] * edges.data["edge_terms"][:, None]).sum(-1)
            logits = score.compute_logits(edges.src["term"], edges.dst["term"])
            logits = logits + products * score.get_scale(src_terms.shape[-1])
        else:
            logits = score.compute_logits(edges.src["term"], edges.dst["term"], edges.data.get("edge_terms"))
        if edge_mask is not None:  # -inf would give NaN in a row whose edges are all masked
            logits = torch.where(edges.data["edge_mask"][:, None], logits, torch.finfo(logits.dtype).min)
        return {"logit": logits}

    def send_logits(edges: Any) -> dict[str, Tensor]:
        return {"logit": edges.data["logit"].detach()}

    def reduce_maximum(nodes: Any) -> dict[str, Tensor]:
        return {"row_max": nodes.mailbox["logit"].amax(1)}  # the mailbox is [nodes, degree, heads]

    def exponentiate_logits(edges: Any) -> dict[str, Tensor]:
        return {"exp": (edges.data["logit"] - edges.dst["row_max"]).exp()}

    def compute_weights(edges: Any) -> dict[str, Tensor]:
        weights = F.dropout(edges.data["exp"] / edges.dst["row_sum"], dropout)
        if edge_weight is not None:
            weights = weights * edges.data["edge_weight"]
        if edge_mask is not None:
            weights = torch.where(edges.data["edge_mask"][:, None], weights, 0)
        return {"weight": weights.unsqueeze(-1)}

    def send_values(edges: Any) -> dict[str, Tensor]:
        messages = edges.src["value"]
        if isinstance(edge_values, Tensor):
            messages = messages + edges.data["edge_values"]
        return {"message": edges.data["weight"] * messages}

    def send_edge_features(edges: Any) -> dict[str, Tensor]:
        return {"message": edges.data["weight"] * edges.data["edge_values"][:, None]}

    block.srcdata.update(term=widen(src_terms), value=widen(values))
    block.dstdata.update(term=widen(dst_terms))
    for name, value in inputs.to_keywords().items():
        block.edata[name] = value.features if isinstance(value, EdgeProjection) else value
    if isinstance(edge_terms, EdgeProjection):
        block.dstdata["projected_query"] = project_queries(block.dstdata["term"], edge_terms)
    block.apply_edges(compute_logits)
    block.update_all(send_logits, reduce_maximum)
    block.apply_edges(exponentiate_logits)
    block.update_all(builtins.copy_e("exp", "exp"), builtins.sum("exp", "row_sum"))
    block.apply_edges(compute_weights)
    block.update_all(send_values, builtins.sum("message", "output"))
    output = block.dstdata["output"]
    if isinstance(edge_values, EdgeProjection):
        block.update_all(send_edge_features, builtins.sum("message", "feature_sum"))
        output = output + project_feature_sums(block.dstdata["feature_sum"], edge_values)
    return reject_batched_gradients("udf", output.to(values.dtype))


attend.supports_dot = attend.supports_edge_projection = True  # type: ignore[attr-defined]
