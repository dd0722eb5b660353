"""`asv continuous` with the verdict of `gatbench check`.

asv's own test treats the samples of one process as independent, has no noise floor for memory, and ignores a slowdown
that the baselines share. It therefore reports regressions between identical commits.
"""

from statistics import mean
from typing import Any

from asv.commands.run import Run
from asv.console import log
from asv.repo import NoSuchNameError, get_repo
from asv.util import UserError

from gatbench.errors import InputError
from gatbench.report import check_regressions
from gatbench.rows import to_frame
from gatbench.tracking.plugin.session import Measurement, Session

REGRESSION_STATUS, ERROR_STATUS = 1, 2
TABLE_OPTIONS = ("split", "only_changed", "sort", "use_stats")  # these format asv's table, which is not printed


def compare_commits(
    session: Session, conf: Any, branch: str | None, base: str | None, factor: float, **options: Any
) -> int:
    """Measure two commits and compare them. A regression must recur when they are measured in the opposite order.

    Args:
        session: Receives the measurements.
        conf: asv's configuration.
        branch: The new revision. None means the first configured branch.
        base: The base revision. None means the parent of `branch`.
        factor: The ratio above which an increase is a regression.
        **options: The remaining options of `asv continuous`.

    Returns:
        The exit status: 0 without a regression, 1 for a regression, 2 if measuring or comparing failed.

    Raises:
        UserError: A revision does not exist.
    """
    repository = get_repo(conf)
    repository.pull()
    try:
        new_hash = repository.get_hash_from_name(branch or conf.branches[0])
        base_hash = repository.get_hash_from_name(base) if base else repository.get_hash_from_parent(new_hash)
    except NoSuchNameError as error:
        raise UserError(f"Unknown commit {error}.") from None
    run_options = {name: value for name, value in options.items() if name not in TABLE_OPTIONS}

    regression_sets: list[set[str]] = []
    for commit_hashes in ([new_hash, base_hash], [base_hash, new_hash]):
        if regression_sets:
            print("Measuring both commits again, in the opposite order, to exclude a change in load.", flush=True)
        if Run.run(conf, range_spec=commit_hashes, **run_options):
            return ERROR_STATUS
        log.flush()
        try:
            regressions = find_regressions(session.measurements[base_hash], session.measurements[new_hash], factor)
        except InputError as error:
            log.error(str(error))
            return ERROR_STATUS
        if not regressions:
            return 0
        regression_sets.append(regressions)
    confirmed_regressions = sorted(set.intersection(*regression_sets))
    print("Regressions in both comparisons:", *confirmed_regressions or ["none"], sep="\n  ")
    return REGRESSION_STATUS if confirmed_regressions else 0


def find_regressions(base: Measurement, new: Measurement, factor: float) -> set[str]:
    """Compare the rows as `gatbench check` does, and Cora's error rates by their ratio. Print all changes.

    Args:
        base: The measurement of the base commit.
        new: The measurement of the new commit.
        factor: The ratio above which an increase is a regression.

    Returns:
        The kind and the case of each regression, as "KIND: CASE".

    Raises:
        InputError: The measurements have no case in common, or differ in machine, settings or data.
    """
    regressions = set()
    if base.rows or new.rows:
        result = check_regressions(to_frame(base.rows.values()), to_frame(new.rows.values()), threshold=factor - 1)
        print(result, flush=True)
        regressions = {f"{change.kind}: {change.case}" for change in result.changes if change.is_regression}
    elif not (base.runs and new.runs):
        raise InputError("No case was measured on both commits. Check --bench and the GATBENCH_* variables.")
    if base.runs and new.runs:
        base_error, new_error = (1 - mean(run["test"] for run in measurement.runs) for measurement in (base, new))
        print(f"The test error rate on Cora was {base_error:.3f}, and is now {new_error:.3f}.", flush=True)
        if new_error > factor * base_error:
            regressions.add("less accurate: training on Cora")
    return regressions
