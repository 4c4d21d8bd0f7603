import importlib
import sys

import pytest

from tests.sources.mock_hub import MockHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock as the endpoint, with an empty cache, a made-up token and short waits."""
    from huggingface_hub import constants

    from vlmconv.sources.hub import transfer

    with MockHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(transfer, "PAUSES", (0.001,) * len(transfer.PAUSES))
        monkeypatch.setenv("HF_TOKEN", "hf_madeUpForTests")
        yield server


@pytest.fixture(scope="session")
def bitsandbytes():
    """Imported with `kernels` hidden: on some CPUs it would else download and run code. peft imports it too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return importlib.import_module("bitsandbytes")
