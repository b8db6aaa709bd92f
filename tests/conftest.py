from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder with upstream's own cases and the sample files, which we do not redistribute."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED
