"""The table of score properties agrees with the score functions and with `GATLayer`."""

import pytest
import torch
import torch.nn.functional as F

from gatbench import GATLayer, Unsupported
from gatbench.nn.projections import Features
from gatbench.scores import SCORES, Score


@pytest.mark.parametrize("kind", SCORES)
def test_score_properties_describe_layer_operands_and_logits(kind):
    properties, x = SCORES[kind], torch.randn(5, 4)
    heads = 3 if properties.projects_values else 1
    src_terms, dst_terms, _, score = GATLayer(4, 4, heads, score=kind).project(Features(x, None, 5))
    assert src_terms.shape[1:] == dst_terms.shape[1:] == properties.get_term_shape(heads, 4)
    assert (score.weight is not None, score.bias is not None) == (properties.has_weight, properties.has_bias)

    src, dst, edge = torch.randn(3, *src_terms.shape)
    if properties.is_dot_product:
        expected = torch.einsum("nhk,nhk->nh", src + edge, dst) / 2
    else:
        inner_slope, outer_slope = score.slopes
        logits = F.leaky_relu(src + dst + edge, inner_slope) * properties.depends_on_terms
        if properties.has_weight:
            logits = torch.einsum("nhk,hk->nh", logits, score.weight)
        expected = F.leaky_relu(logits + (score.bias if properties.has_bias else 0), outer_slope)
    torch.testing.assert_close(score.compute_logits(src, dst, edge), expected)


def test_dot_score_uses_explicit_scale():
    assert Score("dot", scale=0.5).compute_logits(torch.ones(1, 1, 9), torch.ones(1, 1, 9)).item() == 4.5


def test_dot_score_called_on_summed_terms_raises_unsupported():
    with pytest.raises(Unsupported, match="compute_logits"):
        Score("dot")(torch.ones(1, 1, 9))
