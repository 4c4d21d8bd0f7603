import pytest

from tests.families import test_kanana, test_llava_video, test_minicpm_audio, test_mllama, test_qwen_vl
from tests.families.harness import Workbench

_CASES = {
    "mllama": test_mllama.CASES[0],
    "qwen-vl": test_qwen_vl.CASES[0],
    "kanana": test_kanana.CASES[0],
    "video": test_llava_video.CASES[1],
    "audio": test_minicpm_audio.CASES[0],
}


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A workbench for each kind of encoder that runs in PyTorch."""
    return {name: Workbench(case, tmp_path_factory.mktemp(name)) for name, case in _CASES.items()}


@pytest.fixture(params=_CASES)
def each(request, models):
    return models[request.param]
