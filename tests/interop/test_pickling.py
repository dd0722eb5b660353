"""Pickled accelerated models load as accelerated models."""

import io
import pickle
import subprocess
import sys

import pytest
import torch

from gatbench import accelerate
from gatbench.interop.accelerated import blank_layer
from tests.support.stock_layers import (
    LAYERS,
    NO_FALLBACK,
    assert_matches_stock,
    make_features,
    make_ring_edges,
    make_runner,
    make_stock_layer,
)

pytestmark = NO_FALLBACK


def test_saved_model_loads_in_new_process_without_imports(tmp_path):
    layers = torch.nn.ModuleList([make_stock_layer("pyg-gat"), make_stock_layer("dgl-gatv2")])
    torch.save(accelerate(layers), tmp_path / "model.pt")
    code = "import sys, torch; print(*(type(c).gatbench_name for c in torch.load(sys.argv[1], weights_only=False)))"
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], capture_output=True, text=True)
    assert result.stdout.split() == ["GATConv", "GATv2Conv"], result.stderr


class PreviousFormatPickler(pickle.Pickler):
    """Writes an accelerated layer as gatbench 0.1.0 did: as a direct call of `blank_layer`, without a variant."""

    def reducer_override(self, value):
        if "gatbench_name" in vars(type(value)):
            state = {name: item for name, item in value.__getstate__().items() if name != "gatbench_variant"}
            return blank_layer, (type(value).__base__,), state
        return NotImplemented


@pytest.mark.parametrize("name", LAYERS)
def test_layer_pickled_in_previous_format_loads_accelerated(name):
    PreviousFormatPickler(file := io.BytesIO(), protocol=2).dump(accelerate(make_stock_layer(name)))
    assert b"gatbench.interop.accelerated\nblank_layer" in file.getvalue()
    loaded, stock = pickle.loads(file.getvalue()), make_stock_layer(name)
    stock.load_state_dict(loaded.state_dict())
    assert "gatbench_name" in vars(type(loaded))
    assert_matches_stock(stock, make_runner(name, make_ring_edges(), make_features(7)), accelerated=loaded)
