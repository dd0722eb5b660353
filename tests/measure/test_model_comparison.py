"""compare_model: a user's model, its copies and their check."""

import threading
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

from gatbench import Unsupported, compare_model, import_dgl, import_pyg
from gatbench.cli import main
from gatbench.errors import InputError
from gatbench.implementations import Implementation
from gatbench.measure.correctness import CorrectnessChecker
from gatbench.measure.model_files import ModelCase, list_tensors, load_case, save_case
from gatbench.measure.model_inspection import inspect_acceleration, prepare_case
from gatbench.measure.model_steps import ModelStepFactory, ModelWorkload
from gatbench.measure.workload import StepOptions
from gatbench.report import render_rows

CPU = torch.device("cpu")
dgl, pyg = import_dgl(), import_pyg()


def make_edge_index():
    return torch.cat([torch.randint(20, (2, 60)), torch.arange(20).expand(2, 20)], 1)


def make_pyg_case():
    """Return a model with a lazy layer, a layer that cannot be accelerated, dropout, batch norm and two outputs."""

    class PygModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = pyg.nn.GATConv(-1, 4, 2, dropout=0.5), pyg.nn.GATConv(8, 3, aggr="max")
            self.norm = nn.BatchNorm1d(8)

        def forward(self, data):
            hidden = self.norm(self.first(data.x.float(), data.edge_index)).relu()
            return {"logits": self.second(hidden, data.edge_index), "hidden": hidden}

    return ModelCase(PygModel(), (pyg.data.Data(x=torch.randn(20, 5), edge_index=make_edge_index()),))


class DglModel(nn.Module):
    """Keeps its graph, which holds the features, and a sparse matrix in plain attributes."""

    def __init__(self):
        super().__init__()
        self.conv, self.graph = dgl.nn.GATConv(5, 4, 2), dgl.graph(tuple(make_edge_index()))
        self.graph.ndata["feat"], self.mixing = torch.randn(20, 5), torch.randn(20, 20).relu().to_sparse_csr()

    def forward(self, offset):
        return self.mixing @ self.conv(self.graph, self.graph.ndata["feat"] + offset).flatten(1)


@pytest.fixture
def make_workload(tmp_path):
    def make_workload(case, stage="train", dtype=None):
        save_case(case, path := tmp_path / "model.pt")
        info = prepare_case(path, "", CPU, dtype)
        return ModelWorkload(
            dataset=info.class_name,
            batches_path=path,
            stage=stage,
            options=StepOptions(dtype=info.dtype),
            device=CPU,
            threads=torch.get_num_threads(),
            metadata=info.columns,
            acceleration=inspect_acceleration(path, ""),
        )

    return make_workload


def compute_results(workload, variant):
    return ModelStepFactory(workload, Implementation(variant, variant)).make_step(deterministic=True).compute_results()


def find_mismatch(workload, results):
    torch.save(results, path := workload.batches_path.with_name("results.pt"))
    return CorrectnessChecker(workload).check_results(path)[1]


def test_compare_model_returns_rows_and_changes_nothing():
    model, inputs = make_pyg_case()
    model(*inputs)["logits"].sum().backward()
    tensors = [*list_tensors((model, inputs)), *(parameter.grad for parameter in model.parameters())]
    expected, rng_state = deepcopy(tensors), torch.get_rng_state()
    options = {"stages": "train", "processes": 1, "budget": 0.01, "threads": 1}
    frame = compare_model(model, *inputs, variants=["stock", "accelerated"], **options)
    assert frame[["dataset", "recipe", "variant", "baseline", "status", "nodes", "edges"]].values.tolist() == [
        ["PygModel", "model", "stock", "stock", "ok", 20, 80],
        ["PygModel", "model", "accelerated", "", "ok", 20, 80],
    ]
    assert frame["run"].nunique() == 1 and (frame["error"] > 0).all() and "accelerated" in render_rows(frame)
    assert ["second stayed on the stock code: aggr='max'" in note for note in frame["note"]] == [False, True]
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert torch.get_rng_state().equal(rng_state) and model.training and type(model.first) is pyg.nn.GATConv


@pytest.mark.parametrize("variant", ["stock", "accelerated"])
def test_dgl_model_with_graph_attribute_matches_float64_copy(make_workload, variant):
    workload = make_workload(ModelCase(DglModel(), (torch.randn(5, requires_grad=True),)))
    results = compute_results(workload, variant)
    assert find_mismatch(workload, results) == "" and "inputs[0]" in results
    assert (workload.metadata["nodes"], workload.metadata["edges"]) == (20, 80)


@pytest.mark.parametrize("name", ["output", "output[1]", "first.lin.weight"])
def test_checker_rejects_error_in_any_result(make_workload, name):
    workload = make_workload(make_pyg_case())
    results = compute_results(workload, "stock")
    assert find_mismatch(workload, results) == ""
    assert f"{name} is off by" in find_mismatch(workload, results | {name: results[name] * 1.01})


def test_dtype_converts_model_and_inputs(make_workload):
    workload = make_workload(ModelCase(nn.Linear(3, 2), (torch.randn(4, 3),)), dtype="bfloat16")
    assert {tensor.dtype for tensor in list_tensors(load_case(workload.batches_path))} == {torch.bfloat16}
    assert find_mismatch(workload, compute_results(workload, "stock")) == ""
    row = workload.to_row(Implementation("stock", "stock"), edges_per_second=0.0)
    assert (row.dtype, row.edges, row.edges_per_second) == ("bfloat16", None, None)


def test_model_without_attention_layers_has_no_accelerated_variant(make_workload):
    with pytest.raises(Unsupported, match="no attention layer"):
        compute_results(make_workload(ModelCase(nn.Linear(3, 2), (torch.randn(4, 3),))), "accelerated")


def test_model_that_is_random_in_evaluation_mode_is_unsupported(make_workload):
    class RandomModel(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x))

    with pytest.raises(Unsupported, match="random numbers after eval"):
        CorrectnessChecker(make_workload(ModelCase(RandomModel(3, 2), (torch.randn(4, 3),))))


def test_model_that_cannot_be_pickled_raises_with_cause():
    model = nn.Linear(3, 2)
    model.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be copied.*_thread\.lock"):
        compare_model(model, torch.ones(3), threads=1)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("raise KeyError('no data')", "raised KeyError: 'no data'"),
        ("return torch.nn.Linear(3, 2)", r"must return \(model, inputs\).* got Linear"),
        ("return torch.nn.Linear(3, 2), torch.ones(4)", r"model\(\*inputs\) raised RuntimeError"),
        ("return torch.nn.Identity(), [torch.arange(4)]", "floating-point tensor.* got torch.int64"),
    ],
)
def test_invalid_build_function_raises_with_cause(tmp_path, statement, message):
    (tmp_path / "user_model.py").write_text(f"import torch\ndef build(): {statement}")
    with pytest.raises(InputError, match=message):
        prepare_case(tmp_path / "model.pt", f"{tmp_path / 'user_model.py'}:build", CPU, None)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("cora", "DATASET cannot be combined with --model"),
        ("--heads 2", "--heads cannot be combined"),
        ("--edge-columns w", "--edge-columns cannot be combined"),
        ("--variant fused", "Unknown model variant 'fused'"),
        ("--stage attention", "Unknown model stage 'attention'"),
        ("--captured", "needs a CUDA device"),
    ],
)
def test_compare_command_rejects_options_that_do_not_apply_to_a_model(arguments, message):
    result = CliRunner().invoke(main, f"compare --model model.py:build {arguments}")
    assert result.exit_code != 0 and message in result.output
