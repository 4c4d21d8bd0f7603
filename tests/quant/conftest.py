import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.families.smolvlm import SMOLVLM
from testkit.harness import Tiny, image
from vlmconv.quant.calibration import activations as survey
from vlmconv.quant.calibration import measuring


def _uneven(values):
    return values * np.exp(np.random.default_rng(len(values)).normal(0, 0.7, values.shape))


#: Wide enough for K types, with an FFN that fills no blocks, and with channels of unequal size as in trained models.
WIDE = Tiny(
    SMOLVLM.but({"vision_config.hidden_size": 256, "vision_config.intermediate_size": 500}).files,
    values={r"layer_norm\d\.weight": _uneven, r"[qk]_proj\.weight": lambda values: values / 3},
)


@pytest.fixture(scope="package")
def wide(tmp_path_factory):
    return WIDE(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="package")
def wide_f16(wide, tmp_path_factory):
    return vlmconv.convert(wide, tmp_path_factory.mktemp("f16") / "mmproj-wide-f16.gguf", outtype="f16").path


@pytest.fixture(scope="package")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(3):
        PIL.Image.fromarray(image(120, 90 + 20 * seed, seed).pixels).save(folder / f"{seed}.png")
    return folder


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(survey, "_PASSES", 4)
    monkeypatch.setattr(measuring, "_PROBES", 1)
