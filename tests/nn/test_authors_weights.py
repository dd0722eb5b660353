"""The Cora weights published by the GAT authors reproduce their accuracy. This tests the loader and the variants."""

import numpy as np
import pytest
import torch

from gatbench import GAT, load_dataset


@pytest.mark.parametrize("variant", ["dense", "udf", "edge_softmax", "fused"])
def test_gat_with_authors_weights_reproduces_logits_and_accuracy(real_data, variant):
    cora = load_dataset("cora")
    model = GAT(1433, 7, 8, (8, 1), variant).eval()
    with np.load(real_data / "oracle/cora_authors_weights.npz") as file, torch.no_grad():
        weights = {name: torch.from_numpy(array) for name, array in file.items()}
        prefixes = sorted({name.partition("_")[0] for name in weights})
        for layer, prefix in zip(model.layers, prefixes, strict=True):
            layer.project.src.weight.copy_(weights[f"{prefix}_weight"].flatten(1).T)
            layer.project.src_attention.copy_(weights[f"{prefix}_attn_src"])
            layer.project.dst_attention.copy_(weights[f"{prefix}_attn_dst"])
            layer.bias.copy_(weights[f"{prefix}_bias"].flatten())
        logits = model(cora.graph, cora.features)
    np.testing.assert_allclose(logits, np.load(real_data / "oracle/cora_authors_logits.npy"), rtol=0, atol=1e-4)
    test = cora.split.test
    assert (int((logits.argmax(1)[test] == cora.labels[test]).sum()), len(test)) == (844, 1000)
