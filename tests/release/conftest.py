import tarfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release(request, tmp_path):
    """Each test runs among the files that a release wrote."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    return request.param
