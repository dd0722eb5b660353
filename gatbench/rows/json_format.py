"""Parses rows in JSON Lines or JSON array format."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import batched, chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

_BATCH_SIZE = 200  # lines whose dicts exist at one time; larger batches no longer fit in the processor's cache


def parse_json(content: bytes) -> pd.DataFrame:
    """Parse one JSON array of objects, or one object on each line.

    Args:
        content: The file's content in UTF-8.

    Returns:
        A row of Python values for each object. It is missing all values if the item is not an object.

    Raises:
        ValueError: `content` is not valid JSON or UTF-8.
    """
    batches = [json.loads(content.decode())] if re.match(rb"\s*\[", content) else _parse_lines(content)
    texts: dict[str, str] = {}
    blocks = [_make_block(records, texts) for records in batches]
    # Consecutive blocks with equal keys are joined first, as pandas takes milliseconds for each frame.
    frames = [
        pd.DataFrame(np.concatenate([values for _, values in group], axis=1).T, columns=names, dtype=object, copy=False)
        for names, group in groupby(blocks, itemgetter(0))
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _parse_lines(content: bytes) -> Iterator[list[Any]]:
    """Yield the values of JSON Lines in batches. One call for each batch is faster, as it creates each key once."""
    numbered_lines = (item for item in enumerate(io.BytesIO(content), 1) if not item[1].isspace())
    for batch in batched(numbered_lines, _BATCH_SIZE):
        try:
            records = json.loads(b",".join([b"[0", *(line for _, line in batch), b"0]"]).decode())[1:-1]
        except json.JSONDecodeError:
            records = []
        yield records if len(records) == len(batch) else [_parse_line(*item) for item in batch]


def _parse_line(line_number: int, line: bytes) -> Any:
    try:
        return json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line_number} is not valid JSON: {error.msg} (column {error.pos + 1})") from error


def _make_block(records: Sequence[Any], texts: dict[str, str]) -> tuple[list[str], np.ndarray]:
    """Return the keys of `records` and their values, [keys, records]. Strings are replaced by their copy in `texts`."""
    records = [record if isinstance(record, dict) else {} for record in records]
    layouts = list(map(list, records))
    if layouts and layouts.count(names := layouts[0]) == len(layouts):
        cells = chain.from_iterable(map(dict.values, records))
    else:
        names = list(dict.fromkeys(chain.from_iterable(layouts)))
        cells = chain.from_iterable(map(record.get, names) for record in records)
    values = np.fromiter(cells, object, len(records) * len(names)).reshape(len(records), len(names)).T
    # One object for all copies of a string saves most of the memory, and speeds up every later pass.
    for column in values:
        if type(column[0]) is str and set(map(type, strings := column.tolist())) == {str}:
            column[:] = list(map(texts.setdefault, strings, strings))
    return names, values
