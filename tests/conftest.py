import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell makes its background jobs ignore Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder with upstream's own cases and the sample files, which we do not redistribute."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def smollm2():
    """model.safetensors of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0)."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    except Exception as error:
        pytest.skip(f"SmolLM2-135M-Instruct cannot be downloaded: {error!r:.200}")
