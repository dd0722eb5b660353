"""Captured training equals eager training. Without a GPU, a mock of the capture tests the control flow."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gatbench.datasets import generate
from gatbench.errors import Unsupported
from gatbench.training import cuda_graphs, loop, train
from gatbench.training.batches import SampledBlockLoader, WholeGraphLoader
from gatbench.training.checkpoint import Checkpoint
from gatbench.training.recipes import Recipe
from gatbench.variants import fused
from tests.training.helpers import assert_checkpoints_close

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

RECIPE = Recipe("small", 8, (2, 2, 2), 0.01, residual="linear", dropout=0.3, weight_decay=1e-3)
# Another dropout mask, or one more Adam step, changes the weights by about the learning rate.
GPU_TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(scope="module")
def dataset():
    """Nine graphs, of which five have training nodes: three steps with batch_size=2."""
    return generate(30, 4, graphs=9, features=12, classes=3)


@pytest.fixture
def mock_cuda(monkeypatch):
    """A capture that executes nothing, and replays that all write to one buffer, as graphs in one pool may."""
    mock = SimpleNamespace(capture_count=0, replay_count=0, failing_capture=None, error=None)
    pool = torch.zeros(2, dtype=torch.float64)

    def capture_mock_graph(function, stream, **options):
        mock.capture_count += 1
        if mock.capture_count == mock.failing_capture:
            raise mock.error

        def replay_graph():
            mock.replay_count += 1
            result = function()
            return pool.view(result.dtype)[: result.numel()].view_as(result).copy_(result)

        return replay_graph

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(cuda_graphs, "run_on_stream", lambda function, stream: function())
    monkeypatch.setattr(cuda_graphs, "capture_cuda_graph", capture_mock_graph)
    monkeypatch.setattr(loop, "_is_capturable", lambda feed, variant: True)
    monkeypatch.setattr(torch.optim.Adam, "_warned_capturable_if_run_uncaptured", True, raising=False)
    return mock


@pytest.fixture
def captured_functions(monkeypatch):
    """The functions that were captured on the GPU."""
    functions, capture_cuda_graph = [], cuda_graphs.capture_cuda_graph

    def record_capture(function, stream, **options):
        replay_graph = capture_cuda_graph(function, stream, **options)
        functions.append(function)
        return replay_graph

    monkeypatch.setattr(cuda_graphs, "capture_cuda_graph", record_capture)
    return functions


@pytest.mark.parametrize(("failing_capture", "expected_counts"), [(None, (4, 12)), (3, (3, 2))], ids=["fits", "oom"])
def test_mock_capture_executes_each_step_once(dataset, mock_cuda, failing_capture, expected_counts, tmp_path):
    mock_cuda.failing_capture, mock_cuda.error = failing_capture, torch.cuda.OutOfMemoryError()
    for captured in (True, False):
        train(dataset, "dense", recipe=RECIPE, batch_size=2, epochs=4, captured=captured, save=tmp_path / str(captured))
    assert (mock_cuda.capture_count, mock_cuda.replay_count) == expected_counts
    assert_checkpoints_close(tmp_path / "True", tmp_path / "False")


def test_failed_capture_raises_with_remedy(dataset, mock_cuda):
    mock_cuda.failing_capture, mock_cuda.error = 1, Unsupported("Capture failed")
    with pytest.raises(Unsupported, match=r"Capture failed.*--no-captured"):
        train(dataset, "dense", recipe=RECIPE, epochs=2)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"variant": "dense"}, True),
        *(({"variant": variant}, False) for variant in ("udf", "edge_softmax", "fused.py", fused.attend)),
        ({"device": "cpu"}, False),
        ({"process_count": 2}, False),
        ({"sparse": True}, False),
        ({"loader_type": SampledBlockLoader}, False),
    ],
)
def test_is_capturable_accepts_only_static_steps_of_safe_variants(changes, expected):
    defaults = {
        "variant": "fused",
        "device": "cuda",
        "process_count": 1,
        "sparse": False,
        "loader_type": WholeGraphLoader,
    }
    case = SimpleNamespace(**defaults | changes)
    loader = object.__new__(case.loader_type)
    loader.sparse, loader.context = (
        case.sparse,
        SimpleNamespace(device=torch.device(case.device), world_size=case.process_count),
    )
    assert loop._is_capturable(loader, case.variant) == expected


@requires_gpu
@pytest.mark.parametrize(
    ("variant", "score", "batch_size", "graph_count"),
    [
        ("fused", "gat", None, 2),
        ("fused", "gat", 2, 4),
        ("fused", "const", 2, 4),
        ("fused", "gatv2", None, 2),
        ("fused", "mlp", None, 2),
        ("dense", "gat", 2, 4),
    ],
)
def test_captured_training_equals_eager_training(
    dataset, captured_functions, variant, score, batch_size, graph_count, tmp_path
):
    options = {"recipe": RECIPE, "batch_size": batch_size, "epochs": 6, "runs": 2, "device": "cuda"}
    train(dataset, variant, score, captured=False, save=tmp_path / "eager", **options)
    assert not captured_functions
    train(dataset, variant, score, save=tmp_path / "captured", **options)
    assert len(captured_functions) == 2 * graph_count
    for seed in range(2):
        assert_checkpoints_close(tmp_path / f"captured.seed{seed}", tmp_path / f"eager.seed{seed}", **GPU_TOLERANCE)
    assert Checkpoint.from_file(tmp_path / "captured.seed1").adam["layers.0.bias/step"] == 6 * (graph_count - 1)


@requires_gpu
def test_captured_multilabel_training_without_dropout_equals_eager_training(dataset, tmp_path):
    dataset = replace(dataset, labels=torch.nn.functional.one_hot(dataset.labels, 3).float())
    options = {"recipe": replace(RECIPE, dropout=0.0), "batch_size": 2, "epochs": 6, "device": "cuda"}
    for captured in (True, False):
        train(dataset, captured=captured, save=tmp_path / str(captured), **options)
    assert_checkpoints_close(tmp_path / "True", tmp_path / "False", **GPU_TOLERANCE)


@requires_gpu
def test_captured_dense_training_on_large_graph_equals_eager_training(captured_functions, tmp_path):
    dataset = generate(2500, 4, features=12, classes=3)  # large enough that dense queries the free device memory
    for captured in (True, False):
        train(
            dataset, "dense", recipe=RECIPE, epochs=3, device="cuda", captured=captured, save=tmp_path / str(captured)
        )
    assert len(captured_functions) == 2
    assert_checkpoints_close(tmp_path / "True", tmp_path / "False", **GPU_TOLERANCE)


@requires_gpu
@pytest.mark.parametrize("starts_captured", [True, False])
def test_checkpoint_resumes_between_captured_and_eager_training(dataset, starts_captured, tmp_path):
    options = {"recipe": RECIPE, "batch_size": 2, "device": "cuda"}
    train(dataset, epochs=6, captured=False, save=tmp_path / "expected", **options)
    train(dataset, epochs=3, captured=starts_captured, save=tmp_path / "resumed", **options)
    train(dataset, epochs=6, captured=not starts_captured, resume=tmp_path / "resumed", **options)
    assert_checkpoints_close(tmp_path / "resumed", tmp_path / "expected", **GPU_TOLERANCE)


@requires_gpu
def test_replay_draws_new_dropout_masks(dataset, captured_functions, tmp_path):
    train(dataset, recipe=replace(RECIPE, learning_rate=0.0), epochs=5, device="cuda", save=tmp_path / "run")
    train_losses, validation_losses, _ = zip(*Checkpoint.from_file(tmp_path / "run").history.epochs, strict=True)
    assert len(captured_functions) == 2 and len(set(train_losses)) == 5
    assert validation_losses == pytest.approx([validation_losses[0]] * 5, rel=1e-6)


@requires_gpu
def test_capture_cuda_graph_executes_only_warmup_calls_and_replays():
    counter = torch.zeros((), device="cuda")
    replay_graph = cuda_graphs.capture_cuda_graph(lambda: counter.add_(1) * 10, torch.cuda.Stream(), warmup_calls=3)
    assert counter.item() == 3
    assert [replay_graph().item() for _ in range(2)] == [40, 50]
