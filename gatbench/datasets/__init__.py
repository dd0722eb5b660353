"""Data sets: published, synthetic, and read from files or objects."""

from gatbench.datasets.dataset import Dataset, Split
from gatbench.datasets.download import Unavailable
from gatbench.datasets.load import NAMES, load_dataset
from gatbench.datasets.synthetic import generate

__all__ = ["NAMES", "Dataset", "Split", "Unavailable", "generate", "load_dataset"]
