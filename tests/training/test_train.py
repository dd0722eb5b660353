"""The training loop, its recipes and metrics, and the `train` command."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from sklearn.metrics import f1_score

from gatbench import Graph, load_dataset
from gatbench.cli import main
from gatbench.datasets import Split, generate
from gatbench.datasets.readers import ogb
from gatbench.errors import GatbenchError, InputError
from gatbench.rows.training import read_runs, summarise_runs
from gatbench.training import load_model, train
from gatbench.training.checkpoint import Checkpoint
from gatbench.training.early_stopping import EpochMetrics, History
from gatbench.training.recipes import RECIPES, Recipe, compute_loss
from gatbench.variants import reference
from gatbench.variants.registry import VARIANTS
from tests.training.helpers import assert_checkpoints_close

SMALL_RECIPE = Recipe("small", 4, (2, 1), 0.03, dropout=0.2, weight_decay=1e-3, patience=5)


@pytest.fixture(scope="module")
def dataset():
    return generate(300, 8, features=12, classes=3)


@pytest.fixture(scope="module")
def multilabel_dataset():
    """A multi-graph, multi-label data set in which some nodes have no positive label."""
    dataset = generate(30, 4, graphs=9, features=12, classes=3)
    labels = torch.tensor([[1.0, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]])[dataset.labels]
    labels[::7] = 0
    return replace(dataset, labels=labels, classes=4)


def test_history_resets_counter_on_either_improvement_and_selects_best_on_both():
    history = History()
    validation_results = [(1.0, 0.5), (0.9, 0.4), (1.1, 0.6), (0.95, 0.55), (1.2, 0.3), (0.9, 0.6), (0.91, 0.59)]
    outcomes = [
        (history.record_epoch(EpochMetrics(0, *result)), history.epochs_without_improvement)
        for result in validation_results
    ]
    assert outcomes == [(True, 0), (False, 0), (False, 0), (False, 1), (False, 2), (True, 0), (False, 1)]
    assert history.best_epoch == 6


def test_history_with_loss_rule_selects_best_by_loss_only():
    history = History(keep="loss")
    validation_results = [(1.0, 0.5), (0.9, 0.4), (1.1, 0.6), (0.95, 0.55)]
    outcomes = [
        (history.record_epoch(EpochMetrics(0, *result)), history.epochs_without_improvement)
        for result in validation_results
    ]
    assert outcomes == [(True, 0), (True, 0), (False, 0), (False, 1)] and history.best_epoch == 2


@pytest.mark.parametrize(("recipe", "expected"), [(None, ("pubmed-paper", 4)), ("pubmed", ("pubmed", 1))])
def test_pubmed_paper_recipe_selects_lowest_validation_loss(dataset, recipe, expected, tmp_path, monkeypatch):
    epochs = (EpochMetrics(0, *result) for result in [(1.0, 0.5), (0.9, 0.4), (1.1, 0.6), (0.8, 0.3), (0.85, 0.7)])
    monkeypatch.setattr("gatbench.training.loop._evaluate_epoch", lambda *_: next(epochs))
    options = {"dataset": replace(dataset, recipe="pubmed"), "variant": "reference"}
    train(**options, recipe=recipe, epochs=3, save=tmp_path / "run")
    run = train(**options, epochs=5, resume=tmp_path / "run").iloc[0]
    assert (run.recipe, run.best_epoch) == expected


def test_ppi_paper_recipe_has_linear_residual(multilabel_dataset, tmp_path):
    run = train(replace(multilabel_dataset, recipe="ppi"), "reference", width=4, epochs=1, save=tmp_path / "run").iloc[
        0
    ]
    residual_shapes = {
        name: value.shape for name, value in Checkpoint.from_file(tmp_path / "run").best.items() if "residual" in name
    }
    assert (run.recipe, residual_shapes) == ("ppi-paper-3x4x4", {"layers.1.residual_map.weight": (16, 16)})


def test_compute_loss_equals_mean_cross_entropy_in_value_and_gradient():
    logits, labels = torch.randn(50, 7, dtype=torch.float64, requires_grad=True), torch.randint(7, (50,))
    actual, expected = compute_loss(logits, labels), torch.nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)), rtol=1e-12, atol=0)


def test_weight_decay_equals_l2_term_gradient():
    actual, expected = (torch.nn.Parameter(torch.tensor([3.0, -2.0], dtype=torch.float64)) for _ in range(2))
    optimizers = RECIPES["cora"].make_optimizer([actual]), torch.optim.Adam([expected], 0.005)
    for _ in range(20):
        (1e-3 * actual.sin().sum() + 1e-3 * expected.sin().sum() + 5e-4 * expected.square().sum() / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("sampling", [{}, {"fanout": [3, 3], "batch_size": 64}], ids=["full", "sampled"])
def test_train_stops_early_and_evaluates_best_weights(dataset, sampling, tmp_path):
    run = train(dataset, "reference", recipe=replace(SMALL_RECIPE, patience=2), save=tmp_path / "run", **sampling).iloc[
        0
    ]
    assert run.test > 0.7 and run.best_epoch <= run.epochs - 2 < 200
    is_correct = (
        load_model(tmp_path / "run", "reference")(dataset.graph, dataset.features).argmax(1) == dataset.labels
    ).double()
    assert run.validation == pytest.approx(is_correct[dataset.split.validation].mean())
    assert run.test == pytest.approx(is_correct[dataset.split.test].mean())
    phases = run[["sampling_seconds", "prepare_seconds", "compute_seconds"]]
    assert 0 < phases.sum() < run.seconds if sampling else phases.isna().all()


def test_test_labels_do_not_affect_training(dataset, tmp_path):
    labels = dataset.labels.clone()
    labels[dataset.split.test] = (labels[dataset.split.test] + 1) % 3
    for name, candidate in (("original", dataset), ("relabelled", replace(dataset, labels=labels))):
        train(candidate, "reference", recipe=SMALL_RECIPE, epochs=10, save=tmp_path / name)
    assert_checkpoints_close(tmp_path / "relabelled", tmp_path / "original")


def test_seeds_are_distinct_reproducible_and_preserve_global_rng_state(dataset):
    rng_state = torch.get_rng_state()
    runs = train(dataset, "reference", recipe=SMALL_RECIPE, epochs=3, runs=3)
    assert torch.get_rng_state().equal(rng_state)
    single_run = train(dataset, "reference", recipe=SMALL_RECIPE, epochs=3, seed=2)
    assert runs.seed.tolist() == [0, 1, 2] and runs.validation.nunique() > 1
    assert single_run[["validation", "test"]].values.tolist() == runs[["validation", "test"]].values[2:].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_sparse_features_give_same_losses_as_dense_features(dataset, variant, tmp_path):
    sparse_dataset = replace(dataset, features=dataset.features * (dataset.features > 1.5))
    recipe = replace(SMALL_RECIPE, dropout=0.0)
    assert train(sparse_dataset, variant, recipe=recipe, epochs=3, save=tmp_path / "sparse").features[0] == "sparse"
    train(sparse_dataset, "reference", recipe=recipe, epochs=3, features="dense", save=tmp_path / "dense")
    actual, expected = (np.array(Checkpoint.from_file(tmp_path / name).history.epochs) for name in ("sparse", "dense"))
    np.testing.assert_allclose(actual[:, :2], expected[:, :2], rtol=1e-3)


@pytest.mark.parametrize("score", ["const", "gatv2", "mlp"])
def test_every_score_reaches_minimum_accuracy(dataset, score):
    assert train(dataset, "reference", score, recipe=SMALL_RECIPE, epochs=30).test[0] > 0.7


def test_graph_batches_are_inductive_prepared_once_and_scored_by_micro_f1(multilabel_dataset, tmp_path):
    prepared = []

    def attend(graph, *operands):
        graph.cached(prepared.append)
        return reference.attend(graph, *operands)

    recipe = replace(SMALL_RECIPE, graphs_per_batch=2)
    run = train(multilabel_dataset, attend, recipe=recipe, epochs=8, runs=2, save=tmp_path / "run").iloc[0]
    assert sorted(len(graph.sizes) for graph in prepared) == [1, 2, 2, 2, 2]  # 5 train, 2 validation, 2 test

    test_nodes = multilabel_dataset.split.test
    predicted = (
        load_model(tmp_path / "run.seed0", "reference")(multilabel_dataset.graph, multilabel_dataset.features)[
            test_nodes
        ]
        > 0
    )
    labels = multilabel_dataset.labels[test_nodes]
    assert run.metric == "micro_f1" and run.test == pytest.approx(f1_score(labels, predicted, average="micro"))
    is_labelled = labels.any(1)
    assert (
        run.test
        < run.test_labelled
        == pytest.approx(f1_score(labels[is_labelled], predicted[is_labelled], average="micro"))
    )

    masked_dataset = replace(
        multilabel_dataset, features=multilabel_dataset.features.index_fill(0, test_nodes, torch.nan)
    )
    assert train(masked_dataset, attend, recipe=recipe, epochs=8).validation[0] == run.validation


def test_arxiv_test_metric_uses_ogb_evaluator(dataset, monkeypatch):
    scores, accuracy = [], ogb.compute_accuracy
    monkeypatch.setattr(ogb, "compute_accuracy", lambda *classes: scores.append(accuracy(*classes)) or scores[-1])
    run = train(replace(dataset, name="ogbn-arxiv"), "reference", epochs=2)
    assert run.test[0] == scores[-1] == pytest.approx(train(dataset, "reference", epochs=2).test[0])


def test_fanout_count_sets_layer_count(dataset):
    assert train(dataset, "reference", fanout=[2, 2], epochs=1).recipe[0] == "arxiv-2x4x32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "fast"}, "Unknown variant"),
        ({"score": "cosine"}, "Unknown score"),
        ({"recipe": "imagenet"}, "Unknown recipe"),
        ({"device": "cuda:99"}, "no device"),
        ({"epochs": 0}, "epochs must be greater than 0, got 0"),
        ({"seed": -1}, "seed must be at least 0, got -1"),
        ({"batch_size": 8}, "add --fanout"),
        ({"fanout": [2, 2], "layers": 3}, "3 fanouts"),
        ({"features": "csr"}, "Unknown feature format"),
    ],
)
def test_train_rejects_invalid_options(dataset, options, message):
    with pytest.raises(InputError, match=message):
        train(dataset, **options)


def test_train_rejects_untrainable_datasets(dataset):
    with pytest.raises(InputError, match="no features"):
        train(load_dataset(Graph([0, 1], [1, 2], 10)))
    with pytest.raises(InputError, match="no labels"):
        train(replace(dataset, random_labels=True))
    with pytest.raises(InputError, match="no validation nodes"):
        train(replace(dataset, split=Split(dataset.split.train, dataset.split.test[:0], dataset.split.test)))
    with pytest.raises(GatbenchError, match="not finite in epoch 1"):
        train(replace(dataset, features=dataset.features * torch.inf), "reference")


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl"])
def test_command_prints_and_appends_rows(suffix, tmp_path):
    output_path = tmp_path / f"runs{suffix}"
    command = ["train", "cora-like", "--variant", "reference", "--epochs", "2", "--out", str(output_path)]
    rows = json.loads(CliRunner().invoke(main, [*command, "--runs", "2", "--format", "json"]).stdout)
    assert [(row["seed"], row["epochs"], row["features"]) for row in rows] == [(0, 2, "sparse"), (1, 2, "sparse")]
    assert f"Test accuracy {rows[1]['test']:.4f}" in CliRunner().invoke(main, [*command, "--seed", "1"]).stdout
    stored = read_runs(output_path)
    assert stored.test.tolist() == [rows[0]["test"], rows[1]["test"], rows[1]["test"]]
    summary = summarise_runs(stored).iloc[0]
    assert summary.runs == 2 and summary.test_std == pytest.approx(np.std([row["test"] for row in rows], ddof=1))


def test_train_rejects_unrelated_output_file_without_modifying_it(dataset, tmp_path):
    (output_path := tmp_path / "notes.csv").write_text("name,age\nx,3\n")
    with pytest.raises(InputError):
        train(dataset, "reference", out=output_path, save=tmp_path / "run")
    assert output_path.read_text() == "name,age\nx,3\n" and not (tmp_path / "run").exists()


def test_read_runs_opens_format_1_row(tmp_path):
    (path := tmp_path / "runs.jsonl").write_text(
        '{"format_version": 1, "dataset": "cora-like", "recipe": "cora", "score": "gat", "variant": "udf", '
        '"fanout": "", "batch_size": null, "seed": 3, "metric": "accuracy", "validation": 0.5, "test": 0.25, '
        '"test_labelled": null, "epochs": 8, "best_epoch": 2, "seconds": 1.5}\n'
    )
    run = read_runs(path).iloc[0]
    assert (run.variant, run.seed, run.validation, run.test, run.epochs, run.seconds) == ("udf", 3, 0.5, 0.25, 8, 1.5)
    assert run.processes == 1 and np.isnan(run.batch_size)


def test_train_with_dot_score_learns_and_its_checkpoint_loads(dataset, tmp_path):
    rows = train(dataset, "edge_softmax", "dot", recipe=SMALL_RECIPE, epochs=15, save=tmp_path / "model")
    model = load_model(tmp_path / "model", variant="dense")
    predictions = model(dataset.graph, dataset.features).argmax(1)
    assert model.score == "dot" and rows["score"].tolist() == ["dot"]
    assert (predictions == dataset.labels).float().mean() > 0.6
