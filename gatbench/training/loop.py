"""The training loop of one seed."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from gatbench.errors import GatbenchError
from gatbench.nn.model import GAT
from gatbench.training.batches import Batch, BatchLoader, SampledBlockLoader, WholeGraphLoader
from gatbench.training.checkpoint import Checkpoint
from gatbench.training.cuda_graphs import CAPTURABLE_VARIANTS, CudaGraphCache
from gatbench.training.early_stopping import EpochMetrics
from gatbench.training.metrics import compute_metric
from gatbench.training.phase_timer import PhaseTimer
from gatbench.training.recipes import compute_loss
from gatbench.variants.registry import Attend

SAVE_INTERVAL_SECONDS = 10.0  # the minimum time between two checkpoints before the final one


def train_model(
    checkpoint: Checkpoint,
    loader: BatchLoader,
    variant: str | Attend,
    *,
    max_epochs: int | None = None,
    save_path: Path | None = None,
    progress: bool = False,
    captured: bool = True,
) -> GAT:
    """Train from `checkpoint` until early stopping or the epoch limit.

    Args:
        checkpoint: The initial state, which is updated in place.
        loader: The source of training batches and validation predictions.
        variant: The variant or plug-in that computes attention.
        max_epochs: The epoch limit, including the epochs already in `checkpoint`. None selects the recipe's.
        save_path: The checkpoint file, or None to save nothing.
        progress: Whether rank 0 shows a progress bar when stderr is a terminal.
        captured: Whether to replay the steps as CUDA graphs where that is safe.
    Returns:
        The model with the weights of the best epoch, in evaluation mode.
    Raises:
        GatbenchError: If a loss is not finite.
    """
    settings, history, context = checkpoint.settings, checkpoint.history, loader.context
    recipe, device = settings.recipe, context.device
    _seed_torch(device, settings.seed)
    model = recipe.make_model(settings.in_features, settings.classes, variant, settings.score).to(device)
    captured = captured and _is_capturable(loader, variant)
    optimizer = recipe.make_optimizer(model.parameters(), capturable=captured)
    if history.epochs:
        _restore_checkpoint(checkpoint, model, optimizer)
    weights = model.state_dict()  # shares memory with the parameters
    run_training_step = partial(_run_training_step, context.wrap_model(model), optimizer)
    phase_timer, last_save_time = PhaseTimer(checkpoint.timings, device), -math.inf
    epoch_limit = max_epochs or recipe.max_epochs
    progress_bar = tqdm(
        desc=f"{settings.dataset}, seed {settings.seed}",
        total=max_epochs,
        initial=len(history.epochs),
        unit=" epochs",
        leave=False,
        disable=None if progress and context.is_main_rank else True,  # None: disabled unless stderr is a terminal
    )
    with progress_bar, closing(CudaGraphCache(device, captured)) as cuda_graphs:
        while len(history.epochs) < epoch_limit and history.epochs_without_improvement < recipe.patience:
            start_time, epoch_number = perf_counter(), len(history.epochs) + 1
            _seed_torch(device, settings.seed, epoch_number, context.rank)
            batches = loader.iterate_batches(np.random.default_rng([settings.seed, epoch_number]))
            if isinstance(loader, SampledBlockLoader):
                batches = phase_timer.time_batches(batches)
            step_losses = [cuda_graphs.run_step(batch, partial(run_training_step, batch)) for batch in batches]
            epoch = _evaluate_epoch(model, loader, cuda_graphs, step_losses)
            if not all(map(math.isfinite, epoch)):
                raise GatbenchError(
                    f"The loss is not finite in epoch {epoch_number}. Check the features for NaN or very large values, "
                    f"and check the kernel with: gatbench verify --variant {settings.variant}"
                )
            if history.record_epoch(epoch):
                _copy_best_weights(checkpoint, weights)
            checkpoint.timings.total += perf_counter() - start_time
            if save_path and perf_counter() - last_save_time >= SAVE_INTERVAL_SECONDS:
                _save_checkpoint(checkpoint, model, optimizer, save_path)
                last_save_time = perf_counter()
            summary = f"loss {epoch.train_loss:.3f}, validation {epoch.validation_metric:.3f}"
            progress_bar.set_postfix_str(summary, refresh=False)
            progress_bar.update()
    if save_path:
        _save_checkpoint(checkpoint, model, optimizer, save_path)
    model.load_state_dict(checkpoint.best)
    return model.eval()


def _seed_torch(device: torch.device, *entropy: int) -> None:
    """Seed the CPU generator and, if `device` is a GPU, that of the current CUDA device, from `entropy`."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _is_capturable(loader: BatchLoader, variant: str | Attend) -> bool:
    """Return whether every step has fixed input tensors and only launches kernels on the current CUDA stream."""
    is_single_gpu = loader.context.device.type == "cuda" and loader.context.world_size == 1
    has_static_inputs = isinstance(loader, WholeGraphLoader) and not loader.sparse
    return is_single_gpu and has_static_inputs and variant in CAPTURABLE_VARIANTS


def _run_training_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    """Update the weights from `batch`, and return its detached loss."""
    model.train()
    optimizer.zero_grad()  # sets the gradients to None, so that each CUDA graph writes its own instead of accumulating
    loss = batch.compute_weighted_loss(model)
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def _run_validation_step(model: GAT, loader: BatchLoader) -> Tensor:
    """Return the validation loss and metric as a float64 tensor [2] on the device."""
    logits, labels = loader.predict_split(model.eval(), "validation")
    return torch.stack([compute_loss(logits, labels).double(), compute_metric(logits, labels)])


def _evaluate_epoch(
    model: GAT, loader: BatchLoader, cuda_graphs: CudaGraphCache, step_losses: list[Tensor]
) -> EpochMetrics:
    """Validate the model, and return rank 0's metrics on every rank, so that all ranks stop in the same epoch."""
    train_loss = loader.context.compute_mean(torch.stack(step_losses).mean())
    validation_results = cuda_graphs.run_step("validation", partial(_run_validation_step, model, loader))
    # This is the only host synchronisation in an epoch of whole-graph steps.
    values = torch.cat([train_loss.double()[None], validation_results]).tolist()
    return loader.context.broadcast_object(EpochMetrics(*values))


def _copy_best_weights(checkpoint: Checkpoint, weights: dict[str, Tensor]) -> None:
    """Copy `weights` to `checkpoint.best`, with one multi-tensor operation once its tensors exist."""
    if checkpoint.best:
        torch._foreach_copy_([checkpoint.best[name] for name in weights], list(weights.values()))
    else:
        checkpoint.best = {name: tensor.clone() for name, tensor in weights.items()}


def _save_checkpoint(checkpoint: Checkpoint, model: GAT, optimizer: torch.optim.Optimizer, path: Path) -> None:
    """Put the current weights and optimizer state into `checkpoint`, and write it to `path`."""
    checkpoint.weights = model.state_dict()
    checkpoint.adam = {
        f"{parameter_name}/{state_name}": tensor
        for parameter_name, parameter in model.named_parameters()
        for state_name, tensor in optimizer.state[parameter].items()
    }
    checkpoint.write_file(path)


def _restore_checkpoint(checkpoint: Checkpoint, model: GAT, optimizer: torch.optim.Optimizer) -> None:
    """Load the latest weights and the optimizer state, and move `checkpoint.best` to the model's device."""
    model.load_state_dict(checkpoint.weights)
    device = next(model.parameters()).device
    checkpoint.best = {name: tensor.to(device) for name, tensor in checkpoint.best.items()}
    parameter_indices = {name: index for index, (name, _) in enumerate(model.named_parameters())}
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in checkpoint.adam.items():
        parameter_name, state_name = key.split("/")
        optimizer_state.setdefault(parameter_indices[parameter_name], {})[state_name] = tensor
    optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
