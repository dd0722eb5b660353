"""Benchmarks with edge features and the dot score."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner

from gatbench import Graph, Unsupported, compare
from gatbench.cli import main
from gatbench.datasets import generate
from gatbench.errors import InputError
from gatbench.implementations import Implementation
from gatbench.measure import batches
from gatbench.measure.comparison import plan_workloads
from gatbench.measure.correctness import CorrectnessChecker
from gatbench.measure.steps import make_inputs, make_step
from gatbench.measure.workload import StepOptions, Workload
from gatbench.rows import read_rows
from gatbench.training.recipes import RECIPES
from gatbench.variants import reference

CASES = [("gat", 3), ("gatv2", 3), ("dot", 3), ("dot", 0)]


def make_batch(edge_features):
    """Return a batch with duplicate edges and self-loops, in random order."""
    graph = Graph(*torch.randint(20, (2, 90)), 20)
    edge_attrs = (torch.randn(90, edge_features),) if edge_features else ()
    return batches.Batch([graph], torch.randn(20, 5), None, torch.arange(20) % 3, edge_attrs)


@pytest.fixture
def check_implementation(tmp_path):
    def check_implementation(source, score, edge_features, stage, residual=True):
        """Return the mismatch with the reference, and the names of the results."""
        path, fanouts = tmp_path / "batches.pt", (3, 3, 3) if stage == "sampled" else ()
        workload = Workload(
            dataset="",
            recipe=replace(RECIPES["arxiv"], width=4, residual=residual, learning_rate=0.0),
            classes=3,
            batches_path=path,
            stage="train" if fanouts else stage,
            options=StepOptions(score=score, edge_features=edge_features, fanouts=fanouts),
            device=torch.device("cpu"),
            threads=torch.get_num_threads(),
        )
        batches.save_batches([make_batch(edge_features)], path)
        if fanouts:
            batches.sample_batches(path, fanouts, 2)
        implementation = Implementation("", source) if isinstance(source, str) else None
        attend, baseline = (implementation.load(), implementation.baseline) if implementation else (source, None)
        step = make_step(workload, make_inputs(workload, batches.load_batches(path)), attend, baseline)
        torch.save(results := step.compute_results(), tmp_path / "results.pt")
        step.prepare_graphs()
        return CorrectnessChecker(workload).check_results(tmp_path / "results.pt")[1], set(results)

    return check_implementation


@pytest.mark.parametrize("source", ["pyg", "edge_softmax"])
@pytest.mark.parametrize("stage", ["attention", "attention_forward", "layer", "inference", "train", "sampled"])
@pytest.mark.parametrize("score, edge_features", CASES)
def test_step_matches_reference(check_implementation, source, score, edge_features, stage):
    mismatch, names = check_implementation(source, score, edge_features, stage)
    assert mismatch == ""
    has_edge_gradient = any("edge" in name for name in names)
    assert has_edge_gradient == (edge_features > 0 and stage not in ("attention_forward", "inference"))


def test_transformer_baseline_with_linear_residual_matches_reference(check_implementation):
    mismatch, names = check_implementation("pyg", "dot", 3, "train", residual="linear")
    assert mismatch == "" and "layers.1.residual_map.weight" in names


def test_dgl_runs_only_where_it_computes_the_same_function(check_implementation):
    assert check_implementation("dgl", "dot", 0, "attention")[0] == ""
    with pytest.raises(Unsupported, match="DotGatConv"):
        check_implementation("dgl", "dot", 0, "train")
    for stage in "attention", "train":
        with pytest.raises(Unsupported, match="EdgeGATConv"):
            check_implementation("dgl", "gat", 3, stage)


@pytest.mark.parametrize("stage", ["attention", "train"])
@pytest.mark.parametrize("score", ["gat", "gatv2", "dot"])
@pytest.mark.parametrize("fault, subject", [(lambda t: t.roll(1, 0), "output"), (torch.detach, "gradient")])
def test_checker_rejects_faulty_edge_terms(check_implementation, score, stage, fault, subject):
    def attend(graph, src_terms, dst_terms, values, score, dropout, edge_terms=None, edge_values=None):
        edges = {"edge_terms": fault(edge_terms), "edge_values": edge_values}
        return reference.attend(graph, src_terms, dst_terms, values, score, dropout, **edges)

    attend.supports_dot = True
    assert check_implementation(attend, score, 3, stage)[0].startswith(f"The {subject}")


def test_sampled_blocks_keep_their_edge_features(tmp_path):
    (graph,), path = make_batch(0).graphs, tmp_path / "batches.pt"
    node_ids, edge_ids = (torch.arange(count).float()[:, None] for count in (20, 90))
    batches.save_batches([batches.Batch([graph], node_ids, None, torch.zeros(20), (edge_ids,))], path)
    batches.sample_batches(path, (-1, 3), 4)
    for batch in batches.load_batches(path):
        nodes = batch.x[:, 0].long()
        for block, edge_attr in zip(batch.graphs, batch.edge_attrs, strict=True):
            edges = edge_attr[:, 0].long()
            assert graph.src[edges].equal(nodes[block.src]) and graph.dst[edges].equal(nodes[block.dst])
            assert len(edges.unique()) == block.num_edges > 0


@pytest.mark.parametrize(
    "options", [{"edge_features": -1}, {"edge_features": 1.5}, {"edge_features": 2, "score": "const"}]
)
def test_compare_with_invalid_edge_features_raises(options):
    with pytest.raises(InputError, match="edge_features"):
        compare("cora-like", **options)


def test_compare_command_marks_edge_features_and_undeclared_keywords(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = generate(30, 3).graph
    lines = (f"{u},{v},{(u - v) / 30}\n" for u, v in zip(graph.src.tolist(), graph.dst.tolist(), strict=True))
    (tmp_path / "edges.csv").write_text("source,target,cost\n" + "".join(lines))
    (tmp_path / "old.py").write_text(
        "from gatbench.variants import reference\ndef attend(*arguments): return reference.attend(*arguments)"
    )
    options = "--variant reference --variant old.py --processes 1 --budget 0.01 --threads 1 --out rows.csv"
    result = CliRunner().invoke(main, f"compare edges.csv --edge-columns cost --stage train {options}")
    assert result.exit_code == 0, result.output
    rows = read_rows("rows.csv").groupby(["score", "edge_features", "random_edge_features", "status"])
    assert rows["variant"].agg(set).to_dict() == {
        ("gat", 1, False, "ok"): {"reference"},
        ("gat", 1, False, "unsupported"): {"old.py"},
    }


@pytest.mark.parametrize("source", ["no_attention", "neighbour_sum"])
def test_ablation_accepts_dot_and_edge_features(check_implementation, source):
    assert "layers.0.project.value.weight" in check_implementation(source, "dot", 3, "train")[1]


def test_plan_workloads_marks_random_edge_features():
    runner, options = Mock(), StepOptions(edge_features=2)
    plan_workloads(runner, generate(20, 2), RECIPES["arxiv"], ["train"], options)
    (dataset, *_), metadata = runner.plan_workloads.call_args
    assert dataset.edge_features.shape == (dataset.graph.num_edges, 2) and metadata == {"random_edge_features": True}
