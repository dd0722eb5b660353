"""The checkpoint files that each seed of a training job resumes from and saves to."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gatbench.errors import InputError, Unsupported
from gatbench.training.checkpoint import Checkpoint, Settings
from gatbench.training.early_stopping import History
from gatbench.training.recipes import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointPaths:
    """The checkpoint paths of a job.

    Attributes:
        save: The path to save to. If None, the job saves to `resume`.
        resume: The path to resume from, or None for a new job.
        has_multiple_seeds: If True, `run.safetensors` expands to `run.seed0.safetensors` and so on.
    """

    save: Path | None = None
    resume: Path | None = None
    has_multiple_seeds: bool = False

    def get_seed_path(self, path: Path, seed: int) -> Path:
        """Return the file that the job-level `path` denotes for `seed`."""
        return path.with_name(f"{path.stem}.seed{seed}{path.suffix}") if self.has_multiple_seeds else path

    def get_save_path(self, seed: int) -> Path | None:
        """Return the file that `seed` is saved to, or None if the job saves nothing."""
        path = self.save or self.resume
        return None if path is None else self.get_seed_path(path, seed)

    def check_save_paths(self, seeds: range) -> None:
        """Raise InputError if saving any of `seeds` would overwrite another run or an unrelated file."""
        if self.save is None or (self.resume is not None and self.save.resolve() == self.resume.resolve()):
            return
        for seed in seeds:
            if (path := self.get_seed_path(self.save, seed)).exists() and not _is_empty_checkpoint(path):
                raise InputError(f"{path} exists. Continue it with --resume, delete it, or pass another --save path.")

    def initialise_checkpoint(self, settings: Settings, sampled_fingerprint: str | None) -> Checkpoint:
        """Return the stored state of `settings.seed`, or an empty state if that seed has not started.

        The state is saved immediately, so that an unwritable path fails before training.

        Args:
            settings: The settings of the seed's run.
            sampled_fingerprint: `Dataset.sampled_fingerprint`. A stored checkpoint with this fingerprint is accepted,
                and receives `settings.fingerprint`.
        Raises:
            InputError: If the stored checkpoint is corrupt or has different settings.
        """
        checkpoint = Checkpoint(settings, History(keep=settings.recipe.keep))
        if self.resume is not None and (path := self.get_seed_path(self.resume, settings.seed)).exists():
            checkpoint = Checkpoint.from_file(path)
            if checkpoint.settings.fingerprint == sampled_fingerprint:
                checkpoint.settings = replace(checkpoint.settings, fingerprint=settings.fingerprint)
            settings.check_compatibility(checkpoint.settings, str(path))
        if save_path := self.get_save_path(settings.seed):
            checkpoint.write_file(save_path)
        return checkpoint


def read_saved_recipe(resume: str | Path, seeds: range) -> Recipe:
    """Return the recipe in the checkpoint of the first of `seeds`, for the job-level path `resume`.

    Raises:
        InputError: If that checkpoint is missing or corrupt.
    """
    path = CheckpointPaths(has_multiple_seeds=len(seeds) > 1).get_seed_path(Path(resume), seeds[0])
    return Checkpoint.from_file(path).settings.recipe


def _is_empty_checkpoint(path: Path) -> bool:
    """Return whether `path` is a checkpoint without epochs, which a failure in the first epoch leaves behind."""
    try:
        return not Checkpoint.from_file(path).history.epochs
    except InputError:
        return False


@contextmanager
def open_checkpoint_paths(
    save: str | Path | None, resume: str | Path | None, seeds: range, is_distributed: bool
) -> Iterator[CheckpointPaths]:
    """Validate rank 0's checkpoint paths, and log how to resume if the `with` block is interrupted.

    Args:
        save: The `save` option of `train`.
        resume: The `resume` option of `train`.
        seeds: The job's seeds.
        is_distributed: Whether the job has several ranks. Without `save` or `resume`, such a job saves to a temporary
            directory, which is removed only on success.
    Yields:
        The job's paths.
    Raises:
        InputError: If `save` would overwrite another run or an unrelated file.
    """
    temporary_directory = None
    if is_distributed and save is None and resume is None:
        temporary_directory = tempfile.mkdtemp(prefix="gatbench-train-")
        save = Path(temporary_directory, "run.safetensors")
    paths = CheckpointPaths(Path(save) if save else None, Path(resume) if resume else None, len(seeds) > 1)
    paths.check_save_paths(seeds)
    # Both messages are warnings, so that callers without a logging handler also learn the temporary path.
    remedy = f"run the same command with --resume {save or resume}"
    if is_distributed:  # log it now, because rank 0 itself may be killed
        logger.warning("If this job is interrupted, %s", remedy)
    try:
        yield paths
    except BaseException as error:
        first_path = paths.get_save_path(seeds[0])
        if first_path is not None and first_path.exists() and not isinstance(error, InputError | Unsupported):
            logger.warning("Training was interrupted. To continue, %s", remedy)
        raise
    if temporary_directory:
        shutil.rmtree(temporary_directory)
