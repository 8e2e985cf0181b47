import os
from pathlib import Path

import pytest

from batchage.backends import cuda
from batchage.backends.bundle import load_bundle
from batchage.backends.load import load_scorer
from batchage.backends.select import choose_backend

os.environ["OMP_NUM_THREADS"] = "1"  # test files run side by side, and torch would spin
# One cache of compiled networks for all tests, and not the user's own.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache" / "xdg")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.device_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public films in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def scorer():
    return load_scorer(load_bundle(), choose_backend("cpu"))
