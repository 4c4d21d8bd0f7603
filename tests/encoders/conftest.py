import pytest

from testkit.families import kanana as kanana_kit
from testkit.families import llava_video as llava_video_kit
from testkit.families import minicpm_audio as minicpm_audio_kit
from testkit.families import mllama as mllama_kit
from testkit.families import qwen_vl as qwen_vl_kit
from testkit.harness import Workbench

_CASES = {
    "mllama": mllama_kit.CASES[0],
    "qwen-vl": qwen_vl_kit.CASES[0],
    "kanana": kanana_kit.CASES[0],
    "video": llava_video_kit.CASES[1],
    "audio": minicpm_audio_kit.CASES[0],
}


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A workbench for each kind of encoder that runs in PyTorch."""
    return {name: Workbench(case, tmp_path_factory.mktemp(name)) for name, case in _CASES.items()}


@pytest.fixture(params=_CASES)
def each(request, models):
    return models[request.param]
