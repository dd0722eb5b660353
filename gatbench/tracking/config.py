"""What a repository tracks: the settings in its `gatbench.toml`, overridden by the `GATBENCH_*` variables."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args, get_origin

from gatbench.errors import InputError
from gatbench.tracking.sources import find_kernel_files

CONFIG_FILE = "gatbench.toml"
ASV_ONLY_STAGES = ("sampled", "accuracy")
BASELINE_LIBRARIES = {"dgl": "dgl", "pyg": "torch_geometric"}
TYPE_NAMES = {str: "string", int: "integer", float: "number"}


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """The cases to measure at each commit. Paths are relative to the repository's root.

    Attributes:
        datasets: Names or paths of data sets. They are read from the working tree, so that all commits get equal data.
        variants: Built-in names or plug-ins, each optionally with a `NAME=` prefix.
        models: `file.py:build` functions for `compare_model`.
        stages: Stages of `compare`, and `ASV_ONLY_STAGES`.
        devices: Devices. One that the machine lacks is skipped.
        scores: Attention scores.
        dtypes: Names of dtypes.
        edge_features: Numbers of edge features.
        import_paths: The directories of a commit that precede the installed packages in the import path.
        budget: Seconds for each case, or None for the default of `compare`.
        threads: CPU thread count, or None for the default of `compare`.
    """

    datasets: tuple[str, ...] = ("cora-like", "ppi-like")
    variants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    stages: tuple[str, ...] = ("attention", "train")
    devices: tuple[str, ...] = ("cpu", "cuda")
    scores: tuple[str, ...] = ("gat",)
    dtypes: tuple[str, ...] = ("float32",)
    edge_features: tuple[int, ...] = (0,)
    import_paths: tuple[str, ...] = (".", "src")
    budget: float | None = None
    threads: int | None = None

    @property
    def full_batch_stages(self) -> tuple[str, ...]:
        """The stages that `compare` accepts."""
        return tuple(stage for stage in self.stages if stage not in ASV_ONLY_STAGES)


def read_tracking_config(repository: Path) -> TrackingConfig | None:
    """Read what `gatbench asv-init` configured, with the overrides of the `GATBENCH_*` variables.

    If `variants` is not set, it is every file in git's index that defines `attend`, and the installed baselines.

    Args:
        repository: The root of the working tree.

    Returns:
        The settings, or None if the repository has no `gatbench.toml`.

    Raises:
        InputError: The file is not valid TOML, or a setting is unknown or has an invalid value.
    """
    path = Path(repository, CONFIG_FILE)
    if not path.is_file():
        return None
    try:
        settings = check_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")), f" in {path}")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    settings |= _read_variables()
    config = TrackingConfig(**settings)
    if "variants" in settings or not (kernel_files := find_kernel_files(repository)):
        return config
    baselines = [name for name, library in BASELINE_LIBRARIES.items() if find_spec(library)]
    return replace(config, variants=(*kernel_files, *baselines))


def check_settings(settings: Mapping[str, Any], location: str = "") -> dict[str, Any]:
    """Return `settings` as keywords for `TrackingConfig`, or raise InputError that names `location`."""
    annotations = {field.name: field.type for field in fields(TrackingConfig)}
    keywords = {}
    for name, value in settings.items():
        if name not in annotations:
            raise InputError(f"Unknown setting {name!r}{location}. Choose from {', '.join(annotations)}.")
        keywords[name] = _check_value(f"{name}{location}", value, annotations[name])
    return keywords


def _check_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, a tuple without repeats or a positive number, or raise InputError."""
    item_type = get_args(annotation)[0]
    if get_origin(annotation) is not tuple:
        if type(value) not in (item_type, int) or not value > 0:
            raise InputError(f"{name} must be a positive {TYPE_NAMES[item_type]}, got {value!r}.")
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if any(type(item) is not item_type or item == "" or (item_type is int and item < 0) for item in items):
        expected = "non-negative integers" if item_type is int else "non-empty strings"
        raise InputError(f"{name} must be a list of {expected}, got {value!r}.")
    return tuple(dict.fromkeys(items))


def _read_variables() -> dict[str, Any]:
    """Return the settings of the `GATBENCH_*` variables that are not blank. Lists are comma-separated."""
    settings = {}
    for field in fields(TrackingConfig):
        variable, item_type = f"GATBENCH_{field.name.upper()}", get_args(field.type)[0]
        text = os.environ.get(variable, "")
        is_list = get_origin(field.type) is tuple
        try:
            items = [item_type(item.strip()) for item in (text.split(",") if is_list else [text]) if item.strip()]
        except ValueError:
            raise InputError(f"{variable} must have the type {TYPE_NAMES[item_type]}, got {text!r}.") from None
        if items:
            settings[field.name] = _check_value(variable, items if is_list else items[0], field.type)
    return settings
