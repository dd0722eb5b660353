"""The training state between two epochs, stored as safetensors with a JSON header so that loading runs no pickled code.

The field names of `Settings`, `Recipe`, `Timings` and `Checkpoint` are keys in users' files and must not change.
No random state is stored, because each epoch seeds the generators from the run's seed and the epoch number.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from gatbench.errors import InputError
from gatbench.nn.model import GAT
from gatbench.runtime.files import write_atomically
from gatbench.training.early_stopping import EpochMetrics, History
from gatbench.training.recipes import Recipe
from gatbench.variants.registry import Attend

FORMAT_VERSION = 1  # Adding a setting with a default needs no new version; changing a name or a meaning does.
TENSOR_GROUPS = ("weights", "best", "adam")


@dataclass(frozen=True)
class Settings:
    """The options and data set properties that must be equal in a saved run and in its continuation."""

    dataset: str = field(compare=False)  # a file may be renamed; `fingerprint` identifies the content
    fingerprint: str
    in_features: int
    classes: int
    recipe: Recipe
    score: str
    variant: str
    seed: int
    fanout: str = ""  # comma-separated; empty without sampling
    batch_size: int | None = None

    def check_compatibility(self, stored: Settings, source: str) -> None:
        """Check that a run with these settings may continue one with the `stored` settings.

        Args:
            stored: The settings of the run to continue.
            source: The file or rank that `stored` came from, for the error message.
        Raises:
            InputError: If a setting other than the data set's name differs.
        """
        if self.fingerprint != stored.fingerprint:
            raise InputError(
                f"{source} has a different data set: {stored.dataset} (fingerprint {stored.fingerprint}), "
                f"not {self.dataset} (fingerprint {self.fingerprint}). Pass the same data set and data options."
            )
        for name in (setting.name for setting in fields(self) if setting.compare):
            requested_value, stored_value = getattr(self, name), getattr(stored, name)
            if requested_value != stored_value:
                if name == "recipe" and requested_value.name != stored_value.name:
                    requested_value, stored_value = requested_value.name, stored_value.name
                raise InputError(
                    f"{source} has {name} {stored_value!r}, not {requested_value!r}. Pass the same options."
                )


@dataclass
class Timings:
    """Cumulative seconds. `sampling`, `prepare` and `compute` are parts of `total`, and are 0 without sampling."""

    total: float = 0.0
    sampling: float = 0.0
    prepare: float = 0.0
    compute: float = 0.0


@dataclass
class Checkpoint:
    """The state of one seed's run. The three tensor groups are empty before the first epoch ends.

    Attributes:
        settings: The options and data set properties of the run.
        history: The metrics of every completed epoch.
        timings: The time spent on those epochs.
        weights: The model's `state_dict` after the last epoch.
        best: The model's `state_dict` after `history.best_epoch`.
        adam: The optimizer state, with keys of the form "parameter name/state name".
    """

    settings: Settings
    history: History
    timings: Timings = field(default_factory=Timings)
    weights: dict[str, Tensor] = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)
    adam: dict[str, Tensor] = field(default_factory=dict)

    def write_file(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically, replacing any existing file."""
        header = {
            "format_version": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "history": self.history.epochs,
            "timings": asdict(self.timings),
        }
        # Copy the tensors: safetensors rejects shared memory, and a layer's two projections may share a weight.
        tensors = {
            f"{group}/{name}": tensor.to("cpu", copy=True).contiguous()
            for group in TENSOR_GROUPS
            for name, tensor in getattr(self, group).items()
        }
        write_atomically(path, safetensors.torch.save(tensors, {"gatbench": json.dumps(header)}))

    @classmethod
    def from_file(cls, path: str | Path) -> Checkpoint:
        """Return the checkpoint at `path`, with its tensors on the CPU.

        Raises:
            InputError: If the file is missing, is corrupt, is not a checkpoint, or has a newer format version.
        """
        if not Path(path).is_file():
            raise InputError(f"There is no checkpoint at {path}. `gatbench train --save FILE` writes one.")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["gatbench"])
                if (version := header["format_version"]) > FORMAT_VERSION:
                    raise InputError(
                        f"{path} has checkpoint format {version}, but this release reads formats up to "
                        f"{FORMAT_VERSION}. Upgrade gatbench."
                    )
                recipe_fields = header["settings"]["recipe"]
                recipe = Recipe(**{**recipe_fields, "heads": tuple(recipe_fields["heads"])})
                checkpoint = cls(
                    Settings(**{**header["settings"], "recipe": recipe}),
                    History((EpochMetrics(*values) for values in header["history"]), recipe.keep),
                    Timings(**header["timings"]),
                )
                for key in file.keys():  # noqa: SIM118 (`file` is not iterable)
                    group, name = key.split("/", 1)
                    getattr(checkpoint, group)[name] = file.get_tensor(key).clone()
        except InputError:
            raise
        except (safetensors.SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{path} is corrupt, or is not a gatbench checkpoint: {error}") from error
        return checkpoint


def load_model(path: str | Path, variant: str | Attend = "fused") -> GAT:
    """Load the model of a checkpoint's best epoch.

    Args:
        path: A file written by `train(save=...)`.
        variant: The variant or plug-in that the model uses. The checkpoint's own variant is ignored, because it may
            name a source file, and opening a checkpoint must not run code.
    Returns:
        The model, on the CPU and in evaluation mode.
    Raises:
        InputError: If `path` is not a checkpoint with at least one epoch, or `variant` is unknown.
    """
    checkpoint = Checkpoint.from_file(path)
    if not checkpoint.best:
        raise InputError(f"{path} has no weights, because it was saved before the first epoch ended. Resume it first.")
    settings = checkpoint.settings
    model = settings.recipe.make_model(settings.in_features, settings.classes, variant, settings.score)
    model.load_state_dict(checkpoint.best)
    return model.eval()
