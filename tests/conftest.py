import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def published():
    """A folder of real models' configs and tensor lists, one subfolder a model."""
    folder = os.environ.get("VLMCONV_PUBLISHED")
    if not folder:
        pytest.skip("set VLMCONV_PUBLISHED to a folder of published configs")
    return Path(folder)


@pytest.fixture(scope="session")
def smolvlm():
    """The folder of the trained SmolVLM-256M, in the hub's cache. Tests that use it carry the `hub` marker."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns))
