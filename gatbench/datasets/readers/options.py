"""The keywords of `load_dataset` that control how text tables are read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """Overrides of the readers' rules. `load_dataset` documents each field; None applies the rule."""

    header: bool | None = None
    columns: str | None = None
    separator: str | None = None
    text_ids: bool = False
    bipartite: bool | None = None
    first_id: int | None = None
    id_column: str | None = None
    label_column: str | None = None
    missing_labels: tuple[str, ...] | None = None
    edge_columns: str | None = None
