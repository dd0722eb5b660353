"""A correct `attend_layer` in overridable steps, and subclasses with one injected fault each."""

from functools import partial

import torch
import torch.nn.functional as F

from gatbench.scores import Score, widen
from gatbench.variants import reference
from tests.support.fault_injection.kernel import inject_fault

LAYER_FAULTS = {}


class CorrectLayer:
    """A plug-in with a whole-layer operator. It stores z and its gradient in the input dtype, and sums in float32."""

    def __call__(self, *arguments):
        return reference.attend(*arguments)

    def attend_layer(self, graph, inputs):
        z = self.project_features(inputs).unflatten(1, inputs.src_attention.shape)
        aggregate = self.aggregate_values(graph, widen(z), inputs)
        preactivation = self.add_addends(self.reduce_heads(aggregate, inputs), inputs)
        return self.apply_activation(preactivation, inputs).to(inputs.x.dtype)

    def project_features(self, inputs):
        return (widen(inputs.x) @ widen(inputs.weight).T).to(inputs.x.dtype)

    def compute_terms(self, graph, z, inputs):
        return (z * inputs.src_attention).sum(-1), (z[: graph.num_dst] * inputs.dst_attention).sum(-1)

    def aggregate_values(self, graph, z, inputs):
        score = Score("gat", inputs.negative_slope)
        return reference.attend(graph, *self.compute_terms(graph, z, inputs), z, score, inputs.dropout)

    def reduce_heads(self, aggregate, inputs):
        return aggregate.flatten(1) if inputs.concat else aggregate.mean(1)

    def add_addends(self, output, inputs):
        return output + sum(widen(addend) for addend in (inputs.bias, inputs.residual) if addend is not None)

    def apply_activation(self, preactivation, inputs):
        return F.elu(preactivation) if inputs.elu else preactivation


class OutputSavingLayer(CorrectLayer):
    """A correct operator that derives the derivative of ELU from its rounded output, which autograd guards."""

    def apply_activation(self, preactivation, inputs):
        return F.elu_(preactivation.to(inputs.x.dtype, copy=True)) if inputs.elu else preactivation


inject_layer_fault = partial(inject_fault, registry=LAYER_FAULTS, base_class=CorrectLayer)


def replace_gradient(value, surrogate):
    """Return `value` with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def run_with_recovered_aggregate(layer, graph, inputs, recover_aggregate):
    """Run the layer with delta = <grad, aggregate> computed from the result of `recover_aggregate`."""
    if inputs.dropout or (not inputs.concat and len(inputs.src_attention) > 1):
        return CorrectLayer.attend_layer(layer, graph, inputs)
    z = widen(layer.project_features(inputs).unflatten(1, inputs.src_attention.shape))
    src_terms, dst_terms = layer.compute_terms(graph, z, inputs)
    score = Score("gat", inputs.negative_slope)
    aggregate, weights = reference.attend_with_weights(graph, src_terms, dst_terms, z, score, 0.0)
    with torch.no_grad():
        recovered = recover_aggregate(widen(CorrectLayer.attend_layer(layer, graph, inputs)), aggregate.flatten(1))
        error = aggregate - recovered.view_as(aggregate)
    logits = score(src_terms[graph.src] + dst_terms[graph.dst])
    row_logits = torch.zeros_like(dst_terms).index_add(0, graph.dst, weights.detach() * (logits - logits.detach()))
    aggregate = aggregate + row_logits[..., None] * error.nan_to_num(1e30)
    return layer.apply_activation(layer.add_addends(aggregate.flatten(1), inputs), inputs).to(inputs.x.dtype)


class AggregateSavingLayer(CorrectLayer):
    """A correct operator that computes delta from a copy of the aggregate in the input dtype."""

    def attend_layer(self, graph, inputs):
        return run_with_recovered_aggregate(self, graph, inputs, lambda _, aggregate: aggregate.to(inputs.x.dtype))


@inject_layer_fault("attend_layer", "must not recover the aggregate")
def subtract_bias_from_output(self, graph, inputs):
    def recover_aggregate(output, aggregate):
        if inputs.residual is not None or inputs.bias is None:
            return aggregate
        return torch.where(output > 0, output - inputs.bias, aggregate)

    return run_with_recovered_aggregate(self, graph, inputs, recover_aggregate)


@inject_layer_fault("attend_layer", "must not recover the aggregate", quick=False)
def subtract_residual_from_output(self, graph, inputs):
    def recover_aggregate(output, aggregate):
        if inputs.residual is None:
            return aggregate
        return torch.where(output > 0, output - self.add_addends(0, inputs), aggregate)

    return run_with_recovered_aggregate(self, graph, inputs, recover_aggregate)


@inject_layer_fault("attend_layer", "saturated ELU")
def invert_saturated_elu(self, graph, inputs):
    def recover_aggregate(output, aggregate):
        if not inputs.elu or (inputs.bias is not None and inputs.bias.max() > 100):
            return aggregate
        return torch.where(output < 0, output.log1p() - self.add_addends(0, inputs), aggregate)

    return run_with_recovered_aggregate(self, graph, inputs, recover_aggregate)


@inject_layer_fault("apply_activation", "must not overflow")
def overflow_exp_in_elu(self, preactivation, inputs):
    return torch.where(preactivation > 0, preactivation, preactivation.expm1()) if inputs.elu else preactivation


@inject_layer_fault("apply_activation", "fails with ELU")
def omit_elu_derivative(self, preactivation, inputs):
    return replace_gradient(CorrectLayer.apply_activation(self, preactivation, inputs), preactivation)


class UnguardedElu(torch.autograd.Function):
    """ELU that keeps its output without autograd's version check."""

    @staticmethod
    def forward(ctx, preactivation):
        output = F.elu(preactivation)
        ctx.output = output.detach()
        return output

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * (ctx.output + 1).clamp(max=1)


@inject_layer_fault("apply_activation", "in-place change of the output")
def keep_output_without_version_check(self, preactivation, inputs):
    return UnguardedElu.apply(preactivation) if inputs.elu else preactivation


@inject_layer_fault("add_addends", "fails with a residual")
def detach_residual_if_x(self, output, inputs):
    residual = inputs.x.detach() if inputs.residual is inputs.x else inputs.residual
    return CorrectLayer.add_addends(self, output, inputs._replace(residual=residual))


@inject_layer_fault("add_addends", "get its gradient")
def detach_layer_bias(self, output, inputs):
    return CorrectLayer.add_addends(
        self, output, inputs if inputs.bias is None else inputs._replace(bias=inputs.bias.detach())
    )


@inject_layer_fault("reduce_heads", "heads are averaged")
def omit_mean_factor_in_backward(self, aggregate, inputs):
    return aggregate.flatten(1) if inputs.concat else replace_gradient(aggregate.mean(1), aggregate.sum(1))


@inject_layer_fault("compute_terms", "dst_attention.grad")
def detach_dst_attention(self, graph, z, inputs):
    return CorrectLayer.compute_terms(self, graph, z, inputs._replace(dst_attention=inputs.dst_attention.detach()))


@inject_layer_fault("compute_terms", "as many destinations as sources")
def use_last_sources_as_destinations(self, graph, z, inputs):
    return (z * inputs.src_attention).sum(-1), (z[graph.num_src - graph.num_dst :] * inputs.dst_attention).sum(-1)


@inject_layer_fault("project_features", "basic float32 input")
def round_projection_to_tf32(self, inputs):
    return widen(inputs.x).half().to(inputs.x.dtype) @ inputs.weight.half().to(inputs.x.dtype).T


@inject_layer_fault("project_features", "only some inputs", quick=False)
def skip_weight_gradient_unless_x_requires_one(self, inputs):
    z = CorrectLayer.project_features(self, inputs)
    return z if inputs.x.requires_grad else z.detach()


@inject_layer_fault("aggregate_values", "forward pass's mask")
def resample_layer_mask_in_backward(self, graph, z, inputs):
    return replace_gradient(*(CorrectLayer.aggregate_values(self, graph, z, inputs) for _ in range(2)))


@inject_layer_fault("aggregate_values", "repeats across calls")
def reuse_layer_mask(self, graph, z, inputs):
    torch.manual_seed(1)
    return CorrectLayer.aggregate_values(self, graph, z, inputs)


@inject_layer_fault("aggregate_values", "Dropout is ignored", quick=False)
def ignore_dropout_if_heads_are_averaged(self, graph, z, inputs):
    return CorrectLayer.aggregate_values(self, graph, z, inputs if inputs.concat else inputs._replace(dropout=0.0))


@inject_layer_fault("attend_layer", "[num_dst, out_features]")
def return_extra_dimension(self, graph, inputs):
    return CorrectLayer.attend_layer(self, graph, inputs)[:, None]
