import pytest

from gatbench.report.ranking import group_results
from gatbench.rows import to_frame
from tests.support.row_factories import make_timed_row


def list_groups(*rows):
    """Return the environment label and the ranked names of each result group."""
    groups = group_results(to_frame(rows))
    return [(group.workload.environment, [row.variant for row in group.ranked]) for group in groups]


@pytest.mark.parametrize(
    ("difference", "expected_labels"),
    [
        ({"hardware": "Other"}, ["Other", "Test CPU"]),
        ({"threads": 1}, ["1 thread", "2 threads"]),
        ({"fingerprint": "beef"}, ["data beef", "data f00d"]),
        ({"versions": "numba 0.68, torch 2.5.0"}, ["torch 2.5.0", "torch 2.4.0"]),
        ({"versions": "torch 2.4.0, dgl 2.1.0"}, ["no dgl", "dgl 2.1.0"]),
        ({"dtype": "bfloat16"}, ["", ""]),
        ({"captured": True}, ["", ""]),
        ({"device": "cuda", "gpu": "Test GPU"}, ["", ""]),
    ],
)
def test_group_results_separates_and_labels_incomparable_rows(difference, expected_labels):
    groups = list_groups(make_timed_row("fused", 1), make_timed_row("dgl", 2, **difference))
    assert [label for label, _ in groups] == expected_labels


def test_group_results_separates_commits_that_measured_same_case():
    rows = [make_timed_row(name, 1, commit=commit * 40) for commit in "ab" for name in ("fused", "dgl")]
    assert list_groups(*rows) == [(f"commit {commit * 10}", ["fused", "dgl"]) for commit in "ab"]


def test_group_results_ranks_resumed_rows_of_two_commits_together():
    rows = [make_timed_row("dgl", 2, commit="a" * 40), make_timed_row("fused", 1, commit="b" * 40)]
    assert list_groups(*rows) == [("", ["fused", "dgl"])]


@pytest.mark.parametrize("statuses", [("ok", "wrong"), ("wrong", "ok"), ("wrong", "ok", "wrong")])
def test_group_results_uses_last_row_after_kernel_change(statuses):
    rows = [make_timed_row("kernel.py", 1, status=status, setup=f"hash of {status} code") for status in statuses]
    (group,) = group_results(to_frame(rows))
    assert [row.status for row in group.rows] == [statuses[-1]]
