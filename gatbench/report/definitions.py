"""One-line definitions of the implementations and workload terms that occur in a set of results."""

from collections.abc import Sequence

from gatbench.report.grouping import get_name_sort_key
from gatbench.report.ranking import ResultGroup
from gatbench.report.titles import Result, format_name, is_model

_IMPLEMENTATIONS = {
    "dense": "gatbench's variant on a masked nodes × nodes adjacency matrix",
    "udf": "gatbench's variant on DGL's user-defined message functions",
    "edge_softmax": "gatbench's variant on DGL's built-in sparse kernels",
    "fused": "gatbench's own kernels, which compute scores, softmax and aggregation together",
    "reference": "gatbench's reference implementation in plain PyTorch",
    "dgl": "baseline: the stock layer of the Deep Graph Library (DGL)",
    "pyg": "baseline: the stock layer of PyTorch Geometric (PyG)",
    "pyg_compiled": "baseline: PyG's stock layer under torch.compile",
}
_MODEL_FORMS = {
    "stock": "baseline: the user's model, unchanged",
    "compiled": "baseline: the user's model under torch.compile",
    "accelerated": "the user's model after gatbench.accelerate, which runs its attention layers on gatbench's kernels",
    "accelerated_compiled": "the accelerated model under torch.compile",
}
_ABLATIONS = {
    "no_attention": "the step without attention",
    "neighbour_sum": "the step with a sum over neighbours in place of attention",
}
_STAGES = {
    "attention_forward": "one layer's attention, forward only",
    "attention": "one layer's attention, forward and backward",
    "layer": "one layer, forward and backward",
    "inference": "the model's forward pass, without gradients",
    "train": "forward pass, loss, backward pass and optimizer step",
}
_SCORES = {
    "const": "every neighbour has the same weight",
    "gatv2": "the attention of GATv2",
    "mlp": "a small neural network scores each edge",
    "dot": "scaled dot-product attention, as in a graph transformer",
}
_DTYPES = {"bfloat16": "16-bit", "float16": "16-bit", "float64": "64-bit"}


def define_implementations(groups: Sequence[ResultGroup]) -> dict[str, str]:
    """Define each implementation in `groups`, by display name."""
    rows = {format_name(row): row for group in groups for row in group.rows}
    names = sorted(rows, key=lambda name: (rows[name].limit, get_name_sort_key(rows[name].variant)))
    return {name: _define_implementation(rows[name]) for name in names}


def define_workload_terms(groups: Sequence[ResultGroup]) -> dict[str, str]:
    """Define each stage, score and other setting that the titles of `groups` mention."""
    rows = [group.workload for group in groups]
    stages, scores, dtypes = ({getattr(row, name) for row in rows} for name in ("stage", "score", "dtype"))
    terms = {stage: text for stage, text in _STAGES.items() if stage in stages}
    terms |= {f"{score} score": text for score, text in _SCORES.items() if score in scores}
    terms |= {
        name: f"weights and inputs are {size} floats, not float32" for name, size in _DTYPES.items() if name in dtypes
    }
    if any(row.features == "sparse" for row in rows):
        terms["sparse features"] = "the node features are stored as a sparse matrix"
    if any(row.edge_features for row in rows):
        terms["edge features"] = (
            "inputs of each edge that the model reads; random ones were generated for the benchmark"
        )
    if any(row.captured for row in rows):
        terms["captured"] = "the step is replayed from a CUDA graph, without Python or separate kernel launches"
    if any(row.fanout for row in rows):
        terms["fanout, batch"] = (
            "a step on a sampled subgraph: its neighbours per node in each layer, and its seed nodes"
        )
    return terms


def _define_implementation(row: Result) -> str:
    if row.limit:
        return f"{_ABLATIONS.get(row.variant, 'a step that omits part of attention')}; a lower bound, and not ranked"
    if is_model(row) and row.variant in _MODEL_FORMS:
        return _MODEL_FORMS[row.variant]
    if row.baseline not in ("", row.variant):
        return f"{_IMPLEMENTATIONS.get(row.baseline, f'baseline: {row.baseline}')}, under the user's label"
    return _IMPLEMENTATIONS.get(row.variant, "a user's own attention kernel (a plug-in)")
