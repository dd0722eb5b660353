"""The model architecture and training hyperparameters of each data set, and the loss function."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatbench.nn.model import GAT
from gatbench.runtime.validation import check_choice
from gatbench.scores import widen
from gatbench.training.early_stopping import BestEpochRule
from gatbench.variants.registry import Attend


@dataclass(frozen=True)
class Recipe:
    """A model architecture and its training hyperparameters. Checkpoints store the field names.

    Attributes:
        name: The value of the `recipe` column in result rows.
        width: The number of output features of one hidden head.
        heads: The number of heads of each layer.
        learning_rate: Adam's learning rate.
        residual: The `residual` option of `GAT`.
        dropout: The dropout probability of layer inputs, attention weights and values.
        weight_decay: The coefficient λ of the L2 term.
        graphs_per_batch: The number of graphs in a step, or None for the whole data set.
        patience: Early stopping ends a run after this many epochs without a new best validation loss or metric.
        max_epochs: The epoch limit. A tie counts as a new best, so a metric fixed at 1.0 never triggers early stopping.
        keep: The rule that selects the best epoch; see `History`.
    """

    name: str
    width: int
    heads: tuple[int, ...]
    learning_rate: float
    residual: bool | Literal["linear"] = False
    dropout: float = 0.0
    weight_decay: float = 0.0
    graphs_per_batch: int | None = None
    patience: int = 100
    max_epochs: int = 10_000
    keep: BestEpochRule = "both"

    def resize_model(self, layers: int | None = None, heads: int | None = None, width: int | None = None) -> Recipe:
        """Override the model's size. An argument that is None keeps the recipe's value.

        Args:
            layers: The number of layers.
            heads: The number of heads of each hidden layer.
            width: The number of output features of one hidden head.
        Returns:
            A recipe named "NAME-{layers}x{heads}x{width}", or this recipe if all arguments are None.
        """
        if layers is None and heads is None and width is None:
            return self
        layers, heads, width = layers or len(self.heads), heads or self.heads[0], width or self.width
        layer_heads = (heads,) * (layers - 1) + (self.heads[-1] if layers > 1 else heads,)
        base_name = re.sub(r"-\d+x\d+x\d+$", "", self.name)
        return replace(self, name=f"{base_name}-{layers}x{heads}x{width}", heads=layer_heads, width=width)

    def make_model(
        self, in_features: int, classes: int, variant: str | Attend, score: str = "gat", **options: Any
    ) -> GAT:
        """Build the recipe's model.

        Args:
            in_features: The number of input features.
            classes: The number of output logits.
            variant: The variant or plug-in that computes attention.
            score: The name of the score function.
            options: Keywords of `GAT`, which override the recipe's.

        Returns:
            A model on the CPU, initialised from torch's generator.
        """
        dropouts = dict.fromkeys(("input_dropout", "attention_dropout", "value_dropout"), self.dropout)
        options = {"residual": self.residual, **dropouts, **options}
        return GAT(in_features, classes, self.width, self.heads, variant, score, **options)

    def make_optimizer(self, parameters: Iterable[nn.Parameter], capturable: bool = False) -> torch.optim.Optimizer:
        """Build the recipe's optimizer.

        Args:
            parameters: The parameters to update.
            capturable: Whether `step` may be captured in a CUDA graph.
        Returns:
            Fused Adam. Its weight decay is the gradient of the paper's L2 term, λ/2 · Σ w² over weights and biases.
        """
        return torch.optim.Adam(
            parameters, self.learning_rate, weight_decay=self.weight_decay, fused=True, capturable=capturable
        )


_CORA = Recipe("cora", 8, (8, 1), 0.005, dropout=0.6, weight_decay=5e-4)
_PUBMED = replace(_CORA, name="pubmed", heads=(8, 8), learning_rate=0.01, weight_decay=1e-3)
_PPI = Recipe("ppi", 256, (4, 4, 6), 0.005, residual=True, graphs_per_batch=2)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        _CORA,
        replace(_CORA, name="citeseer"),
        _PUBMED,
        replace(_PUBMED, name="pubmed-paper", keep="loss"),
        _PPI,
        replace(_PPI, name="ppi-paper", residual="linear"),
        Recipe("arxiv", 32, (4, 4, 1), 0.01),
    )
}


def find_recipe(name: str) -> Recipe:
    """Return the recipe called `name`, or raise InputError if there is none."""
    return RECIPES[check_choice("recipe", name, RECIPES)]


def find_training_recipe(name: str) -> Recipe:
    """Return the recipe "{name}-paper", which follows the paper's authors more closely, or else the recipe `name`."""
    return RECIPES.get(f"{name}-paper") or find_recipe(name)


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the mean cross-entropy, in float32 for half-precision logits.

    Args:
        logits: [nodes, classes].
        labels: Class indices [nodes] for softmax cross-entropy, or indicators [nodes, classes] for sigmoid.
    Returns:
        The scalar loss.
    """
    logits = widen(logits)
    if labels.ndim == 1:
        # On CUDA, reduction="mean" runs in a single thread block, in both the forward and the backward pass.
        return F.cross_entropy(logits, labels, reduction="none").mean()
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
