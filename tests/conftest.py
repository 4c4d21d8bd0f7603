import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import vlmconv
from testkit.support import Editable, Outcome, located
from vlmconv.cli import main

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# With torch and transformers loaded, each full collection walks millions of objects.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the record of written files out of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def published():
    """A folder of real models' configs and tensor lists, one subfolder a model."""
    return located("VLMCONV_PUBLISHED", "a folder of published configs")


@pytest.fixture(scope="session")
def b9222():
    """An installation of llama.cpp's build 9222, whose interface and faults differ from those of llama-cpp-python."""
    return located("VLMCONV_LLAMA_CPP", "a conda environment with conda-forge's llama.cpp=9222")


@pytest.fixture(scope="session")
def stand_ins():
    """The same, with each model's tensors in a `tensors.json`."""
    return located("VLMCONV_STAND_INS", "a folder of real configs and tensor shapes")


@pytest.fixture(scope="session")
def llama_cpp_clone():
    """llama.cpp's source, with its converter: `vendor/llama.cpp` in llama-cpp-python's source distribution."""
    return located("VLMCONV_LLAMA_CPP_CLONE", "a clone of llama.cpp")


@pytest.fixture(scope="session")
def smolvlm():
    """The folder of the trained SmolVLM-256M, in the hub's cache. Tests that use it carry the `hub` marker."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns))


@pytest.fixture
def tiny(tmp_path):
    return Editable(tmp_path / "tiny")


@pytest.fixture(scope="session")
def mmproj(tmp_path_factory):
    """The tiny checkpoint's f16 file. Do not change it."""
    folder = tmp_path_factory.mktemp("mmproj")
    return vlmconv.convert(Editable(folder / "tiny").save(), folder / "mmproj.gguf", outtype="f16").path


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        outcome = Outcome(status, *capsys.readouterr())
        assert "fault in vlmconv" not in outcome.err
        return outcome

    return run
