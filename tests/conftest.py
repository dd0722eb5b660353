import os
from pathlib import Path

os.environ["GATBENCH_OFFLINE"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # tests run in parallel, and a spinning thread would stall other processes

import pytest
import torch
from hypothesis import settings

from gatbench import import_pyg

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import_pyg()  # before any test module imports torch_geometric

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The directory of the real data sets. Skips the test if GATBENCH_DATA does not name one."""
    directory = Path(os.environ.get("GATBENCH_DATA", "missing")).resolve()
    if not (directory / "planetoid").is_dir():
        pytest.skip("GATBENCH_DATA does not name a directory with the real data sets")
    return directory
