"""Decides which rows are ranked against each other: those of one workload, on the same data, in one environment."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gatbench.report.environments import ENVIRONMENT_COLUMNS, describe_version_differences, label_environments
from gatbench.rows import BASELINE_NAMES, WORKLOAD_COLUMNS
from gatbench.variants.registry import VARIANTS

MODEL_VARIANTS = ("stock", "compiled", "accelerated", "accelerated_compiled")
DATA_COLUMNS = ("fingerprint", "random_edge_features")
CONDITION_COLUMNS = (*ENVIRONMENT_COLUMNS, *DATA_COLUMNS)
_BUILT_IN_NAMES = (*VARIANTS, *BASELINE_NAMES, *MODEL_VARIANTS)


def get_name_sort_key(name: str) -> tuple[int, str]:
    """Return the key that sorts variants first, then baselines, then each other implementation `name`."""
    return (_BUILT_IN_NAMES.index(name) if name in _BUILT_IN_NAMES else len(_BUILT_IN_NAMES), name)


def encode_columns(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Replace the values in the columns `names` by integers in the same order, with NaN last. These group faster."""
    codes = {name: pd.factorize(frame[name], sort=True, use_na_sentinel=False)[0] for name in names}
    return pd.DataFrame(codes, frame.index, copy=False)


def number_groups(codes: pd.DataFrame, *excluded_names: str) -> pd.Series:
    """Number the distinct rows of `codes`, a result of `encode_columns`, in order of appearance."""
    names = [name for name in codes if name not in excluded_names and codes[name].any()]
    return codes.groupby(names, sort=False).ngroup() if names else pd.Series(0, codes.index)


def assign_groups(frame: pd.DataFrame) -> pd.DataFrame:
    """Assign each row to the group in which it is ranked.

    Args:
        frame: Timing rows from `deduplicate_rows`.

    Returns:
        The rows, with the `versions` and `commit` of their group, and with these columns added:
        `group`, numbered in order of appearance; `setting_group`, which is equal for groups that differ only in stage;
        `environment`, a label that is empty unless `frame` holds several environments;
        and `version_differences`, from `describe_version_differences`.
    """
    codes = encode_columns(frame, [*WORKLOAD_COLUMNS, *CONDITION_COLUMNS])
    own_versions = frame["versions"]
    frame = frame.assign(versions=_merge_versions(frame, codes))
    codes["versions"] = encode_columns(frame, ["versions"])
    frame["commit"] = _merge_commits(frame, codes)
    codes["commit"] = encode_columns(frame, ["commit"])
    frame["group"], frame["setting_group"] = number_groups(codes), number_groups(codes, "stage")

    frame["environment"] = label_environments(frame)
    has_other_data = codes["fingerprint"].groupby(number_groups(codes, "fingerprint")).transform("nunique") > 1
    labels = frame.loc[has_other_data, "environment"].astype(str) + ", data " + frame["fingerprint"][has_other_data]
    frame.loc[has_other_data, "environment"] = labels.str.removeprefix(", ")

    is_mixed = frame["group"].isin(frame["group"][own_versions != frame["versions"]])
    mixed_rows = frame.loc[is_mixed, ["group", "variant"]].assign(versions=own_versions[is_mixed])
    # One label can stand for another interpreter in each of two runs.
    copy_counts = mixed_rows.groupby(["group", "variant"]).cumcount()
    mixed_rows["variant"] += ("#" + (copy_counts + 1).astype(str)).where(copy_counts > 0, "")
    frame.loc[is_mixed, "variant"] = mixed_rows["variant"]
    differences = pd.Series(_describe_mixed_groups(mixed_rows), dtype=str)
    frame["version_differences"] = differences.reindex(frame["group"], fill_value="").array
    return frame


def _describe_mixed_groups(rows: pd.DataFrame) -> dict[int, str]:
    """Return the version differences of each group in `rows`, which has the columns group, variant and versions."""
    versions_by_group: dict[int, dict[str, str]] = {}
    for group, name, versions in rows.itertuples(index=False):
        versions_by_group.setdefault(group, {})[name] = versions
    return {
        group: describe_version_differences({name: versions[name] for name in sorted(versions, key=get_name_sort_key)})
        for group, versions in versions_by_group.items()
    }


def _merge_versions(frame: pd.DataFrame, codes: pd.DataFrame) -> pd.Series:
    """Return the library versions of each row's group, which differ from its own if it ran in another interpreter.

    The rows of one interleaved run take the versions of its first built-in implementation. A failed row has no run,
    and a labelled baseline can outlive its run when the other rows are measured again. If such a row would be alone,
    it takes the only other versions with which its workload was measured.
    """
    if not codes["versions"].any():
        return frame["versions"]
    rows = frame[["variant", "versions"]].assign(scope=number_groups(codes, "versions"), run=frame["run"])
    name_order = {name: index for index, name in enumerate(sorted(rows["variant"].unique(), key=get_name_sort_key))}
    interleaved = rows[rows["run"] != ""].sort_values("variant", key=lambda names: names.map(name_order), kind="stable")
    rows.loc[interleaved.index, "versions"] = interleaved.groupby(["scope", "run"])["versions"].transform("first")

    is_labelled = (frame["baseline"] != "") & ~frame["variant"].isin(_BUILT_IN_NAMES)
    is_movable = is_labelled | (frame["status"] != "ok")
    fixed_versions = rows["versions"].mask(is_movable).groupby(rows["scope"])
    is_moved = is_movable & (fixed_versions.transform("nunique") == 1)
    is_moved &= ~rows.duplicated(["scope", "variant"], keep=False)
    return rows["versions"].mask(is_moved, fixed_versions.transform("first"))


def _merge_commits(frame: pd.DataFrame, codes: pd.DataFrame) -> pd.Series:
    """Return each row's commit, or all commits of its workload or sweep if none of its cases was measured twice.

    A resumed run keeps the rows of an earlier commit when the measured code is unchanged. They belong to one ranking.
    """
    if not codes["commit"].any():
        return frame["commit"]
    codes = pd.concat([codes, encode_columns(frame, ["variant", "sweep_base"])], axis=1)
    is_repeated = number_groups(codes, "commit", "sweep_base").duplicated()
    # The points of a sweep share one scope, so that its curves are not split.
    codes.loc[frame["sweep_axis"] != "", ["dataset", "recipe", "sweep_value", "fingerprint"]] = 0
    scopes = number_groups(codes, "commit", "variant")
    is_merged = ~scopes.isin(scopes[is_repeated]) & (codes["commit"].groupby(scopes).transform("nunique") > 1)
    commits = frame["commit"][is_merged].groupby(scopes[is_merged])
    merged_commits = commits.transform(lambda commits: " ".join(np.unique(commits)).strip())
    return frame["commit"].mask(is_merged, merged_commits)
