"""The outcome of one case, and the verdict of a whole run."""

from collections import Counter
from dataclasses import dataclass, field

from gatbench.verify.cases import MAX_PRINTED_EDGES, Case

DEVICE_LOST = "device lost"
COUNTS_ASSUMED_EQUAL = "The kernel assumes as many destinations as sources. Use graph.num_dst and graph.num_src."
WRONG_EDGE_ORDER = "Edge inputs and their gradients are in the order of graph.src and graph.dst, which is not sorted."


@dataclass(frozen=True)
class Skip:
    """The outcome of a case that the kernel does not support or has too little memory for."""

    reason: str


@dataclass(frozen=True)
class Mismatch:
    """The outcome of a case that failed."""

    subject: str  # identifies the failure independently of the graph: "out", "values.grad", "IndexError"
    symptom: str
    cause: str = ""  # set if the symptom determines it
    is_fatal: bool = False  # further calls of the kernel would be misleading or too slow
    kills_worker: bool = False  # each rerun needs a new process, so the run ends after the diagnosis


type Outcome = Mismatch | Skip | None


class CheckFailedError(Exception):
    """Ends a check early. The arguments are the first three fields of its `mismatch`."""

    def __init__(self, subject: str, symptom: str, cause: str = "") -> None:
        super().__init__(symptom)
        self.mismatch = Mismatch(subject, symptom, cause, is_fatal=subject == DEVICE_LOST)


@dataclass(frozen=True)
class Fault:
    """A diagnosed failure.

    Attributes:
        case: A case that reproduces the failure.
        symptom: The worst wrong element, or the exception.
        cause: The likely cause.
        is_shrunk: Whether `case` is the smallest failing case found, and not merely the first.
    """

    case: Case
    symptom: str
    cause: str
    is_shrunk: bool

    def __str__(self) -> str:
        is_mask_printed = self.case.edge_mask != "none" and self.case.graph.num_edges <= MAX_PRINTED_EDGES
        mask_line = f"  edge_mask:      {self.case.make_edge_mask().tolist()}\n" if is_mask_printed else ""
        return (
            f"  likely cause:   {self.cause}\n"
            f"  {'smallest graph:' if self.is_shrunk else 'graph:':<15} {self.case.describe_graph()}\n"
            f"{mask_line}"
            f"  with:           {self.case.describe_settings()}\n"
            f"  symptom:        {self.symptom}"
        )


@dataclass
class Verdict:
    """The result of the conformance suite for one implementation and score. Its truth value is `passed`.

    Attributes:
        variant: The name of the implementation.
        score: The name of the score.
        device: The name of the device.
        right: The number of cases that passed.
        right_with_edges: The number of those whose graph has edges.
        wrong: The number of cases that failed.
        not_run: The number of cases that remained when the run ended early.
        skipped: The number of skipped cases, by the reason that the kernel gave.
        faults: One fault for each distinct cause.
        load_error: Why the implementation is not available: a library that it needs is missing or fails to load, or
            it does not declare the score. No case is then run. None if it is available.
        forward_only: Whether only the outputs were checked, without gradients and dropout.
    """

    variant: str
    score: str
    device: str
    right: int = 0
    right_with_edges: int = 0
    wrong: int = 0
    not_run: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    faults: list[Fault] = field(default_factory=list)
    load_error: str | None = None
    forward_only: bool = False

    @property
    def passed(self) -> bool:
        """Whether no case failed and at least one case with edges passed."""
        return not self.faults and self.right_with_edges > 0

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        title = f"{self.variant} ({self.score}, {self.device}{', forward only' if self.forward_only else ''})"
        if self.load_error is not None:
            return f"SKIP {title} is not available: {self.load_error}"
        counts = {"failed": self.wrong, "unsupported": self.skipped.total(), "not run": self.not_run}
        totals = [f"{self.right} cases passed", *(f"{count} {label}" for label, count in counts.items() if count)]
        lines = [f"{'PASS' if self else 'FAIL'} {title}: {', '.join(totals)}"]
        lines += [f"  unsupported ({count}): {reason}" for reason, count in self.skipped.most_common()]
        if not self.faults and not self.passed:
            lines.append("  Every case with edges was skipped, so nothing was checked.")
        return "\n".join([*lines, *(f"\n{fault}" for fault in self.faults)])

    __repr__ = __str__  # pytest then prints the faults when `assert verify(...)` fails
