"""The expansion of a configuration into asv's parameters and gatbench calls."""

import itertools

import pytest

from gatbench.errors import InputError
from gatbench.tracking import TrackingConfig, resolve_source
from gatbench.tracking.plan import CommitPlan, list_parameters


def list_calls(directory, config, **options):
    return CommitPlan(config=config, repository=directory, checkout=directory, warn=print, **options).list_calls()


def test_calls_cover_exactly_the_cases_that_asv_reads(tmp_path):
    config = TrackingConfig(
        datasets=("cora", "arxiv-like"),
        variants=("dense", "mine=library:attend"),
        models=("library:build",),
        stages=("attention", "train", "sampled"),
        scores=("gat", "dot"),
        dtypes=("float32", "bfloat16"),
        edge_features=(0, 8),
    )
    asv_cases = {case for values in list_parameters(config).values() if values for case in itertools.product(*values)}
    measured_cases = [
        (call.label, variant, call.stage_labels[stage], call.options["device"])
        for call in list_calls(tmp_path, config)
        for variant, stage in itertools.product(call.options["variants"], call.options["stages"])
    ]
    assert sorted(measured_cases) == sorted(asv_cases)
    assert ("cora", "dense", "train", "cpu") in asv_cases  # the key of earlier releases' results
    assert ("arxiv-like", "dense", "sampled", "cpu") not in asv_cases


def test_selected_case_gets_options_of_its_label(tmp_path):
    config = TrackingConfig(variants=("fused", "pyg"), scores=("gat", "dot"), dtypes=("float16",), edge_features=(0, 8))
    case = ("ppi-like", "pyg", "train, dot, float16, 8 edge features", "cpu")
    (call,) = list_calls(tmp_path, config, selected_cases=frozenset([case]))
    step_options = {"score": "dot", "dtype": "float16", "edge_features": 8, "device": "cpu", "threads": None}
    assert call.options == {"variants": {"pyg": "pyg"}, "stages": ["train"], **step_options}


def test_interpreter_path_is_relative_to_repository(tmp_path):
    (tmp_path / "old").mkdir()
    call, *_ = list_calls(tmp_path, TrackingConfig(variants=("before=pyg@old", "pyg@python3")))
    assert call.options["variants"] == {"before": f"pyg@{tmp_path}/old", "pyg@python3": "pyg@python3"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TrackingConfig(), "no case to measure"),
        (TrackingConfig(variants=("a=dgl", "a=pyg")), "variants has two entries named 'a'"),
        (TrackingConfig(datasets=("a/graph.csv", "b/graph.npz")), "datasets has two entries named 'graph'"),
    ],
)
def test_invalid_config_raises(config, message):
    with pytest.raises(InputError, match=message):
        list_parameters(config)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("kernel.py", "{root}/checkout/kernel.py"),
        ("{root}/repository/kernel.py:run@/env/python", "{root}/checkout/kernel.py:run@/env/python"),
        ("../external.py:attend", "{root}/external.py:attend"),
        ("library.python:attend", "library.python:attend"),
        ("uncommitted.py", None),
    ],
)
def test_resolve_source_never_returns_working_tree(tmp_path, source, expected):
    for name in ("repository/kernel.py", "repository/uncommitted.py", "checkout/kernel.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    resolved = resolve_source(source.format(root=tmp_path), tmp_path / "repository", tmp_path / "checkout")
    assert resolved == (expected and expected.format(root=tmp_path))
