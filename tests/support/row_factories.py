"""Timing rows and training runs with known values, for the tests of storage, tables and reports."""

from gatbench.rows import Row, Run, estimate_interval

MIB = 2**20
ENVIRONMENT = {"hardware": "Test CPU", "threads": 2, "versions": "torch 2.4.0", "fingerprint": "f00d"}


def make_timed_row(variant, seconds, peak_mib=100, spread=1.01, **columns):
    """Make an `ok` row from three processes, whose medians are `seconds` times 1 / `spread`, 1 and `spread`."""
    medians = (seconds / spread, seconds, seconds * spread)
    samples = tuple((median * 0.99, median, median * 1.02) for median in medians)
    interval = estimate_interval(samples)
    values = {"seconds": interval.value, "seconds_low": interval.low, "seconds_high": interval.high, "samples": samples}
    values |= {"edges_per_second": 5000 / seconds, "peak_bytes": int(peak_mib * MIB), "error": 2e-7}
    values |= {"prepare_seconds": seconds / 4, "first_call_seconds": seconds * 100}
    return make_untimed_row(variant, **{"status": "ok", "reason": ""} | values | columns)


def make_untimed_row(variant, status, reason, **columns):
    """Make a row without measurements for the training step on a graph of 1,000 nodes."""
    workload = {"dataset": "toy", "stage": "train", "nodes": 1000, "edges": 5000}
    return Row(variant=variant, status=status, reason=reason, **workload | ENVIRONMENT | columns)


def make_comparison_rows():
    """Make the rows of one workload with a winner, a tie, an ablation, a wrong result and a failure."""
    return [
        make_timed_row("fused", 0.01, 60),
        make_timed_row("edge_softmax", 0.0404, 90),
        make_timed_row("dgl", 0.04, 100),
        make_timed_row("pyg", 0.08, 300, note="3 samples only"),
        make_timed_row("udf", 0.001, status="wrong", reason="the output is off by 0.3"),
        make_timed_row("no_attention", 0.005, 10, limit=True),
        make_untimed_row("dense", "out_of_memory", "needs 427 GiB"),
    ]


def make_sweep_rows():
    """Make a sweep over the node count n in which dense takes n² ns and fused n µs, so that they cross at 1,000."""
    rows = [
        make_untimed_row(
            "dense", "out_of_memory", "too large", sweep_axis="nodes", sweep_value=100_000, fingerprint="f100000"
        )
    ]
    for node_count in (10, 100, 1000, 10_000, 100_000):
        point = {"sweep_axis": "nodes", "sweep_value": node_count, "fingerprint": f"f{node_count}"}
        rows.append(make_timed_row("fused", 1e-6 * node_count, **point))
        if node_count < 100_000:
            rows.append(make_timed_row("dense", 1e-9 * node_count**2, **point))
    return rows


def make_run(dataset="cora", seed=0, test=0.8, **columns):
    """Make a training run that takes 2 + `seed` seconds."""
    values = {"recipe": dataset.split("-")[0], "variant": "fused", "validation": 0.8, "epochs": 100}
    return Run(dataset=dataset, seed=seed, test=test, seconds=2.0 + seed, **values | ENVIRONMENT | columns)
