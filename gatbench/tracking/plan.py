"""Expands a `TrackingConfig` into asv's parameter values, and into the calls that measure one commit."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gatbench.errors import InputError
from gatbench.tracking.asv_suite.request import Call, Case
from gatbench.tracking.config import CONFIG_FILE, TrackingConfig
from gatbench.tracking.sources import is_gatbench_repository, resolve_source
from gatbench.variants.registry import split_label

FANOUT = (10, 10)
SEED_COUNT = 3
QUICK_COMPARE_OPTIONS = {"budget": 0.1, "processes": 1}
QUICK_TRAIN_OPTIONS = {"runs": 1, "epochs": 2}
DEFAULT_STEP_OPTIONS = {"score": "gat", "dtype": "float32", "edge_features": 0}
MODEL_VARIANTS = ("stock", "compiled", "accelerated", "accelerated_compiled")
MODEL_STAGES = ("inference", "train")


def list_parameters(config: TrackingConfig) -> dict[str, list[list[str]]]:
    """Return asv's parameter values for each benchmark class that has cases, by class name.

    Raises:
        InputError: Two data sets, variants or models have the same label, or `config` has no case.
    """
    datasets, variants, devices = list(_label_datasets(config)), list(_label_variants(config)), list(config.devices)
    stage_labels = [
        _format_stage(stage, options) for options in _list_step_options(config) for stage in config.full_batch_stages
    ]
    parameters = {
        "Step": [datasets, variants, stage_labels, devices],
        "GpuStep": [datasets, variants, stage_labels, [device for device in devices if device != "cpu"]],
        "SampledStep": [_list_sampled_datasets(config), _list_sampled_variants(config), ["sampled"], devices],
        "ModelStep": [list(_label_models(config)), list(MODEL_VARIANTS), _list_model_stages(config), devices],
    }
    parameters = {name: values for name, values in parameters.items() if all(values)}
    if parameters:
        parameters["Health"] = []
    if _is_cora_trained(config):
        parameters["CoraTraining"] = []
    if not parameters:
        raise InputError(
            f"There is no case to measure. Commit a file that defines `attend`, or set variants or models in "
            f"{CONFIG_FILE}. Variants need datasets, and models need the stage {' or '.join(MODEL_STAGES)}."
        )
    return parameters


@dataclass(frozen=True, kw_only=True)
class CommitPlan:
    """Selects the calls that measure one commit.

    Attributes:
        config: The tracked cases.
        repository: The root of the working tree.
        checkout: The root of the commit's files.
        warn: Receives a message for each kernel or model that the commit lacks.
        selected_cases: The cases that `--bench` selects, or None for all cases.
        is_quick: Whether `--quick` was given.
    """

    config: TrackingConfig
    repository: Path
    checkout: Path
    warn: Callable[[str], None]
    selected_cases: frozenset[Case] | None = None
    is_quick: bool = False

    def list_calls(self) -> list[Call]:
        """Return the calls of `compare`, `compare_model` and `train`."""
        options: dict[str, Any] = {"threads": self.config.threads}
        if self.is_quick:
            options |= QUICK_COMPARE_OPTIONS
        elif self.config.budget is not None:
            options["budget"] = self.config.budget
        timing_calls = [*self._list_kernel_calls(), *self._list_model_calls()]
        calls = [replace(call, options=call.options | options) for call in timing_calls]
        if _is_cora_trained(self.config):
            options = {"threads": self.config.threads} | (
                QUICK_TRAIN_OPTIONS if self.is_quick else {"runs": SEED_COUNT}
            )
            source = _label_datasets(self.config)["cora"]
            calls.append(Call(function="train", label="cora", source=source, options=options, stage_labels={}))
        return calls

    def _list_kernel_calls(self) -> Iterator[Call]:
        """Yield the calls of `compare`. Stages with the same selected variants share a call."""
        config, sources = self.config, self._resolve_sources(_label_variants(self.config))
        for (label, dataset), device in itertools.product(_label_datasets(config).items(), config.devices):
            groups = [
                (
                    step_options,
                    {stage: _format_stage(stage, step_options) for stage in config.full_batch_stages},
                    sources,
                )
                for step_options in _list_step_options(config)
            ]
            if label in _list_sampled_datasets(config):
                sampled_sources = {name: sources[name] for name in _list_sampled_variants(config) if name in sources}
                groups.append(({"fanout": FANOUT}, {"train": "sampled"}, sampled_sources))
            for step_options, stage_labels, variants in groups:
                for names, labels in self._group_stages(label, variants, stage_labels, device):
                    options = {"variants": {name: variants[name] for name in names}, "stages": list(labels)}
                    yield Call(
                        function="compare",
                        label=label,
                        source=dataset,
                        options=options | step_options | {"device": device},
                        stage_labels=labels,
                        is_optional=is_gatbench_repository(self.repository)
                        and not step_options.keys().isdisjoint(DEFAULT_STEP_OPTIONS),
                    )

    def _list_model_calls(self) -> Iterator[Call]:
        """Yield the calls of `compare_model`."""
        stage_labels = {stage: stage for stage in _list_model_stages(self.config)}
        for label, source in self._resolve_sources(_label_models(self.config)).items():
            for device in self.config.devices:
                for names, labels in self._group_stages(label, MODEL_VARIANTS, stage_labels, device):
                    yield Call(
                        function="compare_model",
                        label=label,
                        source=source,
                        options={"name": label, "variants": list(names), "stages": list(labels), "device": device},
                        stage_labels=labels,
                        is_optional=is_gatbench_repository(self.repository),
                    )

    def _group_stages(
        self, label: str, variants: Iterable[str], stage_labels: dict[str, str], device: str
    ) -> list[tuple[tuple[str, ...], dict[str, str]]]:
        """Return each non-empty set of selected variants, with the entries of `stage_labels` that select it."""
        groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        cases = self.selected_cases
        for stage, stage_label in stage_labels.items():
            names = tuple(name for name in variants if cases is None or (label, name, stage_label, device) in cases)
            groups[names][stage] = stage_label
        return [(names, labels) for names, labels in groups.items() if names]

    def _resolve_sources(self, sources: dict[str, str]) -> dict[str, str]:
        """Point each file of `sources` at the checkout, and omit those that the commit lacks."""
        resolved_sources = {}
        for label, source in sources.items():
            prefix, separator, python = source.rpartition("@")
            if separator and (self.repository / python).exists():  # the call runs in another working directory
                source = f"{prefix}@{self.repository / python}"
            resolved = resolve_source(source, self.repository, self.checkout)
            if resolved is None and is_gatbench_repository(self.repository):
                # The commit under test is gatbench itself, to which an uncommitted plug-in is an input.
                resolved = resolve_source(source, self.repository, self.repository)
            if resolved is None:
                self.warn(f"Skipping {source}: the commit has no such file.")
            else:
                resolved_sources[label] = resolved
        return resolved_sources


def _list_step_options(config: TrackingConfig) -> list[dict[str, Any]]:
    """Return the keywords of `compare` that differ from its defaults, for each score, dtype and edge feature count."""
    return [
        {
            name: value
            for (name, default), value in zip(DEFAULT_STEP_OPTIONS.items(), values, strict=True)
            if value != default
        }
        for values in itertools.product(config.scores, config.dtypes, config.edge_features)
    ]


def _format_stage(stage: str, options: dict[str, Any]) -> str:
    """Return a label such as "train, dot, 8 edge features". More asv parameters would invalidate stored results."""
    parts = [f"{value} edge features" if name == "edge_features" else value for name, value in options.items()]
    return ", ".join([stage, *parts])


def _label_datasets(config: TrackingConfig) -> dict[str, str]:
    """Return the data set sources by label. A label omits the directory, so moving a file preserves its history."""
    return _to_dict("datasets", [(Path(source).name.partition(".")[0] or source, source) for source in config.datasets])


def _label_variants(config: TrackingConfig) -> dict[str, str]:
    return _to_dict("variants", [split_label(source) for source in config.variants])


def _label_models(config: TrackingConfig) -> dict[str, str]:
    return _to_dict("models", [split_label(source) for source in config.models])


def _to_dict(setting: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the sources in `pairs` by label, or raise InputError if a label is repeated."""
    sources: dict[str, str] = {}
    for label, source in pairs:
        if sources.setdefault(label, source) != source:
            raise InputError(f"{setting} has two entries named {label!r}: {sources[label]} and {source}. Rename one.")
    return sources


def _list_sampled_datasets(config: TrackingConfig) -> list[str]:
    return [label for label in _label_datasets(config) if "arxiv" in label and "sampled" in config.stages]


def _list_sampled_variants(config: TrackingConfig) -> list[str]:
    # On a sampled block, the dense variant's attention matrix has hundreds of millions of entries.
    is_explicit = bool(os.environ.get("GATBENCH_VARIANTS", "").strip(", "))
    return [label for label in _label_variants(config) if label != "dense" or is_explicit]


def _list_model_stages(config: TrackingConfig) -> list[str]:
    return [stage for stage in config.stages if stage in MODEL_STAGES]


def _is_cora_trained(config: TrackingConfig) -> bool:
    return "cora" in _label_datasets(config) and "accuracy" in config.stages
