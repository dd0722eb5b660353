"""A correct kernel with every edge keyword and the `dot` score, and subclasses with one injected fault each."""

from dataclasses import replace
from functools import partial

import torch

from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.scores import widen
from tests.support.fault_injection.kernel import (
    CorrectKernel,
    compute_row_max,
    hook_gradient,
    inject_fault,
    read_as_contiguous,
    sum_by_node,
)

EDGE_FAULTS = {}


class CorrectEdgeKernel(CorrectKernel):
    """The steps read `self.edges`. It stores a projection in the input dtype, and sums in float32."""

    supports_dot = supports_edge_projection = True

    def __call__(self, graph, *arguments, edge_terms=None, edge_values=None, edge_weight=None, edge_mask=None):
        edges = self.project_edges(EdgeInputs(edge_terms, edge_values, edge_weight, edge_mask))
        self.edges, self.width = self.prepare_edges(graph, edges), arguments[2].shape[2]
        return super().__call__(graph, *arguments)

    def project_edges(self, edges):
        return edges.materialize_projections()

    def prepare_edges(self, graph, edges):
        return edges

    def get_edge_input(self, name, default):
        tensor = getattr(self.edges, name)
        return default if tensor is None else widen(tensor)

    def get_mask(self, graph):
        mask = self.edges.edge_mask
        return (torch.ones(graph.num_edges, dtype=torch.bool) if mask is None else mask)[:, None]

    def compute_logits(self, graph, src_terms, dst_terms, score):
        return score.compute_logits(src_terms[graph.src], dst_terms[graph.dst], self.get_edge_input("edge_terms", None))

    def mask_logits(self, graph, logits):
        return logits.where(self.get_mask(graph), -torch.inf)

    def compute_softmax(self, graph, logits):
        return super().compute_softmax(graph, self.mask_logits(graph, logits))

    def compute_shift(self, graph, logits):
        return super().compute_shift(graph, logits).nan_to_num(neginf=0)

    def compute_denominator(self, graph, exps):
        sums = super().compute_denominator(graph, exps)
        return sums.where(sums != 0, 1)

    def apply_edge_weight(self, graph, weights):
        return weights * self.get_edge_input("edge_weight", 1)

    def aggregate_values(self, graph, weights, values):
        messages = values[graph.src] + self.get_edge_input("edge_values", 0)
        return sum_by_node(graph.dst, self.apply_edge_weight(graph, weights)[..., None] * messages, graph.num_dst)


inject_edge_fault = partial(inject_fault, registry=EDGE_FAULTS, base_class=CorrectEdgeKernel)


def inject_input_fault(name, transform, cause, **options):
    """Register a fault that replaces the edge input `name` with `transform(graph, tensor)`."""

    def prepare_edges(self, graph, edges):
        tensor = getattr(edges, name)
        return edges if tensor is None else edges._replace(**{name: transform(graph, tensor)})

    prepare_edges.__name__ = f"{transform.__name__}-{name}"
    inject_edge_fault("prepare_edges", cause, **options)(prepare_edges)


# Faults that any edge input can have


def ignore_input(graph, tensor):
    return None


def read_in_sorted_order(graph, tensor):
    return tensor[graph.dst.argsort(stable=True).argsort()]


def ignore_strides(graph, tensor):
    stored = read_as_contiguous(tensor.detach())
    return stored if tensor.dtype == torch.bool else stored + (tensor - tensor.detach())


def omit_gradient(graph, tensor):
    return tensor.detach()


def write_gradient_in_sorted_order(graph, tensor):
    return hook_gradient(tensor, lambda gradient: gradient[graph.dst.argsort(stable=True)])


def scale_gradient(graph, tensor):
    return hook_gradient(tensor, lambda gradient: gradient * 1.001)


for input_name in EdgeInputs._fields:
    inject_input_fault(input_name, ignore_input, f"{input_name} is ignored")
    inject_input_fault(input_name, read_in_sorted_order, f"{input_name} is indexed as if the edges were sorted")
    inject_input_fault(input_name, ignore_strides, "alignment of its edge inputs")
for input_name in ("edge_terms", "edge_values", "edge_weight"):
    inject_input_fault(input_name, omit_gradient, f"miscomputes {input_name}.grad")
    inject_input_fault(input_name, write_gradient_in_sorted_order, "in the order of graph.src and graph.dst")
    inject_input_fault(input_name, scale_gradient, f"miscomputes {input_name}.grad", score="dot")


@inject_edge_fault("prepare_edges", "from one call to the next")
def cache_edge_weight_in_graph(self, graph, edges):
    if edges.edge_weight is None:
        return edges
    cached = graph.cached(create_cache).setdefault("edge_weight", edges.edge_weight.detach())
    return edges._replace(edge_weight=cached + (edges.edge_weight - edges.edge_weight.detach()))


def create_cache(graph):
    return {}


@inject_edge_fault("prepare_edges", "writes to its inputs")
def zero_masked_edge_weight_in_place(self, graph, edges):
    if edges.edge_weight is not None and edges.edge_mask is not None and edges.edge_weight.is_contiguous():
        edges.edge_weight.data.mul_(edges.edge_mask[:, None])
    return edges


# edge_terms and edge_values


@inject_edge_fault("compute_logits", "after LeakyReLU")
def add_edge_terms_after_activation(self, graph, src_terms, dst_terms, score):
    return score(src_terms[graph.src] + dst_terms[graph.dst]) + self.get_edge_input("edge_terms", 0)


@inject_edge_fault("compute_logits", "added to the query", score="dot")
def add_edge_terms_to_query(self, graph, src_terms, dst_terms, score):
    return score.compute_logits(src_terms[graph.src], dst_terms[graph.dst] + self.get_edge_input("edge_terms", 0))


@inject_edge_fault("compute_logits", "miscomputes dst_terms.grad", score="dot")
def omit_edge_terms_from_query_gradient(self, graph, src_terms, dst_terms, score):
    keys, queries = src_terms[graph.src], dst_terms[graph.dst]
    edge_terms = self.get_edge_input("edge_terms", torch.zeros_like(keys))
    return score.compute_logits(keys, queries) + score.compute_logits(edge_terms, queries.detach())


@inject_edge_fault("aggregate_values", "not multiplied by α")
def add_unweighted_edge_values(self, graph, weights, values):
    messages = self.apply_edge_weight(graph, weights)[..., None] * values[graph.src]
    return sum_by_node(graph.dst, messages + self.get_edge_input("edge_values", 0), graph.num_dst)


@inject_edge_fault("aggregate_values", "It fails with edge_values")
def omit_edge_values_from_softmax_gradient(self, graph, weights, values):
    weights = self.apply_edge_weight(graph, weights)[..., None]
    messages = weights * values[graph.src] + weights.detach() * self.get_edge_input("edge_values", 0)
    return sum_by_node(graph.dst, messages, graph.num_dst)


# edge_weight


@inject_edge_fault("mask_logits", "before the softmax")
def multiply_logits_by_edge_weight(self, graph, logits):
    logits, self.edges = self.apply_edge_weight(graph, logits), self.edges._replace(edge_weight=None)
    return CorrectEdgeKernel.mask_logits(self, graph, logits)


@inject_edge_fault("apply_edge_weight", "before the softmax")
def normalise_after_edge_weight(self, graph, weights):
    if self.edges.edge_weight is None:
        return weights
    weights = weights * self.edges.edge_weight
    return weights / self.compute_denominator(graph, weights)[graph.dst]


def divide_by_weight_in_backward(graph, tensor):
    return hook_gradient(tensor, lambda gradient: gradient * tensor.detach() / tensor.detach())


inject_input_fault("edge_weight", divide_by_weight_in_backward, "may be 0")


@inject_edge_fault("apply_dropout", "only with dropout")
def omit_dropout_from_edge_weight_gradient(self, graph, weights):
    dropped = CorrectKernel.apply_dropout(self, graph, weights)
    edge_weight, self.edges = self.get_edge_input("edge_weight", torch.ones(())), self.edges._replace(edge_weight=None)
    return dropped * edge_weight.detach() + weights.detach() * (edge_weight - edge_weight.detach())


# edge_mask


def invert_mask(graph, tensor):
    return ~tensor


def mask_only_short_rows(graph, tensor):
    return tensor | (graph.dst.bincount(minlength=graph.num_dst) > 256)[graph.dst]


inject_input_fault("edge_mask", invert_mask, "inverted")
inject_input_fault("edge_mask", mask_only_short_rows, "high in-degree")


@inject_edge_fault("compute_softmax", "after the softmax")
def apply_mask_after_softmax(self, graph, logits):
    return CorrectKernel.compute_softmax(self, graph, logits) * self.get_mask(graph)


@inject_edge_fault("mask_logits", "gets the logit 0")
def multiply_logits_by_mask(self, graph, logits):
    return logits * self.get_mask(graph)


@inject_edge_fault("mask_logits", "all masked attends to them")
def mask_with_finite_logit(self, graph, logits):
    return logits.where(self.get_mask(graph), -9e15)


@inject_edge_fault("compute_denominator", "all masked must aggregate zeros")
def divide_by_zero_in_masked_rows(self, graph, exps):
    return CorrectKernel.compute_denominator(self, graph, exps)


@inject_edge_fault("mask_logits", "finite gradients")
def return_nan_gradient_in_masked_rows(self, graph, logits):
    has_edge = sum_by_node(graph.dst, self.get_mask(graph).float(), graph.num_dst)[graph.dst] > 0
    return CorrectEdgeKernel.mask_logits(self, graph, hook_gradient(logits, lambda gradient: gradient / has_edge))


@inject_edge_fault("compute_softmax", "softmax and its maximum")
def include_masked_edges_in_max(self, graph, logits):
    exps = (self.mask_logits(graph, logits) - compute_row_max(graph.dst, logits, graph.num_dst)[graph.dst]).exp()
    return exps / self.compute_denominator(graph, exps)[graph.dst]


# EdgeProjection


def transform_projection(edges, name, **transforms):
    """Return the tensors of `edges`, after applying `transforms` to the fields of the projection `name`."""
    value = getattr(edges, name)
    if isinstance(value, EdgeProjection):
        fields = {field: transform(getattr(value, field)) for field, transform in transforms.items()}
        edges = edges._replace(**{name: value._replace(**fields)})
    return edges.materialize_projections()


@inject_edge_fault("project_edges", "miscomputes edge_values.features.grad")
def omit_feature_gradient(self, edges):
    return transform_projection(edges, "edge_values", features=torch.detach)


@inject_edge_fault("project_edges", "miscomputes edge_terms.weight.grad", score="gatv2")
def omit_projection_gradient(self, edges):
    return transform_projection(edges, "edge_terms", weight=torch.detach)


@inject_edge_fault("project_edges", "edge_terms is an EdgeProjection", score="dot")
def use_projection_of_first_head(self, edges):
    return transform_projection(edges, "edge_terms", weight=lambda weight: weight[:1].expand_as(weight))


@inject_edge_fault("project_edges", "number of edge features")
def read_four_edge_features(self, edges):
    return transform_projection(
        edges, "edge_values", features=lambda tensor: tensor * (torch.arange(tensor.shape[1]) < 4)
    )


@inject_edge_fault("project_edges", "require no gradient")
def skip_backward_unless_features_require_grad(self, edges):
    is_skipped = isinstance(edges.edge_values, EdgeProjection) and not edges.edge_values.features.requires_grad
    return transform_projection(edges, "edge_values", weight=torch.detach if is_skipped else torch.clone)


@inject_edge_fault("project_edges", "are one object", score="dot")
def omit_gradient_of_shared_edge_values(self, edges):
    tensors = edges.materialize_projections()
    is_shared = edges.edge_terms is not None and edges.edge_values is edges.edge_terms
    return tensors._replace(edge_values=tensors.edge_values.detach()) if is_shared else tensors


# The dot score


def inject_scale_fault(cause):
    """Return a decorator that registers a fault whose scale is `get_scale(kernel, score, term_size)`."""

    def register_fault(get_scale):
        def compute_logits(self, graph, src_terms, dst_terms, score):
            score = replace(score, scale=get_scale(self, score, src_terms.shape[2]))
            return CorrectEdgeKernel.compute_logits(self, graph, src_terms, dst_terms, score)

        compute_logits.__name__ = get_scale.__name__
        return inject_edge_fault("compute_logits", cause, score="dot")(compute_logits)

    return register_fault


@inject_scale_fault("not scaled")
def omit_dot_scale(self, score, term_size):
    return 1.0


@inject_scale_fault("always divided by √term_size")
def ignore_explicit_scale(self, score, term_size):
    return None


@inject_scale_fault("divided by √width")
def scale_by_value_width(self, score, term_size):
    return score.get_scale(self.width)


@inject_edge_fault("compute_logits", "swapped", score="dot")
def swap_query_and_key(self, graph, src_terms, dst_terms, score):
    return CorrectEdgeKernel.compute_logits(self, graph, dst_terms, src_terms, score)


@inject_edge_fault("compute_logits", "miscomputes src_terms.grad", score="dot")
def omit_scale_from_key_gradient(self, graph, src_terms, dst_terms, score):
    src_terms = hook_gradient(src_terms, lambda gradient: gradient / score.get_scale(gradient.shape[2]))
    return CorrectEdgeKernel.compute_logits(self, graph, src_terms, dst_terms, score)


@inject_edge_fault("compute_shift", "own maximum", score="dot")
def omit_max_subtraction_for_dot(self, graph, logits):
    return 0
