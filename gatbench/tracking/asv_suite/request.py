"""What asv's process sends to the process that measures a commit, and the types of the response."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

PARAMETERS_VARIABLE = "GATBENCH_ASV_PARAMETERS"  # JSON: the parameter values of each benchmark class, by class name
REQUEST_FILE = "request.json"  # in the working directory of `setup_cache`

type Case = tuple[str, ...]  # (label of the data set or model, variant, stage label, device)
type Record = dict[str, Any]  # one timing row or one training run, by column name
type RowsByCase = dict[Case, Record]


@dataclass(frozen=True, kw_only=True)
class Call:
    """One call of a gatbench function.

    Attributes:
        function: "compare", "compare_model" or "train".
        label: The name of the data set or model in asv's results.
        source: The function's first argument: the source of a data set, or of a model.
        options: The function's keywords.
        stage_labels: The stage in asv's results for each value of the `stage` column.
        is_optional: Whether the measured gatbench may predate one of `options`, in which case the call is skipped.
    """

    function: str
    label: str
    source: str
    options: dict[str, Any]
    stage_labels: dict[str, str]
    is_optional: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    """The work for one commit.

    Attributes:
        repository: The root of the working tree, against which the paths of data sets are resolved.
        checkout: The root of the commit's files, which is the working directory of a model.
        journal_path: The file to which rows are appended as they finish, and from which a killed run resumes.
        calls: The calls to make, in order.
    """

    repository: str
    checkout: str
    journal_path: str
    calls: list[Call]

    def to_json(self) -> str:
        """Serialise the request."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Restore the request that `to_json` serialised as `text`."""
        values = json.loads(text)
        return cls(**values | {"calls": [Call(**call) for call in values["calls"]]})
