"""The `train` function: validates its options, trains each seed, and evaluates each on the test set once."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from gatbench.datasets import Dataset, load_dataset
from gatbench.errors import InputError
from gatbench.nn.model import GAT
from gatbench.rows import Run, append_run, read_runs, to_runs_frame
from gatbench.runtime.host import describe_gpu, describe_host
from gatbench.runtime.validation import check_choice, check_positive
from gatbench.scores import SCORES
from gatbench.training.batches import BatchLoader, SampledBlockLoader, WholeGraphLoader
from gatbench.training.checkpoint import Checkpoint, Settings
from gatbench.training.checkpoint_paths import CheckpointPaths, open_checkpoint_paths, read_saved_recipe
from gatbench.training.distributed import DistributedContext, join_process_group
from gatbench.training.loop import train_model
from gatbench.training.metrics import Evaluator, compute_labelled_metric, get_evaluator, get_metric_name
from gatbench.training.recipes import Recipe, find_recipe, find_training_recipe
from gatbench.training.sampling import check_fanouts
from gatbench.variants.registry import Attend, find_variant, get_display_name

DEFAULT_SAMPLED_BATCH_SIZE = 1024
MAX_SPARSE_DENSITY = 0.2  # the fraction of non-zero features: Cora has 0.01 and Pubmed 0.1


def train(
    dataset: Any,
    variant: str | Attend = "fused",
    score: str = "gat",
    *,
    recipe: str | Recipe | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    runs: int = 1,
    seed: int = 0,
    epochs: int | None = None,
    fanout: Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    features: str | None = None,
    threads: int | None = None,
    captured: bool = True,
    save: str | Path | None = None,
    resume: str | Path | None = None,
    out: str | Path | None = None,
    pictures: str | Path | None = None,
    node: int | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Train a GAT with early stopping for each seed, and evaluate its best epoch on the test nodes.

    Under torchrun, every rank calls this function and receives the rows, but only rank 0 writes files.

    Args:
        dataset: Any source that `load_dataset` accepts. It must have features and labels.
        variant: A variant's name, a plug-in's name or path, or an `attend` function.
        score: "gat", "const", "gatv2", "mlp" or "dot".
        recipe: A `Recipe` or its name. By default, that of the resumed checkpoint, or else of the data set.
        layers: Overrides the recipe's number of layers.
        heads: Overrides the number of heads of the hidden layers.
        width: Overrides the width of a hidden head.
        runs: The number of consecutive seeds to train.
        seed: The first seed.
        epochs: The epoch limit of each run, including resumed epochs. By default, the recipe's `max_epochs`.
        fanout: For each layer, the number of neighbours to sample, or -1 for all. By default, steps use whole graphs.
        batch_size: The seed nodes (with `fanout`) or graphs (without) in a step, over all ranks.
        device: "cpu", "cuda" or "cuda:N".
        features: "dense" or "sparse". By default, sparse on the CPU if less than 20 % of the values are non-zero.
        threads: The number of CPU threads of each process. By default, torch's.
        captured: Whether to replay whole-graph steps of `fused` and `dense`, with dense features on one GPU, as CUDA
            graphs. All other steps run eagerly.
        save: A new checkpoint file.
        resume: A checkpoint file to continue. Without `save`, it is also updated.
        out: A CSV, JSON or JSON Lines file, to which each run's row is appended when the run ends.
        pictures: A directory for four plots of the first seed's model.
        node: The index of the node whose neighbourhood is plotted.
        progress: Whether to show a progress bar when stderr is a terminal.
    Returns:
        One row for each seed, with the columns of `gatbench.rows.Run`.
    Raises:
        InputError: If an option, the data set or a checkpoint is invalid, or `save` would overwrite a file.
        Unsupported: If `variant` cannot run this model on `device`.
        Unavailable: If a published data set is absent and cannot be downloaded.
        GatbenchError: If a loss is not finite, or another rank exits.
    """
    counts = {"runs": runs, "epochs": epochs, "batch_size": batch_size, "threads": threads}
    for name, count in {**counts, "layers": layers, "heads": heads, "width": width}.items():
        check_positive(name, count)
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}.")
    find_variant(variant)  # raises for an unknown name
    check_choice("score", score, SCORES)
    fanouts = () if fanout is None else check_fanouts(fanout)
    dataset = load_dataset(dataset)
    _check_dataset(dataset)
    evaluator, seeds = get_evaluator(dataset), range(seed, seed + runs)

    with ExitStack() as stack:
        context = stack.enter_context(join_process_group(device))
        # Training seeds torch's generators. Restore the caller's random state afterwards.
        stack.enter_context(torch.random.fork_rng([context.device] if context.device.type == "cuda" else []))
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        saved_recipe = context.broadcast_object(
            read_saved_recipe(resume, seeds) if resume and context.is_main_rank else None
        )
        base_recipe = recipe or saved_recipe or find_training_recipe(dataset.recipe)
        recipe = _resolve_recipe(base_recipe, fanouts, layers, heads, width)
        sparse = _is_sparse_format(dataset, features, context.device)
        loader = _make_loader(dataset, recipe, fanouts, batch_size, sparse, context)
        paths, plotter = CheckpointPaths(), None
        if context.is_main_rank:
            if out and Path(out).exists():
                read_runs(out)  # reject an unrelated file before training
            if pictures:
                from gatbench.training.plots import ModelPlotter  # matplotlib is slow to import

                plotter = ModelPlotter(Path(pictures), dataset, node)
            paths = stack.enter_context(open_checkpoint_paths(save, resume, seeds, context.world_size > 1))
        first_settings = Settings(
            dataset=dataset.name,
            fingerprint=dataset.fingerprint,
            in_features=dataset.features.shape[1],
            classes=dataset.classes,
            recipe=recipe,
            score=score,
            variant=get_display_name(variant),
            seed=seed,
            fanout=",".join(map(str, fanouts)),
            batch_size=loader.batch_size,
        )
        rows = []
        for settings in (replace(first_settings, seed=run_seed) for run_seed in seeds):
            checkpoint = context.broadcast_object(paths.initialise_checkpoint(settings, dataset.sampled_fingerprint))
            settings.check_compatibility(checkpoint.settings, "Rank 0")
            save_path = paths.get_save_path(settings.seed)
            model = train_model(
                checkpoint,
                loader,
                variant,
                max_epochs=epochs,
                save_path=save_path,
                progress=progress,
                captured=captured,
            )
            rows.append(context.broadcast_object(_evaluate_run(model, checkpoint, loader, evaluator, epochs)))
            if out and context.is_main_rank:
                append_run(out, rows[-1])
            if settings.seed == seed:
                first_model, first_history = model, checkpoint.history
    if plotter:
        plotter.write_plots(first_model, first_history)
    return to_runs_frame(rows)


def _check_dataset(dataset: Dataset) -> None:
    """Raise InputError unless `dataset` has its own features and labels, and nodes in all three splits."""
    for is_random, content in ((dataset.random_features, "features"), (dataset.random_labels, "labels")):
        if is_random:
            raise InputError(
                f"{dataset.name} has no {content}, so its accuracy would be meaningless. "
                f"Pass a file of {content}, or time it with `gatbench compare`."
            )
    for split, nodes in vars(dataset.split).items():
        if not len(nodes):
            raise InputError(f"{dataset.name} has no {split} nodes. Training needs train, validation and test nodes.")


def _resolve_recipe(
    recipe: str | Recipe, fanouts: tuple[int, ...], layers: int | None, heads: int | None, width: int | None
) -> Recipe:
    """Return `recipe` with the size overrides applied, and with one layer for each of `fanouts`."""
    recipe = find_recipe(recipe) if isinstance(recipe, str) else recipe
    if fanouts and layers not in (None, len(fanouts)):
        raise InputError(f"layers={layers} needs {layers} fanouts, got fanout={list(fanouts)}.")
    if fanouts and len(fanouts) != len(recipe.heads):
        layers = len(fanouts)
    return recipe.resize_model(layers, heads, width)


def _is_sparse_format(dataset: Dataset, feature_format: str | None, device: torch.device) -> bool:
    """Return whether to use CSR features: as `feature_format` requests, or else by device and density."""
    if feature_format is not None:
        return check_choice("feature format", feature_format, ("dense", "sparse")) == "sparse"
    sampled_rows = dataset.features[:: max(1, len(dataset.features) // 256)]  # the features may be on disk
    # On a GPU, steps on small graphs are bound by kernel launches, and sparse products need more of them.
    return device.type == "cpu" and int(sampled_rows.count_nonzero()) < MAX_SPARSE_DENSITY * sampled_rows.numel()


def _make_loader(
    dataset: Dataset,
    recipe: Recipe,
    fanouts: tuple[int, ...],
    batch_size: int | None,
    sparse: bool,
    context: DistributedContext,
) -> BatchLoader:
    """Return a loader of sampled blocks if there are `fanouts`, and of whole graphs otherwise."""
    if fanouts:
        return SampledBlockLoader(dataset, fanouts, batch_size or DEFAULT_SAMPLED_BATCH_SIZE, sparse, context)
    if len(dataset.graph.sizes) > 1:
        if batch_size is None and recipe.graphs_per_batch:
            batch_size = max(recipe.graphs_per_batch, context.world_size)
    elif batch_size is not None:
        raise InputError(
            f"{dataset.name} is one graph, so --batch-size {batch_size} counts sampled seed nodes: add --fanout 10,10."
        )
    if batch_size is None and context.world_size > 1:
        raise InputError(
            f"A full-batch step cannot be split among {context.world_size} processes. "
            "Add --fanout 10,10, or --batch-size for a data set of several graphs."
        )
    return WholeGraphLoader(dataset, batch_size, sparse, context)


@torch.no_grad()
def _evaluate_run(
    model: GAT, checkpoint: Checkpoint, loader: BatchLoader, evaluator: Evaluator, max_epochs: int | None
) -> Run:
    """Evaluate `model` on the test nodes, which no other function scores, and return the run's row."""
    logits, labels = loader.predict_split(model, "test")
    settings, history, timings = checkpoint.settings, checkpoint.history, checkpoint.timings
    host, device = describe_host(), loader.context.device
    phase_columns: dict[str, Any] = {}
    if settings.fanout:
        seed_node_count = len(history.epochs) * len(loader.dataset.split.train)
        phase_columns = {
            "sampling_seconds": timings.sampling,
            "prepare_seconds": timings.prepare,
            "compute_seconds": timings.compute,
            "seeds_per_second": seed_node_count / (timings.sampling + timings.prepare + timings.compute),
        }
    return Run(
        dataset=loader.dataset.name,
        recipe=settings.recipe.name,
        score=settings.score,
        variant=settings.variant,
        device=device.type,
        features="sparse" if loader.sparse else "dense",
        fanout=settings.fanout,
        batch_size=settings.batch_size,
        processes=loader.context.world_size,
        # A resumed checkpoint may already exceed the limit. It must not be averaged with runs that stopped there.
        max_epochs=max_epochs and max(max_epochs, len(history.epochs)),
        fingerprint=settings.fingerprint,
        seed=settings.seed,
        metric=get_metric_name(labels),
        validation=history.epochs[history.best_epoch - 1].validation_metric,
        test=evaluator(logits, labels),
        test_labelled=compute_labelled_metric(logits, labels),
        epochs=len(history.epochs),
        best_epoch=history.best_epoch,
        seconds=timings.total,
        **phase_columns,
        hardware=host["hardware"],
        threads=torch.get_num_threads(),
        gpu=describe_gpu(device) if device.type == "cuda" else "",
        versions=host["versions"],
    )
