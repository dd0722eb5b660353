"""`accelerate`, which runs the attention layers of DGL and PyG models on a variant."""

from gatbench.interop.accelerated import StockLayerWarning, accelerate, describe_acceleration, restore_model

__all__ = ["StockLayerWarning", "accelerate", "describe_acceleration", "restore_model"]
